"""The numbers that follow from `env.init_params`, as arguments of a run's programs."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from scanrl._core.env.env import Env, held_out_of, vector_envs_of
from scanrl._core.env.vector import VectorEnv
from scanrl._core.errors import describe, log, silenced
from scanrl._core.trees import flatten_dict
from scanrl._speed.constants import Lifted
from scanrl._tasks.checked import CheckedVectorEnv
from scanrl._tasks.ranges import is_float
from scanrl._tasks.suites import in_projects

_NUDGE = 2**-10  # small, so that a value stays in its range


class TaskConstants:
    """For each task, the `values` that its reset, step and restart have from those parameters."""

    def __init__(self, env: Env) -> None:
        self._env, self._vectors = env, (*vector_envs_of(env), *held_out_of(env))
        self._lifted = [_lifted(vector) for vector in self._vectors]
        self.values = [{name: x.values for name, x in own.items()} for own in self._lifted]

    def env(self, values: Sequence[dict[str, Any]]) -> Env:
        """The environments again, from `values`, which may now be traced."""
        if not jax.tree.leaves(values):
            return self._env
        vectors: list[Any] = list(self._vectors)
        for index, own in enumerate(self._lifted):
            if functions := {name: x.given(values[index][name]) for name, x in own.items()}:
                vectors[index] = vectors[index].with_functions(functions)
        count = len(vector_envs_of(self._env))
        return Env(vectors[:count], vectors[count:])


def _lifted(vector: VectorEnv) -> dict[str, Lifted]:
    """The task is traced again with other values, which shows the constants that they reach."""
    if not (isinstance(vector, CheckedVectorEnv) and vector.config and vector.config.init_params):
        return {}
    present = vector.task.parameters()
    names = [x for x in flatten_dict(vector.config.init_params) if is_float(present.get(x))]
    if not names:
        return {}
    try:
        with in_projects(vector.config), silenced():
            return vector.lifted({name: jax.tree.map(_nudged, present[name]) for name in names})
    except Exception as error:  # the task takes no other values, so it keeps its constants
        log.debug(f"{vector.name}: init_params are compiled in. {describe(error)}")
        return {}


def _nudged(x: Any) -> Any:
    if isinstance(x, jax.Array):  # on the host, where nothing has to be compiled
        return jax.device_put(np.asarray(_nudged(np.asarray(x)), x.dtype))
    return x * (1 - _NUDGE) + _NUDGE * (x == 0)
