"""Compiled programs that stay loaded for the process's next runs, as in a search or a study.

Every run is traced, so any change to code, data or options shows in its programs. One that comes
out as an earlier run's did need not be lowered, or read from the compilation cache.
"""

import contextlib
import functools
import gc
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import jax

from scanrl._speed.identity import identity_of


class Program:
    def __init__(self, compiled: jax.stages.Compiled) -> None:
        self.compiled = compiled

    @functools.cached_property
    def memory(self) -> Any:
        return self.compiled.memory_analysis()

    def call_as(self, results: Any, *args: Any) -> Any:
        """For another run, whose files have defined their classes anew. `results` is a treedef."""
        args, _ = jax.tree.unflatten(self.compiled.in_tree, jax.tree.leaves(args))
        return jax.tree.unflatten(results, jax.tree.leaves(self.compiled(*args)))


_MAPPINGS = Path("/proc/self/maps")
_IS_WANTED = ContextVar("is_wanted", default=False)
_kept: deque[tuple[Any, Future[Program]]] = deque(maxlen=12)  # a run has up to six


@contextlib.contextmanager
def keeping_programs() -> Iterator[None]:
    make_room()
    token = _IS_WANTED.set(True)
    try:
        yield
    finally:
        _IS_WANTED.reset(token)


def is_wanted() -> bool:
    """Several processes must all compile the same programs, so they keep none."""
    has_cache = jax.config.values["jax_enable_compilation_cache"]
    return _IS_WANTED.get() and has_cache and jax.process_count() == 1


def key_of(traced: jax.stages.Traced, args: Any, out: Any, options: Any) -> Any:
    """`out` are the shardings of its results, and `options` all that the compiler is told."""

    def for_each(sharding: Any, results: Any) -> list[Any]:
        return [sharding or False for _ in jax.tree.leaves(results)]

    placed = jax.tree.map(for_each, out, traced.out_info, is_leaf=lambda x: x is None)
    return (
        options,
        dict(jax.config.values),
        [getattr(x, "sharding", None) for x in jax.tree.leaves(args)],
        [x.donated for x in jax.tree.leaves(traced.args_info)],
        jax.tree.leaves(placed),
        identity_of(traced.jaxpr),
    )


def kept(key: Any) -> Future[Program] | None:
    for known, program in tuple(_kept):
        if known == key and not (program.done() and program.exception()):
            return program
    return None


def keep(key: Any, program: Future[Program]) -> Future[Program]:
    _kept.append((key, program))
    return program


def make_room(most: int = 28_000) -> None:
    """Unload earlier runs' programs, if the process has more than `most` memory mappings.

    A program has thousands, and XLA crashes at Linux's limit of 65,530. Even programs that are not
    kept are held by cycles, which Python may leave for hundreds of runs.
    """
    for release in (lambda: None, _kept.clear, jax.clear_caches):
        if not _MAPPINGS.exists() or _MAPPINGS.read_bytes().count(b"\n") <= most:
            return
        release()
        gc.collect()
