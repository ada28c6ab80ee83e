"""Users' subclasses of `scanrl.Task`, which adapt any other JAX environment."""

import copy
import inspect
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanrl.suite import (
    MAX_INT32,
    Adapter,
    DeclaringAdapter,
    EnvConfig,
    InputError,
    Outcome,
    Scene,
    Spaces,
    Task,
    TimeStep,
    as_mask,
    changing,
    construct,
    converted_params,
    derived_names,
    fields_of,
    replaced,
    replaced_values,
    spans_of,
    traceable_fields,
    unpacked,
)

_ARGUMENTS: dict[str, tuple[str, ...]] = {
    "reset": ("key",),
    "step": ("state", "action", "key"),
    "action_mask": ("state",),
}
_ARGUMENTS["restart"] = ("ended", "start")
_WIDTH = 260  # pixels; a smaller picture is enlarged


def tasks() -> list[str]:
    return []


def base_class() -> type:
    return Task


def make(config: EnvConfig, user_class: type) -> Adapter:
    return CustomTask(construct(user_class, config.env_kwargs), config)


class CustomTask(DeclaringAdapter):
    is_own = True
    _role: str | None = None  # in a copy that reads one role's spaces

    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.env, self._config = env, config
        self._follow: dict[tuple[str, ...], set[str]] = {}
        self.restarts = config.revision >= 1 and hasattr(env, "restart")
        self._check_arguments()
        if (agents := env.num_agents if config.revision >= 1 else None) is not None:
            if not (isinstance(agents, numbers.Integral) and int(agents) >= 1):
                raise InputError(f"its num_agents is {agents!r}. Give a whole number from 1.")
            self.num_agents = int(agents)
        if config.revision >= 3 and env.roles is not None:
            self._read_roles(env.roles)
        asked = next((x for x in ("init_params", "randomize", "schedule") if config[x]), None)
        if asked and not fields_of(env.params):
            raise InputError(
                f"{asked}: it has no parameters. Give it params = {{{next(iter(config[asked]))!r}: "
                "...}, and read self.params in reset and step."
            )
        self._given = converted_params(config.init_params, fields_of(env.params))
        if self._given:
            self.replaced = replaced_values(self._given, fields_of(env.params))
            self.env = env = self._built({}) if config.revision >= 1 else env
            _set_params(env, self._given)
        self.params = env.params
        limit = config.max_episode_steps or env.max_episode_steps
        if limit is None:
            raise InputError(
                "it has no time limit. Set max_episode_steps in its class, or under env."
            )
        if not (isinstance(limit, numbers.Real) and 1 <= float(limit) == np.floor(float(limit))):
            raise InputError(f"its max_episode_steps is {limit!r}. Give a whole number from 1.")
        self.max_episode_steps = int(min(float(limit), MAX_INT32))

    def _read_roles(self, roles: Any) -> None:
        if not (isinstance(roles, list | tuple) and roles and all(map(_is_name, roles))):
            raise InputError(
                f"its roles are {roles!r:.80}. Give a name without a slash for each agent, as in "
                "('hunter', 'hunter', 'prey')."
            )
        if self.num_agents not in (0, len(roles)):
            raise InputError(
                f"it has {self.num_agents} agents, and {len(roles)} roles. Give each agent's role, "
                "as in ('hunter', 'hunter', 'prey')."
            )
        self.roles, self.num_agents, self.declares_roles = tuple(roles), len(roles), True
        space = self._space("action_space")
        self.by_role = isinstance(space, dict)
        parts = getattr(space, "spaces", None)
        if isinstance(parts, dict) and set(parts) == set(roles):
            raise InputError(
                "its action_space is a Dict, which is one agent's action of several parts. For a "
                "space for each role, give a plain dict."
            )

    def find_role_spaces(self, role: str, first: TimeStep) -> Spaces:
        view = copy.copy(self)
        view._role = role
        spaces = view.find_spaces(first)
        self.warnings = view.warnings
        return spaces

    def _space(self, name: str) -> Any:
        space = super()._space(name)
        if self._role is None or not isinstance(space, dict):
            return space
        if self._role not in space:
            raise InputError(f"its {name} has no '{self._role}'. Give a space for each role.")
        return space[self._role]

    def _check_arguments(self) -> None:
        """Other suites put the key first, which would otherwise fail far from its cause."""
        for name, wanted in _ARGUMENTS.items():
            if not hasattr(self.env, name) or (name == "restart" and not self.restarts):
                continue
            fix = f"Define it as {name}(self, {', '.join(wanted)})."
            try:
                given = inspect.signature(getattr(self.env, name)).bind(*wanted).arguments
            except TypeError:
                raise InputError(f"{self.origin(name)} cannot be called. {fix}") from None
            if any(theirs in wanted and theirs != ours for theirs, ours in given.items()):
                raise InputError(f"{self.origin(name)} has its arguments in another order. {fix}")

    def parameters(self) -> Mapping[str, Any]:
        return traceable_fields(self.params)

    def with_parameters(self, drawn: Mapping[str, jax.Array]) -> Adapter:
        task = copy.copy(self)
        task.env = copy.copy(self.env)
        _set_params(task.env, drawn)
        if tuple(drawn) not in self._follow:
            self._follow[tuple(drawn)] = self._derived(drawn)
        if names := self._follow[tuple(drawn)]:
            built = vars(self._built(drawn))
            vars(task.env).update({name: built[name] for name in names})
        return task

    def _built(self, changes: Mapping[str, Any]) -> Any:
        """Another instance, whose constructor has seen these values and those of `init_params`."""
        kind, values = type(self.env), {**self._given, **changes}
        _require_attribute(self.env)
        with changing(kind, {"params": lambda own: own and replaced(own, values)}):
            return construct(kind, self._config.env_kwargs)

    def _derived(self, drawn: Mapping[str, Any]) -> set[str]:
        """The attributes that its constructor works out from these parameters."""
        if self._config.revision < 1:
            return set()
        others = {name: self._other(name, value) for name, value in drawn.items()}
        with jax.ensure_compile_time_eval():
            return derived_names(self._built({}), self._built({}), self._built(others)) - {"params"}

    def _other(self, name: str, drawn: Any) -> Any:
        """A value that it may have, is not traced, and is unlikely to be the present one."""
        if name in self.replaced:
            return self.replaced[name]
        if (span := spans_of(self._config, fields_of(self.params)).get(name)) is None:
            return drawn
        value = 0.37 * span.low + 0.63 * span.high
        return value if np.ndim(value) else float(value)

    def _snapshot(self, state: Any, obs: Any) -> TimeStep:
        has_mask = hasattr(self.env, "action_mask")
        return TimeStep(state, obs, as_mask(self.env.action_mask(state)) if has_mask else None)

    def reset(self, key: jax.Array) -> TimeStep:
        return self._snapshot(*unpacked(self.env.reset(key), self.origin("reset"), "state", "obs"))

    def restart(self, ended: Any, start: Any) -> TimeStep:
        result = self.env.restart(ended, start)
        return self._snapshot(*unpacked(result, self.origin("restart"), "state", "obs"))

    def step(self, state: Any, action: Any, key: jax.Array) -> Outcome:
        result, info = self.env.step(state, action, key), None
        values = (
            list(result)
            if isinstance(result, tuple | list)
            else ([] if result is None else [result])
        )
        count = len(values)
        if count == 6 or (count == 5 and isinstance(values[-1], Mapping | None)):
            info = values.pop()
        if len(values) not in (4, 5):
            raise InputError(
                f"{self.origin('step')} returns {count} value{'' if count == 1 else 's'}. "
                "Return state, obs, reward and terminated; then, if it has them, truncated and a "
                "dict of info."
            )
        state, obs, reward, terminated, truncated = (*values, False)[:5]
        if self.num_agents and self._config.revision < 2:  # one agent's truncation cut them all
            truncated = jnp.asarray(truncated).any()
        return Outcome(self._snapshot(state, obs), reward, terminated, truncated, info)


