"""XLA's options and flags for a CPU. One that this XLA no longer has is dropped, with a warning."""

import logging
import threading
from typing import Any

import jax

from scanrl._cpu import switch

_PRODUCTS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    # Operations are too small to hand to other threads, so order them for the cache instead.
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    # Call the library for products only: a short sum is faster fused with its neighbours.
    "xla_cpu_experimental_ynn_fusion_type": _PRODUCTS,
}
_ONCE: dict[str, Any] = {"xla_backend_optimization_level": 0}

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


def _drop(name: str) -> None:
    with _lock:
        if name not in _dropped:
            _dropped.add(name)
            logging.getLogger("scanrl").warning(
                f"the XLA of JAX {jax.__version__} does not take {name}, so it is dropped. "
                "Training on a CPU may be slower."
            )
