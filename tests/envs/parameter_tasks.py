"""JAX tasks for the tests of parameters, masks and cuts."""

import jax
import jax.numpy as jnp
from brax.envs.base import Env, State
from brax.envs.inverted_pendulum import InvertedPendulum
from gymnasium import spaces

import scanrl


class Crate(scanrl.Task):
    """Shows its mass, and pays the weight that its constructor worked out."""

    action_space, max_episode_steps = spaces.Discrete(2), 1

    def __init__(self):
        self.params = {"mass": 2.0, "colour": 1.0}
        self.weight = 10 * self.params["mass"]

    def reset(self, key):
        return 0, jnp.array([self.params["mass"]])

    def step(self, state, action, key):
        return *self.reset(key), self.weight, True


class Doors(scanrl.Task):
    """One of six doors opens, and pays 1. The observation carries the mask."""

    action_space, max_episode_steps = spaces.Discrete(6), 1

    def reset(self, key):
        door = jax.random.randint(key, (), 0, 6)
        return door, {
            "action_mask": jax.nn.one_hot(door, 6, dtype="int8"),
            "other": jnp.ones(1),
        }

    def step(self, state, action, key):
        return *self.reset(key), jnp.float32(action == state), True


class Shift(Env):
    """Is cut after two steps, and says so as brax's PPO asks."""

    action_size, observation_size, backend = 1, 1, "none"

    def reset(self, rng):
        return State(None, jnp.zeros(1), 0.0, 0.0, {}, {"time_out": 0.0})

    def step(self, state, action):
        over = jnp.float32(state.obs[0] == 1)
        return state.replace(obs=state.obs + 1, done=over, info={"time_out": over})


class Pole(InvertedPendulum):
    pass
