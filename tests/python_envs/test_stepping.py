"""Gymnasium's environments, as an algorithm sees them through `Env`."""

import contextlib

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from python_runs import FILE, KEY, built, gym, played
from runs import same

import scanrl


def test_a_cut_keeps_its_last_observation_and_each_episode_starts_afresh(either_path):
    env = built(*gym("Clock", 3))
    state, steps = played(env, 9)
    assert steps.obs.dtype == jnp.float32
    assert steps.obs[:, 0, 0].tolist() == [0, 1, 2] * 3
    assert steps.next_obs[:, 0, 0].tolist() == [1, 2, 3] * 3
    assert same(steps.obs[..., 1], steps.next_obs[..., 1])
    assert len(np.unique(steps.obs[..., 1])) == 6
    assert steps.truncated[:, 0].tolist() == [False, False, True] * 3
    assert not steps.terminated.any()
    metrics = env.episode_metrics(state)[1]
    assert (metrics["episode_return"].value, metrics["episode_return"].weight) == (3, 6)


def test_a_real_end_at_the_time_limit_is_not_a_cut():
    _, steps = played(built(*gym("Clock", 3, ends_at=3)), 3)
    assert steps.terminated[2].all() and not steps.truncated.any()


@pytest.mark.parametrize(
    ("task", "action", "theirs"),
    [
        ("CartPole-v1", 1, 1),
        ("LunarLander-v3", 2, 2),
        ("Hopper-v5", [0.5, -1, 3], np.array([0.5, -1, 1], np.float32)),
        ("Pendulum-v1", [0.5], np.array([1], np.float32)),
    ],
)
def test_it_gives_what_gymnasium_itself_does(task, action, theirs, monkeypatch):
    seeds, kind = [], type(gymnasium.make(task).unwrapped)
    reset = kind.reset
    env = built("env.backend=gymnasium", f"env.task={task}", "env.num_envs=1")
    monkeypatch.setattr(
        kind, "reset", lambda x, seed, **_: seeds.append(seed) or reset(x, seed=seed)
    )
    _, steps = played(env, 210, action)
    monkeypatch.undo()
    plain, done = gymnasium.make(task), True
    assert len(seeds) > 1
    for step in range(210):
        obs = plain.reset(seed=seeds.pop(0))[0] if done else obs  # noqa: F821
        ours = jax.tree.map(lambda x: x[step, 0], jax.device_get(steps))  # noqa: B023
        assert same(ours.obs, np.float32(obs))
        obs, reward, terminated, truncated, _ = plain.step(theirs)
        assert same((ours.next_obs, ours.reward), (np.float32(obs), np.float32(reward)))
        assert (ours.terminated, ours.truncated) == (terminated, truncated and not terminated)
        done = terminated or truncated


@pytest.fixture(scope="module")
def drift():
    env = built(*gym("Drift", 4))
    return jax.jit(env.reset), jax.jit(env.step)


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 2)), min_size=1, max_size=12))
def test_a_state_is_a_value_that_can_be_stepped_any_number_of_times(drift, moves):
    reset, step = drift
    states, results = [reset(KEY)], []
    for back, action in moves:
        given = (states[-1 - back % len(states)], jnp.full(2, action), jax.random.key(back))
        results.append((given, jax.block_until_ready(step(*given))))
        states.append(results[-1][1][0])
    assert all(same(step(*given), result) for given, result in results)


def test_masks_come_from_the_method_or_the_info():
    _, steps = played(built(*gym("Ramp")), 1, 1)
    assert steps.mask[0, 0].tolist() == [False, True, True]
    assert steps.next_mask[0, 0].tolist() == [True, False, True]
    taxi = next(name for name in gymnasium.registry if name.startswith("Taxi"))
    _, steps = played(built("env.backend=gymnasium", f"env.task={taxi}"), 1)
    place = int(steps.obs[0, 0].argmax())
    assert steps.obs.shape[-1] == 500
    assert same(steps.mask[0, 0], gymnasium.make(taxi).unwrapped.action_mask(place) != 0)


