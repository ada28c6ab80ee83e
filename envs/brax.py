"""brax tasks, and users' subclasses of its `Env`. brax's own wrappers are not used."""

import contextlib
import dataclasses
import io
import sys
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.adapting import construct, converted_params
from scanrl._core.errors import InputError, import_extra
from scanrl._core.settings import EnvConfig
from scanrl._core.spaces import box_spaces, leaves_of
from scanrl._core.task import Outcome, Snapshot, Task

_TIME_LIMIT = 1000  # as in brax's trainers
# Listed here because importing brax takes seconds, and a misspelt task should be caught sooner.
_TASKS = (
    "ant fast halfcheetah hopper humanoid humanoidstandup inverted_double_pendulum "
    "inverted_pendulum pusher reacher walker2d"
)


def _envs() -> Any:
    with contextlib.redirect_stdout(io.StringIO()):  # it prints about optional GPU libraries
        return import_extra("brax.envs", "brax")


def tasks() -> list[str]:
    registered = _envs()._envs if "brax.envs" in sys.modules else ()
    return sorted({*_TASKS.split(), *registered} - {"swimmer"})  # swimmer fails in brax itself


def base_class() -> type:
    return _envs().Env


def make(config: EnvConfig, user_class: type | None) -> Task:
    factory = user_class or _envs()._envs[config.task]
    import_extra("mujoco", "brax").set_mju_user_warning(warnings.warn)  # or it writes a log file
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Brax System, piplines")
        return BraxTask(construct(factory, config.env_kwargs), config)


class BraxTask(Task):
    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.env = env
        self.max_episode_steps = config.max_episode_steps or _TIME_LIMIT
        self.short_vectors = getattr(env, "backend", None) in ("positional", "spring")
        if config.init_params:
            _set_params(env.unwrapped, config.init_params)
        self._reset = jax.jit(env.reset)
        first = self._reset.eval_shape(jax.eval_shape(jax.random.key, 0))
        self.spaces = box_spaces(leaves_of(first.obs), -1.0, 1.0, (int(env.action_size),))

    def reset(self, key: jax.Array) -> Snapshot:
        state = self._reset(key)
        return Snapshot(state, state.obs, None)

    def step(self, state: Any, action: jax.Array, key: jax.Array) -> Outcome:
        state = self.env.step(state, action)
        reward = state.reward
        for name in ("q", "qd"):  # physics can go NaN in a part that is not observed
            if hasattr(state.pipeline_state, name):
                sound = jnp.isfinite(getattr(state.pipeline_state, name)).all()
                reward = jnp.where(sound, reward, jnp.nan)
        return Outcome(Snapshot(state, state.obs, None), reward, state.done)


def _set_params(env: Any, overrides: dict[str, Any]) -> None:
    """Override fields of the physics system, by dotted name: `gravity`, `opt.timestep`."""
    if not hasattr(env, "sys"):
        raise InputError("it has no physics system for init_params to change. Use env_kwargs.")
    values = converted_params(overrides, _numeric_fields(env.sys, ""))
    if "gravity" in values:
        values["opt.gravity"] = values["gravity"]  # where the mjx pipeline reads it
    env.sys = env.sys.tree_replace(values)


def _numeric_fields(node: Any, prefix: str) -> dict[str, Any]:
    found = {}
    for field in dataclasses.fields(node):
        value = getattr(node, field.name)
        if dataclasses.is_dataclass(value):
            found.update(_numeric_fields(value, f"{prefix}{field.name}."))
        elif isinstance(value, jax.Array | np.ndarray | float):
            found[prefix + field.name] = value
    return found
