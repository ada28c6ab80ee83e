"""Putting a file's content in its place, laying one tree over another, and removing a key."""

from collections.abc import Sequence
from typing import NamedTuple

from scanrl._config import syntax
from scanrl._config.read import Override
from scanrl._core.options.data import (
    Data,
    Key,
    Text,
    as_list,
    children,
    described,
    entries,
    is_null,
    is_removal,
    join,
    nested,
    source_of,
    to_python,
    without,
)
from scanrl._core.options.declare import options
from scanrl._core.options.problems import MOUNT, Problems
from scanrl._core.options.settings import GROUPS, HELD_OUT, EnvConfig

_SHARED = ("env", HELD_OUT, "seed", "debug", "verbose", "log", "cluster")  # never under MOUNT
_RUNS = ("policy.teacher", "train.init_from")  # where a path is short for `{run: path}`
_TOP = {*GROUPS, *_SHARED, "num_seeds", "sweep", "recorders", "pop_size", "search_space"}


class Place(NamedTuple):
    """Where a file's content goes in the whole config."""

    mount: Key = ()  # stands for the top, in this file and those that it includes
    inner: Key = ()  # where the file's own keys go below that


def is_whole(content: Data) -> bool:
    """Whether a file is written from the top of a config, and not from inside a group."""
    return not _TOP.isdisjoint(entries(content))


def place_of(content: Data, group: str, package: str, header: str, includer: Place) -> Place:
    """`package` follows `@` in `defaults`, and wins over the file's `# @package` header."""
    home, mount = _home(group), includer.mount
    stated = package if package not in ("", group) else header
    parts = tuple(part for part in stated.split(".") if part not in ("", "_global_"))
    if parts not in ((), home):
        if stated == package and package.split(".")[0] not in (*_TOP, "_global_"):
            return Place((*mount, *includer.inner, *parts))
        mount = mount[:1] if mount[:1] == (MOUNT,) else ()
        if parts[0] == MOUNT:
            mount, parts = (MOUNT,), parts[1:]
        if parts and parts != home:
            return Place((*mount, *parts))
    may_be_whole = stated == "_global_" or "/" in group
    if not home or home[0] in entries(content) or (may_be_whole and is_whole(content)):
        return Place(mount)
    return Place(mount, home[:-1] if home[-1] in entries(content) else home)


def _home(group: str) -> Key:
    """The key that a folder of files stands for. Those below `env` may only sort its tasks."""
    parts = tuple(group.split("/"))
    if parts[0] == "env" and options(EnvConfig).keys().isdisjoint(parts[1:2]):
        return ("env",)
    return parts if parts[0] in GROUPS else ()


def placed(content: Data, place: Place) -> Data:
    source = source_of(content)
    content = nested(place.inner, content, source)
    shared = {k: x for k, x in entries(content).items() if k in _SHARED and place.mount == (MOUNT,)}
    return entries(nested(place.mount, without(content, *shared), source)) | shared


def merge(
    under: Data, over: Data, problems: Problems, key: str = "", is_override: bool = False
) -> Data:
    """Mappings merge key by key. Anything else replaces what was there.

    In a file an empty group changes nothing. In an override, `null` and `{}` clear it.
    """
    by_index = bool(entries(over)) and all(name.isdecimal() for name in over)
    if key == HELD_OUT and entries(over) and (is_null(under) or not under):
        under = [] if by_index else None
    if under is None:
        return over
    if over == syntax.MISSING and not over.literal:
        return under
    has_keys = entries(under) or key == "env" or syntax.is_whole_reference(under)
    if is_null(over) and has_keys and not is_override:
        is_empty_group = over == "" or key.removeprefix(f"{MOUNT}.") in GROUPS
        return under if is_empty_group else over
    if key.startswith("sweep.") and not by_index and bool(entries(under)) != bool(entries(over)):
        under, over = _both_swept(under, over)
    if not isinstance(over, dict) or (is_override and not over):
        return over
    if syntax.is_whole_reference(under):
        return over | {under.with_text(syntax.BENEATH): under}
    if by_index and (key in ("env", HELD_OUT) or isinstance(under, list)):
        return _merge_items(as_list(under), over, problems, key, is_override)
    if isinstance(under, list) and key in ("env", HELD_OUT):
        return [merge(item, over, problems, "env.*", is_override) for item in under]
    if key.removeprefix(f"{MOUNT}.") in _RUNS and isinstance(under, Text) and not is_null(under):
        under = {under.with_text("run"): under}
    if not isinstance(under, dict):
        return over
    merged, names = dict(under), {}
    for name, value in over.items():
        merged[name] = merge(under.get(name), value, problems, join(key, name), is_override)
        if key.partition(".")[0] == "sweep" and name in under and is_removal(merged[name]):
            del merged[name]
        elif merged[name] is not under.get(name):
            names[name] = name  # which knows the later file and line
    return {names.get(name, name): value for name, value in merged.items()}


def _both_swept(under: Data, over: Data) -> tuple[Data, Data]:
    """`sweep.env` and `sweep.env.num_envs` are two keys. The first is kept under the name ""."""
    if "" in entries(under) or all(x and not is_null(x) for x in (under, over)):
        under, over = (x if entries(x) else {source_of(x).with_text(""): x} for x in (under, over))
    return under, over


def _merge_items(
    under: list[Data], over: dict[Text, Data], problems: Problems, key: str, is_override: bool
) -> list[Data]:
    items = children(under)
    for name, value in over.items():
        if name in items:
            items[name] = merge(items[name], value, problems, join(key, name), is_override)
        elif key == HELD_OUT and name == str(len(items)):
            items[name] = value
        else:
            message = f"there is no such entry. {key} has {len(items)}, numbered from 0."
            problems.add(join(key, name), message, name.origin)
    return list(items.values())


def removed(tree: Data, path: Sequence[str], override: Override, problems: Problems) -> Data:
    """For `~key`: the tree without the key at `path`, which then has its default."""
    gone: list[Data] = []
    rest = _without(tree, list(path), gone)
    if not gone:
        message = "the config does not set this, so there is nothing to remove."
        problems.add(override.key, message, override.origin)
    for value in gone:
        if override.value is not None and to_python(value) != to_python(override.value):
            message = f"is {described(value)}, so it is not removed. Leave out the value."
            problems.add(override.key, message, override.origin)
    return rest


def _without(data: Data, path: list[str], gone: list[Data]) -> Data:
    if isinstance(data, list):
        if not path[0].isdecimal():  # as `env.num_envs` sets every entry
            return [_without(item, path, gone) for item in data]
        return list(_without(children(data), path, gone).values())
    if (dotted := ".".join(path)) in entries(data):  # a swept option's name may have dots
        gone.append(data[dotted])
        return without(data, dotted)
    if path[0] in entries(data):
        return data | {path[0]: _without(data[path[0]], path[1:], gone)}
    return _without(data, path[1:], gone) if path[0] == "0" and path[1:] else data
