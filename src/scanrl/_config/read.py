"""YAML, JSON and overrides as trees of text, within limits."""

import codecs
import dataclasses
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from scanrl._config.code import releases
from scanrl._config.problems import Problems
from scanrl._core.errors import InputError
from scanrl._core.options.nodes import MAX_DEPTH, TOO_DEEP, Node
from scanrl._core.options.problems import brief

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000  # in one file, with every alias expanded
_CORE = "tag:yaml.org,2002:"
_TAGS = {None, "!", *(_CORE + name for name in "str int float bool null map seq merge".split())}  # noqa: SIM905
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_FIXES = {
    "\t": "Indent with spaces, not tabs.",
    "\xa0": "Replace the no-break space with a plain one.",
    "${": "Inside brackets or braces, put quotes around a ${reference}.",
    "```": "Remove the Markdown fence.",
}
_PACKAGE = re.compile(r"#+\s*@package\s+(\S+)")
# In an override a reference may stand unquoted inside brackets, so YAML must not see its own.
_REFERENCE = re.compile(r"\$\{[^{}]*\}")
_HIDE = str.maketrans("{}[]", "\ue000\ue001\ue002\ue003")
_SHOW = {hidden: shown for shown, hidden in _HIDE.items()}
_SURROGATES = re.compile(r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}", re.IGNORECASE)


class Document(NamedTuple):
    root: Node
    package: str  # as in a `# @package` header


def shown_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def read_text(path: Path, kind: str) -> str:
    name = shown_path(path)
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{name}: cannot be read ({error.strerror}).") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{name}: is over the limit of {MAX_BYTES:,} bytes for {kind}.")
    return _decode(releases.config_text(path, data), name)


def read_file(path: Path, problems: Problems, literal: bool) -> Document:
    name, text = shown_path(path), read_text(path, "a config file")
    if text.lstrip().startswith("{"):  # JSON writes an emoji as two escapes, which YAML refuses
        text = _SURROGATES.sub(lambda pair: _joined(pair[0]), text)
    template = Node("", name, folder=path.absolute().parent, literal=literal)
    comments = itertools.takewhile(_is_blank, map(str.strip, text.splitlines()))
    headers = [found[1] for line in comments if (found := _PACKAGE.match(line))]
    return Document(_Parser(template, problems).parse(text), headers[-1] if headers else "")


def read_override(text: str, origin: str, problems: Problems) -> Node:
    """An override's value. What is not YAML stays text, for the key's type to judge."""
    as_text = Node(text, origin, typed=text)
    if not text.lstrip().startswith(("[", "{", "'", '"')):
        return as_text.holding(text.strip())
    try:
        hidden = _REFERENCE.sub(lambda found: found[0].translate(_HIDE), text)
        node = _Parser(Node("", origin), problems, hidden != text).parse(hidden)
    except InputError:
        return as_text
    return node if node.is_text else dataclasses.replace(node, typed=text)


def _is_blank(line: str) -> bool:
    return line in ("", "---") or line.startswith(("#", "%YAML"))


def _joined(escapes: str) -> str:
    return bytes.fromhex(escapes[2:6] + escapes[8:]).decode("utf-16-be")


def _decode(data: bytes, name: str) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        return data.decode(encoding).rstrip("\x1a")  # old Windows tools end a file with Ctrl-Z
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}:{line}: is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


