"""Keeping compiled programs between runs."""

import contextlib
import math
import os
import uuid
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache

from scanrl._core.log import log
from scanrl._run import hosts

LIMIT = 2 * 2**30  # bytes
_ENTRIES = ("*-cache", "xla_gpu_per_fusion_autotune_cache_dir/*.textproto")
_open_as_jax_does = compilation_cache.get_file_cache


class _Folder:
    """JAX's own cache never replaces a damaged entry, and to be bounded it locks at every read."""

    def __init__(self, path: Path, limit: float) -> None:
        self._path, self._limit = path, limit
        self._room = 0.0  # what may be written before the folder is measured again

    def get(self, key: str) -> bytes | None:
        entry = self._path / f"{key}-cache"
        with contextlib.suppress(OSError):
            os.utime(entry)  # so that the longest unused go first
        try:
            return entry.read_bytes()
        except FileNotFoundError:
            return None

    def put(self, key: str, value: bytes) -> None:
        """JAX calls this after compiling, so any entry that is there could not be used."""
        self._path.mkdir(parents=True, exist_ok=True)
        partial = self._path / f"partial-{uuid.uuid4().hex}-cache"
        try:
            partial.write_bytes(value)
            partial.replace(self._path / f"{key}-cache")
        finally:
            partial.unlink(missing_ok=True)
        self._room -= len(value)
        if self._room < 0 and self._limit < math.inf:
            self._prune()

    def _prune(self) -> None:
        found = []
        for path in (path for pattern in _ENTRIES for path in self._path.glob(pattern)):
            with contextlib.suppress(FileNotFoundError):  # another run is pruning too
                status = path.stat()
                found.append((status.st_mtime, status.st_size, path))
        self._room = self._limit - sum(size for _, size, _ in found)
        for _, size, path in sorted(found):
            if self._room >= 0:
                break
            path.unlink(missing_ok=True)
            self._room += size


def _ours() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "scanrl"


def _open(path: str) -> Any:
    """A folder that the user chose is pruned only if they ask, and then by JAX."""
    limit = jax.config.values["jax_compilation_cache_max_size"]
    if path == str(_ours()):
        return _Folder(Path(path), LIMIT if limit == -1 else limit), path
    if limit == -1 and "://" not in path:
        return _Folder(Path(path), math.inf), path
    return _open_as_jax_does(path)


def use_compilation_cache() -> None:
    """Keep compiled programs in our own folder, unless the user has chosen one."""
    if compilation_cache.get_file_cache is not _open:
        compilation_cache.get_file_cache = _open
        compilation_cache.reset_cache()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        try:
            _ours().mkdir(parents=True, exist_ok=True)
        except OSError:
            return
        jax.config.update("jax_compilation_cache_dir", str(_ours()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def drop_unless_shared() -> None:
    """With several processes, all use one cache or none does.

    Only process 0 writes it. On GPUs, compiling is joint work, so if that process alone found a
    program there, the others would wait for it for ever.
    """
    if jax.process_count() == 1:
        return
    values = jax.config.values
    folder = values["jax_enable_compilation_cache"] and values["jax_compilation_cache_dir"]
    is_remote = folder and "://" in folder
    token = Path(folder or "") / hosts.from_leader(f"token-{uuid.uuid4().hex}-cache")
    writes = folder and not is_remote and hosts.is_leader()
    with contextlib.suppress(OSError):
        if writes:
            token.parent.mkdir(parents=True, exist_ok=True)
            token.touch()
    hosts.exchange(None)  # the token is now there, for those who can see it
    seen = hosts.exchange(folder if is_remote else bool(folder) and os.path.exists(token))
    if writes and seen[0]:
        token.unlink(missing_ok=True)
    if any(one != seen[0] for one in seen) or not seen[0]:
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()
        if folder and hosts.is_leader():
            log.info(
                f"Compiling without a cache, as not every process sees {folder}. "
                "Set JAX_COMPILATION_CACHE_DIR to a folder that they share."
            )
