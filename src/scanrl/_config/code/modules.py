"""Loading Python files that the user names: algorithms, workflows and environments."""

import importlib.resources
from pathlib import Path
from types import ModuleType
from typing import Any

from scanrl._config.code.entries import entry_of
from scanrl._core.errors import InputError, describe, suggest

CONTRACT = ("Config", "init", "train", "act", "value")


def shipped(package: str) -> Path:
    """The folder of `scanrl.algos`, `scanrl.configs` or `scanrl.envs`."""
    return Path(str(importlib.resources.files(f"scanrl.{package}")))


def shipped_algorithms() -> dict[str, Path]:
    files = sorted(shipped("algos").glob("[!_]*.py"))
    return {path.stem: path for path in files}


def load_file(path: Path) -> ModuleType:
    """Run a Python file as a module, once for each content that it and its project have had."""
    try:
        entry = entry_of(path)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    try:
        return entry.project.load(entry.path, entry.package, entry.name)
    except Exception as error:
        raise InputError(f"{path}: cannot be loaded. {describe(error, entry.path)}") from error


def algorithm_path(name: str | Path) -> Path:
    """The file of a shipped algorithm's name, or the path itself."""
    if str(name).endswith(".py"):
        return Path(name).expanduser()
    known = shipped_algorithms()
    if str(name).lower() not in known:
        raise InputError(
            f"'{name}' is neither a shipped algorithm nor a .py file. {suggest(str(name), known)}"
        )
    return known[str(name).lower()]


def is_workflow(module: ModuleType) -> bool:
    """Whether a file drives a population, like `pbt.py`, rather than training one agent."""
    return hasattr(module, "iterate") and not hasattr(module, "train")


def load_algorithm(name: str | Path) -> Any:
    """Load a shipped algorithm by name, or any algorithm file by path, as a module."""
    path = algorithm_path(name)
    module = load_file(path)
    missing = [name for name in CONTRACT if not hasattr(module, name)]
    if missing and not is_workflow(module):
        raise InputError(
            f"{path}: is not an algorithm file, as it does not define {', '.join(missing)}. "
            "Start from a shipped one: scanrl copy ppo mine.py"
        )
    return module
