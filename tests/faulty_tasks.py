"""Environments with one fault each, for `scanrl check` to find."""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnax.environments import environment, spaces


@struct.dataclass
class Place(environment.EnvState):
    x: jax.Array


@struct.dataclass
class Params:
    max_steps_in_episode: int = 12
    width: int = 3


class Walk(environment.Environment):
    """Step left or right, or wait, until either edge. This one is sound."""

    @property
    def default_params(self):
        return Params()

    def reset_env(self, key, params):
        state = Place(time=0, x=self.start(key))
        return self.see(state, params), state

    def step_env(self, key, state, action, params):
        state = Place(time=state.time + 1, x=state.x + action - 1)
        return self.see(state, params), state, self.pay(state), self.done(state, params), {}

    def start(self, key):
        return jax.random.randint(key, (), -1, 2)

    def see(self, state, params):
        return {"cell": state.x + params.width, "far": jnp.array([0.0, state.x / params.width])}

    def pay(self, state):
        return state.x * 1.0

    def done(self, state, params):
        return abs(state.x) >= params.width

    def action_mask(self, state, params):
        return jnp.array([True, state.time % 2 == 0, True]) & (abs(state.x) < params.width)

    def action_space(self, params):
        return spaces.Discrete(3)

    def observation_space(self, params):
        return spaces.Dict({"cell": spaces.Discrete(7), "far": spaces.Box(-1, 1, (2,))})


class Obedient(Walk):
    """Sound too, as long as only legal actions are taken."""

    def step_env(self, key, state, action, params):
        obs, after, _, done, info = super().step_env(key, state, action, params)
        return obs, after, 1.0 / self.action_mask(state, params)[action], done, info


class FixedStart(Walk):
    def start(self, key):
        return jnp.int32(0)


class NumpyReward(Walk):
    def pay(self, state):
        return state.x * np.random.rand()


class PythonStart(Walk):
    def start(self, key):
        return jnp.int32(random.randint(-2, 2))


@jax.jit
def _noisy(x):
    return x * np.random.default_rng().random()


class HiddenUnderJit(Walk):
    def pay(self, state):
        return _noisy(state.x)


class DrawnWhenBuilt(Walk):
    def __init__(self):
        self.price = np.random.default_rng().random()

    def pay(self, state):
        return state.x * self.price


class SeededWhenBuilt(DrawnWhenBuilt):
    def __init__(self):
        self.price = np.random.default_rng(0).random()


class CountsOnItself(Walk):
    calls = 0

    def pay(self, state):
        self.calls += 1
        return state.x * 1.0 + self.calls


class AsksTheHost(Walk):
    ticks = itertools.count()

    def pay(self, state):
        def tick(_):
            return np.float32(next(self.ticks))

        like = jax.ShapeDtypeStruct((), jnp.float32)
        return jax.pure_callback(tick, like, state.x, vmap_method="sequential")


class Unscaled(Walk):
    def see(self, state, params):
        return super().see(state, params) | {"far": jnp.array([0.0, state.x])}


class NanReward(Walk):
    def pay(self, state):
        return jnp.sqrt(state.x + 1.0)


class InfiniteView(Walk):
    def see(self, state, params):
        return super().see(state, params) | {"far": jnp.zeros(2) + jnp.log(abs(state.x) > 0)}


class DeadEnd(Walk):
    def action_mask(self, state, params):
        return super().action_mask(state, params) & (state.x != 2)


class IndexMask(Walk):
    def action_mask(self, state, params):
        return jnp.arange(3)


class ShortMask(Walk):
    def action_mask(self, state, params):
        return super().action_mask(state, params)[:2]


class Endless(Walk):
    def done(self, state, params):
        return False


class DoneIsACount(Walk):
    def done(self, state, params):
        return jnp.maximum(abs(state.x) - 2, 0) * 3


class Bandit(Walk):
    def done(self, state, params):
        return True


class OwnDeadline(Walk):
    def done(self, state, params):
        return state.time >= 7


class FourValues(Walk):
    def step_env(self, key, state, action, params):
        return super().step_env(key, state, action, params)[:4]


class NoSuite:
    pass
