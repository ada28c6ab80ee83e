"""Sequences from the circular buffer, against a list."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from offpolicy import KEY, copies, on_two_devices
from runs import DQN

import scanrl
from scanrl import InputError, ReplayBuffer

pytestmark = pytest.mark.any_device

BEFORE, LENGTH, DRAWS = 2, 4, 300


class Step(NamedTuple):
    obs: jax.Array
    next_obs: jax.Array
    number: jax.Array  # from 1, in the order of arrival
    terminated: jax.Array
    truncated: jax.Array


def steps(number, end, num_envs=1, width=1):
    """An `end` of 1 is a termination, and of 2 a truncation."""
    number, end = jnp.asarray(number, jnp.int32), jnp.asarray(end)
    after = jnp.where(end > 0, -number, number + num_envs)
    obs, next_obs = (jnp.tile(x[..., None], width) for x in (number, after))
    return Step(obs, next_obs, number, end == 1, end == 2)


def holding(buffer, ends, **shape):
    """With these ends [T, N]."""
    number = 1 + np.arange(np.size(ends)).reshape(np.shape(ends))
    return buffer.add(buffer.init(steps(0, 0, **shape)), steps(number, ends, **shape))


@functools.cache
def programs(capacity, num_envs, sampler, mode, compact):
    buffer = ReplayBuffer(capacity, num_envs, sampler, mode, compact=compact)
    shape = {"num_envs": num_envs, "width": 1024 if compact else 1}

    @jax.jit
    def step(state, number, end):
        state = buffer.add(state, steps(number, end, **shape))
        index = jnp.arange(capacity)
        items, valid = buffer.window(state, index, LENGTH, before=BEFORE)
        later = buffer.future(state, jnp.tile(index, (DRAWS, 1)), KEY).number.T
        shifted = buffer.shift(state, index[:, None], jnp.array([-3, 2]))
        drawn = buffer.sample(state, KEY, 20)[1]
        is_first = buffer.window(state, drawn.index, 1)[0].number[:, 0] == drawn.items.number
        frames = items.obs[..., 0], items.next_obs[..., 0]
        return state, (items.number, *frames, valid, later, shifted, is_first)

    return buffer.init(steps(0, 0, **shape)), step


def episode_of(number, ends, held, num_envs):
    """The numbers of the held steps of one step's episode."""
    first = last = number
    while first - num_envs in held and not ends[first - num_envs]:
        first -= num_envs
    while last + num_envs in held and not ends[last]:
        last += num_envs
    return range(first, last + 1, num_envs)


@pytest.mark.parametrize(
    "case",
    [(7, 1, 1, "uniform", "circular", False), (23, 3, 2, "prioritized", "circular", False),
     (11, 2, 2, "batch", "fixed", False), (5, 2, 4, "all", "circular", False),
     (67, 2, 5, "prioritized", "circular", True), (65, 2, 5, "uniform", "fixed", True)],
)  # fmt: skip
@settings(max_examples=10)
@given(st.integers(0, 2**32), st.sampled_from([0.1, 0.3, 0.9]), st.integers(1, 20))
def test_it_matches_a_list(case, seed, chance_of_end, additions):
    capacity, num_envs, length, sampler, mode, compact = case
    state, step = programs(capacity, num_envs, sampler, mode, compact)
    random, ends = np.random.default_rng(seed), [None]
    for _ in range(additions):
        shape = (length, num_envs)
        end = random.integers(1, 3, shape) * (random.random(shape) < chance_of_end)
        number = len(ends) + np.arange(end.size).reshape(shape)
        ends += end.ravel().tolist()
        state, seen = step(state, number, end)
        numbers, obs, next_obs, valid, later, shifted, is_first = jax.device_get(seen)

        size = int(state.size)
        held = range(1, size + 1) if mode == "fixed" else range(len(ends) - size, len(ends))
        assert is_first.all() and valid.any(axis=1).sum() == size
        assert (obs == numbers).all() and (valid == (numbers > 0)).all()
        for number in held:
            slot, episode = (number - 1) % capacity, episode_of(number, ends, held, num_envs)
            around = number + num_envs * np.arange(-BEFORE, LENGTH)
            wanted = [x * (x in episode) for x in around.tolist()]
            assert numbers[slot].tolist() == wanted
            assert next_obs[slot].tolist() == [
                x and (-x if ends[x] else x + num_envs) for x in wanted
            ]
            ahead = {x for x in episode if x >= number}
            assert set(later[slot]) == ahead if len(ahead) < 15 else set(later[slot]) <= ahead
            own = [x for x in held if (x - number) % num_envs == 0]
            places = np.clip(own.index(number) + np.array([-3, 2]), 0, len(own) - 1)
            assert shifted[slot].tolist() == [(own[i] - 1) % capacity for i in places]


