"""Laying one tree of config over another."""

import dataclasses
from collections.abc import Sequence

from scanrl._config import syntax
from scanrl._config.groups import GROUPS, HELD_OUT, MOUNT
from scanrl._config.problems import Problems
from scanrl._core.options.nodes import Node
from scanrl._core.options.problems import join


def nested(path: Sequence[str], node: Node) -> Node:
    for name in reversed(path):
        node = Node({name: node}, node.origin, folder=node.folder)
    return node


def merge(under: Node | None, over: Node, problems: Problems, key: str = "") -> Node:
    """Mappings merge key by key. Anything else replaces what was there."""
    by_index = bool(over.entries) and all(name.isdecimal() for name in over.entries)
    if key == HELD_OUT and over.entries and (under is None or under.is_null or not under.value):
        under = over.holding([]) if by_index else None
    if under is None:
        return over
    if over.value == syntax.MISSING and not over.literal:
        return under
    is_override = over.typed is not None
    if (
        over.is_null
        and not is_override
        and (under.entries or key == "env" or syntax.is_whole_reference(under))
    ):
        is_empty_group = over.value == "" or key.removeprefix(f"{MOUNT}.") in GROUPS
        return under if is_empty_group else over
    if key.startswith("sweep.") and not by_index and bool(under.entries) != bool(over.entries):
        under, over = _side_by_side(under, over)
    if not isinstance(over.value, dict) or (is_override and not over.value):
        return dataclasses.replace(over, earlier=under.earlier or under)
    if syntax.is_whole_reference(under):
        return dataclasses.replace(over, beneath=under)
    if key in ("env", HELD_OUT) and by_index and not isinstance(under.value, list):
        under = under.holding([under])
    if isinstance(under.value, list) and by_index:
        return _merge_items(under, over, problems, key)
    if isinstance(under.value, list) and key in ("env", HELD_OUT):
        return under.holding([merge(item, over, problems, "env.*") for item in under.value])
    if not isinstance(under.value, dict):
        return over
    entries = dict(under.entries)
    for name, node in over.entries.items():
        entries[name] = merge(entries.get(name), node, problems, join(key, name))
    return under.holding(entries)


def _side_by_side(under: Node, over: Node) -> tuple[Node, Node]:
    """`sweep.env` and `sweep.env.num_envs` are two keys. The first is kept under the name ""."""
    if "" not in under.entries and not all(x.value and not x.is_null for x in (under, over)):
        return under, over
    under, over = (x if x.entries else Node({"": x}, x.origin) for x in (under, over))
    return under, over


def _merge_items(under: Node, over: Node, problems: Problems, key: str) -> Node:
    items = {str(index): item for index, item in enumerate(under.value)}
    for name, node in over.entries.items():
        if name in items:
            items[name] = merge(items[name], node, problems, join(key, name))
        elif key == HELD_OUT and name == str(len(items)):
            items[name] = node
        else:
            message = f"there is no such entry. {key} has {len(items)}, numbered from 0."
            problems.add(join(key, name), message, node.origin)
    return under.holding(list(items.values()))
