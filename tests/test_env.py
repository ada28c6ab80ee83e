"""The interface that algorithms see, on tasks whose every step is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from runs import ROOT, own

import scanrl

pytestmark = pytest.mark.any_device
TASKS = ROOT / "tests" / "tasks.py"


def build(name, *overrides, **params):
    return scanrl.build("ppo/cartpole", [*own(name, **params), *overrides])[1]


def play(env, steps, action=None, seed=0):
    action = jnp.zeros(env.num_envs, jnp.int32) if action is None else jnp.array(action)

    def run(key):
        first_key, *_ = keys = jax.random.split(key, steps + 1)
        return jax.lax.scan(lambda s, k: env.step(s, action, k), env.reset(first_key), keys[1:])

    return jax.jit(run)(jax.random.key(seed))


@pytest.mark.parametrize("name", ["Clock", "Folded"])
@pytest.mark.parametrize("limit", [3, 5, 8])
def test_the_time_limit_truncates_and_keeps_the_last_observation(name, limit):
    _, steps = play(build(name, f"env.max_episode_steps={limit}"), limit + 1)
    assert steps.truncated[:, 0].tolist() == [False] * (limit - 1) + [True, False]
    assert not steps.terminated.any()
    assert steps.next_obs[limit - 1, 0, 0] == limit
    assert steps.obs[limit, 0, 0] == 0


@pytest.mark.parametrize("name", ["Clock", "Folded"])
def test_a_real_end_on_the_last_step_terminates(name):
    _, steps = play(build(name, ends_at=5), 5)
    assert steps.terminated[4].all() and not steps.truncated.any()


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("length", [1, 3])
def test_no_two_episodes_share_a_start(length, backend, monkeypatch):
    env = build("Clock", ends_at=length)
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    starts = play(env, 10 * length)[1].obs[::length, :, 1]
    assert len(np.unique(starts)) == starts.size == 40


def test_a_logged_return_counts_every_step_once():
    env = build("Clock")
    state, metrics = env.episode_metrics(play(env, 12)[0])
    assert metrics["episode_return"].value == metrics["episode_length"].value == 5
    assert metrics["episode_return"].weight == 8
    assert env.episode_metrics(state)[1]["episode_return"].weight == 0


def test_actions_are_scaled_and_clipped_to_lopsided_bounds():
    actions = [[-1.0, -1.0], [1.0, 1.0], [0.5, 0.0], [9.0, -9.0]]
    _, steps = play(build("Lopsided"), 1, actions)
    assert steps.next_obs[0].tolist() == [[2, -1], [6, 0], [5, -0.5], [6, -1]]
    assert steps.action[0].tolist() == actions


def test_kwargs_and_params_reach_the_task():
    assert play(build("Clock", "env.env_kwargs.bonus=2", pay=5), 1)[1].reward[0, 0] == 7


def test_a_state_that_starts_as_an_integer_keeps_its_fractions():
    assert play(build("Drifting"), 3)[1].next_obs[:, 0, 1].tolist() == [0.5, 1.0, 1.5]


def test_a_nan_ends_the_episode_is_counted_and_goes_no_further():
    env = build("Exploding")
    state, steps = play(env, 6)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(steps))
    assert steps.truncated[:, 0].tolist() == [False, False, True] * 2
    assert env.episode_metrics(state)[1]["nan_episodes"].value == 8


def test_both_masks_belong_to_their_own_observation():
    _, steps = play(build("Masked"), 6)
    assert steps.mask[4, 0].tolist() == [True, False, True]
    assert steps.next_mask[4, 0].tolist() == [True, True, False]  # at the cut
    assert steps.mask[5, 0].tolist() == [False, True, True]  # of the new episode


def test_a_mix_steps_each_task_with_its_own_settings():
    entry = f"backend: gymnax, task: '{TASKS}:Clock'"
    mix = (
        f"env=[{{{entry}, name: a, num_envs: 1}}, "
        f"{{{entry}, name: b, num_envs: 3, max_episode_steps: 2, init_params: {{pay: 10}}}}]"
    )
    env = scanrl.build("ppo/cartpole", [mix])[1]
    state, steps = play(env, 5)
    assert steps.reward[0].tolist() == [1, 10, 10, 10]
    metrics = env.episode_metrics(state)[1]
    assert (metrics["episode_return/a"].value, metrics["episode_return/b"].value) == (5, 20)


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        ("ppo/cartpole", own("Unbounded"), "unbounded"),
        ("ppo/cartpole", own("Clok"), "Did you mean 'Clock'"),
        ("ppo/cartpole", own("Params"), "not a subclass of gymnax's Environment"),
        ("ppo/cartpole", ["env.init_params.gravty=1"], "Did you mean 'gravity'"),
        ("ppo/cartpole", ["env.init_params.gravity=low"], "like 9.8"),
        ("ppo/cartpole", ["env.init_params.max_steps_in_episode=0"], "1 or more"),
        ("sac/pendulum", ["sweep={entropy_coeff: [1, 0]}"], "must start above 0"),
        ("ppo/cartpole", [*own("Clock"), "env.env_kwargs.bonsu=1"], "Did you mean 'bonus'"),
        ("ppo/cartpole", ["policy.model_cfg.encoder=cnn"], "cnn"),
        ("ppo/pendulum", ["policy.exploration_config.type=EpsilonSoft"], "discrete"),
        ("dqn/cartpole", ["env=gymnax/pendulum"], "(?i)continuous.*sac"),
        ("sac/pendulum", ["env=gymnax/cartpole"], "(?i)discrete.*dqn"),
        (
            "ppo/cartpole",
            ["env=[{backend: gymnax, task: CartPole-v1}, {backend: gymnax, task: Acrobot-v1}]"],
            "spaces differ in observation",
        ),
    ],
)
def test_a_task_that_cannot_be_used_is_refused_with_the_reason(config, overrides, message):
    with pytest.raises(scanrl.InputError, match=message):
        scanrl.build(config, overrides)
