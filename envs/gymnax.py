"""gymnax tasks, and users' subclasses of its `Environment`."""

import dataclasses
import importlib
import sys
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from scanrl._core.adapting import construct, converted_params
from scanrl._core.errors import InputError
from scanrl._core.settings import EnvConfig
from scanrl._core.spaces import Spaces, box_spaces, leaves_of, plain
from scanrl._core.task import Outcome, Snapshot, Task

_NO_LIMIT = 2**31 - 1


def _import_gymnax() -> Any:
    """gymnax imports seaborn to draw Pong, at a second and 100 MiB. Put that off until used."""
    if "seaborn" in sys.modules:
        return importlib.import_module("gymnax")

    def load(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(importlib.import_module("seaborn"), name)

    sys.modules["seaborn"] = stand_in = ModuleType("seaborn")
    vars(stand_in)["__getattr__"] = load
    try:
        return importlib.import_module("gymnax")
    finally:
        del sys.modules["seaborn"]


gymnax = _import_gymnax()
spaces = gymnax.environments.spaces
Environment = gymnax.environments.environment.Environment


def tasks() -> list[str]:
    return list(gymnax.registered_envs)


def base_class() -> type:
    return Environment


def make(config: EnvConfig, user_class: type | None) -> Task:
    # The registry's factory is private; without it, a misspelt argument gets no suggestion.
    factory = user_class or getattr(gymnax.registration, "_registry", {}).get(config.task)
    factory = factory or (lambda **kwargs: gymnax.make(config.task, **kwargs)[0])
    return GymnaxTask(construct(factory, config.env_kwargs), config)


class GymnaxTask(Task):
    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.env, params = env, env.default_params
        fields = dataclasses.fields(params) if dataclasses.is_dataclass(params) else ()
        defaults = {field.name: getattr(params, field.name) for field in fields}
        if config.init_params:
            params = dataclasses.replace(params, **converted_params(config.init_params, defaults))
        own_limit = getattr(params, "max_steps_in_episode", None)
        limit = config.max_episode_steps or own_limit
        if limit is None:
            raise InputError("its parameters have no time limit. Set env.max_episode_steps.")
        if limit < 1:
            raise InputError(f"its max_steps_in_episode is {limit}. Give 1 or more.")
        self.max_episode_steps = int(limit)

        # A class in the style of gymnax 0.0.x folds its time limit into `done`. To tell the two
        # apart, `done` is read from a second step with the limit lifted; XLA merges the two.
        self.params, self.unlimited = params, None
        is_builtin = type(env).__module__.startswith("gymnax.")
        if own_limit is not None and not is_builtin:
            self.params = dataclasses.replace(params, max_steps_in_episode=max(own_limit, limit))
            self.unlimited = dataclasses.replace(params, max_steps_in_episode=_NO_LIMIT)
        self.spaces = self._find_spaces(binary=is_builtin and ".minatar." in type(env).__module__)

    def _find_spaces(self, binary: bool) -> Spaces:
        first = jax.eval_shape(self.reset, jax.eval_shape(jax.random.key, 0))
        try:
            declared = self.env.observation_space(self.params)
        except NotImplementedError:
            declared = None
        observation = _describe(leaves_of(first.obs), declared, binary)
        action = self.env.action_space(self.params)
        if isinstance(action, spaces.Discrete):
            if first.mask is not None and first.mask.shape != (action.n,):
                raise InputError(
                    f"its action_mask has shape {first.mask.shape}. "
                    f"Return one boolean for each of its {action.n} actions."
                )
            return Spaces(observation, int(action.n), masked=first.mask is not None)
        if not isinstance(action, spaces.Box):
            raise InputError(
                f"its action space is a {type(action).__name__}. Use a Discrete or a Box."
            )
        if first.mask is not None:
            raise InputError("it has an action_mask, but only discrete actions can be masked.")
        shape = (action.shape,) if isinstance(action.shape, int) else tuple(action.shape)
        return box_spaces(observation, action.low, action.high, shape)

    def _moment(self, state: Any, obs: Any) -> Snapshot:
        has_mask = hasattr(self.env, "action_mask")
        mask = jnp.asarray(self.env.action_mask(state, self.params)) if has_mask else None
        return Snapshot(state, plain(obs), mask)

    def reset(self, key: jax.Array) -> Snapshot:
        obs, state = self.env.reset_env(key, self.params)
        return self._moment(state, obs)

    def step(self, state: Any, action: jax.Array, key: jax.Array) -> Outcome:
        obs, following, reward, terminated, _ = self.env.step_env(key, state, action, self.params)
        truncated = False
        if self.unlimited is not None:
            terminated = self.env.step_env(key, state, action, self.unlimited)[3]
            if type(self.env).is_truncated is not Environment.is_truncated:
                truncated = self.env.is_truncated(following, self.unlimited)
        return Outcome(self._moment(following, obs), reward, terminated, truncated)


def _describe(leaf: Any, declared: Any, binary: bool) -> Any:
    """Shapes and dtypes come from a real observation, as several tasks declare wrong ones."""
    children: Any = getattr(declared, "spaces", None)
    if isinstance(leaf, dict):
        known: Any = children if hasattr(children, "get") else {}
        return {name: _describe(x, known.get(name), binary) for name, x in leaf.items()}
    if isinstance(leaf, tuple):
        known = children if isinstance(children, list | tuple) else [None] * len(leaf)
        return tuple(_describe(x, space, binary) for x, space in zip(leaf, known, strict=False))
    is_index = isinstance(declared, spaces.Discrete) and leaf.shape == ()
    return dataclasses.replace(leaf, categories=int(declared.n) if is_index else 0, binary=binary)
