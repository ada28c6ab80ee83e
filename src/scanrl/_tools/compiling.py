"""Compiling a command's programs, many of which run for less time than XLA would spend on them.

Read `for_calls(function, count)` and `at_level(function, level)` as `jax.jit(function)`.
"""

import threading
from collections.abc import Callable
from typing import Any

import jax

from scanrl._speed import cpu
from scanrl._speed.tracing import work_of

_QUICK = {"xla_llvm_disable_expensive_passes": True, "xla_cpu_parallel_codegen_split_count": 1}
_REPAYS = 100_000  # elements that an operation must compute in all, to repay its optimisation
# Python traces on one core. If threads take turns, the first compiles while the next one traces.
_tracing = threading.RLock()


def for_calls(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """Optimised only if `count` calls repay it. Each trip of a `while` loop counts as a call."""

    def level_of(jaxpr: Any) -> int | None:
        work = work_of(jaxpr.eqns)
        return 0 if count * work.elements < _REPAYS * work.written else None

    return _compiled(function, level_of)


def at_level(function: Callable[..., Any], level: int) -> Callable[..., Any]:
    """With LLVM's optimisation level 0 or 1."""
    return _compiled(function, lambda jaxpr: level)


def _compiled(
    function: Callable[..., Any], level_of: Callable[[Any], int | None]
) -> Callable[..., Any]:
    jitted, programs = jax.jit(function), dict[Any, Any]()

    def program_for(*arguments: Any) -> Callable[..., Any]:
        with _tracing:
            traced = jitted.trace(*arguments)
            if (level := level_of(traced.jaxpr)) is None:
                return jitted
            lowered = traced.lower()
        return cpu.compile(lowered, "cpu", True, **_QUICK, xla_backend_optimization_level=level)

    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        if (key := (structure, *map(jax.typeof, leaves))) not in programs:
            programs[key] = program_for(*arguments)
        return programs[key](*arguments)

    return call if cpu.use_cpu_path() and not jax.config.values["jax_disable_jit"] else jitted
