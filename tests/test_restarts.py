"""Every start is fresh, and few more are drawn than are used."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Discrete
from gymnax.environments import environment, spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import PPO

import scanrl

pytestmark = pytest.mark.any_device
ENVS, STEPS = 4, 24
DRAWN = []


class Quitter(environment.Environment):
    """Action 1 ends the episode. Its reset has a loop of unknown length, so it is never cheap."""

    def reset_env(self, key, params):
        mark = jax.random.uniform(key, (2,))
        jax.debug.callback(DRAWN.append, mark)
        time = jax.lax.while_loop(lambda n: n < 3 * mark[0], lambda n: n + 1, 0)
        return mark, environment.EnvState(time=time)

    def step_env(self, key, state, action, params):
        return -jnp.ones(2), state, 0.0, action == 1, {}

    def action_space(self, params):
        return spaces.Discrete(2)


@pytest.fixture(scope="module", params=["cpu", "accelerator"])
def play(request):
    """`play(state, ends)` for one member, and for several, and their first states."""
    from scanrl._tasks.checked import CheckedVectorEnv
    from scanrl.envs.gymnax import make
    from scanrl.suite import EnvConfig

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCANRL_CPU_TUNING", str(int(request.param == "cpu")))
        config = EnvConfig(backend="gymnax", task="Q", max_episode_steps=99)
        env = scanrl.Env([CheckedVectorEnv("quitter", make(config, Quitter), ENVS)])

        def one(state, ends):
            def step(state, end):
                state, _ = env.step(state, end.astype(int), jax.random.key(0))
                return state, state.obs

            return jax.lax.scan(step, state, ends)[1]

        first = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.key(1), 3))
        yield jax.jit(one), jax.jit(jax.vmap(one)), first


def endings(seed, chances):
    return np.random.default_rng(seed).random((len(chances), STEPS, ENVS)) < np.reshape(
        chances, (-1, 1, 1)
    )


def member(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


def drawn_by(function, *args):
    jax.effects_barrier()
    DRAWN.clear()
    result = np.asarray(function(*args))
    jax.effects_barrier()
    return result, len(DRAWN)


@settings(max_examples=25)
@given(st.integers(0, 99), st.sampled_from([0, 0.05, 0.3, 0.7, 1]))
def test_no_start_is_used_twice_and_at_most_twice_as_many_are_drawn(play, seed, chance):
    (one, _, first), (ends,) = play, endings(seed, [chance])
    seen, drawn = drawn_by(one, member(first, 0), ends)
    starts = np.concatenate([first.obs[0], seen[ends]])
    assert (seen[~ends] == -1).all() and (starts > 0).all()
    assert len(np.unique(starts, axis=0)) == ENVS + ends.sum()
    assert ends.sum() <= drawn <= 2 * ends.sum() + ENVS * ends.any()  # one stock is still in use


@settings(max_examples=10)
@given(st.integers(0, 99))
def test_members_refill_together_and_each_gets_the_starts_that_it_would_alone(play, seed):
    (one, many, first), ends = play, endings(seed, [0.05, 0.2, 0.2])
    together, drawn = drawn_by(many, first, ends)
    for index in range(3):
        np.testing.assert_array_equal(together[index], one(member(first, index), ends[index]))
    assert len(np.unique(together[ends], axis=0)) == ends.sum()
    assert drawn <= 3 * (2 * ends.sum(axis=2).max(axis=0).sum() + ENVS) and drawn < ends.size / 2


def test_starts_stay_fresh_when_their_numbers_pass_32_bits(play):
    (one, _, first), (ends,) = play, endings(0, [0.6])
    (running,) = (state := member(first, 0)).hidden

    def starts_from(high, low):
        stock = running.stock._replace(end=jnp.array([high, low], jnp.uint32))
        return np.asarray(one(state._replace(hidden=(running._replace(stock=stock),)), ends))[ends]

    np.testing.assert_array_equal(starts_from(7, 2**32 - 5)[5:], starts_from(8, 0)[:-5])


@pytest.mark.parametrize(
    ("task", "waits"),
    [("gymnax/cartpole", False), ("gymnax/breakout", False), ("jumanji/maze", True)],
)
def test_an_accelerator_waits_for_the_host_only_to_save_a_dear_reset(task, waits, monkeypatch):
    monkeypatch.setenv("SCANRL_CPU_TUNING", "0")
    _, env = scanrl.build(PPO, [f"env={task}"])
    (running,) = jax.eval_shape(env.reset, jax.random.key(0)).hidden
    assert (running.stock is not None) == waits


@pytest.mark.parametrize(("rounds", "waits"), [(5, False), (200, True)])
def test_a_short_reset_that_does_not_fuse_is_dear(rounds, waits, monkeypatch):
    """Compiled for an H100, 200 rounds take 110 launches."""

    class Stirred(scanrl.Task):
        action_space, max_episode_steps = Discrete(2), 9

        def reset(self, key):
            x = jax.random.normal(key, (8,))
            for _ in range(rounds):
                x = jnp.sin(3 * x + jnp.roll(x, 1))
            return x, x

        def step(self, state, action, key):
            return state, state, 0.0, False

    monkeypatch.setenv("SCANRL_CPU_TUNING", "0")
    config = {"env": {"task": Stirred}, "train": {"max_epochs": 1, "batch_size": 9}}
    _, env = scanrl.build(config, algorithm="ppo")
    (running,) = jax.eval_shape(env.reset, jax.random.key(0)).hidden
    assert (running.stock is not None) == waits
