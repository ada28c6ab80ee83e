"""Every use of JAX that is private or experimental, so that a new JAX can break only this file.

Where a name is missing, its stand-in costs a tuning or a check, and the run goes on.
"""

import contextlib
import ctypes
import pkgutil
import threading
from collections.abc import Callable
from typing import Any

import jax

_thread = threading.local()


def _find(name: str, stand_in: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return stand_in


# A callback that writes into XLA's own buffer. Without it, results are copied.
buffer_callback = _find("jax.experimental.buffer_callback:buffer_callback")
# Something that is equal within one trace.
trace_state = _find("jax.extend.core:get_opaque_trace_state", lambda: None)
# Within this, operations are blamed on a traceback, so that `debug=true` names the user's line.
blamed_on: Callable[[Any], Any] = _find(
    "jax.extend.source_info_util:user_context", lambda _: contextlib.nullcontext()
)
# Within this, arrays are computed at once, even if the caller is being traced.
outside_any_trace: Callable[[], Any] = _find("jax.core:eval_context", jax.ensure_compile_time_eval)
# Within this, a thread's programs enter the compilation cache only if they took so long to compile.
least_seconds_to_cache: Callable[[float], Any] = _find(
    "jax._src.config:persistent_cache_min_compile_time_secs", lambda _: contextlib.nullcontext()
)
_dce = _find("jax.interpreters.partial_eval:dce_jaxpr")
_layouts = _find("jax.experimental.layout")
# For `jax.jit`: its operations join the caller's trace, where an array that it only passes on is
# seen to be unchanged. In JAX 0.11, True has come to mean something later.
INLINE = _find("jax:Inline.JAX_EARLY", True)


def has_started() -> bool:
    """Whether JAX has opened its devices, after which it refuses to change their number."""
    if started := _find("jax._src.xla_bridge:backends_are_initialized"):
        return started()
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", max(count, 0) + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", count)
    return False


def has_nvidia_gpu() -> bool:
    return _find("jax._src.hardware_utils:has_visible_nvidia_gpu", lambda: False)()


def distributed_state() -> Any:
    """The `client`, `process_id` and `num_processes` of a run with several processes, or None."""
    return _find("jax._src.distributed:global_state")


def without_dead_code(jaxpr: Any) -> Any:
    """A jaxpr with the same inputs, and only the operations that its results need."""
    return _dce(jaxpr, True, instantiate=True)[0] if _dce else jaxpr


def inputs_read(jaxpr: Any) -> list[bool]:
    """For each of a jaxpr's inputs, whether its results may depend on that."""
    if _dce:
        return list(_dce(jaxpr, True)[1])
    read = {id(x) for x in (*jaxpr.outvars, *(x for step in jaxpr.eqns for x in step.invars))}
    return [id(x) in read for x in jaxpr.invars]


def row_major(x: jax.Array) -> jax.Array:
    if not hasattr(_layouts, "with_layout_constraint"):
        return x
    return _layouts.with_layout_constraint(x, _layouts.Layout(tuple(range(x.ndim))))


def keep_thread_state() -> None:
    """Let this thread keep its Python state after the current call from C++ returns.

    CPython otherwise builds one for each call, and maps and unmaps its stack, which costs about
    as much as a cheap environment's step. It keeps a state while any claim on it is unreleased,
    so this leaks one on purpose.
    """
    if not hasattr(_thread, "is_kept"):
        ctypes.pythonapi.PyGILState_Ensure()
        _thread.is_kept = True
