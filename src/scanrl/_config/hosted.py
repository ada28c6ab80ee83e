"""From the `env` options to environments that Python steps, here or in a worker process."""

import contextlib
import importlib
import inspect
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

from scanrl._config.code.entries import entry_of, one_run, stay_in
from scanrl._config.code.modules import load_file
from scanrl._config.own_tasks import is_own, label, located, own_problem, task_class, user_task
from scanrl._core.errors import InputError, describe, suggest
from scanrl._core.hosting.copies import HostCopies
from scanrl._core.hosting.task import HostTask
from scanrl._core.options.nodes import Node
from scanrl._core.settings import EnvConfig
from scanrl._core.spaces import Spaces

_FORM = "Write module:Class, file.py:Class, or {type: module:Class, ...arguments}."


def located_wrappers(config: EnvConfig, node: Node) -> EnvConfig:
    """With each wrapper named so that it means the same from any folder."""

    def found(wrapper: Any) -> Any:
        if isinstance(wrapper, dict) and isinstance(wrapper.get("type"), str):
            return wrapper | {"type": found(wrapper["type"])}
        return located(wrapper, node.entries["wrappers"]) if isinstance(wrapper, str) else wrapper

    return config.replace(wrappers=tuple(map(found, config.wrappers)))


def problems(config: EnvConfig) -> dict[str, str]:
    """By key, below `env`. No code is run."""
    found = {}
    for index, wrapper in enumerate(config.wrappers):
        name = _named(wrapper)[0]
        if not (isinstance(name, str) and is_own(name)):
            found[f"wrappers.{index}"] = f"{name!r:.60} names no class. {_FORM}"
        elif why := own_problem(name):
            found[f"wrappers.{index}"] = why
    if config.num_workers > config.num_envs:
        found["num_workers"] = (
            f"{config.num_workers} processes cannot share {config.num_envs} environment(s). "
            "Lower it, or raise num_envs, which is the total."
        )
    return found


def make_copies(config: EnvConfig, suite: Any, stored: Spaces | None) -> HostCopies:
    opener = partial(_opened, config, suite.__name__)
    return HostCopies(label(config), _task(config, suite), stored, opener)


@contextlib.contextmanager
def _opened(config: EnvConfig, suite: str) -> Iterator[HostTask]:
    with one_run():
        yield _task(config, importlib.import_module(suite))


def _task(config: EnvConfig, suite: Any) -> HostTask:
    """The suite gets each wrapper as its class and its arguments."""
    names = [config.task, *(_named(wrapper)[0] for wrapper in config.wrappers)]
    files = [own[0] for own in map(user_task, names) if own]
    wrappers = tuple(_wrapper(index, *_named(x)) for index, x in enumerate(config.wrappers))
    source = _source(config.task, suite) if is_own(config.task) else None
    task = suite.make(config.replace(wrappers=wrappers), source)
    for project in (entry_of(file).project for file in files):
        stay_in(project)
        task.contexts += (project.entered,) if project.cwd or project.tops else ()
    return task


def _module(name: str) -> ModuleType:
    if own := user_task(name):
        return load_file(own[0])
    try:
        return importlib.import_module(name.partition(":")[0])
    except Exception as error:
        raise InputError(f"{name} cannot be imported. {describe(error)}") from error


def _source(task: str, suite: Any) -> Any:
    """A class; or else an id, which loading the module may have registered."""
    module, name = _module(task), task.rpartition(":")[2]
    is_id = not name.isidentifier() or (suite.has_task(name) and not hasattr(module, name))
    if not is_id:
        return task_class(task, suite.base_class())
    if home := suite.module_of(name):  # as the user's own import, so that a run stores it
        vars(module)["__builtins__"]["__import__"](home)
    return name


def _named(wrapper: Any) -> tuple[Any, dict[str, Any]]:
    if isinstance(wrapper, dict):
        return wrapper.get("type"), {key: x for key, x in wrapper.items() if key != "type"}
    return wrapper, {}


def _wrapper(index: int, name: str, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    module, name = _module(name), name.rpartition(":")[2]
    wrapper = getattr(module, name, None)
    if not callable(wrapper):
        known = [key for key, x in vars(module).items() if inspect.isclass(x)]
        raise InputError(f"wrappers.{index}: there is no class {name}. {suggest(name, known)}")
    return wrapper, arguments
