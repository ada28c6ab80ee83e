"""XLA's options and flags for a CPU. One that this XLA no longer has is dropped, with a warning."""

import functools
import logging
import mmap
import threading
from pathlib import Path
from typing import Any

import jax
import jaxlib

from scanrl._cpu import switch

_PRODUCTS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    # Operations are too small to hand to other threads, so order them for the cache instead.
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    # Call the library for products only: a short sum is faster fused with its neighbours.
    "xla_cpu_experimental_ynn_fusion_type": _PRODUCTS,
}
_ONCE: dict[str, Any] = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}

# XLA makes one kernel of a loop whose body touches fewer bytes than this and calls no library.
# Its own limit, 1 KiB, leaves a rollout as thousands of operations, dispatched one by one.
_ONE_KERNEL = ("xla_cpu_small_while_loop_byte_threshold", 2**20)
_EXTRAS = "xla_backend_extra_options"  # which XLA takes only from the environment

_dropped: set[str] = set()
_lock = threading.Lock()


def options(platform: str, once: bool = False) -> dict[str, Any]:
    """A program that runs `once` is not worth optimising."""
    wanted = (_ONCE if once else _OPTIONS) if switch.is_on(platform) else {}
    return {name: value for name, value in wanted.items() if name not in _dropped}


def compile(lowered: jax.stages.Lowered, platform: str, once: bool = False) -> jax.stages.Compiled:
    """Compile for devices of `platform`. Any thread may call this."""
    while True:
        tried = options(platform, once)
        try:
            return lowered.compile(tried)
        except jax.errors.JaxRuntimeError as error:
            refused = [name for name in tried if name in str(error)]
            if not refused:
                raise
            _drop(max(refused, key=len))


def flags(present: str) -> tuple[str, ...]:
    """What to add to the `present` XLA_FLAGS before a CPU backend starts."""
    name, value = _ONE_KERNEL
    if not switch.is_allowed() or _EXTRAS in present or not (knows(_EXTRAS) and knows(name)):
        return ()
    return (f"--{_EXTRAS}={name}={value}",)


@functools.cache
def knows(flag: str) -> bool:
    """Whether XLA has a flag, with a warning if not.

    XLA aborts the process on an unknown flag and cannot be asked first, so this looks for the name
    in its library. Names lie near the start, and finding one takes about 5 ms.
    """
    files = (path for path in Path(jaxlib.__path__[0]).iterdir() if path.is_file())
    library = max(files, key=lambda path: path.stat().st_size)
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        is_known = text.find(flag.encode()) >= 0
    if not is_known:
        _drop(flag)
    return is_known


def _drop(name: str) -> None:
    with _lock:
        if name not in _dropped:
            _dropped.add(name)
            logging.getLogger("scanrl").warning(
                f"the XLA of JAX {jax.__version__} does not take {name}, so it is dropped."
            )
