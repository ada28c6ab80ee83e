"""Credentials in a config, which are used and never written anywhere."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from scanrl._config import syntax
from scanrl._options.data import Data, Key, Text, children, guess

# A run's config is plain text, unless it begins with this.
SECRETS_HEADER = "# Secrets are not stored. Set each oc.env variable, and give each ??? again.\n"
_NAME = r"(?:password|secret|token|api[_-]?key|access[_-]?key)"
_KEY = re.compile(rf".*{_NAME}", re.IGNORECASE | re.DOTALL)
_OVERRIDE = re.compile(rf"([^=]*{_NAME}(?:\.[^=]*)?\s*=)(.*)", re.IGNORECASE | re.DOTALL)
_INLINE = re.compile(
    rf"""({_NAME}["']?\s*[:=]\s*)("(?:\\.|[^"])*"|'(?:''|[^'])*'|\$\{{.*?\}}|[^\s,}}\]"']+)""",
    re.IGNORECASE,
)
_VARIABLE = re.compile(r"\$\{\s*oc\.env\s*:\s*(\w+)\s*(,.*)?\}", re.DOTALL)
_SHORTEST = 6  # letters; a shorter secret is in other texts by chance
_seen: set[str] = set()  # in this process


class Hidden(str):
    """What is written in place of a secret: its `${oc.env:NAME}`, or `???`."""


def is_secret(key: Iterable[Any]) -> bool:
    return any(_KEY.fullmatch(str(name)) for name in key)


def stand_in(written: str) -> Hidden:
    """A default that the reference gives may be the secret itself."""
    variable = _VARIABLE.fullmatch(written)
    return Hidden(f"${{oc.env:{variable[1]}}}" if variable else syntax.MISSING)


def find(written: Data, resolved: Data) -> dict[str, Hidden]:
    """Each secret of a config, with its stand-in."""
    values = dict(_secrets(resolved))
    found = {value: Hidden(syntax.MISSING) for value in values.values()}
    for key, text in syntax.active_texts(written):
        if key in values and (reference := stand_in(text)) != syntax.MISSING:
            found[values[key]] = reference
    _seen.update(x for x in found if not syntax.is_special(x))
    return found


def _secrets(data: Data, key: Key = ()) -> Iterator[tuple[Key, str]]:
    is_text = isinstance(data, Text) and data and (data.quoted or isinstance(guess(data), str))
    if is_text and is_secret(key):
        yield key, str(data)
    for name, child in children(data).items():
        yield from _secrets(child, (*key, name))


def hidden(data: Any, known: Mapping[str, Hidden], key: tuple[Any, ...] = ()) -> Any:
    """Plain data with a stand-in for each secret, also where a reference has copied it."""
    if isinstance(data, Mapping):
        return {name: hidden(x, known, (*key, name)) for name, x in data.items()}
    if isinstance(data, list):
        return [hidden(x, known, key) for x in data]
    if not isinstance(data, str) or not data:
        return data
    if is_secret(key):
        return known.get(data, Hidden(syntax.MISSING))
    if not (inside := [x for x in known if len(x) >= _SHORTEST and x in data]):
        return data
    if len(inside) > 1 or known[inside[0]] == syntax.MISSING or "${" in data.replace(inside[0], ""):
        return Hidden(syntax.MISSING)
    return Hidden(data.replace(inside[0], known[inside[0]]))


def hidden_places(data: Any, key: str = "") -> Iterator[tuple[str, Hidden]]:
    """The dotted keys of the stand-ins in what `hidden` gave."""
    if isinstance(data, Hidden):
        yield key, data
    elif isinstance(data, Mapping | list):
        for name, x in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from hidden_places(x, f"{key}.{name}" if key else str(name))


def censored(text: str) -> str:
    """A word of a command line, or a message, without its secrets."""

    def cut(found: re.Match[str]) -> str:
        value = found[2].strip("\"' ")
        return found[1] + stand_in(value) if isinstance(guess(value), str) else found[0]

    override = _OVERRIDE.fullmatch(text)
    text = cut(override) if override and " " not in override[1].strip() else _INLINE.sub(cut, text)
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, syntax.MISSING) if len(secret) >= _SHORTEST else text
    return text
