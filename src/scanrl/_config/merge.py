"""Laying one tree of config over another."""

import dataclasses
from collections.abc import Sequence

from scanrl._config.problems import AGENT_GROUPS, MOUNT, Problems
from scanrl._core.options.nodes import Node
from scanrl._core.options.problems import join

GROUPS = (*AGENT_GROUPS, MOUNT, "env", "log", "cluster")


def nested(path: Sequence[str], node: Node) -> Node:
    for name in reversed(path):
        node = Node({name: node}, node.origin, folder=node.folder)
    return node


def merge(under: Node | None, over: Node, problems: Problems, key: str = "") -> Node:
    """Mappings merge key by key. Anything else replaces what was there."""
    if under is None:
        return over
    is_override = over.typed is not None
    if over.is_null and not is_override and (under.entries or key == "env"):
        is_empty_group = over.value == "" or key.removeprefix(f"{MOUNT}.") in GROUPS
        return under if is_empty_group else over
    if not isinstance(over.value, dict) or (is_override and not over.value):
        return dataclasses.replace(over, earlier=under.earlier or under)
    by_index = bool(over.entries) and all(name.isdecimal() for name in over.entries)
    if key == "env" and by_index and not isinstance(under.value, list):
        under = under.holding([under])
    if isinstance(under.value, list) and by_index:
        return _merge_items(under, over, problems, key)
    if isinstance(under.value, list) and key == "env":
        return under.holding([merge(item, over, problems, "env.*") for item in under.value])
    if not isinstance(under.value, dict):
        return over
    entries = dict(under.entries)
    for name, node in over.entries.items():
        entries[name] = merge(entries.get(name), node, problems, join(key, name))
    return under.holding(entries)


def _merge_items(under: Node, over: Node, problems: Problems, key: str) -> Node:
    items = {str(index): item for index, item in enumerate(under.value)}
    for name, node in over.entries.items():
        if name in items:
            items[name] = merge(items[name], node, problems, join(key, name))
        else:
            message = f"there is no such entry. {key} has {len(items)}, numbered from 0."
            problems.add(join(key, name), message, node.origin)
    return under.holding(list(items.values()))


def without_shorthands(layer: Node, problems: Problems) -> Node:
    """Move `policy_kwargs` and `recorders` to their homes, so that later layers override them."""
    entries = dict(layer.entries)
    if entries.get(MOUNT, Node("")).entries:
        entries[MOUNT] = without_shorthands(entries[MOUNT], problems)
    policy = entries.get("policy", Node(""))
    kwargs = policy.entries.get("policy_kwargs")
    if kwargs and (kwargs.is_null or isinstance(kwargs.value, dict)):
        for name in kwargs.entries.keys() & policy.entries.keys():
            message = f"is also under policy_kwargs ({kwargs.entries[name].origin}). Keep one."
            problems.add(f"policy.{name}", message, policy.entries[name].origin)
        entries["policy"] = policy.holding(policy.without("policy_kwargs").entries | kwargs.entries)
    if recorders := entries.pop("recorders", None):
        if "backend" in entries.get("log", Node("")).entries:
            problems.add("recorders", "is short for log.backend. Keep one.", recorders.origin)
        given = recorders.value if isinstance(recorders.value, list) else [recorders]
        loggers = [item for item in given if str(item.value).lower() != "log"]
        backend = Node(loggers or "none", recorders.origin)
        entries["log"] = merge(entries.get("log"), nested(["backend"], backend), problems, "log")
    return layer.holding(entries)
