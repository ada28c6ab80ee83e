"""Orbax checkpoints: written in the background, sealed with checksums, and read on any mesh.

A checkpoint is a folder named for its epoch. It counts only once it holds its seal, which is
written after every array has been found there, and lists a checksum for every other file.
Kept agents are checkpoints with fewer arrays, in a folder of their own beside the others.
"""

import contextlib
import copy
import ctypes
import functools
import gc
import gzip
import json
import logging
import platform
import shutil
import sys
import traceback
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from scanrl._core.errors import ScanrlError, log
from scanrl._core.trees import is_key
from scanrl._runner.store import arrays
from scanrl._runner.store.arrays import SEAL, cause_of, name_of, reading
from scanrl._runner.store.files import write_atomically, writing

KEEP = 3
KEPT = "kept"
_ENVS = "environments.json.gz"
_PARTIAL = "*.orbax-checkpoint-tmp*"
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_CHUNK = 2**24  # bytes; an array is compressed and read in pieces, each whole in memory


def _is_not_from_orbax(record: logging.LogRecord) -> bool:
    frames = traceback.extract_tb(record.exc_info[2]) if record.exc_info else []
    places = [str(record.msg), *(frame.filename for frame in frames)]
    return not any("orbax" in place for place in places)


@functools.cache
def _orbax() -> Any:
    import orbax.checkpoint  # only now, so that a mistake in a config is reported sooner

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # its failures reach us as exceptions
    logging.getLogger("asyncio").addFilter(_is_not_from_orbax)  # it repeats them, with tracebacks
    show = sys.unraisablehook

    def show_unless_late(event: Any) -> None:
        # After one write fails, tensorstore reports this for each of the others as it ends.
        if str(event.exc_value) != "Event loop is closed":
            show(event)

    sys.unraisablehook = show_unless_late
    return orbax.checkpoint


def preload() -> None:
    """Import Orbax, which is slow, ahead of the first save. Any thread may call this."""
    _orbax()


def _new_saver() -> Any:
    ocp = _orbax()
    # Sharing out the writing of a replicated array would compile a slice for each one.
    handler = ocp.type_handlers.ArrayHandler(use_replica_parallel=False)
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, handler))
    return ocp.AsyncCheckpointer(  # a GPU's pinned memory is capped at 64 GiB, so use ordinary
        ocp.PyTreeCheckpointHandler(
            type_handler_registry=registry, enable_pinned_host_transfer=False
        )
    )


class Writer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._saver: Any = None
        self._background = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._link = contextlib.ExitStack()  # to the folder, for as long as a save takes

    def save(self, name: int | str, tree: Any, notes: dict[str, Any], envs: Any = None) -> None:
        """Start saving. `tree` is copied before this returns, so it may then be donated.

        `name` is its path in the folder. `envs` is what Python environments remember, as JSON.
        """
        self.wait()
        ocp, path = _orbax(), self._folder / str(name)
        self._saver = self._saver or _new_saver()
        named = {
            name_of(where): jax.random.key_data(x) if is_key(x) else x
            for where, x in jax.tree.leaves_with_path(tree)
            if x.size  # orbax refuses an empty array
        }
        pieces = dict.fromkeys(named, ocp.SaveArgs(chunk_byte_size=_CHUNK))
        with self._reported():
            plain = self._link.enter_context(arrays.plainly_named(self._folder))
            self._saver.save(plain / str(name), args=ocp.args.PyTreeSave(named, pieces))
        self._pending = self._background.submit(
            self._seal, path, set(named), copy.deepcopy(notes), envs
        )
        # Replay in host memory may be read in place, and cannot be donated while a view lives.
        if any(x.sharding.memory_kind == "pinned_host" for x in named.values()):
            self.wait()
            gc.collect()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            with self._reported():
                pending.result()

    def _seal(self, path: Path, names: set[str], notes: dict[str, Any], envs: Any) -> None:
        with self._link:
            self._saver.wait_until_finished()
        _return_freed_memory()
        if jax.process_index() == 0:
            if missing := names - arrays.names_on_disk(path):
                raise ValueError(f"{len(missing)} of its {len(names)} arrays are not in {path}")
            if envs:
                write_atomically(path / _ENVS, gzip.compress(json.dumps(envs).encode(), 1, mtime=0))
            write_atomically(path / SEAL, json.dumps(notes | {"files": _checksums(path)}))
            for old in _sealed(self._folder)[KEEP:]:
                _remove(old)

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # tensorstore raises ValueError for any I/O fault
            for partial in _partial(self._folder):
                shutil.rmtree(partial, ignore_errors=True)
            raise ScanrlError(
                f"{self._folder}: a checkpoint cannot be written ({cause_of(error)}). Earlier ones "
                "are whole. Free some space or make the folder writable, then use --resume."
            ) from error


