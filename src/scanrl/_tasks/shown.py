"""A user's `Task`, as an algorithm is shown it in `env.task`."""

import copy
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from scanrl._core.env.adapter import Adapter, Task
from scanrl._core.env.env import Env
from scanrl._core.env.team import Team
from scanrl._core.env.vector import VectorEnv
from scanrl._core.errors import InputError, silenced
from scanrl._core.options.settings import EnvConfig
from scanrl._speed.jax_internals import outside_any_trace
from scanrl._tasks.parameters import fields_of


def shown_task(task: Adapter, given: Mapping[str, jax.Array], drawn: Collection[str]) -> Any:
    """With the `given` values of its parameters. None, unless the user wrote a `Task`.

    A parameter that is `drawn` has no one value, so reading it fails, as does reading an attribute
    that follows from it.
    """
    task = task.inner if isinstance(task, Team) else task
    if not isinstance(task.env, Task):
        return None
    task = task.with_parameters(given) if given else task
    if not drawn:
        return task.env
    shown, present = copy.copy(task.env), task.parameters()
    other = task.with_parameters({name: jnp.asarray(present[name]) for name in drawn}).env
    for name in [name for name, x in vars(shown).items() if x is not vars(other).get(name)]:
        del vars(shown)[name]
    fixed = {name: x for name, x in fields_of(task.env.params).items() if name not in drawn}
    vars(shown)["params"] = _FixedParameters(fixed)
    return shown


class _FixedParameters(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise InputError(
            f"env.task has no one value of the parameter {name!r}: env.randomize or "
            "env.schedule sets it, or there is none. Put a value that varies in the observation, "
            "and read it there."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self[name]


class StubEnv(Env):
    """Environments with no dynamics. The real ones are built only if `task` is asked for."""

    def __init__(
        self,
        stubs: Sequence[VectorEnv],
        configs: Sequence[EnvConfig],
        real: Callable[[], Env | None],
    ) -> None:
        super().__init__(stubs)
        self._read_settings(configs)
        self._real = real

    @functools.cached_property
    def task(self) -> Any:
        with outside_any_trace(), silenced():  # checking a task plays it
            real = self._real()
            return real and real.task
