"""From the `env` options to an `Env`, through the file of each suite in `envs/`."""

import importlib
import pkgutil
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from scanrl._config import hosted
from scanrl._config.code.imports import LIBRARIES
from scanrl._config.own_tasks import is_own, label, own_problem, task_class, user_task
from scanrl._core.adapting import Page, Scene
from scanrl._core.copies import Copies
from scanrl._core.env import Env
from scanrl._core.errors import InputError, describe, suggest
from scanrl._core.log import log
from scanrl._core.settings import EnvConfig
from scanrl._core.spaces import Spaces


def names() -> list[str]:
    """The suites: the files in `envs/` that make tasks. This does not start JAX."""
    found = []
    for name in _files():
        try:
            found += [name] * is_suite(name)
        except InputError:  # it says why to whoever asks for it, and hinders no other
            found.append(name)
    return found


def is_suite(name: str) -> bool:
    return name in _files() and hasattr(adapter(name), "make")


def _files() -> list[str]:
    files = pkgutil.iter_modules(importlib.import_module("scanrl.envs").__path__)
    return sorted(file.name for file in files if not file.name.startswith("_"))


def adapter(suite: str) -> Any:
    """A suite's file, as a module. `envs/__init__.py` says what it defines."""
    if suite not in _files():
        raise InputError(f"there is no suite '{suite}'. {suggest(suite, names())}")
    try:
        module = importlib.import_module(f"scanrl.envs.{suite}")
    except Exception as error:
        raise InputError(f"envs/{suite}.py cannot be loaded. {describe(error)}") from error
    LIBRARIES.update(getattr(module, "PACKAGES", ()))
    return module


def packages(suite: str) -> tuple[str, ...]:
    return tuple(getattr(adapter(suite), "PACKAGES", ()))


def view(config: EnvConfig) -> Scene | Page | None:
    suite = adapter(config.backend)
    return suite.view(config) if hasattr(suite, "view") else None


def task_problem(config: EnvConfig) -> str | None:
    """Why `config.task` names nothing, found without starting an environment."""
    task, suite = config.task, adapter(config.backend)
    if is_own(task):
        if not hasattr(suite, "base_class"):
            return f"{config.backend} takes no class of your own. Name one of its tasks."
        return own_problem(task)
    if task.endswith(".py"):
        return f"name the class too: {task}:ClassName"
    if why := getattr(suite, "REFUSED", {}).get(task):
        return why
    if task in suite.tasks() or (hasattr(suite, "has_task") and suite.has_task(task)):
        return None
    message = f"{config.backend} has no {getattr(suite, 'KIND', 'task')} '{task}'."
    for other in names():
        try:
            if other != config.backend and task in adapter(other).tasks():
                return f"{message} Set env.backend={other}."
        except InputError:
            continue
    return f"{message} {suggest(task, suite.tasks())}"


def make_env(
    configs: Sequence[EnvConfig],
    stored: Mapping[str, Any] | None = None,
    held_out: Sequence[EnvConfig] = (),
) -> Env:
    """`stored` is the summary of a run that has already trained on these tasks."""
    spaces = Spaces.from_json(stored["spaces"]) if stored else None
    first, *others = batches = [_make_copies(config, spaces) for config in configs]
    for batch in others:
        if batch.task.spaces != first.task.spaces:
            raise InputError(
                f"env: one policy cannot serve both '{first.name}' and '{batch.name}', as their "
                f"spaces differ in {first.task.spaces.difference(batch.task.spaces)}."
            )
    pairs = zip(configs, batches, strict=True)
    said = (f"env.task {config.task}: {x}" for config, batch in pairs for x in batch.task.warnings)
    for warning in dict.fromkeys(said):
        log.warning(warning)
    return Env(batches)


def _make_copies(config: EnvConfig, stored: Spaces | None) -> Copies:
    suite, own = adapter(config.backend), user_task(config.task)
    try:
        if getattr(suite, "HOSTED", False):
            return hosted.make_copies(config, suite, stored)
        user_class = task_class(config.task, suite.base_class()) if is_own(config.task) else None
        return Copies(label(config), suite.make(config, user_class), config.num_envs, stored)
    except InputError as error:
        raise InputError(f"env.task {config.task}: {error}") from error
    except Exception as error:
        why = _failure(error, own[0] if own else None)
        raise InputError(f"env.task {config.task}: it failed to start. {why}") from error


def _failure(error: Exception, file: Path | None) -> str:
    fix = "Check env.env_kwargs and env.init_params"
    if isinstance(error, NotImplementedError) and not str(error):
        fix = f"Define {traceback.extract_tb(error.__traceback__)[-1].name} in its class"
    elif isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        fix = "Its reset and step are traced by JAX: use jax.numpy, and jnp.where in place of `if`"
    return f"{describe(error, file).rstrip(': ')}\n{fix}; debug=true shows the traceback."
