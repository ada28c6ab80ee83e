"""The files that a user's code reads, each kept as it was at that moment."""

import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from scanrl._config.code.imports import in_installation
from scanrl._core.errors import READER

MOST_BYTES = 64 * 2**20  # that a run stores
TOO_LARGE = f"over the limit of {MOST_BYTES // 2**20} MiB in all"
PRIVATE = "hidden, or named like a secret"

_MOST_HASHED = 2**30
_SECRET = re.compile(
    r"\..*|id_(rsa|ecdsa|ed25519).*|.*\.(pem|key|p12|pfx|env)|"
    r"kaggle\.json|(.*[_.-])?(secrets?|credentials?|creds|passwords?|service[_-]?account)([_.-].*)?|"
    r"(.*[_.-])?(token|(api|private|access|wandb|ssh|aws)[_-]?keys?)(\.\w+)?",
    re.IGNORECASE,
)
_SYSTEM = re.compile(r"/(proc|sys|dev(?!/shm/)|etc|run(?!/media/)|usr/share|usr/lib)/")
# What these read is for their own sake, even when the user's code has called them.
_NOT_FOR_THE_USER = re.compile(r"scanrl\..*|linecache|jax\._src\.(compiler|xla_bridge)")
_MODELS = (".xml", ".mjcf", ".urdf")
_OPENED_FROM_C = (*_MODELS, ".mjb", ".h5", ".hdf5", ".sqlite", ".parquet", ".safetensors")

written: set[Path] = set()  # by the user's code: its outputs and caches, which are no inputs


class Asset(NamedTuple):
    path: Path  # absolute
    relative: str | None  # how it was named, if that was from the working directory
    size: int
    sha256: str | None
    content: bytes | None
    left_out: str | None  # why there is no content


class Reader:
    """What one module has read."""

    def __init__(self, file: Path, fellows: list["Reader"]) -> None:
        self.file, self._fellows = file, fellows  # they share the limit on memory
        self.assets: dict[Path, Asset] = {}
        self.held = 0
        fellows.append(self)

    def note(self, name: str | Path) -> None:
        """Keep a file, and those that it refers to if it is a physics model."""
        for each in (Path(name), *_parts_of_model(Path(name))):
            path = Path(os.path.abspath(each))
            if path in self.assets or path in written or not _may_be_asset(path):
                continue
            known = next((r.assets[path] for r in self._fellows if path in r.assets), None)
            room = MOST_BYTES - sum(reader.held for reader in self._fellows)
            if asset := known or capture(path, self.file, room):
                relative = None if each.is_absolute() else os.path.normpath(each)
                self.assets[path] = asset._replace(relative=relative)
                self.held += 0 if known else len(asset.content or b"")

    def note_models(self, texts: Iterable[str]) -> None:
        """Keep the files that a module's strings name, of kinds that Python never sees opened."""
        short = [text for text in texts if 0 < len(text) < 256 and text.isprintable()]
        if not (names := [text for text in short if text.lower().endswith(_OPENED_FROM_C)]):
            return
        folders = [*self.file.parents[:2], Path()]
        parts = [part for text in short if (part := text.strip("/")) not in ("", ".", "..")]
        for _ in range(2):
            inner = (folder / part for folder in folders for part in parts)
            folders = list(dict.fromkeys([*folders, *filter(os.path.isdir, inner)]))
        for name in names:
            places = (Path(name), *(folder / name.lstrip("/") for folder in folders))
            if found := next(filter(os.path.isfile, places), None):
                self.note(found)


def may_name_a_model(source: bytes) -> bool:
    return any(suffix.encode() in source for suffix in _OPENED_FROM_C)


def is_private(path: Path, user: Path) -> bool:
    """Whether `path` may hold a secret. The folders that it shares with `user` say nothing."""
    own = path.parts[len(Path(os.path.commonpath([path, user.parent])).parts) :]
    return any(_SECRET.fullmatch(part) for part in own)


def capture(path: Path, user: Path, room: int = MOST_BYTES) -> Asset | None:
    """A file as it is now, or None if it cannot be read. `user` is the file that reads it."""
    try:
        size = path.stat().st_size
        if is_private(path, user):
            return Asset(path, None, size, None, None, PRIVATE)
        with path.open("rb") as file:
            if size <= room:
                content = file.read()
                sha256 = hashlib.sha256(content).hexdigest()
                return Asset(path, None, len(content), sha256, content, None)
            hashed = hashlib.sha256()
            while file.tell() < _MOST_HASHED and (block := file.read(2**20)):
                hashed.update(block)
            return Asset(path, None, size, hashed.hexdigest(), None, TOO_LARGE)
    except OSError:
        return None


def _may_be_asset(path: Path) -> bool:
    return os.path.isfile(path) and not (_SYSTEM.match(str(path)) or in_installation(path))


def _parts_of_model(model: Path) -> list[Path]:
    """The includes, meshes and textures of a MuJoCo or URDF file."""
    if model.suffix.lower() not in _MODELS or not _may_be_asset(Path(os.path.abspath(model))):
        return []
    from xml.etree import ElementTree

    files, folders, names = {os.path.realpath(model): model}, [model.parent], []
    waiting = [model]
    while waiting:
        file = waiting.pop()
        with contextlib.suppress(OSError, ElementTree.ParseError):
            for element in ElementTree.parse(file).iter():
                folders += [model.parent / x for k, x in element.items() if k.endswith("dir")]
                names += [(file, x) for k, x in element.items() if k.startswith("file")]
        for within, name in names:  # all again, as an include may have named their folder
            for place in (folder / name for folder in (*folders, within.parent)):
                if os.path.isfile(place) and os.path.realpath(place) not in files:
                    files[os.path.realpath(place)] = place
                    waiting += [place] * (place.suffix.lower() in _MODELS)
    return list(files.values())[1:]


@functools.cache
def watch() -> None:
    """From now on, tell each user's module's `Reader` of the files that it opens."""
    sys.addaudithook(_heard)


def _heard(event: str, args: tuple[Any, ...]) -> None:
    if event not in ("open", "os.rename", "sqlite3.connect"):
        return
    name = args[1] if event == "os.rename" else args[0]
    if not isinstance(name, str | bytes | os.PathLike):
        return
    if not (readers := list(_readers(sys._getframe().f_back))):
        return
    name, changes = os.fsdecode(name), os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    if event == "os.rename" or (event == "open" and args[2] & changes):
        written.add(Path(os.path.abspath(name)))
        return
    if Path(name).parent.name == "__pycache__" and name.endswith(".pyc"):  # loaded by its path
        name = importlib.util.source_from_cache(name)
    for reader in {readers[0], readers[-1]}:
        reader.note(name)


def _readers(frame: FrameType | None) -> Iterator[Reader]:
    """The user's modules on whose behalf `frame` runs, innermost first."""
    while frame and frame.f_code.co_name != "_find_and_load":
        if reader := frame.f_globals.get(READER):
            yield reader
        elif _NOT_FOR_THE_USER.fullmatch(str(frame.f_globals.get("__name__"))):
            return
        frame = frame.f_back
