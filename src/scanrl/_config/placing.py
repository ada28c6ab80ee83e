"""Where a file's content goes in the whole config."""

import dataclasses
from typing import NamedTuple

from scanrl._config.groups import GROUPS, HELD_OUT, MOUNT
from scanrl._config.merge import nested
from scanrl._config.spellings import RECORDERS
from scanrl._config.syntax import Key
from scanrl._core.options import hints
from scanrl._core.options.nodes import Node
from scanrl._core.settings import EnvConfig

_SHARED = ("env", HELD_OUT, "seed", "debug", "verbose", "log", "cluster")  # never under MOUNT
_INTERVAL = ("train", "eval_interval")  # which PBT drops, without a warning if it is mounted
_TOP = {*GROUPS, *_SHARED, "num_seeds", "sweep", RECORDERS, "pop_size", "search_space"}


class Place(NamedTuple):
    mount: Key = ()  # stands for the top, in this file and those that it includes
    inner: Key = ()  # where the file's own keys go below that


def is_whole(content: Node) -> bool:
    """Whether a file is written from the top of a config, and not from inside a group."""
    return not _TOP.isdisjoint(content.entries)


def place_of(content: Node, group: str, package: str, header: str, includer: Place) -> Place:
    """`package` follows `@` in `defaults`, and wins over the file's `# @package` header."""
    home, mount = _home(group), includer.mount
    stated = package if package not in ("", group) else header
    parts = tuple(part for part in stated.split(".") if part not in ("", "_global_"))
    if parts == ("_here_",):
        return includer
    if parts not in ((), ("_group_",), home):
        if stated == package and package.split(".")[0] not in (*_TOP, "_global_"):
            return Place((*mount, *includer.inner, *parts))
        mount = mount[:1] if mount[:1] == (MOUNT,) else ()
        if parts[0] == MOUNT:
            mount, parts = (MOUNT,), parts[1:]
        if parts and parts != home:
            return Place((*mount, *parts))
    may_be_whole = stated == "_global_" or "/" in group
    if not home or home[0] in content.entries or (may_be_whole and is_whole(content)):
        return Place(mount)
    return Place(mount, home[:-1] if home[-1] in content.entries else home)


def _home(group: str) -> Key:
    """The key that a folder of files stands for. Those below `env` may only sort its tasks."""
    parts = tuple(group.split("/"))
    if parts[0] == "env" and hints.options(EnvConfig).keys().isdisjoint(parts[1:2]):
        return ("env",)
    return parts if parts[0] in GROUPS else ()


def placed(content: Node, place: Place) -> Node:
    content = nested(place.inner, content)
    if place.mount and (interval := content.at(_INTERVAL)):
        content = content.with_node(_INTERVAL, dataclasses.replace(interval, mounted=True))
    shared = {k: v for k, v in content.entries.items() if k in _SHARED and place.mount == (MOUNT,)}
    whole = nested(place.mount, content.without(*shared))
    return whole.holding(whole.entries | shared)