def _is_name(role: Any) -> bool:
    return isinstance(role, str) and role != "" and "/" not in role


def _require_attribute(env: Any) -> None:
    if isinstance(inspect.getattr_static(env, "params"), property):
        raise InputError("its params is a property, which cannot be set. Make it an attribute.")


def _set_params(env: Any, changes: Mapping[str, Any]) -> None:
    _require_attribute(env)
    vars(env)["params"] = replaced(env.params, changes)  # also in a frozen dataclass


def view(config: EnvConfig) -> Scene:
    return Scene(_draw, 100)


def _draw(canvas: Any, timestep: TimeStep, task: CustomTask) -> None:
    if not hasattr(task.env, "render"):
        raise InputError(
            f"{type(task.env).__name__} has no picture. Give it render(self, state), which returns "
            "an RGB image."
        )
    pixels = np.asarray(task.env.render(timestep.state))
    if (
        pixels.ndim != 3
        or pixels.shape[2] != 3
        or not pixels.size
        or pixels.dtype.kind not in "uif"
    ):
        raise InputError(
            f"{task.origin('render')} gives {pixels.dtype}{list(pixels.shape)}. Return "
            "[height, width, 3]: integers up to 255, or floats up to 1."
        )
    is_fraction = pixels.dtype.kind == "f" and pixels.max() <= 1
    pixels = np.clip(pixels * 255 if is_fraction else pixels, 0, 255).astype(np.uint8)
    canvas.picture(pixels, max(1, _WIDTH // max(pixels.shape[:2])))
