"""`scanrl export --out FILE.onnx`: what onnxruntime makes of the file is what the policy does."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import re
import shutil
import sys

import jax
import numpy as np
import onnxruntime
import pytest
import runs
from policy_runs import edited_run, inputs, tool, trained

import scanrl

FIXTURES = runs.ROOT / "tests" / "fixtures"
RNG = np.random.default_rng


def exported(run, folder, *words):
    tool("export", run, "--out", folder / "policy.onnx", *words)
    return onnxruntime.InferenceSession(folder / "policy.onnx")


def declared(arrays):
    return [(x.name, x.type.removeprefix("tensor"), *x.shape) for x in arrays]


def played(session, policy, obs, mask=None):
    """Compare three steps, for one row and for all. Returns the last outputs for all, by name."""
    given = [np.float32(x) for x in jax.tree.leaves(obs)] + [mask] * (mask is not None)
    names, wanted, memory = [x.name for x in session.get_inputs()], [], None
    for step in range(3):
        rolled = jax.tree.map(lambda x, step=step: np.roll(x, step, 0), (obs, mask))
        action, memory = policy.step(*rolled, memory=memory)
        is_panel = isinstance(action, dict)
        wanted.append(np.stack([action["row"], action["column"]], 1) if is_panel else action)
    for count in (1, len(given[0])):
        memory = [np.zeros((count, *x.shape[1:]), "f") for x in session.get_inputs()[len(given) :]]
        for step, action in enumerate(wanted):
            arrays = [np.roll(x, step, 0)[:count] for x in given] + memory
            found = session.run(None, dict(zip(names, arrays, strict=True)))
            assert found[0].dtype == action.dtype and found[0].shape == action[:count].shape
            np.testing.assert_allclose(found[0], action[:count], rtol=1e-5, atol=1e-6)
            memory = found[len(found) - len(memory) :]
    return dict(zip([x.name for x in session.get_outputs()], found, strict=True))


def test_a_file_declares_float_observations_then_the_mask_then_the_memory(
    log_dir, tmp_path, capsys
):
    session = exported(trained(log_dir, "knapsack_rnn"), tmp_path)
    memory = ("(float)", "batch", *session.get_inputs()[-1].shape[1:])
    assert declared(session.get_inputs()) == [
        ("obs.items", "(float)", "batch", 8, 2),
        ("obs.room", "(float)", "batch"),
        ("mask", "(bool)", "batch", 8),
        ("memory", *memory),
    ]
    outputs = [("action", "(int32)", "batch"), ("next_memory", *memory)]
    assert declared(session.get_outputs()) == outputs
    out, err = capsys.readouterr()
    assert out.splitlines()[-1] == str(tmp_path / "policy.onnx")
    assert "[action, next_memory] = onnxruntime" in err and "obs.room: float32[batch]" in err


@pytest.mark.parametrize(
    "name", ["knapsack_ppo", "knapsack_dqn", "knapsack_rnn", *runs.slow("knapsack_pqn")]
)
def test_a_masked_policy_makes_the_same_legal_choices(name, log_dir, tmp_path):
    run, (obs, mask) = trained(log_dir, name), inputs(name, 7)
    action = played(exported(run, tmp_path), scanrl.load_policy(run), obs, mask)["action"]
    assert np.roll(mask, 2, 0)[np.arange(7), action].all()


@pytest.mark.parametrize("name", ["dial_sac", "dial_rnn", *runs.slow("screen_sac", "dial_td3")])
def test_continuous_actions_are_in_the_units_of_the_task(name, log_dir, tmp_path):
    """`dial_rnn` has a normaliser, and `screen_sac` the `nature` encoder on uint8 frames."""
    run = trained(log_dir, name)
    session = exported(run, tmp_path)
    action = played(session, scanrl.load_policy(run), *inputs(name, 7))["action"]
    assert {x.type for x in session.get_inputs()} == {"tensor(float)"}  # an index and pixels too
    low, high = (-1, 1) if name == "screen_sac" else ([2, -30], [3, -10])
    assert ((low < action) & (action < high)).all() and np.ptp(action, axis=0).min() > 1e-4


def test_memory_starts_as_zeros_whatever_the_algorithm_starts_with(log_dir, tmp_path):
    run = edited_run(trained(log_dir, "dial_rnn"), tmp_path / "run", "initial_memory", "did + 1")
    found = played(exported(run, tmp_path), scanrl.load_policy(run), *inputs("dial", 7))
    assert found["next_memory"].any()


@pytest.mark.parametrize("name", runs.slow("panel_ppo", "panel_rnn"))
def test_several_choices_are_made_without_the_keys_of_the_critic(name, log_dir, tmp_path):
    """`panel_ppo` has the `cnn` encoder."""
    run, (obs, mask) = trained(log_dir, name), inputs(name, 7)
    session, policy = exported(run, tmp_path), scanrl.load_policy(run)
    memory = ["memory"] * (name == "panel_rnn")
    assert [x.name for x in session.get_inputs()] == ["obs.grid", "mask", *memory]
    found = played(session, policy, obs, mask)
    assert found["action"].T.tolist() == [found[f"action.{x}"].tolist() for x in ("row", "column")]

    tool("export", run, "--out", tmp_path / "policy.jax")
    file = jax.export.deserialize((tmp_path / "policy.jax").read_bytes())
    zeros = [np.zeros((7, *file.in_avals[-1].shape[1:]), "f") for _ in memory]
    action = file.call(obs, mask, *zeros)
    wanted, _ = policy.step(obs | {"secret": np.full(7, 5.0)}, mask)
    assert runs.same(action[0] if memory else action, wanted)


def test_an_actor_asks_for_its_own_keys_alone_in_both_formats(log_dir, tmp_path):
    needs = "dataclasses.replace(did, actor_obs=('x',))"
    run = edited_run(trained(log_dir, "dial_sac"), tmp_path / "run", "needs", needs)
    with (run / "algorithm.py").open("a") as file:
        file.write("import dataclasses\n")
    session, policy = exported(run, tmp_path), scanrl.load_policy(run)
    assert [x.name for x in session.get_inputs()] == ["obs.x"]
    obs = {"x": inputs("dial", 7)[0]["x"]}
    played(session, policy, obs)
    tool("export", run, "--out", tmp_path / "policy.jax")
    action = jax.export.deserialize((tmp_path / "policy.jax").read_bytes()).call(obs)
    np.testing.assert_allclose(action, policy(obs), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "member", "checkpoint"),
    [("format1_dqn", 0, "last"), ("format1_pbt", 0, "best"), ("format1_pbt", 1, "last")],
)
def test_runs_of_the_first_release_export_in_both_formats(name, member, checkpoint, tmp_path):
    run, obs = FIXTURES / name, np.float32(RNG(0).normal(size=(200, 4)))
    words = ["--member", member, "--checkpoint", checkpoint]
    session = exported(run, tmp_path, *words)
    policy = scanrl.load_policy(run, member, checkpoint=checkpoint)
    assert declared(session.get_inputs()) == [("obs", "(float)", "batch", 4)]
    assert set(played(session, policy, obs)["action"]) == {0, 1}
    tool("export", run, "--out", tmp_path / "policy.jax", *words)
    file = jax.export.deserialize((tmp_path / "policy.jax").read_bytes())
    assert runs.same(file.call(obs), policy(obs))


@pytest.mark.parametrize("module", ["onnx", "onnxruntime"])
def test_a_missing_extra_gives_the_install_command(module, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(scanrl.InputError, match=rf'{module} is not inst.*pip install "\.\[onnx\]"'):
        tool("export", FIXTURES / "format1_dqn", "--out", tmp_path / "policy.ONNX")
    assert not any(tmp_path.iterdir())


def test_the_telemetry_of_onnxruntime_is_turned_off_before_its_import(tmp_path, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(scanrl.InputError, match="not installed"):
        tool("export", FIXTURES / "format1_dqn", "--out", tmp_path / "policy.onnx")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def acting(folder, *expressions):
    """A run whose action is all of these, side by side. `x` is a batch of four numbers."""
    run = shutil.copytree(FIXTURES / "format1_dqn", folder / "run")
    with (run / "algorithm.py").open("a") as file:
        file.write(ACT.format(expressions=", ".join(expressions)))
    return run


ACT = """
from functools import partial
import flax.linen as nn
import jax.ad_checkpoint
import numpy as np
from jax import lax

