"""Users' subclasses of `scanrl.Task`, which adapt any other JAX environment."""

import copy
import inspect
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from scanrl._core import custom
from scanrl._core.adapting import (
    Scene,
    as_mask,
    construct,
    converted_params,
    fields_of,
    replaced,
    traceable_fields,
    unpacked,
)
from scanrl._core.declaring import DeclaringTask
from scanrl._core.errors import InputError
from scanrl._core.settings import MAX_INT32, EnvConfig
from scanrl._core.task import Outcome, Snapshot, Task

_ARGUMENTS = {"reset": ("key",), "step": ("state", "action", "key"), "action_mask": ("state",)}
_WIDTH = 260  # pixels; a smaller picture is enlarged


def tasks() -> list[str]:
    return []


def base_class() -> type:
    return custom.Task


def make(config: EnvConfig, user_class: type) -> Task:
    return CustomTask(construct(user_class, config.env_kwargs), config)


class CustomTask(DeclaringTask):
    is_own = True

    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.env = env
        self._check_arguments()
        asked = next((key for key in ("init_params", "randomize") if config[key]), None)
        if asked and not fields_of(env.params):
            raise InputError(
                f"{asked}: it has no parameters. Give it params = {{{next(iter(config[asked]))!r}: "
                "...}, and read self.params in reset and step."
            )
        if config.init_params:
            _set_params(env, converted_params(config.init_params, fields_of(env.params)))
        self.params = env.params
        limit = config.max_episode_steps or env.max_episode_steps
        if limit is None:
            raise InputError(
                "it has no time limit. Set max_episode_steps in its class, or under env."
            )
        if not (isinstance(limit, numbers.Real) and 1 <= float(limit) == np.floor(float(limit))):
            raise InputError(f"its max_episode_steps is {limit!r}. Give a whole number from 1.")
        self.max_episode_steps = int(min(float(limit), MAX_INT32))

    def _check_arguments(self) -> None:
        """Other suites put the key first, which would otherwise fail far from its cause."""
        for name, wanted in _ARGUMENTS.items():
            if not hasattr(self.env, name):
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

    def with_parameters(self, drawn: Mapping[str, jax.Array]) -> Task:
        task = copy.copy(self)
        task.env = copy.copy(self.env)
        _set_params(task.env, drawn)
        return task

    def _snapshot(self, state: Any, obs: Any) -> Snapshot:
        has_mask = hasattr(self.env, "action_mask")
        return Snapshot(state, obs, as_mask(self.env.action_mask(state)) if has_mask else None)

    def reset(self, key: jax.Array) -> Snapshot:
        return self._snapshot(*unpacked(self.env.reset(key), self.origin("reset"), "state", "obs"))

    def step(self, state: Any, action: Any, key: jax.Array) -> Outcome:
        result, info = self.env.step(state, action, key), None
        values = (
            list(result) if isinstance(result, tuple | list) else [result] * (result is not None)
        )
        count = len(values)
        if count == 6 or (count == 5 and isinstance(values[-1], Mapping | None)):
            info = values.pop()
        if len(values) not in (4, 5):
            raise InputError(
                f"{self.origin('step')} returns {count} value{'s' * (count != 1)}. Return state, "
                "obs, reward and terminated; then, if it has them, truncated and a dict of info."
            )
        state, obs, reward, terminated, truncated = (*values, False)[:5]
        return Outcome(self._snapshot(state, obs), reward, terminated, truncated, info)


def _set_params(env: Any, changes: Mapping[str, Any]) -> None:
    if isinstance(inspect.getattr_static(env, "params"), property):
        raise InputError("its params is a property, which cannot be set. Make it an attribute.")
    vars(env)["params"] = replaced(env.params, changes)  # also in a frozen dataclass


def view(config: EnvConfig) -> Scene:
    return Scene(_draw, 100)


def _draw(canvas: Any, moment: Snapshot, task: CustomTask) -> None:
    if not hasattr(task.env, "render"):
        raise InputError(
            f"{type(task.env).__name__} has no picture. Give it render(self, state), which returns "
            "an RGB image."
        )
    pixels = np.asarray(task.env.render(moment.state))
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
