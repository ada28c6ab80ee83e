"""From the `env` options to an `Env`, through the adapter of each suite."""

import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from scanrl._config.schema import EnvConfig
from scanrl._env import Batch, Env
from scanrl._errors import InputError, suggest
from scanrl._modules import describe, load_file

SUITES = ("gymnax", "brax", "pgx")


def adapter(suite: str) -> Any:
    return importlib.import_module(f"scanrl.envs.{suite}")


def user_task(task: str) -> tuple[Path, str] | None:
    """The file and class of a task given as `file.py:Class`."""
    file, _, name = task.rpartition(":")
    return (Path(file), name) if file.endswith(".py") else None


def label(config: EnvConfig) -> str:
    own = user_task(config.task)
    return config.name or (own[1] if own else config.task)


def task_problem(config: EnvConfig) -> str | None:
    """Why `config.task` names nothing, found without starting an environment."""
    if own := user_task(config.task):
        return None if own[0].is_file() else f"there is no file {own[0]}."
    if config.task.endswith(".py"):
        return f"name the class too: {config.task}:ClassName"
    known = adapter(config.backend).tasks()
    if config.task in known:
        return None
    if (config.backend, config.task) == ("brax", "swimmer"):
        return "swimmer does not run in brax 0.14 itself. gymnax has Swimmer-misc."
    kind = "one-player game" if config.backend == "pgx" else "task"
    message = f"{config.backend} has no {kind} '{config.task}'."
    for suite in SUITES:
        if suite != config.backend and config.task in adapter(suite).tasks():
            return f"{message} Set env.backend={suite}."
    return f"{message} {suggest(config.task, known)}"


def make_env(configs: Sequence[EnvConfig]) -> Env:
    batches = [_make_batch(config) for config in configs]
    first = batches[0]
    for batch in batches[1:]:
        ours, theirs = vars(first.task.spaces), vars(batch.task.spaces)
        for part in ours:
            if ours[part] != theirs[part]:
                raise InputError(
                    f"env: one policy cannot serve both '{first.name}' and '{batch.name}', as "
                    f"their spaces differ in {part}: {ours[part]} and {theirs[part]}."
                )
    return Env(batches)


def _make_batch(config: EnvConfig) -> Batch:
    suite, own = adapter(config.backend), user_task(config.task)
    try:
        user_class = _user_class(*own, suite.base_class()) if own else None
        return Batch(label(config), suite.make(config, user_class), config.num_envs)
    except InputError as error:
        raise InputError(f"env.task {config.task}: {error}") from error
    except Exception as error:
        raise InputError(
            f"env.task {config.task}: it failed to start. {describe(error, own and own[0])}\n"
            "Check env.env_kwargs and env.init_params; debug=true shows the traceback."
        ) from error


def _user_class(path: Path, name: str, base: type) -> type:
    module = load_file(path)
    classes = {
        name: value
        for name, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, base) and value is not base
    }
    if name in classes:
        return classes[name]
    if hasattr(module, name):
        wanted = f"{base.__module__.split('.')[0]}'s {base.__name__}"
        raise InputError(f"{name} is not a subclass of {wanted}. Check env.backend.")
    raise InputError(f"the file has no class {name}. {suggest(name, classes)}")


def construct(factory: Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
    """Call an environment's constructor, naming any argument that it does not take."""
    try:
        return factory(**kwargs)
    except TypeError as error:
        unknown = [name for name in kwargs if f"keyword argument '{name}'" in str(error)]
        if not unknown:
            raise
        known = [name for name in inspect.signature(factory).parameters if name != "kwargs"]
        raise InputError(
            f"env_kwargs has no '{unknown[0]}'. {suggest(unknown[0], known)}"
        ) from None


def converted_params(overrides: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Check `init_params` against the task's own values, and give them the same types."""
    converted = {}
    for name, value in overrides.items():
        if name not in defaults:
            raise InputError(f"init_params has no '{name}'. {suggest(name, defaults)}")
        own = defaults[name]
        if isinstance(own, str) or own is None:
            converted[name] = value
            continue
        given, like = np.asarray(value), np.asarray(own)
        if given.dtype.kind not in ("b" if like.dtype == bool else "iuf") or (
            given.shape != like.shape
        ):
            raise InputError(f"init_params.{name} is {value!r}. Give a value like {like.tolist()}.")
        if like.shape:
            converted[name] = jnp.asarray(given, jnp.result_type(like, given))
        else:
            converted[name] = float(value) if like.dtype.kind == "f" else value
    return converted
