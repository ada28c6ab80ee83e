"""An environment of one's own, with dict observations and an action mask.

    scanrl train --config examples/knapsack.yaml

Each episode deals items of random weight and value. An action packs one and earns its value, and
the episode ends when no other fits.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from gymnax.environments import environment, spaces
from jax import Array


@struct.dataclass
class State:
    weights: Array  # [items]
    values: Array  # [items]
    packed: Array  # [items], booleans
    room: Array  # the weight that still fits


@struct.dataclass
class Params:  # set with env.init_params
    capacity: float = 1.5  # at least 1, so that the first item always fits
    max_steps_in_episode: int = 100  # scanrl counts the steps and truncates


class Knapsack(environment.Environment):
    def __init__(self, items: int = 8) -> None:  # set with env.env_kwargs
        self.items = items

    @property
    def default_params(self) -> Params:
        return Params()

    def reset_env(self, key: Array, params: Params) -> tuple[dict[str, Array], State]:
        weights, values = jax.random.uniform(key, (2, self.items), minval=0.1)
        state = State(weights, values, jnp.zeros(self.items, bool), jnp.float32(params.capacity))
        return self.get_obs(state), state

    def step_env(self, key: Array, state: State, action: Array, params: Params) -> tuple[Any, ...]:
        packed, room = state.packed.at[action].set(True), state.room - state.weights[action]
        state = State(state.weights, state.values, packed, room)
        terminated = ~self.action_mask(state, params).any()
        return self.get_obs(state), state, state.values[action], terminated, {}

    def action_mask(self, state: State, params: Params) -> Array:
        """True for each legal action. The algorithms take no other."""
        return ~state.packed & (state.weights <= state.room)

    def get_obs(self, state: State, params: Any = None, key: Any = None) -> dict[str, Array]:
        items = jnp.stack([state.weights, state.values], axis=1)
        return {"items": jnp.where(state.packed[:, None], 0.0, items), "room": state.room}

    def action_space(self, params: Params) -> spaces.Discrete:
        return spaces.Discrete(self.items)

    def observation_space(self, params: Params) -> spaces.Dict:
        items, room = spaces.Box(0, 1, (self.items, 2)), spaces.Box(0, params.capacity, ())
        return spaces.Dict({"items": items, "room": room})
