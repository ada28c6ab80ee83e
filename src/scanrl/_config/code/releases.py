"""What each release shipped, so that a resume can tell an upgrade from the user's edit.

`releases.json` has the hashes of today's files, and each release's hashes and configs.
`python -m scanrl._tools.release` writes it.
"""

import contextlib
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

RECORD = Path(__file__).with_name("releases.json")


class Release(NamedTuple):
    version: str
    hashes: Mapping[str, str]  # by the path in a clone, such as algos/ppo.py
    configs: Mapping[str, str]  # their text


_reading_as: ContextVar[Release | None] = ContextVar("reading_as", default=None)


@functools.cache
def _record() -> dict[str, Any]:
    return json.loads(RECORD.read_bytes())


def releases() -> list[Release]:
    """Oldest first."""
    return [Release(version, **parts) for version, parts in _record()["releases"].items()]


def digest(content: bytes) -> str:
    """A file's hash, whichever line endings its checkout gave it."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def mark(release: Release | None = None) -> str:
    """A short name for a release's whole set of files, or for today's."""
    hashes = release.hashes if release else _record()["current"]
    return digest(json.dumps(hashes, sort_keys=True).encode())[:16]


def shipped_name(path: Path, content: bytes) -> str | None:
    """Which of today's files this is, in the package or in a clone. None if it was edited."""
    parts, current = path.resolve().parts, _record()["current"]
    names = ("/".join(parts[-count:]) for count in range(2, len(parts)))
    return next((name for name in names if current.get(name) == digest(content)), None)


@contextlib.contextmanager
def reading_as(release: Release | None) -> Iterator[None]:
    """Within this, unedited shipped configs read as `release` had them."""
    token = _reading_as.set(release)
    try:
        yield
    finally:
        _reading_as.reset(token)


def config_text(path: Path, content: bytes) -> bytes:
    """What a config file says: `content`, unless a run of an earlier release is being resumed."""
    release = _reading_as.get()
    if release and (name := shipped_name(path, content) or "") in release.configs:
        return release.configs[name].encode()
    return content
