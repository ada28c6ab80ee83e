"""Craftax's games, and users' subclasses of its environments."""

import abc
import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from scanrl.suite import (
    MAX_INT32,
    Adapter,
    EnvConfig,
    InputError,
    Outcome,
    Scene,
    Spaces,
    TimeStep,
    construct,
    converted_params,
    import_extra,
    leaves_of,
    suggest,
    unpacked,
)

PACKAGES, EXTRA = ("craftax",), "craftax"
_LIMIT = "max_timesteps"
_CLASSIC, _FULL = "craftax.craftax_classic", "craftax.craftax"
_GAMES = {
    "Craftax-Classic-Symbolic-v1": (_CLASSIC, "symbolic", "CraftaxClassicSymbolicEnvNoAutoReset"),
    "Craftax-Classic-Pixels-v1": (_CLASSIC, "pixels", "CraftaxClassicPixelsEnvNoAutoReset"),
    "Craftax-Symbolic-v1": (_FULL, "symbolic", "CraftaxSymbolicEnvNoAutoReset"),
    "Craftax-Pixels-v1": (_FULL, "pixels", "CraftaxPixelsEnvNoAutoReset"),
}
REFUSED = {
    name.replace("-v1", "-AutoReset-v1"): f"scanrl restarts episodes itself. Use {name}."
    for name in _GAMES
}


def tasks() -> list[str]:
    return list(_GAMES)


@functools.cache
def base_class() -> type:
    """Either of Craftax's two, which have no parent in common."""
    bases = import_extra("craftax.environment_base.environment_bases", EXTRA)
    either = abc.ABCMeta("EnvironmentNoAutoReset", (), {"__module__": bases.__name__})
    either.register(bases.EnvironmentNoAutoReset)
    either.register(bases.EnvironmentAutoReset)
    return either


def make(config: EnvConfig, user_class: type | None) -> Adapter:
    if user_class is None:
        game, kind, name = _GAMES[config.task]
        user_class = getattr(import_extra(f"{game}.envs.craftax_{kind}_env", EXTRA), name)
    with _textures_on_demand():
        return CraftaxTask(construct(user_class, _arguments(user_class, config.env_kwargs)), config)


def _arguments(factory: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The constructor's arguments. The fields of `StaticEnvParams` may stand among them."""
    takes = inspect.signature(factory).parameters
    if not given or "static_env_params" not in takes:
        return dict(given)
    default = factory.default_static_params()
    kwargs, static = dict(given), vars(default)
    changes = kwargs.pop("static_env_params", None) or {}
    if not isinstance(changes, Mapping):
        raise InputError(f"env_kwargs.static_env_params must be a mapping, like {static}.")
    changes = {**changes, **{name: kwargs.pop(name) for name in given if name not in takes}}
    for name, value in changes.items():
        if name not in static:
            raise InputError(f"env_kwargs has no '{name}'. {suggest(name, [*static, *takes])}")
        changes[name] = value = tuple(value) if isinstance(value, list) else value
        kinds = jax.tree.map(type, (value, static[name]))
        if kinds[0] != kinds[1] or any(type(x) is int and x < 1 for x in jax.tree.leaves(value)):
            raise InputError(f"env_kwargs.{name} is {value!r}. Give a value like {static[name]}.")
    return {**kwargs, "static_env_params": dataclasses.replace(default, **changes)}


class _Textures(dict[int, Any]):
    def __init__(self, game: str) -> None:
        self.game = game

    def __missing__(self, size: int) -> Any:
        constants = importlib.import_module(f"{self.game}.constants")
        return self.setdefault(size, constants.load_all_textures_given_size(size))


_TEXTURES = {game: _Textures(game) for game in (_CLASSIC, _FULL)}


@contextlib.contextmanager
def _textures_on_demand() -> Iterator[None]:
    """Craftax's own loader prints, makes every size, and writes them where it is installed."""
    from unittest import mock

    with contextlib.ExitStack() as stack:
        for game, textures in _TEXTURES.items():
            if renderer := sys.modules.get(f"{game}.renderer"):
                loader = mock.patch.object(renderer, "load_all_textures", return_value=textures)
                stack.enter_context(loader)
        yield


class CraftaxTask(Adapter):
    def __init__(self, env: Any, config: EnvConfig) -> None:
        self.env, self.methods = env, {"reset": "reset_env", "step": "step_env"}
        self.is_own = not type(env).__module__.startswith("craftax.")
        params = env.default_params
        if not dataclasses.is_dataclass(params) or not hasattr(params, _LIMIT):
            raise InputError(f"its default_params must be a dataclass with a field {_LIMIT}.")
        numbers = {name: x for name, x in vars(params).items() if not isinstance(x, tuple)}
        changes = converted_params(config.init_params, numbers)
        limit = config.max_episode_steps or changes.get(_LIMIT, numbers[_LIMIT])
        if not 1 <= limit <= MAX_INT32 or limit != int(limit):
            raise InputError(f"init_params.{_LIMIT} is {limit}. Give a whole number from 1 up.")
        self.max_episode_steps = changes[_LIMIT] = int(limit)
        self.params: Any = dataclasses.replace(params, **changes)  # type: ignore[type-var]

    def find_spaces(self, first: TimeStep) -> Spaces:
        return Spaces(leaves_of(first.obs), int(self.env.action_space(self.params).n))

    def parameters(self) -> Mapping[str, Any]:
        # These two are declared as integers, but are only divided by and compared with.
        lengths = {"day_length", "mob_despawn_distance"}
        return {name: float(x) if name in lengths else x for name, x in vars(self.params).items()}

    def with_parameters(self, drawn: Mapping[str, jax.Array]) -> Adapter:
        task = copy.copy(self)
        task.params = dataclasses.replace(self.params, **drawn)
        return task

    def reset(self, key: jax.Array) -> TimeStep:
        result = self.env.reset_env(key, self.params)
        obs, state = unpacked(result, self.origin("reset"), "obs", "state")
        return TimeStep(state, obs, None)

    def step(self, state: Any, action: jax.Array, key: jax.Array) -> Outcome:
        # The game keeps the time limit, as it reports achievements only on a step that ends it.
        result = self.env.step_env(key, state, action, self.params)
        names = ("obs", "state", "reward", "done", "info")
        obs, state, reward, done, info = unpacked(result, self.origin("step"), *names)
        endless = dataclasses.replace(self.params, **{_LIMIT: MAX_INT32})
        is_over, is_really_over = (self.env.is_terminal(state, x) for x in (self.params, endless))
        truncated = jnp.logical_and(is_over, jnp.logical_not(is_really_over))
        terminated = jnp.logical_and(done, ~truncated)
        return Outcome(TimeStep(state, obs, None), reward, terminated, truncated, info)


def view(config: EnvConfig) -> Scene:
    return Scene(_draw, 150)


def _draw(canvas: Any, timestep: TimeStep, task: CraftaxTask) -> None:
    homes = {cls.__module__.partition(".envs.")[0] for cls in type(task.env).__mro__}
    if not (games := homes & _TEXTURES.keys()):
        raise NotImplementedError
    canvas.picture(_renderer(*games)(timestep.state), zoom=2)


@functools.cache
def _renderer(game: str) -> Any:
    module = importlib.import_module(f"{game}.renderer")
    with _textures_on_demand():
        return jax.jit(module.make_craftax_pixel_renderer(module.BLOCK_PIXEL_SIZE_IMG))
