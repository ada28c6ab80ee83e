"""`env.randomize` and `env.action_repeat`."""

import numpy as np
import pytest
import runs
from hypothesis import given, settings
from hypothesis import strategies as st
from playing import build, play

import scanrl

PAY = {"pay": {"low": 2, "high": 3}}


@pytest.mark.parametrize("name", ["Meter", "Gymnax"])
def test_each_episode_of_each_environment_draws_its_own(name, either_path):
    steps = play(build(name, randomize=PAY), 100)[0]
    pay = np.asarray(steps.reward).reshape(20, 5, 4)
    assert (pay == pay[:, :1]).all() and (steps.obs[..., 1] == steps.reward).all()
    assert len(np.unique(pay)) == 80
    assert 2 <= pay.min() < 2.1 and 2.9 < pay.max() <= 3
    assert steps.truncated[4::5].all() and not steps.terminated.any()


def test_an_array_has_a_range_for_each_element():
    env = build("Meter", randomize={"push": {"low": [0, 10], "high": [0, 11]}})
    assert (abs(play(env, 1)[0].reward - 11.5) <= 0.5).all()


def test_cartpoles_derived_parameters_follow_the_drawn_ones():
    def seen(*words):
        env = scanrl.build(runs.PPO, ["env.num_envs=64", *words])[1]
        return float(play(env, 1)[0].next_obs[0, :, 1].mean())

    drawn = seen("env.randomize.masscart={low: 9.9, high: 9.9}")
    assert drawn == pytest.approx(seen("env.init_params.total_mass=10"), abs=0.015)
    assert drawn == pytest.approx(-0.02, abs=0.015)  # force / mass * dt, where it was -0.2


@pytest.mark.parametrize(
    ("name", "key", "low", "message"),
    [
        ("Meter", "py", 0, "randomize.py: .* Did you mean 'pay'"),
        ("Meter", "ends_at", 0, "it is 100, and only floats"),
        ("Meter", "pay", 2, "env.randomize.pay: low 2.0 is above high 1.0"),
        ("Meter", "idle", 0, "neither reset nor step reads it"),
        ("Meter", "push", 0, r"has shape \(2,\). Give low and high like \[0.0, 0.0\]"),
        ("Fixed", "pay", 0, "no parameters. Give it params = {'pay'"),
        ("Branching", "pay", 0, "needs pay as a fixed Python number"),
        ("Gymnax", "size", 0, "no such parameter that can be drawn"),
        ("Gymnax", "max_steps_in_episode", 0, "no such parameter that can be drawn"),
    ],
)
def test_what_cannot_be_drawn_is_refused(name, key, low, message):
    with pytest.raises(scanrl.InputError, match=message):
        build(name, randomize={key: {"low": low, "high": 1}})


def test_a_dotted_name_can_be_given_on_the_command_line():
    words = ["env.randomize={opt.timestep: {low: 1, high: 2}}", "env.randomize.opt.timestep.high=3"]
    drawn = runs.printed_config(runs.PPO, *words)["env"]["randomize"]
    assert drawn == {"opt.timestep": {"low": 1, "high": 3}}


@pytest.mark.slow
def test_brax_falls_as_its_drawn_gravity_says_and_gives_its_metrics():
    words = [
        "env={backend: brax, task: hopper, num_envs: 8, env_kwargs: {backend: positional}}",
        "env.randomize.gravity={low: [0, 0, -100], high: [0, 0, -50]}",
        "env.init_params.opt.timestep=0.001",
        "env.info.reward_healthy=sum",
    ]
    steps, info, _ = play(scanrl.build(runs.PPO, words)[1], 1, [0.0] * 3)
    gravity = (steps.next_obs - steps.obs)[0, :, 6] / 0.004  # the torso's speed, after 4 frames
    assert (abs(gravity + 75) < 30).all() and np.ptp(gravity) > 15
    assert (info["reward_healthy"] == 1).all()


@settings(max_examples=6)
@given(st.integers(2, 5), st.integers(1, 9), st.integers(1, 12))
def test_a_repeat_keeps_an_episodes_steps_and_rewards(repeat, limit, end):
    env = build(
        "Meter", action_repeat=repeat, max_episode_steps=limit, init_params={"ends_at": end}
    )
    length = min(limit, end)
    rewards = [min(repeat, length - time) for time in range(0, length, repeat)]
    steps, _, metrics = play(env, 2 * len(rewards))
    assert steps.reward[:, 0].tolist() == rewards * 2
    assert steps.next_obs[-1, 0, 0] == metrics["episode_return"] == length
    assert metrics["episode_length"] == len(rewards)
    assert (steps.terminated[-1, 0], steps.truncated[-1, 0]) == (end <= limit, end > limit)


def test_a_repeat_joins_drawn_parameters_and_a_folded_limit(either_path):
    steps = play(build("Gymnax", action_repeat=2, randomize=PAY), 3)[0]
    assert np.allclose(steps.reward / steps.obs[..., 1], [[2], [2], [1]])
    assert steps.truncated[2].all() and not steps.terminated.any()


def test_each_inner_step_has_its_own_key():
    info = play(build("Noisy", action_repeat=5, info={"most": "max", "last": "last"}), 3)[1]
    assert (info["most"] > info["last"]).any()


def test_a_repeat_stops_before_its_action_is_illegal():
    steps = play(build("Closing", action_repeat=3), 1)[0]
    assert steps.reward[0, 0] == 1 and steps.next_mask[0, 0].tolist() == [False, True]
    assert play(build("Closing", action_repeat=3), 2, 1)[0].reward[:, 0].tolist() == [3, 2]


def test_a_nan_inside_a_repeat_cuts_the_episode():
    steps, _, metrics = play(build("Meter", action_repeat=3, init_params={"breaks_at": 2}), 1)
    assert steps.truncated.all() and metrics["nan_episodes"] == 4


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("env.num_workers=2", "env.num_workers: gymnax .* Use env.num_envs"),
        ("env.wrappers=[a:B]", "env.wrappers: gymnax takes no wrappers"),
    ],
)
def test_keys_that_a_suite_lacks_are_refused(word, message):
    with pytest.raises(scanrl.InputError, match=message):
        scanrl.build(runs.PPO, [word])
