"""A `scanrl.Task`: burn a little fuel at the right time, to land softly."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jax import Array

import scanrl

State = dict[str, Any]


class Lander(scanrl.Task):
    action_space = spaces.Discrete(2)  # coast, or burn
    max_episode_steps = 200

    def __init__(self, fuel: int = 60) -> None:  # from env.env_kwargs
        self.fuel = fuel
        self.params = {"gravity": 9.8, "thrust": 30.0}  # for env.init_params and env.randomize

    def reset(self, key: Array) -> tuple[State, Array]:
        height = jax.random.uniform(key, minval=2.0, maxval=4.0)
        state = {"height": height, "speed": 0.0, "fuel": self.fuel}
        return state, self.observe(state)

    def step(self, state: State, action: Array, key: Array) -> tuple[Any, ...]:
        speed = state["speed"] + 0.05 * (self.params["gravity"] - self.params["thrust"] * action)
        height = state["height"] - 0.05 * speed
        state = {"height": height, "speed": speed, "fuel": state["fuel"] - action}
        landed = height <= 0
        reward = jnp.where(landed, 10 - speed, 0.0)
        info = {"success": landed & (speed < 3), "cost": action}
        return state, self.observe(state), reward, landed, info

    def observe(self, state: State) -> Array:
        return jnp.array([state["height"], state["speed"], state["fuel"] / self.fuel])

    def action_mask(self, state: State) -> Array:  # optional
        return jnp.array([True, state["fuel"] > 0])

    def render(self, state: State) -> np.ndarray:  # optional; not traced, so it may use NumPy
        image = np.full((50, 20, 3), 255, np.uint8)
        image[int(np.clip(49 - 10 * state["height"], 0, 49)), 8:12] = 0
        return image
