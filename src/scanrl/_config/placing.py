"""Where a file's content goes in the whole config."""

import dataclasses
from typing import NamedTuple

from scanrl._config.groups import GROUPS, MOUNT
from scanrl._config.merge import nested
from scanrl._config.spellings import RECORDERS
from scanrl._config.syntax import Key
from scanrl._core.options.nodes import Node

_SHARED = ("env", "seed", "debug", "verbose", "log", "cluster")  # never under MOUNT
_INTERVAL = ("train", "eval_interval")  # which PBT drops, without a warning if it is mounted
_TOP = {*GROUPS, *_SHARED, "num_seeds", "sweep", RECORDERS, "pop_size", "search_space"}


class Place(NamedTuple):
    mount: Key = ()  # stands for the top, in this file and those that it includes
    inner: Key = ()  # where the file's own keys go below that


def place_of(content: Node, group: str, package: str, header: str, includer: Place) -> Place:
    """`package` follows `@` in `defaults`, and wins over the file's `# @package` header."""
    home = tuple(group.split("/"))
    home = () if home[0] not in GROUPS else home[:1] if home[0] == "env" else home
    stated = package if package not in ("", group) else header
    parts = tuple(part for part in stated.split(".") if part not in ("", "_global_"))
    mount = includer.mount
    if parts == ("_here_",):
        return includer
    if parts not in ((), ("_group_",), home):
        if stated == package and parts[0] not in _TOP and not stated.startswith("_global_"):
            return Place(mount, (*includer.inner, *parts))
        if parts[0] == MOUNT:
            mount, parts = (*mount, MOUNT), parts[1:]
        if parts and parts != home:
            return Place(mount, parts)
    is_whole = stated == "_global_" or len(home) > 1
    if not home or home[0] in content.entries or (is_whole and _TOP & content.entries.keys()):
        return Place(mount)
    return Place(mount, home[:-1] if home[-1] in content.entries else home)


def placed(content: Node, place: Place) -> Node:
    content = nested(place.inner, content)
    if place.mount and (interval := content.at(_INTERVAL)):
        content = content.with_node(_INTERVAL, dataclasses.replace(interval, mounted=True))
    shared = {k: v for k, v in content.entries.items() if k in _SHARED and place.mount == (MOUNT,)}
    whole = nested(place.mount, content.without(*shared))
    return whole.holding(whole.entries | shared)