def test_several_choices_keep_the_order_of_their_space():
    env = built(*gym("Dials"))
    assert (env.choices, env.num_actions) == ((2, 3, 3, 2), 10)
    _, steps = played(env, 8, [1, 1, 1, 1])
    is_low = steps.obs[..., 1] < 0.5
    assert same(steps.mask[..., 7], is_low) and not steps.mask[..., 4].any()
    assert same(steps.reward, 4.0 - is_low)


def test_a_dict_of_boxes_is_one_flat_action():
    _, steps = played(built(*gym("Boxes")), 1, [-1.0, 0.5, 9.0])
    assert steps.next_obs["z"][0, 0].tolist() == [[2, 5]] and steps.next_obs["a"][0, 0] == 0


def test_parts_of_an_observation_keep_their_dtypes(caplog):
    _, steps = played(built(*gym("Parts")), 2)
    image, (index, bits) = steps.next_obs["image"], steps.next_obs["pair"]
    assert image.dtype == jnp.uint8 and (image[1] == 202).all() and image.shape[2:] == (3, 3, 1)
    assert index[1, 0].tolist() == [False, False, True, False] and bits[0, 0].tolist() == [1, 0, 1]
    assert "text in its observation is left unread" in caplog.text


def test_a_step_that_is_not_finite_is_cut_out():
    env = built(*gym("Odd", how="nan", at=3))
    state, steps = played(env, 4)
    assert steps.next_obs[:, 0, 0].tolist() == [1, 2, 2, 1]
    assert steps.reward[:, 0].tolist() == [1, 1, 0, 1] and steps.truncated[2].all()
    assert env.episode_metrics(state)[1]["nan_episodes"].value == 2
    assert played(built(*gym("Aim")), 1, [np.nan, 0])[1].truncated.all()


def test_wrappers_apply_from_the_innermost():
    clip = "{type: gymnasium.wrappers:ClipReward, max_reward: 5}"
    limit = "{type: gymnasium.wrappers:TimeLimit, max_episode_steps: 2}"
    wrappers = f"env.wrappers=[{FILE}:Bonus, {clip}, {{type: {FILE}:Bonus, amount: 2}}, {limit}]"
    _, steps = played(built(*gym("Clock", None), wrappers), 2)
    assert (steps.reward == 7).all() and steps.truncated[1].all()


def test_a_time_limit_may_be_longer_than_the_registered_one():
    env = built("env.backend=gymnasium", "env.task=Pendulum-v1", "env.max_episode_steps=205")
    assert played(env, 205, [0.0])[1].truncated[:, 0].argmax() == 204


def test_an_action_is_repeated_to_the_end_of_the_episode():
    env = built(*gym("Clock", 7), "env.action_repeat=3", "env.info={time: mean}")
    state, steps = played(env, 3)
    assert steps.reward[:, 0].tolist() == [3, 3, 1] and steps.truncated[2].all()
    assert env.episode_metrics(state)[1]["episode_info/time"].value == pytest.approx(4)


def test_info_may_come_only_at_the_end():
    env = built(*gym("Clock", ends_at=4), "env.info={is_success: last, time: sum}")
    state, _ = played(env, 4)
    metrics = env.episode_metrics(state)[1]
    assert env.info(state)["time"].tolist() == [4, 4]
    assert [metrics[f"episode_info/{name}"].value for name in ("is_success", "time")] == [1, 10]


def test_parameters_are_set_or_drawn_for_each_episode():
    assert (played(built(*gym("Clock"), "env.init_params.pay=3"), 1)[1].reward == 3).all()
    _, steps = played(built(*gym("Clock", 2), "env.randomize={pay: {low: 5, high: 20}}"), 20)
    assert same(steps.reward[::2], steps.reward[1::2]) and len(np.unique(steps.reward)) == 20
    assert 5 <= steps.reward.min() < 9 and 16 < steps.reward.max() <= 20


