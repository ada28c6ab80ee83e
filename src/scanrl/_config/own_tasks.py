"""Tasks that are the user's own classes: how they are named, found and loaded."""

import inspect
from pathlib import Path

from scanrl._core.errors import InputError, suggest
from scanrl._core.modules import load_file
from scanrl._core.settings import EnvConfig


def user_task(task: str) -> tuple[Path, str] | None:
    """The file and class of a task given as `file.py:Class`."""
    file, _, name = task.rpartition(":")
    return (Path(file), name) if file.endswith(".py") else None


def label(config: EnvConfig) -> str:
    own = user_task(config.task)
    return config.name or (own[1] if own else config.task)


def load_class(path: Path, name: str, base: type) -> type:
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
