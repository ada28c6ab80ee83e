"""One word of the command line, and removing a key for `~key`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from scanrl._config.problems import Problems
from scanrl._config.read import read_override
from scanrl._core.options.nodes import MAX_DEPTH, Node
from scanrl._core.options.problems import brief
from scanrl._core.options.scalars import guess


class Override(NamedTuple):
    sign: str  # "", "+" or "~"
    key: str
    node: Node | None  # None for a bare `~key`
    origin: str
    swept: tuple[str, ...] = ()  # if this gives a study's run its value: the names in `sweep`
    among: tuple[Node, ...] = ()  # and all the values there


def parse(word: str | Override, problems: Problems) -> Override | None:
    if isinstance(word, Override):
        return word
    origin = f"override {brief(word)}"
    written, equals, text = word.partition("=")
    written = written.strip()
    sign = written[:1] if written.startswith(("+", "~")) else ""
    key = re.sub(r"\[(\d+)\]", r".\1", written.lstrip(sign)).strip("/")
    if not (equals or sign == "~") or not all(key.split(".")) or key.count(".") > MAX_DEPTH:
        problems.add("", "expected key=value, such as train.lr=1e-3, or ~key.", origin)
        return None
    return Override(sign, key, read_override(text, origin, problems) if equals else None, origin)


def removed(tree: Node, path: Sequence[str], override: Override, problems: Problems) -> Node:
    """The tree without the key at `path`, which then has its default."""
    gone: list[Node] = []
    rest = _without(tree, list(path), gone)
    if not gone:
        message = "the config does not set this, so there is nothing to remove."
        problems.add(override.key, message, override.origin)
    for node in gone:
        if override.node and _value(node) != _value(override.node):
            message = f"is {node.describe()}, so it is not removed. Leave out the value."
            problems.add(override.key, message, override.origin)
    return rest


def _without(node: Node, path: list[str], gone: list[Node]) -> Node:
    if isinstance(node.value, list):
        if not path[0].isdecimal():  # as `env.num_envs` sets every entry
            return node.holding([_without(item, path, gone) for item in node.value])
        indexed = node.holding({str(index): item for index, item in enumerate(node.value)})
        return node.holding(list(_without(indexed, path, gone).entries.values()))
    if (dotted := ".".join(path)) in node.entries:  # a swept option's name may have dots
        gone.append(node.entries[dotted])
        return node.without(dotted)
    if path[0] in node.entries:
        inner = _without(node.entries[path[0]], path[1:], gone)
        return node.holding(node.entries | {path[0]: inner})
    return _without(node, path[1:], gone) if path[0] == "0" and path[1:] else node


def _value(node: Node) -> object:
    if isinstance(node.value, list):
        return [_value(item) for item in node.value]
    return guess(node.value) if node.is_text else {k: _value(v) for k, v in node.entries.items()}