class _Parser:
    """Builds nodes from the parser's events, so that each limit holds before the work is done."""

    def __init__(self, template: Node, problems: Problems, has_hidden: bool = False) -> None:
        self.template, self.problems, self.has_hidden = template, problems, has_hidden
        self.anchors: dict[str, tuple[Node, int, int]] = {}  # each with its size and height
        self.count = self.deepest = 0
        self.events: Iterator[Any] = iter(())

    def parse(self, text: str) -> Node:
        try:
            self.events = yaml.parse(text, _LOADER)
            documents = [
                self.node(next(self.events), 0)
                for event in self.events
                if isinstance(event, yaml.DocumentStartEvent)
            ]
        except (yaml.YAMLError, UnicodeError) as error:
            raise InputError(self.explain(error, text)) from None
        documents = [document for document in documents if not document.is_null]
        if len(documents) > 1:
            raise InputError(f"{documents[1].origin}: a second document starts here. Keep one.")
        return documents[0] if documents else self.template

    def explain(self, error: Exception, text: str) -> str:
        mark = getattr(error, "problem_mark", None)
        if mark is None:
            return f"{self.template.origin}: is not YAML: {str(error).splitlines()[0]}."
        if "nesting depth" in str(error):  # libyaml reads ahead, and can meet its own limit first
            return f"{self.at(mark)}: {TOO_DEEP}"
        message = f"{self.at(mark)}: is not valid YAML: {getattr(error, 'problem', '')}"
        if (start := getattr(error, "context_mark", None)) and start.line != mark.line:
            message += f" ({getattr(error, 'context', '')} from line {start.line + 1})"
        near = "".join(text.splitlines()[max(0, mark.line - 1) : mark.line + 1])
        return " ".join([f"{message}.", *(fix for sign, fix in _FIXES.items() if sign in near)])

    def at(self, mark: Any) -> str:
        return self.template.origin + (f":{mark.line + 1}" if self.template.folder else "")

    def spend(self, count: int, depth: int, origin: str) -> None:
        self.count, self.deepest = self.count + count, max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise InputError(f"{origin}: {TOO_DEEP}")
        if self.count > MAX_VALUES:
            raise InputError(
                f"{origin}: is over the limit of {MAX_VALUES:,} values, with aliases expanded."
            )

    def node(self, event: Any, depth: int) -> Node:
        origin = self.at(event.start_mark)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise InputError(f"{origin}: *{event.anchor} names no finished anchor above it.")
            node, size, height = self.anchors[event.anchor]
            self.spend(size, depth + height, origin)
            return node
        if event.tag not in _TAGS:
            tag = brief(event.tag.replace(_CORE, "!!"))
            raise InputError(f"{origin}: the tag {tag} is not allowed. Write a plain value.")
        before, outer, self.deepest = self.count, self.deepest, depth
        self.spend(1, depth, origin)
        value, quoted = self.content(event, depth)
        literal = self.template.literal or event.tag == _CORE + "str"
        node = Node(value, origin, quoted, self.template.folder, literal=literal)
        if event.anchor:
            self.anchors[event.anchor] = (node, self.count - before, self.deepest - depth)
        self.deepest = max(outer, self.deepest)
        return node

    def content(self, event: Any, depth: int) -> tuple[Any, bool]:
        if isinstance(event, yaml.ScalarEvent):
            self.count += len(event.value) // 100  # an alias to long text is dear too
            text = event.value.translate(_SHOW) if self.has_hidden else event.value
            return text, event.tag == _CORE + "str" if event.tag else bool(event.style)
        items = []
        while not isinstance(child := next(self.events), yaml.CollectionEndEvent):
            items.append(self.node(child, depth + 1))
        return (items if isinstance(event, yaml.SequenceStartEvent) else self.mapping(items)), False

    def mapping(self, items: list[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        inherited: dict[str, Node] = {}
        for key, value in zip(items[::2], items[1::2], strict=True):
            if not key.is_text:
                raise InputError(f"{key.origin}: a key must be a name, not {key.describe()}.")
            if key.value == "<<" and not key.quoted:
                for source in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(source.value, dict):
                        raise InputError(f"{key.origin}: << takes a mapping, or a list of them.")
                    inherited = source.entries | inherited
            elif key.value in own:
                first = own[key.value].origin
                message = f"{brief(key.value)}: is repeated (first at {first}). Keep one."
                self.problems.add("", message, key.origin)
            else:
                own[key.value] = dataclasses.replace(value, origin=key.origin)
        return inherited | own
