"""Putting each `${key}` of a composed config in place, as OmegaConf does."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from scanrl._config import syntax
from scanrl._config.groups import AGENT_GROUPS, MOUNT
from scanrl._config.merge import merge
from scanrl._config.problems import Problems
from scanrl._config.read import MAX_BYTES, MAX_VALUES
from scanrl._config.shorthands import home_of
from scanrl._config.syntax import Key, Reference, children
from scanrl._core.errors import InputError, nearest
from scanrl._core.options import Rule, alternatives, hints
from scanrl._core.options.convert import convert
from scanrl._core.options.nodes import MAX_DEPTH, TOO_DEEP, Node
from scanrl._core.options.problems import brief

MAX_CHAIN = 100  # keys that wait on each other, with the groups around them


class Declared(NamedTuple):
    hint: Any = Any
    default: Node | None = None


Lookup = Callable[[Key], Node | None]  # what the config states at a key; text comes resolved
Schema = Callable[[Key, Lookup], Declared]


class _Reported(Exception):
    pass


def resolved(tree: Node, schema: Schema, problems: Problems) -> Node:
    """The tree with no reference left. With one that is refused, nothing else is checked."""
    if not any(syntax.active_nodes(tree)):
        return tree
    try:
        return _Resolver(tree, schema, problems).resolve((), tree)
    except _Reported:
        problems.raise_any()
        raise


def without_variables(
    tree: Node, layers: Sequence[Node], own: Iterable[str], problems: Problems
) -> Node:
    """Drop the top-level keys, other than `own`, that exist for references to name."""
    if not (unknown := tree.without(*own).entries):
        return tree
    named: set[Key] = set()
    copied: set[Key] = set()
    for key, node in (found for layer in layers for found in syntax.active_nodes(layer)):
        targets = {ref.target(key) or () for ref in syntax.references_in(node)}
        named |= targets
        copied |= targets if syntax.is_whole_reference(node) else set()
    above = {key[:length] for key in named for length in range(1, len(key))}
    options = {key.rpartition(".")[2] for key in problems.known}
    options |= set(filter(problems.explain_unknown, unknown))

    def check(key: Key, node: Node) -> None:
        if key not in named and key not in above:
            problems.add(".".join(key), "no reference names this. Remove it.", node.origin)
        for name, child in node.entries.items() if key not in named else ():
            check((*key, name), child)

    # `gamma: 0.9`, used only inside a run's name, is more likely an option out of place.
    variables = [
        name
        for name in unknown
        if (name,) in above or (name,) in (copied if name in options else named)
    ]
    for name in variables:
        check((name,), unknown[name])
    return tree.without(*variables)


class _Resolver:
    def __init__(self, tree: Node, schema: Schema, problems: Problems) -> None:
        self.tree, self.schema, self.problems = tree, schema, problems
        self.done: dict[tuple[Key, int], Node | None] = {}  # None: refused
        self.waiting: dict[tuple[Key, int], Node] = {}
        self.values = self.characters = 0

    def refuse(self, key: Key, node: Node, message: str) -> _Reported:
        self.problems.add(".".join(key), message, node.origin)
        if self.problems.full:
            self.problems.raise_any()
        return _Reported()

    def resolve(self, key: Key, node: Node) -> Node:
        if node.is_text and not syntax.is_active(node):
            return node
        mark = (key, id(node))
        if mark in self.waiting:
            raise self.circle(mark)
        if mark not in self.done:
            if len(self.waiting) > MAX_CHAIN:
                message = f"references lead through more than the limit of {MAX_CHAIN} keys."
                raise self.refuse(key, node, message)
            self.waiting[mark], self.done[mark] = node, None
            try:
                self.done[mark] = self.text(key, node) if node.is_text else self.group(key, node)
            finally:
                del self.waiting[mark]
        if (result := self.done[mark]) is None:
            raise _Reported
        return result

    def circle(self, start: tuple[Key, int]) -> _Reported:
        marks = list(self.waiting)
        marks = marks[marks.index(start) :]
        first = next(mark for mark in marks if self.waiting[mark].is_text)
        path = " → ".join(brief(".".join(key)) for key, _ in (*marks, start))
        message = f"references go round in a circle: {path}. Give one of them a value."
        return self.refuse(first[0], self.waiting[first], message)

    def group(self, key: Key, node: Node) -> Node:
        items, stated = {}, children(node)
        for name, child in stated.items():
            try:  # noqa: SIM105
                items[name] = self.resolve((*key, name), child)
            except _Reported:
                pass  # to report the others too
        if len(items) < len(stated):
            raise _Reported
        value = list(items.values()) if isinstance(node.value, list) else items
        typed = None if node.typed and "${" in node.typed else node.typed
        result = dataclasses.replace(node, value=value, typed=typed, beneath=None)
        if node.beneath is None:
            return result
        return merge(self.resolve(key, node.beneath), result, self.problems, ".".join(key))

    def text(self, key: Key, node: Node) -> Node:
        if node.value == syntax.MISSING:
            raise self.refuse(key, node, f"??? asks for a value. Give {brief('.'.join(key))}=...")
        try:
            pieces = syntax.pieces(node.value)
        except ValueError as error:
            raise self.refuse(key, node, str(error)) from None
        if len(pieces) == 1 and isinstance(pieces[0], Reference):
            found = self.follow(pieces[0], key, node)[0]
            self.spend(found, len(key), node)
            return dataclasses.replace(
                found, origin=node.origin, earlier=node.earlier, mounted=node.mounted
            )
        words = []
        for piece in pieces:
            words.append(piece if isinstance(piece, str) else self.word(piece, key, node))
            self.spend(Node(words[-1]), 0, node)
        return dataclasses.replace(node, value="".join(words), quoted=True, typed=None)

    def word(self, reference: Reference, key: Key, node: Node) -> str:
        """A value as part of a longer text. A number reads the same however it was written."""
        found, hint = self.follow(reference, key, node)
        kinds = alternatives(hint)
        if found.is_null or not (found.is_text or (found.typed and str in kinds)):
            what = f"{brief(reference.written)} is {found.describe()}"
            raise self.refuse(key, node, f"{what}, so it cannot go in a text. Give it one value.")
        value = convert(hint, found, "", Rule(), Problems())
        is_number = isinstance(value, float | bool if hint is Any else int | float)
        return str(value) if is_number else found.text or ""

    def follow(self, reference: Reference, key: Key, node: Node) -> tuple[Node, Any]:
        """The value that a reference names, and its declared type."""
        if (target := reference.target(key)) is None:
            raise self.refuse(key, node, f"{brief(reference.written)} climbs above the top.")
        target = tuple(home_of(target))
        if (
            target[0] in AGENT_GROUPS
            and target[0] not in self.tree.entries
            and MOUNT in self.tree.entries
        ):
            target = (MOUNT, *target)  # as an agent's file names its own keys
        stated = self.lookup(target)
        if stated and stated.is_text and not stated.is_null and reference.written == node.value:
            return stated, Any  # which needs no file loaded, and so may name one
        hint, default = self.schema(target, self.peek)
        if stated and default and default.entries and hints.is_group(hint):
            return merge(default, stated, self.problems, ".".join(target)), hint
        if found := stated or default:
            return found, hint
        raise self.refuse(key, node, f"{brief(reference.written)} {self.explain_missing(target)}")

    def explain_missing(self, target: Key) -> str:
        above = self.schema(target[:-1], self.peek).default
        parent, _ = self.locate(target[:-1])
        names = [name for node in (above, parent) if node for name in children(node)]
        close = nearest(target[-1][:100], names)
        return "names no key that has a value. " + (
            f"Did you mean '{close}'?" if close else "Set that key, or correct the name."
        )

    def lookup(self, target: Key) -> Node | None:
        node, key = self.locate(target)
        return self.resolve(key, node) if node and key is not None else node

    def peek(self, target: Key) -> Node | None:
        node, _ = self.locate(target)
        return self.lookup(target) if node and node.is_text else node

    def locate(self, target: Key) -> tuple[Node | None, Key | None]:
        """A stated node, and where it lies. None for that: it has been resolved on the way."""
        node: Node | None = self.tree
        key: Key | None = ()
        for depth, name in enumerate(target):
            if node and key is not None and node.beneath:
                own = node.entries.get(name)
                if own is None or own.entries:
                    node, key = self.resolve(key, node if own else node.beneath), None
            elif node and key is not None and node.is_text:
                node, key = self.resolve(key, node), None
            if node is None:
                break
            if target[:depth] == ("env",):  # one environment, whether or not it is in a list
                if name == "0" and node.entries:
                    continue
                if not name.isdecimal() and isinstance(node.value, list) and len(node.value) == 1:
                    return self.locate(("env", "0", *target[1:]))
            if isinstance(node.value, list):
                is_item = name.isdecimal() and len(name) < 9 and int(name) < len(node.value)
                node = node.value[int(name)] if is_item else None
            else:
                node = node.entries.get(name)
            key = None if key is None else (*key, name)
        return node, key

    def spend(self, copy: Node, depth: int, source: Node) -> None:
        self.values += 1
        self.characters += len(copy.value) if copy.is_text else 0
        if depth > MAX_DEPTH:
            raise InputError(f"{source.origin}: {TOO_DEEP}")
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            raise InputError(
                f"{source.origin}: references expand past the limit of {MAX_VALUES:,} values or "
                f"{MAX_BYTES:,} characters."
            )
        for child in children(copy).values():
            self.spend(child, depth + 1, source)
