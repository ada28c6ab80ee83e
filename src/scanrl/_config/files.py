"""The Python files that a config names: its algorithm, its workflow and its environments."""

import contextlib
import dataclasses
import os
import typing
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import Any

from scanrl._config.code.modules import (
    algorithm_path,
    is_workflow,
    load_algorithm,
    shipped_algorithms,
)
from scanrl._config.problems import Problems
from scanrl._core.errors import InputError, describe
from scanrl._core.options import BaseConfig
from scanrl._core.options.hints import walk
from scanrl._core.options.nodes import Node
from scanrl._core.options.rules import hints_of

WORKFLOW_KEYS = ("pop_size", "num_iters", "workflow_steps_per_iter", "search_space")
_stand_ins: ContextVar[Mapping[Path, Path]] = ContextVar("stand_ins", default=MappingProxyType({}))


@contextlib.contextmanager
def standing_in(files: Mapping[Path, Path]) -> Iterator[None]:
    """Within this, a config that names one of these Python files gets the other."""
    token = _stand_ins.set(files)
    try:
        yield
    finally:
        _stand_ins.reset(token)


def _or_stand_in(path: Path) -> Path:
    return _stand_ins.get().get(Path(os.path.realpath(path)), path)


def locate(file: str, node: Node) -> Path:
    """A path that `node` states: beside its config file, or else from the working directory."""
    path = Path(os.path.expanduser(file))
    beside = (node.folder or Path()) / path
    found = path if os.path.isfile(path) and not os.path.isfile(beside) else beside
    return _or_stand_in(Path(os.path.realpath(found)))


def load_module(name: str | Path) -> ModuleType:
    """An algorithm or a workflow, with a `Config` that can be read."""
    module = load_algorithm(_or_stand_in(algorithm_path(name)))
    config = getattr(module, "Config", None)
    if not (isinstance(config, type) and issubclass(config, BaseConfig)):
        raise InputError(f"{name}: its Config must be a dataclass that subclasses BaseConfig.")
    try:
        bare = next(_not_dataclasses(config, set()), None)
        declared = {key for key, _, _ in walk(config)}
    except Exception as error:
        raise InputError(f"{name}: a type in its Config is unknown. {describe(error)}") from error
    if bare:
        raise InputError(f"{name}: put @dataclass above its {bare.__name__}.")
    if "type" in declared:
        raise InputError(f"{name}: policy.type names the algorithm. Rename its Config's `type`.")
    if is_workflow(module) and (missing := [key for key in WORKFLOW_KEYS if key not in declared]):
        raise InputError(f"{name}: a workflow's Config must declare {', '.join(missing)}.")
    return module


def _not_dataclasses(hint: Any, seen: set[type]) -> Iterator[type]:
    """The config classes in and below a type whose options would be ignored."""
    for inner in typing.get_args(hint):
        yield from _not_dataclasses(inner, seen)
    if not isinstance(hint, type) or not dataclasses.is_dataclass(hint) or hint in seen:
        return
    seen.add(hint)
    for cls in filter(dataclasses.is_dataclass, hint.__mro__):
        # From Python 3.14, a class's annotations are made when asked for, and are not in vars().
        declares = getattr(cls, "__annotations__", None) or any(
            isinstance(value, dataclasses.Field) for value in vars(cls).values()
        )
        if declares and "__dataclass_fields__" not in vars(cls):
            yield cls
    for inner in hints_of(hint).values():
        yield from _not_dataclasses(inner, seen)


def stated_algorithm(node: Node | None, problems: Problems) -> ModuleType | None:
    if node is None or node.is_null or not node.text:
        fix = "Give --config, or set this to a shipped algorithm or a .py file."
        problems.refuse("policy.type", f"is required. {fix}", node.origin if node else "")
        return None
    module = _load(node.text, node, "policy.type", problems)
    if module and is_workflow(module):
        message = "names a workflow. Name the algorithm to train, and the workflow in workflow_cls."
        problems.refuse("policy.type", message, node.origin)
        return None
    return module


def stated_workflow(node: Node | None, problems: Problems) -> ModuleType | None:
    if node is None or node.is_null:
        return load_module("pbt")
    text = node.text or ""
    last = text.rpartition(".")[2].lower()
    if text == "pbt":
        return load_module("pbt")
    module = _load(text, node, "workflow_cls", problems) if last == "py" else None
    if module and is_workflow(module):
        return module
    if problems.sound("workflow_cls"):
        message = f"{node.describe()} is not a PBT workflow. Give PBTWorkflow, or a copy of pbt.py."
        problems.refuse("workflow_cls", message, node.origin)
    return None


def written_name(module: ModuleType, paths: Mapping[str, str]) -> str:
    """How a config names a module: as `paths` says, by its shipped name, or by its path."""
    file = str(module.__file__)
    names = {str(path.resolve()): name for name, path in shipped_algorithms().items()}
    return paths.get(file) or names.get(file, file)


def _load(text: str, node: Node, key: str, problems: Problems) -> ModuleType | None:
    try:
        return load_module(locate(text, node) if text.endswith(".py") else text)
    except InputError as error:
        problems.refuse(key, str(error), node.origin)
        return None
