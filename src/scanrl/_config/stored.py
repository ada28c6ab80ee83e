"""Runs that exist already, which go on as they began whatever is refused of a new one."""

import os
from collections.abc import Iterator
from pathlib import Path

from scanrl._config import syntax
from scanrl._config.problems import Problems
from scanrl._config.read import read_file
from scanrl._config.schema import LogConfig
from scanrl._core.options.nodes import Node


def is_run(folder: Path) -> bool:
    return all(os.path.isfile(folder / name) for name in ("config.yaml", "summary.json"))


def is_runs_config(path: Path) -> bool:
    beside = os.path.isfile(path.with_name("algorithm.py"))
    return path.name == "config.yaml" and beside and is_run(path.parent)


def named_run(tree: Node) -> Path | None:
    """The run that a config's `log` keys name, if it exists."""
    log = tree.entries.get("log", Node("")).entries
    name, parent = log.get("name", Node("")), log.get("log_dir", Node(LogConfig().log_dir))
    if name.is_null or not name.text or parent.text is None:
        return None
    folder = Path(os.path.expanduser(parent.text), name.text)
    return folder if is_run(folder) else None


def began_unresolved(tree: Node) -> bool:
    """Whether a config, taken as plain text, names a run that kept a reference of it as text."""
    written = {(key[-1], os.path.expanduser(x.value)) for key, x in syntax.active_nodes(tree)}
    if not written or not (run := named_run(tree)):
        return False
    root = read_file(run / "config.yaml", Problems(), literal=True).root
    return not written.isdisjoint(_texts(root))


def _texts(node: Node) -> Iterator[tuple[str, str]]:
    for name, child in syntax.children(node).items():
        yield from [(name, child.value)] if child.is_text else _texts(child)
