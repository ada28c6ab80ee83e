"""A teacher that follows an environment's episodes, and says what it would do at each step."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from scanrl._core.env.adapter import TimeStep
from scanrl._core.trees import where


class Advice(NamedTuple):
    """For where N environments stand. Checkpoints store these fields by name."""

    action: jax.Array
    memory: Any  # the teacher's, after it has seen this step


class Adviser(NamedTuple):
    """It is shown each step as the task gives it, before any noise or history."""

    act: Callable[[TimeStep, Any], tuple[jax.Array, Any]]  # with its memory, before and after
    first_memory: Callable[[int], Any] = lambda count: None
    copies: tuple[str, Path] | None = None  # a run's path in the config, and the copy that acts

    def at_start(self, first: TimeStep, count: int) -> Advice:
        return Advice(*self.act(first, self.first_memory(count)))

    def after(self, before: Advice, now: TimeStep, is_new: jax.Array) -> Advice:
        """`is_new` [N] is true where `now` begins an episode."""
        memory = where(is_new, self.first_memory(len(is_new)), before.memory)
        return Advice(*self.act(now, memory))
