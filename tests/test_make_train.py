"""`scanrl.make_train`: the same run as the command's, as a function that JAX can transform."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from runs import QUIET, ROOT, TINY, assert_close, edited, own, rows, slow
from suite_runs import chosen

import scanrl
from scanrl._speed import loops

KEY = jax.random.key(3)
# Evaluations every 4 epochs and rows every 3, so that logging points are uneven.
UNEVEN = ["train.max_epochs=150", "train.max_rollout_steps=4", "policy.update_epochs=1"]
FILES = TINY | {"ppo_rnn": (TINY["ppo"][0], [*TINY["ppo"][1], "policy.type=ppo_rnn"])}

JOB = """
import gymnasium, jax.numpy as jnp, scanrl

class Job(scanrl.Task):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.params = {"pay": 2.0, "unread": 1.0, "count": 3}
        self.bonus = 2 * self.params["pay"]

    def reset(self, key):
        return 0, jnp.zeros(1)

    def step(self, state, action, key):
        return 0, jnp.zeros(1), self.params["pay"] + self.bonus, False
"""


@functools.cache
def tiny(name, *overrides):
    config, small = FILES[name]
    return scanrl.make_train(config, [*small, *overrides])


def by_command(folder, config, *words, **more):
    place = [f"log.log_dir={folder}", "log.name=run", "seed=3"]
    return scanrl.train(config, [*words, *QUIET, *place], **more)


def assert_follows(run, agent, metrics):
    logged = rows(run)
    assert metrics.keys() == {name for row in logged for name in row} - {"member", "time"}
    for name, column in metrics.items():
        wanted = np.array([row.get(name) for row in logged], float)
        np.testing.assert_allclose(column, wanted, rtol=2e-3, atol=1e-4, err_msg=name)
    assert_close(jax.tree.leaves(agent), jax.tree.leaves(scanrl.load_policy(run).agent))


def test_every_file_is_tried():
    shipped = {path.stem for path in (ROOT / "algos").glob("[a-z]*.py")}
    assert shipped == {*FILES, "offline", "pbt"}


@pytest.mark.parametrize("name", ["ppo", *slow(*sorted(FILES.keys() - {"ppo"}))])
def test_a_key_follows_the_commands_seed(name, tmp_path):
    config, small = FILES[name]
    assert_follows(by_command(tmp_path, config, *small), *tiny(name)(KEY))


@pytest.mark.slow
@pytest.mark.parametrize("config", ["offline/cartpole", "dqn/cartpole"])
def test_it_learns_from_logged_data_as_the_command_does(config, tmp_path):
    draw = np.random.default_rng(0)
    seen = draw.uniform(-0.1, 0.1, (41, 4))
    ends = {"terminated": np.arange(40) % 10 == 9, "truncated": np.zeros(40, bool)}
    steps = {"action": draw.integers(0, 2, 40), "reward": np.ones(40)}
    np.savez(tmp_path / "data.npz", obs=seen[:-1], next_obs=seen[1:], **steps, **ends)
    words = [*TINY["ppo"][1], f"train.dataset={tmp_path / 'data.npz'}"]
    if config.startswith("dqn"):
        words += ["policy.learning_starts=0", "policy.updates_per_epoch=1"]
    else:
        words.remove("env.num_envs=4")
    assert_follows(by_command(tmp_path, config, *words), *scanrl.make_train(config, words)(KEY))


def test_options_schedules_and_held_out_tasks_follow_the_command(tmp_path):
    """One held-out task inherits the parameter, and the other has its own."""
    config, small = TINY["ppo"]
    words = [
        *small,
        *UNEVEN,
        "train.schedule={until: [400, 2400], options: {entropy_coeff: [0.1, 0.0]}}",
        "eval_env=[{name: a, init_params: {length: 1.0}}, {name: b, init_params: {gravity: 9.8}}]",
    ]
    run = by_command(tmp_path, config, *words, "train.lr=0.01", "env.init_params.gravity=40.0")
    options = {"lr": 0.01, "env.init_params.gravity": 40.0}
    agent, metrics = jax.jit(scanrl.make_train(config, words))(KEY, options)
    assert_follows(run, agent, metrics)
    assert metrics["epoch"][:5].tolist() == [3, 4, 6, 8, 9] and 25 in metrics["epoch"]


@pytest.mark.slow
def test_it_starts_from_another_run_as_the_command_does(tmp_path):
    config, small = TINY["ppo"]
    words = [*small, f"train.init_from={by_command(tmp_path / 'first', config, *small)}"]
    assert_follows(by_command(tmp_path, config, *words), *scanrl.make_train(config, words)(KEY))


def test_seeds_rates_and_a_parameter_in_one_call(either_path, tmp_path, monkeypatch):
    """Each step pays the parameter, for 7 steps."""
    monkeypatch.chdir(tmp_path)
    config, small = TINY["ppo"]
    train = scanrl.make_train(config, [*small, *own("Clock"), "env.max_episode_steps=7"])

    def one(key, lr, pay):
        options = {"train.lr": lr, "env": {"init_params": {"pay": pay}}}
        agent, metrics = train(key, options)
        return agent, metrics, train.evaluate(agent, key, 2, options)

    grid = jax.vmap(jax.vmap(jax.vmap(one, (0, None, None)), (None, 0, None)), (None, None, 0))
    rates, pays = jnp.array([0.0, 0.01, 0.1]), jnp.array([1.0, 3.0])
    agents, metrics, returns = jax.jit(grid)(jax.random.split(KEY, 3), rates, pays)
    wanted = np.broadcast_to(7 * pays[:, None, None], (2, 3, 3))
    for found in (
        metrics["eval_return"][..., -1],
        metrics["episode_return"][..., -1],
        returns.T[1].T,
    ):
        np.testing.assert_allclose(found, wanted)
    np.testing.assert_allclose(metrics["lr"][1, :, 2, 0], rates)
    weights = agents.params["head"]["kernel"].reshape(2, 3, 3, -1)
    assert (weights[0, 0] == weights[1, 0]).all() and (weights[0, 0] != weights[0, 1]).any()
    assert len(np.unique(weights[0, 0], axis=0)) == 3 and not os.listdir(tmp_path)


def test_a_parameter_of_ones_own_task_reaches_what_its_constructor_derives(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    config, small = TINY["ppo"]
    task = ["env.backend=custom", f"env.task={tmp_path / 'job.py'}:Job", "env.max_episode_steps=5"]
    train = scanrl.make_train(config, [*small, *task])

    def returns(pay):
        agent, metrics = train(KEY, options := {"env.init_params.pay": pay})
        return metrics["eval_return"][-1], train.evaluate(agent, KEY, 1, options)[0]

    for found in jax.jit(jax.vmap(returns))(jnp.array([1.0, -4.0, jnp.nan])):
        np.testing.assert_allclose(found, [15, -60, np.nan])
    for name, cause in (("unread", "change nothing"), ("count", "only floats")):
        with pytest.raises(scanrl.InputError, match=cause):
            train(KEY, {f"env.init_params.{name}": 1})


@pytest.mark.slow
def test_a_simulators_parameter_follows_the_command(tmp_path):
    config, small = TINY["ppo"]
    ball = ROOT / "tests" / "envs" / "playground_tasks.py"
    words = [*small, *chosen("playground", f"{ball}:Ball"), "env.max_episode_steps=6"]
    run = by_command(tmp_path, config, *words, "env.init_params={opt.gravity: [0, 0, -3]}")
    options = {"env.init_params.opt.gravity": [0, 0, -3]}
    assert_follows(run, *jax.jit(scanrl.make_train(config, words))(KEY, options))


def on_devices(train, axis, keys, spec):
    def each(keys):
        return jax.tree.map(lambda x: x[None], train(keys[0]))

    mesh = Mesh(jax.devices()[:2], (axis,))
    specs = {"in_specs": spec, "out_specs": jax.P(axis)}
    return jax.jit(jax.shard_map(each, mesh=mesh, check_vma=False, **specs))(keys)


@pytest.mark.parametrize("axis", ["lane", *slow("seeds")])
def test_any_other_axis_than_data_holds_independent_members(axis):
    keys = jnp.stack([jax.random.key(0), KEY])
    both = on_devices(tiny("ppo"), axis, keys, jax.P(axis))
    assert_close(jax.tree.map(lambda x: x[1], both), tiny("ppo")(KEY))


def test_the_axis_data_splits_a_member_as_the_command_does(tmp_path):
    config, small = TINY["ppo"]
    run = by_command(tmp_path, config, *small, "cluster.train_worker_num=2")
    both = on_devices(tiny("ppo"), "data", KEY[None], jax.P())
    for device in (0, 1):
        assert_follows(run, *jax.tree.map(lambda x, device=device: x[device], both))


def test_a_shard_map_that_checks_its_axes_is_told_the_fix():
    mesh = Mesh(jax.devices()[:2], ("seeds",))
    mapped = jax.shard_map(
        jax.vmap(tiny("ppo")), mesh=mesh, out_specs=jax.P("seeds"), in_specs=jax.P("seeds")
    )
    with pytest.raises(scanrl.InputError, match="check_vma=False"):
        mapped(jax.random.split(KEY, 2))


@pytest.mark.parametrize("most_forwards", [8, *slow(0)])
def test_the_gradient_of_a_return_by_the_pay_is_the_episodes_length(most_forwards, monkeypatch):
    monkeypatch.setattr(loops, "_FEW", most_forwards)
    config, small = TINY["ppo"]
    train = scanrl.make_train(config, [*small, *own("Clock"), "env.max_episode_steps=7"])

    def returns(pay):
        agent, metrics = train(KEY, {"env.init_params.pay": pay})
        fresh = train.evaluate(agent, KEY, 2, {"env.init_params.pay": pay}).mean()
        return metrics["episode_return"][-1] + 10 * metrics["eval_return"][-1] + 100 * fresh

    assert jax.jit(jax.value_and_grad(returns))(2.0) == pytest.approx((111 * 14, 111 * 7))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "most_forwards"), [*((name, 8) for name in sorted(FILES)), ("ppo", 0), ("dqn", 0)]
)
def test_a_meta_gradient_agrees_with_differences(name, most_forwards, monkeypatch):
    """Of the last weights by the learning rate, along the direction in which differences point."""
    monkeypatch.setattr(loops, "_FEW", most_forwards)
    train = tiny(name, "train.max_epochs=4")

    def weights(lr):
        named = jax.tree.leaves_with_path(train(KEY, {"lr": lr})[0])
        kernels = [x for path, x in named if "kernel" in str(path) and "opt" not in str(path)]
        return jnp.concatenate([x.ravel() for x in kernels])

    slopes = (weights(3e-5) - weights(1e-5)) / 2e-5
    value, gradient = jax.jit(jax.value_and_grad(lambda lr: weights(lr) @ slopes))(2e-5)
    np.testing.assert_allclose(value, weights(2e-5) @ slopes, rtol=1e-3)
    assert slopes @ slopes > 1
    np.testing.assert_allclose(gradient, slopes @ slopes, rtol=0.02)


def test_a_policy_acts_and_values_as_the_loaded_one_does(tmp_path):
    config, small = TINY["ppo"]
    ours = tiny("ppo").policy(tiny("ppo")(jax.random.PRNGKey(3))[0])
    loaded = scanrl.load_policy(by_command(tmp_path, config, *small))
    obs = np.random.default_rng(0).normal(size=(20, 4))
    assert isinstance(ours, scanrl.Policy) and (ours(obs) == loaded(obs)).all()
    assert_close(ours.value(obs), loaded.value(obs))


@pytest.mark.parametrize(
    ("config", "words", "cause"),
    [
        ("pbt/ppo_cartpole", [], "PBT"),
        ("ppo/cartpole", ["env=gymnasium/cartpole"], "Python steps"),
        ("ppo/cartpole", ["policy.rollout_mode=async"], "async"),
        ("ppo/cartpole", ["num_seeds=2"], "several seeds"),
        ("ppo/cartpole", ["sweep.lr=[0.1,0.2]"], "sweep"),
        ("ppo/cartpole", ["sweep.policy.update_epochs=[1,2]"], "sweep"),
    ],
)
def test_what_a_function_cannot_do_is_refused(config, words, cause):
    with pytest.raises(scanrl.InputError, match=cause):
        scanrl.make_train(config, words)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gama": 0.9}, "Did you mean 'gamma'"),
        ({"update_epochs": 2}, "not a tunable option"),
        ({"seed": 2}, "not a tunable option"),
        ({"env.num_envs": 2}, "not a tunable option"),
        ({"gamma": 1.5}, "≤ 1"),
        ({"lr": float("nan")}, "finite"),
        ({"lr": [0.1, 0.2]}, "jax.vmap"),
        ({"lr": "fast"}, "Give a number"),
        ({"lr": 0.1, "train.lr": 0.1}, "twice"),
        ({"final_epsilon": 0.1}, "no effect"),
        ({"env.init_params.gravty": 1.0}, "Did you mean 'gravity'"),
        ({"env.init_params.gravity": [1.0, 2.0]}, "jax.vmap"),
        ({"env.init_params.gravity": float("nan")}, "finite"),
        ([0.1], "Give a dict"),
    ],
)
def test_other_options_are_refused(options, cause):
    with pytest.raises(scanrl.InputError, match=cause):
        tiny("ppo")(KEY, options)


def test_a_parameter_that_an_option_cannot_stand_for_is_refused():
    with pytest.raises(scanrl.InputError, match="max_torque changes the task's spaces"):
        tiny("sac")(KEY, {"env.init_params.max_torque": 1.0})
    drawn = tiny("ppo", "env.randomize.gravity={low: 5, high: 15}")
    with pytest.raises(scanrl.InputError, match=r"env\.randomize\.gravity sets it too"):
        drawn(KEY, {"env.init_params.gravity": 1.0})


def test_several_keys_or_agents_at_once_are_refused():
    with pytest.raises(scanrl.InputError, match=r"jax\.vmap"):
        tiny("ppo")(jax.random.split(KEY, 2))
    agents = jax.tree.map(lambda x: x[None], tiny("ppo")(KEY)[0])
    with pytest.raises(scanrl.InputError, match="Take one"):
        tiny("ppo").policy(agents)


def test_a_policy_takes_no_parameter_of_the_task():
    agent, _ = tiny("ppo")(KEY)
    with pytest.raises(scanrl.InputError, match="gravity has no effect on a policy"):
        tiny("ppo").policy(agent, {"lr": 1e-3, "env.init_params.gravity": 5.0})


def test_a_state_with_a_function_in_it_is_refused_by_that_leafs_name(tmp_path):
    with_function = """
