"""From the `env` options to an `Env`, through the adapter of each suite."""

import importlib
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from scanrl._config.own_tasks import label, load_class, user_task
from scanrl._core.copies import Copies
from scanrl._core.env import Env
from scanrl._core.errors import InputError, suggest
from scanrl._core.modules import describe
from scanrl._core.settings import EnvConfig


def names() -> list[str]:
    """The suites: the files in `envs/` that make tasks. This does not start JAX."""
    files = pkgutil.iter_modules(importlib.import_module("scanrl.envs").__path__)
    return sorted(file.name for file in files if hasattr(adapter(file.name), "make"))


def adapter(suite: str) -> Any:
    return importlib.import_module(f"scanrl.envs.{suite}")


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
    for suite in names():
        if suite != config.backend and config.task in adapter(suite).tasks():
            return f"{message} Set env.backend={suite}."
    return f"{message} {suggest(config.task, known)}"


def make_env(configs: Sequence[EnvConfig], stored: Mapping[str, Any] | None = None) -> Env:
    """`stored` is the summary of a run that has already trained on these tasks."""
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


def _make_batch(config: EnvConfig) -> Copies:
    suite, own = adapter(config.backend), user_task(config.task)
    try:
        user_class = load_class(*own, suite.base_class()) if own else None
        return Copies(label(config), suite.make(config, user_class), config.num_envs)
    except InputError as error:
        raise InputError(f"env.task {config.task}: {error}") from error
    except Exception as error:
        raise InputError(
            f"env.task {config.task}: it failed to start. {describe(error, own and own[0])}\n"
            "Check env.env_kwargs and env.init_params; debug=true shows the traceback."
        ) from error
