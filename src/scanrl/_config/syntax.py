"""The `${...}` and `???` in a config's text. OmegaConf's grammar reads them."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from scanrl._errors import brief
from scanrl._options.data import Data, Key, Text, children

MISSING = "???"
BENEATH = "<<"  # in a mapping that was merged over a reference, this key holds the reference


class Reference(NamedTuple):
    written: str
    dots: int  # 0: from the top. 1: beside the key that holds it. Each further one climbs.
    parts: Key

    def target(self, holder: Key) -> Key | None:
        if self.dots > len(holder):
            return None
        return (*holder[: -self.dots], *self.parts) if self.dots else self.parts


class _Whole(str):
    """Joined to any other text, it becomes a plain `str`."""


def is_special(text: str) -> bool:
    return "${" in text or text == MISSING


def is_active(data: Data) -> bool:
    """Whether it is text that must not be taken as it stands."""
    return isinstance(data, Text) and not data.literal and is_special(data)


def active_texts(data: Data, key: Key = ()) -> Iterator[tuple[Key, Text]]:
    if is_active(data):
        yield key, data
    for name, child in children(data).items():
        yield from active_texts(child, key if name == BENEATH else (*key, name))


def evaluate(text: str, follow: Callable[[Reference], Any]) -> Any:
    """Text with its references replaced by what `follow` gives. A ValueError says why not."""
    from omegaconf.errors import OmegaConfBaseException
    from omegaconf.grammar_visitor import GrammarVisitor

    def node(key: Any, memo: Any) -> Any:
        return follow(Reference(f"${{{key.raw}}}", key.relative_dots, key.parts))

    try:
        return GrammarVisitor(node, _call, None).visit(_parsed(str(text)))
    except (OmegaConfBaseException, RecursionError):  # or it is nested too deeply
        raise ValueError(
            f"{brief(text)} is not a reference like ${{train.lr}}. To keep it as text, write \\${{."
        ) from None


@functools.lru_cache(maxsize=1024)
def _parsed(text: str) -> Any:
    from omegaconf.grammar_parser import parse

    return parse(text)


def _call(name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> str | None:
    from omegaconf.resolvers import oc

    written = brief(f"${{{name}:{','.join(args_str)}}}")
    if name != "oc.env" or len(args) not in (1, 2):
        raise ValueError(
            f"{written} calls a resolver, and the only one is ${{oc.env:NAME}}. "
            "Write the value, or override it."
        )
    try:
        return oc.env(str(args[0]), *args[1:])
    except KeyError:
        raise ValueError(f"the environment variable {brief(str(args[0]))} is not set.") from None


def references_in(text: Text) -> list[Reference]:
    found: list[Reference] = []

    def note(reference: Reference) -> str:
        found.append(reference)
        return "_"

    if text != MISSING:
        with contextlib.suppress(ValueError):
            evaluate(text, note)
    return found


def is_whole_reference(data: Data) -> bool:
    marker = _Whole("_")
    with contextlib.suppress(ValueError):
        return is_active(data) and evaluate(data, lambda _: marker) is marker
    return False
