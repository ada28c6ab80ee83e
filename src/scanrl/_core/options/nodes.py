"""A config as a tree of text. Types come later, from the schema, so `010` can stay a name."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scanrl._core.errors import InputError
from scanrl._core.options.problems import brief

MAX_DEPTH = 32
TOO_DEEP = f"nests deeper than the limit of {MAX_DEPTH} levels."
NULLS = ("", "~", "null", "Null", "NULL")


@dataclass(frozen=True)
class Node:
    value: Any  # text, a list of nodes, or a dict of nodes
    origin: str = ""  # "file:line", or the override
    quoted: bool = False
    folder: Path | None = None  # of the file that states it
    typed: str | None = None  # an override's value as typed, for keys that take text
    mounted: bool = False  # came through `group@key`
    earlier: "Node | None" = field(default=None, repr=False)  # the first value that it replaced
    literal: bool = False  # a `${...}` in it is plain text
    beneath: "Node | None" = field(default=None, repr=False)  # a reference that this is merged over
    python: Any = None  # an object given from Python that has no YAML form

    @property
    def is_null(self) -> bool:
        return not self.quoted and self.value in NULLS

    @property
    def is_text(self) -> bool:
        return isinstance(self.value, str)

    @property
    def text(self) -> str | None:
        """What this says when read as a name or a path."""
        if self.typed is not None:
            return self.typed
        return self.value if self.is_text else None

    @property
    def entries(self) -> dict[str, "Node"]:
        return self.value if isinstance(self.value, dict) else {}

    def holding(self, value: Any) -> "Node":
        return dataclasses.replace(self, value=value)

    def at(self, key: Sequence[str]) -> "Node | None":
        inner = self.entries.get(key[0]) if key else None
        return inner.at(key[1:]) if inner and key[1:] else inner

    def with_node(self, key: Sequence[str], node: "Node") -> "Node":
        """With `node` at a nested key, unless something other than a mapping is in the way."""
        if not (self.is_null or isinstance(self.value, dict)):
            return self
        if key[1:]:
            node = self.entries.get(key[0], Node({}, node.origin)).with_node(key[1:], node)
        return self.holding(self.entries | {key[0]: node})

    def without(self, *names: str) -> "Node":
        if not self.entries:
            return self
        return self.holding({k: v for k, v in self.entries.items() if k not in names})

    def describe(self) -> str:
        if self.is_text:
            return "nothing" if self.is_null else f"'{brief(self.value)}'"
        return "a list" if isinstance(self.value, list) else "a mapping"


def from_python(value: Any, depth: int = 0) -> Node:
    if depth > MAX_DEPTH:
        raise InputError(f"The mapping {TOO_DEEP}")
    if isinstance(value, Mapping):
        entries = {str(name): from_python(item, depth + 1) for name, item in value.items()}
        return Node(entries, python=value if dataclasses.is_dataclass(value) else None)
    if isinstance(value, list | tuple):
        return Node([from_python(item, depth + 1) for item in value])
    if value is None or isinstance(value, bool | int | float):
        return Node("null" if value is None else str(value))
    return Node(str(value), quoted=True, python=value)
