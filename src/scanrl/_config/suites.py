"""From the `env` options to an `Env`, through the file of each suite in `envs/`."""

import contextlib
import importlib
import itertools
import pkgutil
import re
import traceback
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from scanrl._config import hosted
from scanrl._config.code.imports import LIBRARIES
from scanrl._config.own_tasks import is_own, label, own_problem, task_class, user_task
from scanrl._core.adapting import Page, Scene
from scanrl._core.copies import Copies, unwrapped
from scanrl._core.env import Env
from scanrl._core.errors import InputError, describe, suggest
from scanrl._core.log import log
from scanrl._core.settings import EnvConfig
from scanrl._core.spaces import Spaces
from scanrl._core.task import Snapshot, Task

_OPTIONAL_KEYS = {  # a suite that lacks one, and what to do instead
    "wrappers": "takes no wrappers. Subclass the task, and name your class in env.task",
    "num_workers": "steps its environments inside the compiled program, with no processes. "
    "Use env.num_envs",
}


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
    shown = suite.view(config) if hasattr(suite, "view") else None
    if isinstance(shown, Scene):
        draw = shown.draw
        return shown._replace(draw=lambda canvas, *args: draw(canvas, *unwrapped(*args)))
    if isinstance(shown, Page):
        write = shown.write

        def write_own(moments: Iterable[Snapshot], task: Task) -> str | None:
            rest = (unwrapped(moment, task) for moment in moments)
            first, drawn = next(rest)
            return write(itertools.chain([first], (moment for moment, _ in rest)), drawn)

        return shown._replace(write=write_own)
    return shown


def in_guessing_order() -> list[str]:
    """The suites, with those that JAX steps first, as some of their names are hosted too."""

    def is_hosted(suite: str) -> bool:
        with contextlib.suppress(InputError):
            return getattr(adapter(suite), "HOSTED", False)
        return False

    return sorted(names(), key=is_hosted)


def key_problems(config: EnvConfig) -> dict[str, str]:
    """By key, below `env`: those that are set, and that its suite does not offer."""
    offered = getattr(adapter(config.backend), "OFFERS", ())
    return {
        key: f"{config.backend} {why}."
        for key, why in _OPTIONAL_KEYS.items()
        if config[key] and key not in offered
    }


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
    for other in in_guessing_order():
        try:
            if other != config.backend and task in adapter(other).tasks():
                return f"{message} Set env.backend={other}."
        except InputError:
            continue
    if not suite.tasks():
        return f"{message} Name your own class, as file.py:Class or package.module:Class."
    return f"{message} {suggest(task, suite.tasks())}"


def make_env(
    configs: Sequence[EnvConfig],
    stored: Mapping[str, Any] | None = None,
    held_out: Sequence[EnvConfig] = (),
) -> Env:
    """`stored` is the summary of a run that has already trained on these tasks."""
    spaces = Spaces.from_json(stored["spaces"]) if stored else None
    groups = ["env"] * len(configs) + ["eval_env"] * len(held_out)
    entries = list(zip(groups, (*configs, *held_out), strict=True))
    first, *_ = batches = [_make_copies(*entry, spaces) for entry in entries]
    for group, batch in zip(groups, batches, strict=True):
        if batch.task.spaces != first.task.spaces:
            raise InputError(
                f"{group}: one policy cannot serve both '{first.name}' and '{batch.name}', as "
                f"their spaces differ in {first.task.spaces.difference(batch.task.spaces)}."
            )
    said: dict[str, str] = {}
    for (group, config), batch in zip(entries, batches, strict=True):
        for warning in batch.task.warnings:
            said.setdefault(f"{config.task}: {warning}", group)
    for warning, group in said.items():
        log.warning(f"{group}.task {warning}")
    return Env(batches[: len(configs)], batches[len(configs) :])


def _make_copies(group: str, config: EnvConfig, stored: Spaces | None) -> Copies:
    suite, own = adapter(config.backend), user_task(config.task)
    try:
        if getattr(suite, "HOSTED", False):
            copies = hosted.make_copies(config, suite, stored)
            copies.info = config.info
            return copies
        user_class = task_class(config.task, suite.base_class()) if is_own(config.task) else None
        return copies_for(config, suite.make(config, user_class), stored)
    except InputError as error:
        key, hint = re.match("env_kwargs|init_params|randomize|info", str(error)), ""
        if key and group != "env":
            hint = f"\nUnless {group}.{key[0]} is {{}}, it has env's too."
        raise InputError(f"{group}.task {config.task}: {error}{hint}") from error
    except Exception as error:
        why = _failure(error, own[0] if own else None)
        raise InputError(f"{group}.task {config.task}: it failed to start. {why}") from error


def copies_for(config: EnvConfig, task: Task, stored: Spaces | None = None) -> Copies:
    keys = {name: config[name] for name in ("info", "randomize", "action_repeat")}
    return Copies(label(config), task, config.num_envs, stored, **keys)


def _failure(error: Exception, file: Path | None) -> str:
    fix = "Check env.env_kwargs and env.init_params"
    if isinstance(error, NotImplementedError) and not str(error):
        fix = f"Define {traceback.extract_tb(error.__traceback__)[-1].name} in its class"
    elif isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        fix = "Its reset and step are traced by JAX: use jax.numpy, and jnp.where in place of `if`"
    return f"{describe(error, file).rstrip(': ')}\n{fix}; debug=true shows the traceback."
