"""The cache of compiled programs."""

import os

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from scanrl._run import cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    before = jax.config.jax_compilation_cache_dir
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    jax.config.update("jax_compilation_cache_dir", None)
    compilation_cache.reset_cache()
    cache.use_compilation_cache()
    yield tmp_path / "scanrl"
    jax.config.update("jax_compilation_cache_dir", before)
    compilation_cache.reset_cache()


def add(number):
    """Compiles, as a new process would, a program of its own for each number."""
    assert int(jax.jit(lambda x: x + number)(np.int32(1))) == 1 + number


@pytest.mark.parametrize("place", ["scanrl", "the user's"])
@pytest.mark.parametrize("kept", [0, 100])
def test_a_truncated_entry_is_replaced(kept, place, folder):
    folder = folder.with_name(place)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    add(1)
    (entry,) = folder.glob("*-cache")
    os.truncate(entry, kept)
    with pytest.warns(UserWarning, match="Error reading"):
        add(1)
    mended = entry.stat()
    add(1)
    assert mended.st_size > 100 and entry.stat().st_ino == mended.st_ino


def test_the_longest_unused_entries_go_when_it_is_full(folder, monkeypatch):
    add(1)
    (used,) = folder.iterdir()
    limit = 3.5 * used.stat().st_size
    monkeypatch.setattr(cache, "LIMIT", limit)
    compilation_cache.reset_cache()
    (folder / "notes.txt").touch()
    inode = used.stat().st_ino
    for number in range(2, 8):
        add(number)
        for path in folder.iterdir():  # time passes
            os.utime(path, (0, path.stat().st_mtime - 10))
        add(1)
    assert len(list(folder.glob("*-cache"))) == 3 and (folder / "notes.txt").exists()
    assert used.stat().st_ino == inode and sum(p.stat().st_size for p in folder.iterdir()) <= limit
