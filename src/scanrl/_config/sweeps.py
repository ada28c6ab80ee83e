"""Sorting the keys of `sweep` into those that members differ in, and those that take a run each."""

import dataclasses
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from scanrl._config import syntax
from scanrl._config.groups import MOUNT
from scanrl._config.overrides import Override
from scanrl._config.problems import Problems
from scanrl._config.spellings import KWARGS
from scanrl._core.errors import InputError
from scanrl._core.options.nodes import Node
from scanrl._core.options.problems import brief, join

CONFIG = "config"  # the swept key whose values are whole configs
_CODE = ("policy.type", "workflow_cls")
_FIXED = {
    "num_seeds": "Give num_seeds once, or sweep seed.",
    "log.name": "It names the study, and each run gets a folder inside.",
    "log.log_dir": "A study's runs share one folder.",
    "log": "Sweep the keys below it.",
    "sweep": "List the keys in one sweep.",
}


class Axis(NamedTuple):
    """A swept key that takes a run for each value."""

    key: str  # dotted in full, but for PBT's mount
    values: tuple[Node, ...]
    names: tuple[str, ...]  # the ways in which the sweep spells it
    is_group: bool = False  # whether the values name files

    def choose(self, node: Node) -> Override:
        """The override that gives a run one of the values."""
        if self.is_group and node.is_null:
            return Override("~", self.key.lstrip("+"), None, node.origin, self.names)
        if node.value == {} or (node.is_text and not node.quoted):
            node = dataclasses.replace(node, typed=node.value or "{}")
        sign = "+" * self.key.startswith("+")
        return Override(sign, self.key.lstrip("+"), node, node.origin, self.names, self.values)


class IsStudy(InputError):
    """The config describes several runs. Whoever can train a study catches this."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = axes
        super().__init__(
            f"sweep.{brief(axes[0].names[-1])}: this takes a run for each value, so the config is "
            "a study, which can only be trained. Remove it from the sweep, and set one value."
        )


def entries(tree: Node, taken: Collection[str], problems: Problems) -> dict[str, Node]:
    """The sweep by dotted names, without those for which a value has been `taken`."""
    found: dict[str, Node] = {}
    for name, node in _flattened(tree.entries.get("sweep", Node("")), ""):
        if name not in taken:
            found[name] = _later(found.get(name), node, name, problems)
    return found


def stop_at_files(
    tree: Node, taken: Collection[str], is_group: Callable[[str, Node], bool]
) -> None:
    """Raise IsStudy for the keys without whose values no config can be read."""
    problems = Problems()
    swept = entries(tree, taken, problems)
    groups = {name for name, node in swept.items() if is_group(name, node)}
    keys = {
        name: _plain(name)
        for name in swept
        if name in groups or _plain(name) in (CONFIG, *_CODE) or _is_asked_for(tree, name)
    }
    axes = _axes(swept, keys, groups, problems)
    if axes:  # each swept config may have other groups
        raise IsStudy([axis for axis in axes if axis.key == CONFIG] or axes)


def for_members(
    swept: dict[str, Node],
    tunable: Collection[str],
    keys: Collection[str],
    problems: Problems,
) -> dict[str, Node]:
    """The entries that one run can hold, or that name nothing. Any other raises IsStudy.

    `tunable` are the dotted keys in which members can differ, and `keys` are all that there are.
    """
    named = {}
    for name, node in swept.items():
        found = matches(name, tunable) or full_keys(name, keys)
        has_null = isinstance(node.value, list) and any(map(_is_nothing, node.value))
        if len(found) == 1 and (found[0] not in tunable or has_null):
            named[name] = found[0]
    if axes := _axes(swept, named, (), Problems(mounted=problems.mounted)):
        raise IsStudy(axes)
    gone = {name for name, node in swept.items() if node.is_null and node.value and node.earlier}
    return {
        name: node
        for name, node in swept.items()
        if name not in named and (name not in gone or matches(name, tunable))
    }


def matches(name: str, keys: Collection[str]) -> list[str]:
    """The keys that a name is, or else is the end of."""
    name = _plain(name)
    return [name] if name in keys else [key for key in keys if key.endswith(f".{name}")]


def full_keys(name: str, keys: Collection[str]) -> list[str]:
    """What a name may mean: one of `keys`, a group of them, or an entry below one."""
    groups = {key[: dot.start()] for key in keys for dot in re.finditer(r"\.", key)}
    if found := matches(name, [*keys, *sorted(groups.difference(keys))]):
        return found
    parts = _plain(name).split(".")
    for cut in range(len(parts) - 1, 0, -1):
        if found := matches(".".join(parts[:cut]), keys):
            return [".".join([key, *parts[cut:]]) for key in found]
    return []


def _axes(
    swept: dict[str, Node], keys: dict[str, str], groups: Collection[str], problems: Problems
) -> list[Axis]:
    axes = []
    for key in dict.fromkeys(keys.values()):
        names = tuple(name for name in keys if keys[name] == key)
        node = swept[names[0]]
        for name in names[1:]:
            node = _later(node, swept[name], name, problems)
        values = node.value if isinstance(node.value, list) else [node]
        if node.is_null and node.value:  # removed
            continue
        if key in _FIXED and names[0] not in groups:
            problems.add(f"sweep.{names[-1]}", f"cannot be swept. {_FIXED[key]}", node.origin)
        elif node.is_null or isinstance(node.value, dict) or not values:
            got = "none" if node.value == [] else node.describe()
            problems.add(
                f"sweep.{names[-1]}", f"expected a list of values, got {got}.", node.origin
            )
        axes.append(Axis(key, tuple(values), names, names[0] in groups))
    problems.raise_any()
    return axes


def _flattened(node: Node, prefix: str) -> Iterator[tuple[str, Node]]:
    """Undo the nesting that the dots of `sweep.train.lr=...` make."""
    for name, item in node.entries.items():
        key = join(prefix, name) if name else prefix  # see `merge`
        is_range = all(end in item.entries and item.entries[end].is_text for end in ("low", "high"))
        yield from _flattened(item, key) if item.entries and not is_range else [(key, item)]


def _later(earlier: Node | None, node: Node, name: str, problems: Problems) -> Node:
    """Which of two entries for one key holds."""
    if earlier is None or not node.folder:
        return node
    if earlier.origin.rpartition(":")[0] == node.origin.rpartition(":")[0]:
        problems.add(f"sweep.{name}", f"is repeated (first at {earlier.origin}).", node.origin)
    return node if earlier.folder else earlier


def _plain(name: str) -> str:
    return name.removeprefix(f"{MOUNT}.").replace(f"{KWARGS}.", "")


def _is_nothing(node: Node) -> bool:
    return node.is_null or (node.is_text and node.value.lower() == "none")


def _is_asked_for(tree: Node, name: str) -> bool:
    node = tree.at(name.split("."))
    return bool(node and node.value == syntax.MISSING and not node.literal)
