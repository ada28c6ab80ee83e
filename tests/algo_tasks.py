"""Tiny tasks for the algorithms' options: stale rollouts, frames, choices and privileged keys."""

import json

import jax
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