def test_the_future_is_uniform_to_the_end_of_a_long_episode(either_path):
    """The first environment's episode ends after the ring has wrapped. The second's goes on."""
    buffer, ends = ReplayBuffer(1501, 2), np.zeros((800, 2), int)
    ends[779, 0] = 2

    @jax.jit
    def draw():
        index = jnp.tile(jnp.array([[200], [201]]), 12_000)
        return buffer.future(holding(buffer, ends, num_envs=2), index, KEY).number

    for env, (numbers, count) in enumerate(zip(np.asarray(draw()), (680, 700), strict=True)):
        assert set(numbers) == set(range(201 + env, 201 + 2 * count, 2))
        shares = np.histogram(numbers, 10)[0] / len(numbers)
        np.testing.assert_allclose(shares, 0.1, atol=0.012)


def test_a_short_episode_stays_short_while_a_long_one_is_searched():
    buffer, ends = ReplayBuffer(200, 2), np.tile([1, 0], (100, 1))
    later = buffer.future(holding(buffer, ends, num_envs=2), np.tile([[0], [1]], 50), KEY).number
    assert set(later[0].tolist()) == {1} and later[1].max() > 150


def test_an_empty_buffer_has_no_valid_step():
    buffer = ReplayBuffer(8)
    state = buffer.init(steps(0, 0))
    assert not buffer.window(state, [0, 3], 2)[1].any()
    assert buffer.future(state, [0, 3], KEY).number.tolist() == [0, 0]


@pytest.mark.parametrize("unified", [False, True])
def test_each_device_follows_an_environment(unified):
    def device(number):
        buffer = ReplayBuffer(7, 1, unified=unified)
        time = jnp.arange(5)[:, None]
        new = steps(100 * number + time, time == 3 - number)
        state = buffer.add(buffer.init(steps(0, 0)), new)
        index = (state.items.number == 100 * (number ^ unified) + 2).argmax()
        later = buffer.future(state, jnp.full(50, index), KEY).number
        return buffer.window(state, index[None], 3)[0].number[0], later.min(), later.max()

    seen = np.column_stack(on_two_devices(device)).tolist()
    assert sorted(seen, reverse=unified) == seen
    assert sorted(seen) == [[2, 3, 0, 2, 3], [102, 0, 0, 102, 102]]


@pytest.mark.parametrize("width", [2, 1024])
def test_host_memory_gives_the_same_sequences(width, monkeypatch):
    monkeypatch.setenv("SCANRL_CPU_TUNING", "0")
    config = scanrl.build(DQN, ["buffer.capacity=1000"])[0].buffer.replace(capacity=101)
    ends = np.random.default_rng(0).random((2, 70, 2)) < 0.1

    def seen(device):
        storage = config.storage.replace(device=device)
        buffer = ReplayBuffer.from_config(config.replace(storage=storage), 2)

        def member(ends):
            state, index = holding(buffer, ends, num_envs=2, width=width), jnp.arange(0, 101, 9)
            return buffer.window(state, index, 5, before=1), buffer.future(state, index, KEY)

        return jax.jit(lambda ends: jax.lax.map(member, ends))(ends)

    assert config.storage.device != "cpu"
    jax.tree.map(np.testing.assert_array_equal, seen("cpu"), seen(config.storage.device))


def test_an_item_may_hold_a_teams_step_beside_other_things():
    """An episode goes on until both agents have finished."""
    finished = np.array([[0, 0], [1, 0], [1, 1], [0, 0]], bool)[:, None]
    step = {"terminated": finished, "truncated": finished & False}
    items = {"step": step, "number": np.arange(1, 5)[:, None], "key": jnp.tile(KEY, (4, 1))}
    buffer = ReplayBuffer(8)
    state = buffer.add(buffer.init(jax.tree.map(lambda x: x[0, 0], items)), items)
    assert buffer.window(state, [0], 4)[0]["number"].tolist() == [[1, 2, 3, 0]]


def test_a_loop_copies_nothing():
    buffer = ReplayBuffer(1009, 2, "prioritized")

    def step(state, number):
        state = buffer.add(state, steps(jnp.full((1, 2), number), jnp.full((1, 2), number % 3)))
        state, batch = buffer.sample(state, jax.random.key(number), 8)
        later = buffer.future(state, batch.index, KEY)
        state = buffer.update_priorities(state, batch.index, later.number)
        return state, buffer.window(state, batch.index, 5)

    loop = jax.jit(lambda state: jax.lax.scan(step, state, jnp.arange(9)), donate_argnums=0)
    assert not copies(loop.lower(jax.eval_shape(buffer.init, steps(0, 0))).compile(), 1009, 2048)


@pytest.mark.parametrize(
    ("example", "length", "message"),
    [(steps(0, 0), 0, "length is 0"), ({"done": False}, 2, "terminated, truncated")],
)
def test_mistakes_are_named(example, length, message):
    buffer = ReplayBuffer(4)
    with pytest.raises(InputError, match=message):
        buffer.window(buffer.init(example), [0], length)


def test_a_shift_by_a_fraction_is_refused():
    buffer = ReplayBuffer(4)
    with pytest.raises(InputError, match="float32 as its steps"):
        buffer.shift(buffer.init(steps(0, 0)), [0], 1.5)
