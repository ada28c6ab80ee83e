"""The layers that remember, judged by flax's layers, the papers' equations and each other."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scanrl

KEY = jax.random.key(0)


class LSTM(scanrl.Memory):
    """A fourth memory, as a user would add one."""

    @property
    def layer_size(self):
        return 2 * self.features

    def cell(self, memory, x):
        carry, out = nn.LSTMCell(self.features)(tuple(jnp.split(memory, 2, axis=1)), x)
        return jnp.concatenate(carry, axis=1), out


LAYERS = {
    "gru": scanrl.GRU(4, 2),
    "mingru": scanrl.MinGRU(4, 2),
    "short window": scanrl.Transformer(6, 2, window=4),
    "long window": scanrl.Transformer(8, 2, window=12),
    "least window": scanrl.Transformer(3, 1, window=2),
    "lstm": LSTM(4, 2),
}
PATHS = [*((name, "cpu") for name in LAYERS), ("mingru", "accelerator")]


def case(layer, length, lead=(4,), seed=0):
    """Random weights, and a sequence. The first episode in it never ends."""
    rng = np.random.default_rng(seed)
    x, next_x = rng.normal(size=(2, length, *lead, 3)).astype("f")
    done = rng.random((length, lead[0])) < np.linspace(0, 0.5, lead[0])
    memory = np.zeros((*lead, layer.size), "f")
    shapes = jax.eval_shape(layer.init, KEY, memory, x, done)
    params = jax.tree.map(lambda w: 0.4 * rng.normal(size=w.shape).astype("f"), shapes)
    return params, memory, x, done, next_x


def unrolling(layer):
    return jax.jit(lambda params, *given: layer.apply(params, *given, method="unroll"))


def assert_close(ours, theirs):
    for got, wanted in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize(("name", "either_path"), PATHS, indirect=["either_path"])
def test_whole_rollouts_equal_acting_step_by_step_and_episodes_stay_apart(name, either_path):
    layer, length = LAYERS[name], 7
    params, memory, x, done, next_x = case(layer, 3 * length)
    unroll, going = unrolling(layer), np.zeros_like(done[:1])
    carried = memory
    for start in range(0, len(x), length):
        steps = slice(start, start + length)
        outs, carried, next_outs = unroll(params, carried, x[steps], done[steps], next_x[steps])
        for t in range(start, start + length):
            out, memory, _ = unroll(params, memory, x[t][None], going)
            next_out = unroll(params, memory, next_x[t][None], going)[0]
            assert_close((outs[t - start], next_outs[t - start]), (out[0], next_out[0]))
            memory = np.where(done[t][:, None], 0, memory)
        assert_close(carried, memory)

    x, done, next_x = x[:length], np.zeros_like(done[:length]), next_x[:length]
    done[2, :3] = done[-1, 3] = True
    clean = unroll(params, carried, x, done, next_x)
    for poison in (np.nan, np.inf, -1e30, 5.0):
        spoilt = x.copy()
        spoilt[:3] = poison
        outs, last, next_outs = unroll(params, carried + poison, spoilt, done, next_x)
        np.testing.assert_array_equal(outs[3:, :3], clean[0][3:, :3])
        np.testing.assert_array_equal(next_outs[3:, :3], clean[2][3:, :3])
        np.testing.assert_array_equal(last, clean[1])
        assert not np.allclose(outs[3, 3], clean[0][3, 3])  # whose episode goes on
        assert not np.isnan(poison) or np.isnan(outs[3, 3]).all()
    assert not last[3].any()


def by_episodes(function, x, done):
    """`function` of each episode [T, F] on its own."""
    columns = []
    for steps, ends in zip(jnp.unstack(x, axis=1), done.T, strict=True):
        episodes = jnp.split(steps, np.flatnonzero(ends[:-1]) + 1)
        columns.append(jnp.concatenate([function(episode) for episode in episodes]))
    return jnp.stack(columns, axis=1)


def dense(weights, x):
    return x @ weights["kernel"] + weights["bias"]


def flaxs_gru(weights, x):
    return nn.RNN(nn.GRUCell(4)).apply({"params": {"cell": weights}}, x[None])[0]


def papers_mingru(weights, x):
    """h_t = (1 - z_t) h_{t-1} + z_t h̃_t, with z_t = σ(Linear(x_t)) and h̃_t = Linear(x_t)."""
    gates, memories = nn.sigmoid(dense(weights["gate"], x)), [0.0]
    for z, candidate in zip(gates, dense(weights["candidate"], x), strict=True):
        memories.append((1 - z) * memories[-1] + z * candidate)
    return jnp.stack(memories[1:])


def flaxs_block(weights, x, window=4):
    norm = nn.RMSNorm(use_scale=False).bind({})
    x = dense(weights["embed"], x) if "embed" in weights else x
    parts = [norm(x) @ weights[name]["kernel"] for name in ("query", "key", "value")]
    lag = np.arange(len(x))[:, None] - np.arange(len(x))
    values = nn.dot_product_attention(
        *(part.reshape(len(x), 4, -1) for part in parts),
        bias=10 * weights["lags"][:, lag.clip(0, window - 1)],
        mask=(lag >= 0) & (lag < window),
    )
    x = x + dense(weights["mix"], values.reshape(len(x), -1))
    return x + dense(weights["narrow"], nn.relu(dense(weights["widen"], norm(x))))


@pytest.mark.parametrize(
    ("name", "judge", "either_path"),
    [
        ("gru", flaxs_gru, "cpu"),
        ("mingru", papers_mingru, "cpu"),
        ("mingru", papers_mingru, "accelerator"),
        ("short window", flaxs_block, "cpu"),
    ],
    indirect=["either_path"],
)
def test_two_layers_have_the_values_and_gradients_of_a_reference(name, judge, either_path):
    layer = LAYERS[name]
    params, memory, x, _, _ = case(layer, 11, lead=(1,))
    done = np.arange(11)[:, None] == 5

    def reference(params, x):
        first = dict(params["params"])
        second = first.pop("layer_1")

        def both(x):
            x = judge(first, x)
            return judge(second, x) + (0 if judge is flaxs_block else x)

        return by_episodes(both, x, done)

    def results(function):
        def total(*inputs):
            out = function(*inputs)
            return jnp.sin(out).sum(), out

        return jax.jit(jax.grad(total, (0, 1), has_aux=True))(params, x)

    with jax.default_matmul_precision("highest"):
        assert_close(results(lambda p, x: layer.apply(p, memory, x, done)), results(reference))


def test_a_transformer_sees_as_far_back_as_its_reach_and_no_further():
    layer = LAYERS["short window"]
    params, memory, x, done, _ = case(layer, 9, lead=(1,))
    params["params"]["lags"] *= 0
    slopes = jax.jit(jax.grad(lambda x: layer.apply(params, memory, x, done)[-1].sum()))(x)
    assert layer.reach == 6
    assert np.any(slopes, axis=(1, 2)).tolist() == [False] * 2 + [True] * 7


def test_a_transformers_arrays_grow_with_steps_times_window():
    """Neither with the square of the steps, nor with a whole memory for each step."""
    layer, length = scanrl.Transformer(64, window=33), 4096
    params, *given = case(layer, length, lead=(1,))
    traced = jax.make_jaxpr(lambda: layer.apply(params, *given, method="unroll"))()
    largest = max(x.aval.size for eqn in traced.eqns for x in eqn.outvars)
    assert largest <= length * layer.heads * 2 * layer.window < length * layer.size / 4


def test_each_agent_of_a_team_has_its_own_memory():
    layer = LAYERS["mingru"]
    params, memory, x, done, next_x = case(layer, 5, lead=(4, 2))
    unroll = unrolling(layer)
    outs, last, next_outs = unroll(params, memory, x, done, next_x)
    alone = unroll(params, memory[:, 1], x[:, :, 1], done, next_x[:, :, 1])
    assert_close((outs[:, :, 1], last[:, 1], next_outs[:, :, 1]), alone)


@pytest.mark.parametrize(
    ("memory", "x", "done", "message"),
    [
        ((3, 8), (3, 5), (3,), "Give .T, N, F."),
        ((3, 7), (2, 3, 5), (2, 3), r"memory has shape \(3, 7\).*give \(3, 8\)"),
        ((3, 8), (2, 3, 5), (2, 1), r"done has shape \(2, 1\).*give \(2, 3\)"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(memory, x, done, message):
    with pytest.raises(scanrl.InputError, match=message):
        scanrl.GRU(8).init(jax.random.key(0), *map(jnp.zeros, (memory, x, done)))


def test_a_window_of_one_step_is_refused():
    with pytest.raises(scanrl.InputError, match=r"window is 1\. Give 2 or more"):
        scanrl.Transformer(8, window=1)