def _return_freed_memory() -> None:
    """glibc keeps what the writing threads have freed, so each save would add to the peak."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _checksums(checkpoint: Path) -> dict[str, int]:
    sums = {}
    for path in checkpoint.rglob("*"):
        if path.is_file() and path.name != SEAL:
            sums[path.relative_to(checkpoint).as_posix()] = _crc(path)
    return sums


def _crc(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            value = zlib.crc32(block, value)
    return value


def numbered(folder: Path) -> list[Path]:
    """Newest first."""
    with reading(folder):
        try:
            found = [path for path in folder.iterdir() if path.name.isdecimal() and path.is_dir()]
        except _ABSENT:
            return []
    return sorted(found, key=lambda path: -int(path.name))


def _sealed(folder: Path) -> list[Path]:
    return [path for path in numbered(folder) if _is_sealed(path)]


def _is_sealed(checkpoint: Path) -> bool:
    with reading(checkpoint), contextlib.suppress(*_ABSENT):
        return bool((checkpoint / SEAL).stat())
    return False


def whole_ones(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each undamaged checkpoint and its notes, newest first.

    A file that is there but cannot be read is an error, not damage: the fault may pass.
    """
    for path in numbered(folder):
        if notes := notes_if_whole(path):
            yield path, notes
        else:
            log.warning(f"checkpoint {path} is damaged or unfinished; trying the one before.")


def notes_if_whole(checkpoint: Path) -> dict[str, Any] | None:
    with reading(checkpoint):
        try:
            notes = json.loads((checkpoint / SEAL).read_bytes())
            whole = all(_crc(checkpoint / name) == value for name, value in notes["files"].items())
        except (*_ABSENT, ValueError, KeyError, TypeError, AttributeError):
            return None
    return notes if whole else None


def kept_in(folder: Path) -> dict[int, Path]:
    """The kept agents beside a folder's checkpoints, by epoch, oldest first."""
    return {int(path.name): path for path in reversed(_sealed(folder / KEPT))}


def envs_of(checkpoint: Path) -> Any:
    with reading(checkpoint):
        path = checkpoint / _ENVS
        return json.loads(gzip.decompress(path.read_bytes())) if path.exists() else None


def any_sealed(folder: Path) -> bool:
    return bool(_sealed(folder))


def set_aside(folder: Path, epoch: int) -> None:
    """Free an epoch's name for another checkpoint, and never leave the folder without a whole one.

    Names only give the order: a checkpoint's own epoch is in its seal.
    """
    if jax.process_index() == 0:
        path, before = folder / str(epoch), folder / str(epoch - 1)
        with writing(folder):
            if before.exists():
                _remove(path)
            else:
                path.rename(before)


def remove_after(folder: Path, epoch: int) -> None:
    """Clear away what a killed process left, and damaged checkpoints that will be made again."""
    staying = {path for number, path in kept_in(folder).items() if number <= epoch}
    staying.update([path for path in _sealed(folder) if int(path.name) <= epoch][:KEEP])
    for path in [*numbered(folder), *numbered(folder / KEPT), *_partial(folder)]:
        if path not in staying:
            _remove(path)


def _partial(folder: Path) -> list[Path]:
    return [*folder.glob(_PARTIAL), *(folder / KEPT).glob(_PARTIAL)]


def _remove(checkpoint: Path) -> None:
    (checkpoint / SEAL).unlink(missing_ok=True)  # first, so that half of one never counts
    shutil.rmtree(checkpoint)
