"""The `${...}` and `???` in a config's text."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from scanrl._core.options.nodes import Node
from scanrl._core.options.problems import brief

Key = tuple[str, ...]
MISSING = "???"
_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
_NAME = r"""[^\s.\[\]{}():$'"\\]+"""
_KEY = re.compile(rf"\s*(\.*)((?:{_NAME}|\[{_NAME}\])(?:\.{_NAME}|\[{_NAME}\])*)\s*\}}")


class Reference(NamedTuple):
    written: str
    dots: int  # 0: from the top. 1: beside the key that holds it. Each further one climbs.
    parts: Key

    def target(self, holder: Key) -> Key | None:
        if self.dots > len(holder):
            return None
        return (*holder[: -self.dots], *self.parts) if self.dots else self.parts


def is_special(text: str) -> bool:
    return "${" in text or text == MISSING


def is_active(node: Node) -> bool:
    """Whether a node is text that must not be taken as it stands."""
    return node.is_text and not node.literal and is_special(node.value)


def active_nodes(node: Node, key: Key = ()) -> Iterator[tuple[Key, Node]]:
    if node.beneath:
        yield from active_nodes(node.beneath, key)
    if is_active(node):
        yield key, node
    for name, child in children(node).items():
        yield from active_nodes(child, (*key, name))


def children(node: Node) -> dict[str, Node]:
    if isinstance(node.value, list):
        return {str(index): item for index, item in enumerate(node.value)}
    return node.entries


def pieces(text: str) -> list[str | Reference]:
    """Text as plain parts and references. A ValueError says what else it holds."""
    found: list[str | Reference] = []
    at = 0
    while opening := _OPENING.search(text, at):
        slashes = len(opening[1])
        found.append(text[at : opening.start()] + "\\" * (slashes // 2) + "${" * (slashes % 2))
        at = opening.end()
        if slashes % 2:
            continue
        if not (key := _KEY.match(text, at)):
            raise ValueError(_explain(text[at:]))
        found.append(Reference("${" + key[0], len(key[1]), tuple(re.findall(_NAME, key[2]))))
        at = key.end()
    return [piece for piece in (*found, text[at:]) if piece]


def references_in(node: Node) -> list[Reference]:
    try:
        found = pieces(node.value) if is_active(node) else []
    except ValueError:
        return []
    return [piece for piece in found if isinstance(piece, Reference)]


def is_whole_reference(node: Node) -> bool:
    return [reference.written for reference in references_in(node)] == [node.value]


def _explain(rest: str) -> str:
    inside, brace, _ = rest.partition("}")
    shown = brief("${" + inside + brace)
    if re.match(r"\s*[\w.-]+\s*:", inside):
        return f"{shown} calls a resolver, and there are none. Write the value, or override it."
    if "${" in inside:
        return f"{shown} has a reference inside a reference. Write the key out."
    return f"{shown} is not a reference like ${{train.lr}}. To keep it as text, write \\${{."
