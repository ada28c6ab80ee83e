"""Moving other kits' keys to their homes in each layer, so that later layers override them."""

import re
from collections.abc import Sequence

from scanrl._config import syntax
from scanrl._config.groups import MOUNT
from scanrl._config.merge import merge, nested
from scanrl._config.problems import Problems
from scanrl._config.spellings import CONSOLE, KWARGS, RECORDERS
from scanrl._core.options.nodes import Node


def home_of(key: Sequence[str]) -> list[str]:
    """A dotted key's parts, once the shorthands have moved."""
    if list(key) == [RECORDERS]:
        return ["log", "backend"]
    return [name for at, name in enumerate(key) if (*key[at - 1 : at], name) != ("policy", KWARGS)]


def without_shorthands(layer: Node, problems: Problems) -> Node:
    entries = dict(layer.entries)
    if entries.get(MOUNT, Node("")).entries:
        entries[MOUNT] = without_shorthands(entries[MOUNT], problems)
    policy = entries.get("policy", Node(""))
    kwargs = policy.entries.get(KWARGS)
    if kwargs and (kwargs.is_null or isinstance(kwargs.value, dict)):
        for name in kwargs.entries.keys() & policy.entries.keys():
            message = f"is also under {KWARGS} ({kwargs.entries[name].origin}). Keep one."
            problems.add(f"policy.{name}", message, policy.entries[name].origin)
        entries["policy"] = policy.holding(policy.without(KWARGS).entries | _lifted(kwargs).entries)
    if recorders := entries.pop(RECORDERS, None):
        if "backend" in entries.get("log", Node("")).entries:
            problems.add(RECORDERS, "is short for log.backend. Keep one.", recorders.origin)
        given = recorders.value if isinstance(recorders.value, list) else [recorders]
        loggers = [item for item in given if str(item.value).lower() != CONSOLE]
        backend = Node(loggers or "none", recorders.origin)
        entries["log"] = merge(entries.get("log"), nested(["backend"], backend), problems, "log")
    return layer.holding(entries)


def _lifted(node: Node, depth: int = 0) -> Node:
    """A mapping that gives way to its entries: a reference that climbs out has one less to go."""
    if syntax.is_active(node):
        return node.holding(re.sub(rf"(?<!\\)(\$\{{\s*\.{{{depth}}})\.", r"\1", node.value))
    if node.is_text:
        return node
    items = {name: _lifted(child, depth + 1) for name, child in syntax.children(node).items()}
    return node.holding(list(items.values()) if isinstance(node.value, list) else items)
