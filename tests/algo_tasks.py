"""Tiny tasks for the algorithms' options: stale rollouts, frames, choices and privileged keys."""

import json

import jax.numpy as jnp
from gymnax.environments import spaces
from tasks import Clock


def mine(name, **params):
    """Overrides that choose a class of this file."""
    task = f"env.task={__file__}:{name}"
    return [task, "env.max_episode_steps=null", f"env.init_params={json.dumps(params)}"]


class FirstPays(Clock):
    def reward(self, state, action, params):
        return 1.0 * (action == 0)


class Screen(Clock):
    """Shows a frame that is lit on the left or the right, and pays for naming the side."""

    def __init__(self, shape=(4, 36, 36), dtype="uint8", top=255, continuous=False):
        self.shape, self.dtype, self.top, self.continuous = tuple(shape), dtype, top, continuous

    def see(self, state, params):
        lit = (jnp.arange(self.shape[-1]) < self.shape[-1] // 2) == (state.start < 0.5)
        return jnp.broadcast_to(self.top * lit, self.shape).astype(self.dtype)

    def reward(self, state, action, params):
        return 1.0 * (action.sum() == (state.start < 0.5))

    def action_space(self, params):
        return spaces.Box(-1, 1, (1,)) if self.continuous else spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Box(0, self.top, self.shape, self.dtype)


class Locks(Clock):
    """Three choices, of 3, 2 and 4. Each pays its number, but the last one cannot be 3."""

    def action_mask(self, state, params):
        return jnp.arange(9) != 8

    def reward(self, state, action, params):
        return action[0] + action[1] + jnp.where(action[2] == 3, -1000.0, action[2])

    def action_space(self, params):
        return spaces.Tuple([spaces.Discrete(3), spaces.Discrete(2), spaces.Discrete(4)])


class Secret(Clock):
    """Pays a number from -1 to 1, which only the key `secret` shows."""

    def see(self, state, params):
        return {"public": jnp.ones(2), "secret": 2 * state.start - 1}

    def reward(self, state, action, params):
        return 2 * state.start - 1

    def action_space(self, params):
        return spaces.Box(-1, 1, (1,))

    def observation_space(self, params):
        return spaces.Dict({"public": spaces.Box(-1, 1, (2,)), "secret": spaces.Box(-1, 1, ())})