def test_cartpoles_derived_parameters_follow():
    def speed(*params):
        env = built("env.backend=gymnasium", "env.task=CartPole-v1", *params)
        return played(env, 1)[1].next_obs

    heavy = speed("env.init_params.masscart=9.9")
    assert same(heavy, speed("env.init_params.total_mass=10")) and not same(heavy, speed())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (gym("Odd", how="old"), r"step \(line \d+ of gym_tasks.py\) returns 4 values"),
        (gym("Odd", how="short"), r"shape \(2,\) from reset .* but \(1,\) from step"),
        (gym("Odd", how="text", at=0), "gives 'hello' as its observation"),
        (gym("Odd", how="rewards"), r"reward of shape \(2,\)"),
        (gym("Odd", how="none"), "gives None as its reward"),
        (gym("Odd", how="mask"), "only one of reset"),
        (gym("Odd", how="long mask"), "for each of its 3 actions"),
        (gym("Clock", ends=3), "env_kwargs has no 'ends'. Did you mean 'ends_at'"),
        (gym("Bonus"), "failed to start"),
        ([*gym("Clock"), "env.info={tim: sum}"], "Did you mean 'time'"),
        ([*gym("Clock"), "env.init_params.pai=1"], "Did you mean 'pay'"),
        ([*gym("Clock"), "env.randomize={pai: {low: 0, high: 1}}"], "Did you mean 'pay'"),
        ([*gym("Clock"), "env.wrappers=[ClipReward]"], "env.wrappers.0: .* names no class"),
        ([*gym("Clock"), "env.wrappers=[gymnasium.wrappers:ClipRewrd]"], "mean 'ClipReward'"),
        ([*gym("Clock"), "env.wrappers=[gymnasium.wrappers:TimeLimit]"], "max_episode_steps"),
        ([*gym("Clock"), "env.num_workers=3"], "cannot share 2"),
        (["env.backend=gymnasium", "env.task=LunarLander-v2"], "Did you mean 'LunarLander-v3'"),
        (["env.backend=gymnasium", "env.task=CartPole-v1", "env.env_kwargs.x=1"], "has no 'x'"),
    ],
)
def test_what_would_be_misread_is_refused_before_training(overrides, message):
    with pytest.raises(scanrl.InputError, match=message):
        built(*overrides)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("short", r"shape \(1,\), after one of \(2,\)"),
        ("fraction", "which uint8 cannot hold"),
        ("rewards", r"gave \[1, 2\] as its reward"),
        ("mask", "gave an action mask, unlike at the start"),
    ],
)
def test_what_goes_wrong_later_stops_the_program(how, message):
    with pytest.raises(Exception, match=message):
        played(built(*gym("Odd", how=how, at=3, dtype="uint8")), 3)


def test_a_fraction_in_the_first_step_widens_a_declared_integer():
    _, steps = played(built(*gym("Odd", how="fraction", dtype="uint8")), 1)
    assert steps.next_obs[0, 0, 0] == 0.5


def test_atari_gives_stacks_of_grey_bytes():
    env = scanrl.build("ppo/cartpole", ["env=gymnasium/pong", "env.num_envs=1"])[1]
    _, steps = played(env, 2)
    assert steps.obs.dtype == jnp.uint8 and steps.obs.shape == (2, 1, 4, 84, 84)
    assert same(steps.next_obs[:, :, :3], steps.obs[:, :, 1:]) and steps.obs.std() > 5


@pytest.mark.parametrize("recorded", [False, True])
def test_preprocessed_atari_plays_as_gymnasium_s_own_wrappers(recorded):
    """The game's frames are left uncoloured only where no wrapper could see them."""
    names = ["RecordEpisodeStatistics"] * recorded + ["AtariPreprocessing"]
    wrappers = ", ".join(f"gymnasium.wrappers:{name}" for name in names)
    chosen = ["env=gymnasium/pong", "env.num_envs=1", f"env.wrappers=[{wrappers}]"]
    ours = scanrl.build("ppo/cartpole", chosen)[1]._tasks[0].task.create()
    theirs = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1))
    with contextlib.closing(ours), theirs:
        assert same(ours.env.reset(seed=3)[0], theirs.reset(seed=3)[0])
        for action in np.random.default_rng(0).integers(6, size=100):
            found, expected = ours.env.step(action), theirs.step(action)
            assert same(found[0], expected[0]) and found[1:] == expected[1:]
        assert ours.env.unwrapped.step(0)[0].shape == ((210, 160, 3) if recorded else (128,))
