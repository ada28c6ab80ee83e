"""A task with a cost, for constrained_ppo.yaml.

A courier has ten steps, on road and on sand in turn. A step at a speed v from 0 to 1 earns v, and
costs drag · v² of energy, where the drag is 1 on road and 4 on sand. Full speed earns 10 and costs
25. With 4 to spend, the best is 0.8 on road and 0.2 on sand, which earns 5.
"""

from typing import Any

import jax.numpy as jnp
from gymnasium import spaces
from jax import Array

import scanrl

STEPS = 10


class Courier(scanrl.Task):
    action_space = spaces.Box(0.0, 1.0, (1,))
    max_episode_steps = STEPS

    def reset(self, key: Array) -> tuple[Array, Array]:
        time = jnp.int32(0)
        return time, self.observe(time)

    def step(self, state: Array, action: Array, key: Array) -> tuple[Any, ...]:
        speed, drag, time = action[0], jnp.where(state % 2, 4.0, 1.0), state + 1
        return time, self.observe(time), speed, time == STEPS, False, {"cost": drag * speed**2}

    def observe(self, time: Array) -> Array:
        """Whether this is sand, and how much of the trip is over."""
        return jnp.array([time % 2, time / STEPS])
