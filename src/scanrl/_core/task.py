"""One environment of any suite, as an adapter in `envs/` presents it."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanrl._core.spaces import Spaces


class Snapshot(NamedTuple):
    state: Any
    obs: Any
    mask: jax.Array | None


class Outcome(NamedTuple):
    moment: Snapshot
    reward: Any
    terminated: Any
    truncated: Any = False  # by the task's own rule; `Env` adds the time limit


class Task(ABC):
    """A single environment with no time limit, no automatic reset and no action scaling."""

    spaces: Spaces
    max_episode_steps: int
    short_vectors = False  # a step is mostly sums on 3 or 4 numbers, which `_batch_last` speeds up

    @abstractmethod
    def reset(self, key: jax.Array) -> Snapshot: ...

    @abstractmethod
    def step(self, state: Any, action: jax.Array, key: jax.Array) -> Outcome: ...


class Blank(Task):
    """A task with the given spaces and no dynamics: enough to rebuild a saved policy."""

    def __init__(self, spaces: Spaces, max_episode_steps: int) -> None:
        self.spaces, self.max_episode_steps = spaces, max_episode_steps

    def reset(self, key: jax.Array) -> Snapshot:
        obs = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), self.spaces.observation)
        mask = jnp.ones(self.spaces.num_actions, bool) if self.spaces.masked else None
        return Snapshot(None, obs, mask)

    def step(self, state: Any, action: jax.Array, key: jax.Array) -> Outcome:
        return Outcome(self.reset(key), 0.0, False)
