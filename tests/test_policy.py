import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runs import ROOT, arrays, finish, own, rows, start, train

import scanrl
from scanrl._runner.policy import calls

OBS = np.random.default_rng(0).normal(50, 3, (6, 2)).astype(np.float32)


@pytest.fixture(scope="module")
def run(log_dir):
    options = ["policy.normalize_obs=true", "train.eval_interval=1"]
    options += ["train.schedule={until: [256, 384], options: {lr: [3e-2, 3.0]}}"]  # which spoils it
    return train(log_dir / "policy", "ppo", *own("Lopsided"), *options)


def test_a_moved_run_acts_alike_in_a_new_process_that_builds_no_environment(run, tmp_path):
    moved = shutil.copytree(run, tmp_path / "moved")
    (moved / "tasks.py").write_text("raise SystemExit('the environment was loaded')")
    script = (
        f"import sys, scanrl; print(scanrl.load_policy({str(moved)!r})({OBS.tolist()}).tolist());"
        "assert 'gymnax' not in sys.modules"
    )
    result = finish(start("-c", script))
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(json.loads(result.stdout), scanrl.load_policy(run)(OBS), atol=1e-5)


def test_the_policy_normalises_and_scales(run):
    stored, obs = arrays(run, "agent"), np.array([4.0, -0.5], np.float32)

    def get(name):
        return stored[f"agent.{name}"][0, 0]

    x = (obs - get("obs_moments.mean")) / np.sqrt(get("obs_moments.var"))
    layers = [
        [get(f"params.{name}.{p}") for p in ("kernel", "bias")]
        for name in ("actor.Dense_0", "head")
    ]
    mean = np.tanh(x @ layers[0][0] + layers[0][1]) @ layers[1][0] + layers[1][1]
    expected = np.clip([4, -0.5] + mean * [2, 0.5], [2, -1], [6, 0])
    np.testing.assert_allclose(scanrl.load_policy(run)(obs), expected, atol=1e-4)


def test_one_observation_or_a_batch(run):
    policy = scanrl.load_policy(run)
    assert policy(OBS).shape == (6, 2) and policy.value(OBS).shape == (6,)
    action, memory = policy.step(OBS[3].tolist())
    assert memory is None and np.allclose(action, policy(OBS)[3], atol=1e-5)
    assert policy.value(OBS[3]).shape == ()
    assert policy(OBS[:0]).shape == (0, 2) and policy.value(OBS[:0]).shape == (0,)


@pytest.mark.parametrize("obs", [[1.0, None, 2.0], [1.0, "a", 2.0], ["1", "2"], [[1.0, None]]])
def test_an_item_that_is_no_number_is_not_skipped(run, obs):
    with pytest.raises(scanrl.InputError, match="None or text"):
        scanrl.load_policy(run)(obs)


def test_a_form_that_was_seen_before_is_read_as_it_was_the_first_time(run):
    policy = scanrl.load_policy(run)
    expected = policy.value(OBS)
    for form in (np.array, np.ndarray.tolist, tuple, jnp.asarray, np.float64):
        np.testing.assert_allclose([policy.value(form(x)) for x in OBS], expected, rtol=1e-5)
    for wrong in (["1", "2"], [1.0, None], None, OBS[0, :1], {1: 0, "a": 0}):
        with pytest.raises(scanrl.InputError, match="obs "):
            policy.value(wrong)
    policy.value([1, 2])
    with pytest.raises(scanrl.InputError, match="form"):
        policy.value([10**400, 2])


def test_a_policy_can_be_transformed(run):
    policy = scanrl.load_policy(run)
    expected = policy.value(OBS)
    for mapped in (jax.jit(policy.value), jax.vmap(policy.value)):
        np.testing.assert_allclose(mapped(OBS), expected, rtol=1e-5)
    assert np.isfinite(jax.grad(lambda x: policy.value([x, 1.0]))(4.0))


def test_batches_of_many_sizes_share_a_few_programs(run):
    policy, obs = scanrl.load_policy(run), np.resize(OBS, (5000, 2))
    expected = np.resize(policy.value(OBS), len(obs))
    for count in (*range(1, 40), len(obs)):
        values = policy.value(obs[:count] if count % 2 else jnp.asarray(obs[:count]))
        assert isinstance(values, jax.Array)
        np.testing.assert_allclose(values, expected[:count], rtol=1e-5)
    assert len(policy._callers["value", True]._calls) < 15


def test_padding_keeps_each_row_with_its_mask_and_memory(monkeypatch):
    train = scanrl.make_train("ppo/cartpole", ["env.history=2", "policy.type=ppo_rnn"])
    rng = np.random.default_rng(0)
    agent = jax.tree.map(lambda x: rng.random(x.shape).astype(x.dtype) / 9, train._agent_shapes)
    policy, obs, mask = train.policy(agent), rng.normal(size=(2, 5, 4)), np.eye(2)[[0, 1, 1, 0, 1]]
    whole = policy.step(obs[1], mask, policy.step(obs[0])[1])
    policy._callers["act", True]._programs.sizes.clear()
    monkeypatch.setattr(calls, "_EXACT_SIZES", 0)
    policy = train.policy(agent)
    padded = policy.step(obs[1], mask, policy.step(obs[0])[1])
    assert padded[0].tolist() == [0, 1, 1, 0, 1]
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), whole, padded)


def test_padding_keeps_teams_whole():
    policy = scanrl.load_policy(ROOT / "tests" / "fixtures" / "format2_mpe")
    shape = policy._spaces.num_agents, *policy._spaces.observation.shape
    teams = np.random.default_rng(0).normal(size=(1000, *shape))
    expected = jax.vmap(policy.value)(teams)
    for count in (2, 4, 3, 5, 1000):
        values = policy.value(np.concatenate(teams[:count]))
        np.testing.assert_allclose(values, expected[:count].ravel(), rtol=1e-4, atol=1e-5)


def test_the_best_checkpoint_is_the_agent_at_its_highest_evaluation(run):
    best = max(reversed(rows(run)), key=lambda row: row["eval_return"])
    assert arrays(run, "best.epoch")["best.epoch"].item() == best["epoch"] < 12
    assert scanrl.load_policy(run, checkpoint="best").value(OBS[0]) != scanrl.load_policy(
        run
    ).value(OBS[0])


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_no_illegal_action_in_training_evaluation_or_a_loaded_policy(algorithm, tmp_path):
    run = train(tmp_path / "run", algorithm, *own("Masked"))
    assert {row[key] for row in rows(run) for key in row if key.endswith("return")} == {5}
    assert scanrl.load_policy(run)(OBS[:3], np.eye(3)).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda run: scanrl.load_policy(run, 1), "from 0 to 0"),
        (lambda run: scanrl.load_policy(run / "checkpoints"), "not a run directory"),
        (lambda run: scanrl.load_policy(run)(np.zeros(5)), r"shape \(5,\)"),
        (lambda run: scanrl.load_policy(run)({"x": 1}), "form"),
        (lambda run: scanrl.load_policy(run)(OBS, [1, 0]), "continuous"),
        (lambda run: scanrl.train("ppo/cartpole", "seed=1"), "list of strings"),
    ],
)
def test_mistakes_are_named(use, message, run):
    with pytest.raises(scanrl.InputError, match=message):
        use(run)
