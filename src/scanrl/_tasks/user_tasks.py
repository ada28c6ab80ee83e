"""Tasks that are the user's own classes: how they are named, found and loaded."""

import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path
from types import ModuleType

from scanrl._core.errors import InputError, describe, suggest
from scanrl._core.options.settings import EnvConfig
from scanrl._tasks.project import imports
from scanrl._tasks.project.loading import load_file

IN_MODULE = re.compile(r"(?P<module>[^\W\d]\w*(\.\w+)*):(?P<name>\w[\w./-]*)")
_FOREIGN = {
    "gym": "is written for the old `gym` package. Import gymnasium in its place, return "
    "(obs, info) from reset and five values from step, and set env.backend=gymnasium.",
    "pettingzoo": "is a PettingZoo game, and scanrl's teams must be written in JAX. Use JaxMARL's "
    "version of it, or a scanrl.Task with num_agents. To train one of its agents, put it in a "
    "gymnasium.Env whose step also plays the others, and set env.backend=gymnasium.",
}


class NoSuchClass(InputError):
    """A file runs, and does not define the name."""


class OtherBase(InputError):
    """A class does not extend the one that its suite asks for."""


def foreign(module: str | None) -> str | None:
    """Why an environment that is built on this module cannot be used, if that is known."""
    return _FOREIGN.get(str(module).partition(".")[0])


def user_task(task: str) -> tuple[Path, str] | None:
    """The file and class of a task given as `file.py:Class`."""
    file, _, name = task.rpartition(":")
    return (Path(file), name) if file.endswith(".py") else None


def is_own(task: str) -> bool:
    """Whether a task is `file.py:Class` or `package.module:Class`, rather than a suite's id."""
    return bool(user_task(task) or IN_MODULE.fullmatch(task))


def label(config: EnvConfig) -> str:
    return config.name or (config.task.rpartition(":")[2] if is_own(config.task) else config.task)


def own_problem(task: str) -> str | None:
    """Why a located task for which `is_own` holds names nothing. No code is run."""
    if own := user_task(task):
        return None if own[0].is_file() else f"there is no file {own[0]}."
    module = task.partition(":")[0]
    first = module.partition(".")[0]
    top = imports.on_path(first) or imports.look(first, [Path.cwd()])
    if why := foreign(first):
        return f"it {why}"
    if first in sys.modules and (not top or imports.is_installed(first, top)):
        return None  # it may make its modules as it is imported
    if not top:
        return (
            f"there is no module {first} beside the config, in the working directory or among the "
            "installed packages. Install it, or give the class as path/to/file.py:Class."
        )
    found = imports.chain(module, top)
    if module in found:
        return None if found[module].file else f"{module} is a folder. Name a module in it."
    last, place = found.popitem()
    missing = module.removeprefix(f"{last}.").partition(".")[0]
    known = [each.name for each in pkgutil.iter_modules(map(str, place.folders))]
    return f"{last} has no module {missing}. {suggest(missing, known)}"


def task_class(task: str, base: type) -> type:
    """The class of a located task for which `is_own` holds. It must subclass `base`."""
    if own := user_task(task):
        return load_class(*own, base)
    module, _, name = task.partition(":")
    try:
        loaded = importlib.import_module(module)
    except Exception as error:
        raise InputError(f"{module} cannot be imported. {describe(error)}") from error
    return _class_in(loaded, name, base)


def load_class(path: Path, name: str, base: type) -> type:
    return _class_in(task_file(path), name, base)


def task_file(path: Path) -> ModuleType:
    try:
        return load_file(path)
    except InputError as error:
        cause = error.__cause__
        if isinstance(cause, ModuleNotFoundError) and (why := foreign(cause.name)):
            raise InputError(f"{path.name} {why}") from error
        raise


def _class_in(module: ModuleType, name: str, base: type) -> type:
    classes = {
        name: value
        for name, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, base) and value is not base
    }
    if name in classes:
        return classes[name]
    if hasattr(module, name):
        given = getattr(module, name)
        for each in (*getattr(given, "__mro__", ()), given):
            home = getattr(each, "__module__", None) or getattr(each, "__name__", "")
            if why := foreign(home):
                raise InputError(f"{name} {why}")
        wanted = f"{base.__module__.split('.')[0]}'s {base.__name__}"
        raise OtherBase(f"{name} is not a subclass of {wanted}. Check env.backend.")
    raise NoSuchClass(f"the file has no class {name}. {suggest(name, classes)}")