def ramp(*shape):
    return np.sin(np.arange(np.prod(shape), dtype="f")).reshape(shape)

def act(cfg, env, agent, x, mask, memory, key):
    a, b, n = x[:, :2], x[:, 2:], (3 * x).astype(int)
    i, unit, up = n[:, 0], x / 8, x * x + 0.5
    image = x[:, :, None, None] * ramp(4, 5, 2) + ramp(5, 2)
    conv = partial(lax.conv_general_dilated, image, dimension_numbers=("NHWC", "HWIO", "NHWC"))
    parts = jax.tree.leaves([{expressions}])
    return jnp.concatenate([p.reshape(x.shape[0], -1).astype(float) for p in parts], 1), memory
"""
RULES = {
    "arithmetic": [
        "a + b, a - b, a * b, x / up, -x, abs(x), jnp.sign(x), lax.max(a, b), lax.min(a, b)",
        "x**2, unit**3, up**-2, up**unit, jnp.square(x), jnp.sqrt(up), lax.rsqrt(up), x % 0.75",
        "jnp.floor(x), jnp.ceil(x), jnp.round(x), lax.round(x), lax.clamp(-1.0, x, 0.5)",
        "jax.grad(lambda x: (x * jnp.sin(x)).sum())(x)",
    ],
    "functions": [
        "[f(unit) for f in (lax.sin, lax.cos, lax.tan, lax.asin, lax.acos, lax.atan, lax.atanh)]",
        "[f(unit) for f in (lax.sinh, lax.cosh, lax.tanh, lax.asinh, lax.erf, lax.erfc, lax.exp)]",
        "lax.acosh(up + 1), jnp.log(up), jnp.exp2(unit), jnp.arctan2(a, b), jnp.log1p(up)",
        "jnp.expm1(unit), 1e6 * jnp.log1p(x / 1e6), 1e6 * jnp.expm1(x / 1e6)",
    ],
    "activations": [
        "[f(x) for f in (nn.relu, nn.swish, nn.elu, nn.gelu, nn.sigmoid, nn.softplus, nn.selu)]",
        "nn.gelu(x, approximate=False), nn.softmax(x), nn.log_softmax(x), nn.leaky_relu(x)",
        "nn.LayerNorm(use_bias=False, use_scale=False).apply({}, x), nn.one_hot(i, 3)",
    ],
    "logic": [
        "a == b, a != b, a < b, a <= b, a > b, a >= b, jnp.isfinite(1 / x), jnp.isnan(x / x)",
        "(a > 0) & (b > 0), (a > 0) | (b > 0), (a > 0) ^ (b > 0), ~(x > 0), (a > 0) != (b > 0)",
        "jnp.where(a > b, a, b), jnp.where(a > 0, b > 0, a > 1), lax.select_n(n % 3, x, up, -x)",
    ],
    "integers": [
        "n + 1, n * n, n // 2, n % 3, -n, abs(n), jnp.sign(n), jnp.clip(n, -1, 2), n**3, n.sum(1)",
        "(50 * n).astype('uint8') + np.uint8(200), (50 * n).astype('int8'), x.astype(bool)",
        "x.astype('float16'), x.astype('bfloat16'), n @ np.arange(4), abs(n).astype('uint32') // 2",
    ],
    "reductions": [
        "x.sum(1), x.prod(1), x.max(1), x.min(1), (x > 0).any(1), (x > 0).all(1), x.sum(())",
        "x.argmax(1), x.argmin(1), (x > 0).argmax(1), image.mean((1, 3)), n.max(1), x.var(1)",
        "x.cumsum(1), lax.cumsum(x, 1, reverse=True), lax.top_k(x, 2), jnp.sort(x), jnp.argsort(n)",
    ],
    "layers": [
        "x @ ramp(4, 3), x @ ramp(4), jnp.einsum('bijc,bi->bcj', image, x), (ramp(3, 4) @ x.T).T",
        "conv(ramp(2, 3, 2, 3), (2, 1), 'SAME'), conv(ramp(2, 2, 2, 1), (1, 1), [(1, 0), (0, 2)])",
        "conv(ramp(2, 2, 1, 4), (1, 1), 'VALID', rhs_dilation=(2, 1), feature_group_count=2)",
        "nn.max_pool(image, (2, 2), (2, 2), 'SAME'), nn.avg_pool(image, (2, 3), (1, 2))",
        "lax.reduce_window(x, np.inf, lax.min, (1, 2), (1, 1), 'SAME', None, (1, 2))",
    ],
    "shapes": [
        "image.transpose(0, 3, 1, 2), image.reshape(-1, 10) * 2, x[:, None].squeeze(1), x[:, ::-1]",
        "lax.reshape(image, (x.shape[0], 40), (0, 2, 1, 3)), lax.slice_in_dim(x, 1, 4, 2, 1)",
        "jnp.stack([a, b], 2), jnp.unstack(x, axis=1), jnp.split(x, [1], 1), jnp.tile(a, (1, 2))",
        "jnp.pad(x, [(0, 0), (1, 2)], constant_values=3), lax.pad(x, 0.0, [(0, 0, 0), (-1, 1, 0)])",
        "lax.broadcasted_iota(int, x.shape, 1), x * x.shape[0] / x.shape[0], jnp.roll(x, 1, 1)",
        "jnp.broadcast_to(x[:, None], (x.shape[0], 2, 4)), jnp.pad(x > 0, [(0, 0), (1, 0)])",
    ],
    "indexing": [
        "x[:, np.array([3, 0])], x[jnp.arange(x.shape[0]), i], jnp.asarray(ramp(5, 3))[n]",
        "jnp.take_along_axis(x, n % 4, 1), jnp.take(ramp(5), n, mode='fill', fill_value=7)",
        "x.at[:, 1].set(5), x.at[jnp.arange(x.shape[0]), i].set(9), x.at[:, 2].multiply(3)",
        "jax.vmap(lambda x, n: (x.at[n].add(1), x.at[n[0]].set(8, mode='clip')))(x, n)",
        "lax.dynamic_slice_in_dim(x, jnp.int32(3), 2, 1), lax.dynamic_update_slice(x, a, (0, 3))",
    ],
    "control": [
        "lax.scan(lambda c, y: (c * 0.5 + y * i, c), x[:, 0], x.T)[1].T",
        "lax.scan(lambda c, y: (c - y, c), x[:, 0], x.T, reverse=True)[1].T",
        "lax.fori_loop(0, 3, lambda k, y: y * 0.5 + k, x), jax.checkpoint(jnp.sin)(x)",
        "lax.cond(jnp.sum(1) > 0, jnp.sin, abs, x), lax.switch(2, [abs] * 2 + [lax.neg], x)",
        "lax.stop_gradient(x), jnp.copy(x), jax.device_put(x), lax.optimization_barrier(x)",
        "jax.ad_checkpoint.checkpoint_name(x, 'x'), jax.custom_gradient(lambda x: (-x, abs))(x)",
        "(jax.random.normal(jax.random.key(0)), x)[1]",  # unsupported, but not needed
    ],
}


@pytest.mark.parametrize("family", RULES)
def test_operations_give_what_they_give_in_jax(family, tmp_path):
    run = acting(tmp_path, *RULES[family])
    halves = RNG(0).integers(-3, 4, (20, 4)) / 2  # with zeros, ties and halves to round
    obs = np.float32([*RNG(0).normal(0, 1.5, (28, 4)), *halves])
    (found,) = exported(run, tmp_path).run(None, {"obs": obs})
    np.testing.assert_allclose(found, scanrl.load_policy(run)(obs), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("expression", "why"),
    [
        ("lax.lgamma(up)", r"cannot write the operation 'lgamma' \(line \d+\)\. Do without.*\.jax"),
        ("lax.while_loop(lambda y: y.sum() < 9, lambda y: 2 * y, up)", "the operation 'while'"),
        ("lax.fori_loop(0, 1001, lambda k, y: y / 2, x)", "a loop of 1001 steps"),
        ("lax.map(jnp.sin, x)", "a loop of batch steps"),
        ("x + jax.random.normal(jax.random.key(0))", r"cannot write .* \(line"),
        ("abs(x * 1j)", "arrays of complex64"),
        ("n & 1", "'and' on the bits of integers"),
        ("lax.sort((a, b), num_keys=2)", "a sort by several keys"),
        ("lax.pad(x, 0.0, [(0, 0, 0), (0, 0, 1)])", "padding between elements"),
        ("conv(ramp(2, 2, 2, 1), (1, 1), [(0, 0)] * 2, (2, 2))", "a transposed"),
        ("lax.reduce_window(n, 0, lax.add, (1, 2), (1, 1), 'VALID')", "pooling of integers"),
        ("jnp.concatenate([x, x[:1]])[1:]", r"an axis of size batch \+ 1"),
        ("x[: len(x)]", r"Line \d+: .*\n.*use x.shape\[0\], not len"),
        ("jnp.log(lax.erfc(jnp.tanh(x) + 6))", "tried and not written, as its 'action' is not the"),
    ],
)
def test_what_cannot_be_converted_is_refused_with_its_cause(expression, why, tmp_path):
    done = runs.scanrl_command("export", acting(tmp_path, expression), "--out", tmp_path / "a.onnx")
    assert done.returncode == 1 and "act() cannot be exported to ONNX" in done.stderr
    assert re.search(why, done.stderr) and "Traceback" not in done.stderr, done.stderr
    assert not (tmp_path / "a.onnx").exists()
