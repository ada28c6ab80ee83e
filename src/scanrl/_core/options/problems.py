"""Collecting what is wrong with a config, so that it is all reported at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from scanrl._core.errors import InputError

MAX_SHOWN = 40


def join(parent: str, name: object) -> str:
    return f"{parent}.{name}" if parent else str(name)


def brief(text: str, limit: int = 80) -> str:
    """The user's text, short enough and safe to show on one line."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[: limit + 1])
    return text if len(text) <= limit else text[:limit] + "…"


@dataclass
class Problems:
    source: str = ""  # blamed for a key that is stated nowhere
    origins: dict[str, str] = field(default_factory=dict)  # where each key was stated
    known: list[str] = field(default_factory=list)  # every dotted key, for hints
    lines: list[str] = field(default_factory=list)
    unusable: set[str] = field(default_factory=set)  # keys that hold a stand-in value
    swept: dict[str, Sequence[Any]] = field(default_factory=dict)  # a study's values, as nodes

    def shown(self, key: str) -> str:
        """A key as the user writes it."""
        return key

    def explain_unknown(self, key: str) -> str | None:
        """What to say of an undeclared key that is no slip of the pen."""
        return None

    def add(self, key: str, message: str, origin: str = "") -> None:
        parts = (origin or self.origins.get(key, self.source), brief(self.shown(key)), message)
        self.lines.append(": ".join(part for part in parts if part))

    def add_all(self, found: Mapping[str, str] | None) -> None:
        for key, message in (found or {}).items():
            self.add(key, message)

    def refuse(self, key: str, message: str, origin: str = "") -> None:
        """Report a key that has no value now, so that no later check builds on it."""
        self.unusable.add(key)
        self.add(key, message, origin)

    def sound(self, *keys: str) -> bool:
        """Whether these keys, with all above and below them, hold what the user meant."""
        return not any(
            f"{key}.".startswith(f"{bad}.") or bad.startswith(f"{key}.")
            for key in keys
            for bad in self.unusable
        )

    @property
    def full(self) -> bool:
        return len(self.lines) > MAX_SHOWN

    def raise_any(self) -> None:
        lines = list(dict.fromkeys(self.lines))
        if len(lines) > MAX_SHOWN:
            lines[MAX_SHOWN:] = ["... and more."]
        if len(lines) > 1:
            raise InputError("The config has several problems:\n  " + "\n  ".join(lines))
        if lines:
            raise InputError(lines[0])
