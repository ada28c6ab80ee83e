"""Orbax checkpoints: written in the background, sealed with checksums, and read on any mesh.

A checkpoint is a folder named for its epoch. It counts only once it holds its seal, which is
written last and lists a checksum for every other file.
"""

import contextlib
import copy
import functools
import json
import logging
import re
import shutil
import sys
import traceback
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.errors import InputError, ScanrlError
from scanrl._core.log import log
from scanrl._store.files import write_atomically

KEEP = 3
SEAL = "seal.json"
_PARTIAL = "*.orbax-checkpoint-tmp*"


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


def _name(path: Any) -> str:
    text = jax.tree_util.keystr(path, simple=True, separator=".")
    return text.replace("%", "%25").replace("/", "%2F")


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _new_saver() -> Any:
    ocp = _orbax()
    # Sharing out the writing of a replicated array would compile a slice for each one.
    arrays = ocp.type_handlers.ArrayHandler(use_replica_parallel=False)
    registry = ocp.type_handlers.create_type_handler_registry((jax.Array, arrays))
    return ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry))


class Writer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._saver: Any = None
        self._background = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def save(self, epoch: int, tree: Any, notes: dict[str, Any]) -> None:
        """Start saving. `tree` is copied before this returns, so it may then be donated."""
        self.wait()
        ocp, path = _orbax(), self._folder / str(epoch)
        self._saver = self._saver or _new_saver()
        arrays = {
            _name(where): jax.random.key_data(x) if _is_key(x) else x
            for where, x in jax.tree.leaves_with_path(tree)
            if x.size  # orbax refuses an empty array
        }
        with self._reported():
            self._saver.save(path, args=ocp.args.PyTreeSave(arrays))
        self._pending = self._background.submit(self._seal, path, copy.deepcopy(notes))

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            with self._reported():
                pending.result()

    def _seal(self, path: Path, notes: dict[str, Any]) -> None:
        self._saver.wait_until_finished()
        if jax.process_index() == 0:
            write_atomically(path / SEAL, json.dumps(notes | {"files": _checksums(path)}))
            for old in _sealed(self._folder)[KEEP:]:
                (old / SEAL).unlink()
                shutil.rmtree(old)

    @contextlib.contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # tensorstore raises ValueError for any I/O fault
            for partial in self._folder.glob(_PARTIAL):
                shutil.rmtree(partial, ignore_errors=True)
            cause = re.split(r" \[\w+=|\n", str(error))[0]
            raise ScanrlError(
                f"{self._folder}: a checkpoint cannot be written ({cause}). Earlier ones are "
                "whole. Free some space or make the folder writable, then use --resume."
            ) from error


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
    found = [path for path in folder.glob("*") if path.name.isdecimal() and path.is_dir()]
    return sorted(found, key=lambda path: -int(path.name))


def _sealed(folder: Path) -> list[Path]:
    return [path for path in numbered(folder) if (path / SEAL).exists()]


def whole_ones(folder: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Each undamaged checkpoint and its notes, newest first."""
    for path in numbered(folder):
        try:
            notes = json.loads((path / SEAL).read_bytes())
            whole = all(_crc(path / name) == value for name, value in notes["files"].items())
        except (OSError, ValueError, KeyError, TypeError):
            whole = False
        if whole:
            yield path, notes
        else:
            log.warning(f"checkpoint {path} is damaged or unfinished; trying the one before.")


def any_sealed(folder: Path) -> bool:
    return bool(_sealed(folder))


def remove_after(folder: Path, epoch: int) -> None:
    """Clear away what a killed process left, and damaged checkpoints that will be made again."""
    later = [path for path in numbered(folder) if int(path.name) > epoch]
    for path in [*later, *folder.glob(_PARTIAL)]:
        shutil.rmtree(path)


def read(checkpoint: Path, like: Any) -> Any:
    """The arrays at the paths of `like`, in numpy, with their leading axes as saved."""
    ocp = _orbax()
    leaves, structure = jax.tree.flatten_with_path(like)
    wanted = {_name(path): ocp.RestoreArgs(restore_type=np.ndarray) for path, x in leaves if x.size}
    args = ocp.args.PyTreeRestore(dict.fromkeys(wanted, 0), wanted, partial_restore=True)
    stored = ocp.Checkpointer(ocp.PyTreeCheckpointHandler()).restore(
        checkpoint.resolve(), args=args
    )
    arrays = []
    for path, x in leaves:
        array = stored.get(_name(path)) if x.size else np.zeros(x.shape, x.dtype)
        if not isinstance(array, np.ndarray) or not (_is_key(x) or array.dtype == x.dtype):
            raise InputError(
                f"{checkpoint}: its '{_name(path)}' is not what the run's algorithm.py and "
                "config.yaml describe. Restore those files to what they were when it was saved."
            )
        arrays.append(array)
    return jax.tree.unflatten(structure, arrays)


def typed(array: Any, like: Any) -> Any:
    """Undo the storing of random keys as integers."""
    return jax.random.wrap_key_data(array) if _is_key(like) else array


def restore(checkpoint: Path, shapes: Any, members: int) -> Any:
    """Lay a checkpoint out as `shapes` asks, which may be with another number of spare slots."""

    def place(array: np.ndarray, like: Any) -> jax.Array:
        if len(array) != like.shape[0]:
            array = array[np.minimum(np.arange(like.shape[0]), members - 1)]
        placed = jax.make_array_from_callback(array.shape, like.sharding, array.__getitem__)
        return typed(placed, like)

    return jax.tree.map(place, read(checkpoint, shapes), shapes)