first_init = init
def init(*args):
    agent, worker = first_init(*args)
    return State(agent._replace(params={"activation": jax.nn.relu}), worker)

if __name__"""
    file = edited(tmp_path, "ppo", ("\nif __name__", with_function))
    config, small = TINY["ppo"]
    for attempt in (
        lambda: scanrl.make_train(config, small, algorithm=file)(KEY),
        lambda: by_command(tmp_path, config, *small, algorithm=file),
    ):
        with pytest.raises(scanrl.InputError, match=r"state\.agent\.params\['activation'\] is a"):
            attempt()


def test_an_array_option_is_given_stored_and_traced(tmp_path):
    declared = (
        'class Config(BaseConfig):\n    weights: jax.Array = option([[1, 0]], "Of a loss.")\n'
    )
    logged = """
first_train = train
def train(cfg, *args):
    state, metrics = first_train(cfg, *args)
    return state, metrics | {"mixed": cfg.policy.weights[0] @ jnp.array([1.0, 10.0])}

if __name__"""
    swaps = ("class Config(BaseConfig):\n", declared), ("\nif __name__", logged)
    file, (config, small) = edited(tmp_path, "ppo", *swaps), TINY["ppo"]
    words = [*small, "policy.weights=[[2, 0.5]]"]
    run = by_command(tmp_path, config, *words, algorithm=file)
    longer = by_command(
        tmp_path, config, *words, "train.max_epochs=16", algorithm=file, resume=True
    )
    assert rows(longer)[-1]["mixed"] == 7 and scanrl.load_policy(run, checkpoint="best")(
        [0.0] * 4
    ) in (0, 1)
    train = scanrl.make_train(config, small, algorithm=file)
    mixed = jax.vmap(lambda x: train(KEY, {"weights": x})[1]["mixed"][-1])(jnp.eye(2)[:, None])
    assert mixed.tolist() == [1, 10]
    with pytest.raises(scanrl.InputError, match=r"weights has shape \[2\]"):
        train(KEY, {"weights": jnp.ones(2)})
    with pytest.raises(scanrl.InputError, match="rows of equal length"):
        scanrl.make_train(config, [*small, "policy.weights=[[1],[1,2]]"], algorithm=file)


def test_a_new_budget_brings_its_epochs_and_a_new_rollout_its_sizes():
    cfg, _ = scanrl.build(*TINY["ppo"])  # 12 epochs of 4 × 8 steps

    def sizes(**changes):
        new = cfg.replace(train=cfg.train.replace(**changes))
        return new.epochs, new.train.total_timesteps, new.steps_per_epoch, new.buffer.capacity

    assert sizes(total_timesteps=1000) == (31, 992, 32, 32)
    assert sizes(max_epochs=100) == (100, 3200, 32, 32)
    assert sizes(max_epochs=100, total_timesteps=64) == (2, 64, 32, 32)
    assert sizes(max_rollout_steps=16) == (6, 384, 64, 64)
    assert sizes(lr=0.5) == (12, 384, 32, 32)
    with pytest.raises(scanrl.InputError, match="at least one epoch"):
        sizes(total_timesteps=31)
