"""Loading Python files that the user names: algorithms, workflows and environments."""

import hashlib
import importlib.resources
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from scanrl._core.errors import InputError, suggest

CONTRACT = ("Config", "init", "train", "act", "value")


def shipped(package: str) -> Path:
    """The folder of `scanrl.algos`, `scanrl.configs` or `scanrl.envs`."""
    return Path(str(importlib.resources.files(f"scanrl.{package}")))


def shipped_algorithms() -> dict[str, Path]:
    files = sorted(shipped("algos").glob("[!_]*.py"))
    return {path.stem: path for path in files}


def load_file(path: Path) -> ModuleType:
    """Run a Python file as a module, once for each content that it has had."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None
    name = "_scanrl_" + hashlib.sha256(bytes(path.resolve()) + source).hexdigest()[:16]
    if name in sys.modules:
        return sys.modules[name]
    module = sys.modules[name] = ModuleType(name)  # dataclasses look their module up as it runs
    module.__file__ = str(path.resolve())
    vars(module)["__source__"] = source  # what a run directory keeps, even if the file is edited
    sys.path.append(str(path.resolve().parent))  # for modules that lie beside it
    try:
        exec(compile(source, module.__file__, "exec"), vars(module))
    except Exception as error:
        del sys.modules[name]
        raise InputError(f"{path}: cannot be loaded. {describe(error, path)}") from error
    finally:
        sys.path.remove(str(path.resolve().parent))
    return module


def describe(error: BaseException, path: Path | None = None) -> str:
    """An exception in one line, with the line of `path` that it passed through last."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if path and frame.filename == str(path.resolve())]
    message = str(error).strip().split("\n")[0]
    return f"{f'Line {lines[-1]}: ' if lines else ''}{type(error).__name__}: {message}"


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
