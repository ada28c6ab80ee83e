"""Finding the CPU programs that are unsafe to read from the compilation cache.

XLA runs a program's collectives in one order on every device. A program that it has read back from
the cache (JAX 0.11.2) no longer orders those inside a loop or a branch against those outside it.
Unless their data orders them, two then run at once, and devices add up arrays that do not belong
together, or crash. Such a program is compiled again in each process.
"""

import re
import secrets
import threading
from collections.abc import Mapping
from typing import Any

import jax

from scanrl._speed import jax_internals

_COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)\(")
_NAME = re.compile(r"%[\w.-]+")
_COMPUTATION = re.compile(r"^(?:ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_thread = threading.local()


def _note(event: str, **_: Any) -> None:
    if event == "/jax/compilation_cache/cache_hits":
        _thread.was_cached = True


jax.monitoring.register_event_listener(_note)


def compile_in_order(
    lowered: jax.stages.Lowered, options: Mapping[str, Any]
) -> jax.stages.Compiled:
    """`lowered.compile(options)`, for CPU devices."""
    _thread.was_cached = False
    compiled = lowered.compile(dict(options))
    executable: Any = compiled.runtime_executable()
    is_suspect = _thread.was_cached and len(executable.local_devices()) * jax.process_count() > 1
    if not (is_suspect and can_overlap(compiled.as_text() or "")):
        return compiled
    # JAX cannot skip its cache for one program, so an option that a CPU ignores gives it a new key.
    unheard_of = 10**6 + secrets.randbelow(10**9)
    with jax_internals.least_seconds_to_cache(float("inf")):
        return lowered.compile(
            {**options, "xla_gpu_executable_warn_stuck_timeout_seconds": unheard_of}
        )


def can_overlap(hlo: str) -> bool:
    """Whether a loop or branch with a collective is independent of another collective.

    In the text, a computation comes before its callers, and an instruction before its users.
    """
    communicating: set[str] = set()
    for computation, body in _COMPUTATION.findall(hlo) if _COLLECTIVE.search(hlo) else ():
        if not (_COLLECTIVE.search(body) or any(name in body for name in communicating)):
            continue
        # Each instruction that communicates has a bit. `after` has those that one depends on.
        after: dict[str, int] = {}
        earlier = nested = 0
        for line in body.splitlines():
            name, *used = _NAME.findall(line) or [""]
            after[name] = 0
            for operand in used:
                after[name] |= after.get(operand, 0)
            is_nested = not communicating.isdisjoint(used)
            if is_nested or _COLLECTIVE.search(line):
                if (earlier if is_nested else nested) & ~after[name]:
                    return True
                bit = earlier + 1
                earlier, nested = earlier | bit, nested | bit * is_nested
                after[name] |= bit
                communicating.add(computation)
    return False
