"""From a suite's adapter to a `VectorEnv`: the task is validated, and then wrapped."""

import functools
import math
from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.env.adapter import Adapter
from scanrl._core.env.info import Rules, expanded
from scanrl._core.env.team import as_team
from scanrl._core.env.vector import Dynamics, VectorEnv
from scanrl._core.errors import InputError, suggest
from scanrl._core.options.settings import REVISION, EnvConfig, Range
from scanrl._speed.constants import Lifted
from scanrl._tasks.parameters import check_effects
from scanrl._tasks.ranges import is_float, spans_of
from scanrl._tasks.shown import shown_task
from scanrl._tasks.validation import Stored, Validated, validate
from scanrl._tasks.wrappers import randomized, repeated

_NONE: Mapping[str, Any] = MappingProxyType({})


class CheckedVectorEnv(VectorEnv):
    """Raises `InputError` for a task that cannot be trained on as it is written or configured."""

    _given: Mapping[str, jax.Array] = _NONE  # to `with_parameters`

    def __init__(
        self,
        name: str,
        task: Adapter,
        num_envs: int,
        stored: Stored | None = None,
        *,
        info: Rules = _NONE,
        config: EnvConfig | None = None,
    ) -> None:
        revision = stored.spaces.revision if stored else REVISION
        self.task = task = as_team(task, revision) if task.num_agents else task
        scored = None
        if task.scored:
            scored = CheckedVectorEnv(name, task.scored, num_envs, stored, info=info)
        self._plain, self.config = validate(task, stored, info), config
        self.info = expanded(info, self._plain.validator.kept)
        is_varied = config and (config.randomize or config.schedule)
        self._spans = spans_of(config, task.parameters()) if config and is_varied else {}
        self._own_limit, self._repeat = (
            task.max_episode_steps,
            config.action_repeat if config else 1,
        )
        if self._repeat > 1 and task.num_agents:
            raise InputError("action_repeat: several agents cannot repeat actions. Remove it.")
        self._own = self._varied(task, self._plain, {})
        dynamics = self._dynamics(self._own)
        if stored is None or stored.has_new_parameters:
            check_effects(task, self._plain, self._spans)
        if not task.spaces.masked:  # or else any action may last only one step
            task.max_episode_steps = math.ceil(self._own_limit / self._repeat)
        schedule = {name: span.at for name, span in self._spans.items() if span.points}
        super().__init__(
            name,
            task,
            num_envs,
            dynamics,
            info=self.info,
            config=config,
            schedule=schedule,
            scored=scored,
        )

    def with_parameters(self, values: Mapping[str, jax.Array]) -> VectorEnv:
        """These environments as `env.init_params` would make them, but with traced values.

        The config must draw those parameters, as `ranges_for` gives them.
        """
        present = self.task.parameters()
        for name, value in values.items():
            if jnp.shape(value) != np.shape(present[name]):
                raise InputError(
                    f"init_params.{name} has shape {jnp.shape(value)}. Give one of shape "
                    f"{np.shape(present[name])}, and use jax.vmap for several values."
                )
        changed = self.with_dynamics(self._dynamics(self._varied(self.task, self._plain, values)))
        vars(changed)["_given"] = values
        return changed

    def shown_task(self) -> Any:
        return shown_task(self.task, self._given, [x for x in self._spans if x not in self._given])

    def lifted(self, others: Mapping[str, Any]) -> dict[str, Lifted]:
        """Its functions by name, less the constants that these other parameters would change."""
        task = self.task.with_parameters({**others, **self.task.derived(others)})
        validator = self._plain.validator
        plain = self._plain._replace(
            reset=functools.partial(validator.reset_of, task),
            step=functools.partial(validator.step_of, task),
            restart=functools.partial(validator.restart_of, task),
        )
        own, other = self._own, self._varied(task, plain, {})
        key = jax.eval_shape(jax.random.key, 0)
        found = {
            "reset": Lifted(own.reset, other.reset, key),
            "step": Lifted(own.step, other.step, own.state, validator.action, key),
        }
        if task.restarts:
            found["restart"] = Lifted(own.restart, other.restart, own.state, own.state)
        return found

    def with_functions(self, functions: Mapping[str, Callable[..., Any]]) -> VectorEnv:
        """With stand-ins for the functions that `lifted` names."""
        return self.with_dynamics(self._dynamics(self._own._replace(**functions)))  # type: ignore[arg-type]

    def ranges_for(self, names: Collection[str]) -> dict[str, Range]:
        """Entries of `env.randomize` with which a suite checks and prepares to trace `names`."""
        present, ranges = self.task.parameters(), {}
        floats = [name for name, value in present.items() if is_float(value)]
        for name in names:
            key = f"init_params.{name}"
            if name not in present:
                raise InputError(f"{key}: the task has no such parameter. {suggest(name, floats)}")
            if name not in floats:
                raise InputError(f"{key}: only floats can be traced. Set it in the config.")
            if name in self._spans:
                raise InputError(f"{key}: env.{self._spans[name].key} sets it too. Remove one.")
            own = np.asarray(present[name], float)
            ranges[name] = Range(low=own.tolist(), high=(own + abs(own) + 0.1).tolist())
        return ranges

    def refuse_other_spaces(self, names: Collection[str]) -> None:
        """An agent has one set of spaces, so a traced parameter may not change them."""
        task, key = self.task, jax.eval_shape(jax.random.key, 0)
        first = self._plain.validator.reset.shapes(key)
        for name in () if task.is_physics else names:
            changed = task.with_parameters({name: jnp.float32(self._spans[name].high)})
            if changed.find_spaces(first) != task.find_spaces(first):
                raise InputError(
                    f"init_params.{name} changes the task's spaces. Set it in the config."
                )

    def _varied(self, task: Adapter, plain: Validated, given: Mapping[str, jax.Array]) -> Validated:
        if not (self._spans or task.randomizer):
            return plain
        spans = {name: span for name, span in self._spans.items() if name not in given}
        return randomized(task, plain, spans, given)

    def _dynamics(self, validated: Validated) -> Dynamics:
        if self._repeat > 1:
            spaces = self.task.spaces
            validated = repeated(spaces, validated, self._repeat, self._own_limit, self.info)
        return Dynamics(validated.reset, validated.step, validated.restart, validated.state)
