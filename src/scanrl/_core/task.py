"""One environment of any suite, as an adapter in `envs/` presents it."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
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
    info: Any = None  # the step's numbers by name, of which `env.info` picks some


class Task(ABC):
    """A single environment with no time limit, no automatic reset and no action scaling.

    It sets `spaces`, or gives `find_spaces`. `door.admit` checks it before it is used.
    """

    spaces: Spaces
    max_episode_steps: int
    short_vectors = False  # a step is mostly sums on 3 or 4 numbers, which `batch_last` speeds up
    env: Any = None  # the suite's own object
    is_own = False  # whether the user wrote its class
    methods: Mapping[str, str] = MappingProxyType({})  # its names for reset, step and the like
    warnings: tuple[str, ...] = ()
    doubtful_limit: str | None = None  # why to refuse it, unless all its episodes take one step
    unchecked_limit: int | None = None  # its time limit in runs whose spaces are not `checked`

    @abstractmethod
    def reset(self, key: jax.Array) -> Snapshot: ...

    @abstractmethod
    def step(self, state: Any, action: Any, key: jax.Array) -> Outcome:
        """The action is in the task's own form, as `Spaces.scale` gives it."""

    def find_spaces(self, first: Snapshot) -> Spaces:
        """Its spaces, given the shapes that `reset` returns."""
        return self.spaces

    def parameters(self) -> Mapping[str, Any]:
        """What `env.randomize` may draw, by name, each with its present value."""
        return {}

    def with_parameters(self, drawn: Mapping[str, jax.Array]) -> "Task":
        """This task with other values, which are traced, for some of its `parameters`."""
        raise NotImplementedError

    def declared_bounds(self) -> Any:
        """None, or a tree like `spaces.observation` in which each leaf is `Bounds` or None."""
        return None

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings = (*self.warnings, message)

    def origin(self, role: str) -> str:
        """The name of the method that has this role, with the line where it is written."""
        name = self.methods.get(role, role)
        method = inspect.getattr_static(self.env, name, None)
        code = getattr(inspect.unwrap(getattr(method, "fget", method)), "__code__", None)  # type: ignore[arg-type]
        if code is None:
            return name
        return f"{name} (line {code.co_firstlineno} of {Path(code.co_filename).name})"


class Blank(Task):
    """A task with the given spaces and no dynamics: enough to rebuild a saved policy."""

    def __init__(self, spaces: Spaces, max_episode_steps: int, info: Iterable[str] = ()) -> None:
        self.spaces, self.max_episode_steps = spaces, max_episode_steps
        self._info = dict.fromkeys(info, 0.0)

    def reset(self, key: jax.Array) -> Snapshot:
        obs = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), self.spaces.observation)
        mask = jnp.ones(self.spaces.num_actions, bool) if self.spaces.masked else None
        return Snapshot(None, obs, mask)

    def step(self, state: Any, action: jax.Array, key: jax.Array) -> Outcome:
        return Outcome(self.reset(key), 0.0, False, info=self._info)
