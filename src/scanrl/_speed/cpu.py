"""Tuning for CPUs: when it applies, how many cores there are, and XLA's options and layouts.

`SCANRL_CPU_TUNING=0` turns it off, so that a CPU runs the operations that an accelerator would.
An option that this XLA no longer has is dropped, with a warning. Options are given to each
compilation where XLA allows it, as an unknown name in XLA_FLAGS aborts the process. Together,
the options make the `ppo-1` benchmark 1.4 times as fast.
"""

import logging
import math
import os
import threading
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from scanrl._speed import collectives, jax_internals

log = logging.getLogger("scanrl")
CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
POOL_WORTHY = 2**22  # multiplications in one matrix product
PAIR_WORTHY = 256  # steps in an epoch; with fewer, two cores spend their gain on meeting
_PRODUCTS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    # Operations are too small to hand to other threads, so order them for the cache instead.
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    # Call the library for products only: a short sum is faster fused with its neighbours.
    "xla_cpu_experimental_ynn_fusion_type": _PRODUCTS,
}
_ONCE: dict[str, Any] = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):  # it has the older emitters, which compile in half the time
    _ONCE["xla_cpu_use_fusion_emitters"] = False
# XLA makes one kernel of a loop whose body touches fewer bytes than this and calls no library.
# Its own limit, 1 KiB, leaves a rollout as thousands of operations, dispatched one by one.
_ONE_KERNEL = f"xla_cpu_small_while_loop_byte_threshold={2**20}"
_EXTRAS = "xla_backend_extra_options"  # which XLA takes only from the environment
_dropped: set[str] = set()
_lock = threading.Lock()
_LARGE = 2**16  # elements


def is_tuned() -> bool:
    """Whether the user has left it on. This does not start JAX."""
    return os.environ.get("SCANRL_CPU_TUNING", "").lower() not in ("0", "false", "off", "no")


def use_cpu_path(platform: str | None = None) -> bool:
    """For `platform`; or else for the mesh that is being traced for, or JAX's default backend."""
    if platform is None:
        device = jax.sharding.get_abstract_mesh().abstract_device
        platform = device.platform if device else jax.default_backend()
    return platform == "cpu" and is_tuned()


def control_groups(controller: str, root: Path = CGROUP) -> list[Path]:
    """The folders that may limit this process: its own groups and all above them.

    A container's limit is at the top, and that of a Slurm job or systemd unit further down.
    """
    folders = [root, root / controller]
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, own = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2, or version 1
            top, group = root / controller if controllers else root, Path(own.lstrip("/"))
            folders += [top / part for part in (group, *group.parents)]
    return list(dict.fromkeys(folders))


def usable_cores(cgroup: Path = CGROUP) -> int:
    """The cores that affinity and quotas leave to this process."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for group in control_groups("cpu", cgroup):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            try:
                quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
            except (OSError, ValueError):  # no such controller, or "max"
                continue
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def pool_size(cores: int, busy: int, largest_product: float) -> int:
    """Threads for XLA's operations, when members and their lanes keep `busy` cores busy.

    Handing a small product to a pool costs more than it saves, and so does a pool on full cores.
    """
    return cores if busy < cores and largest_product >= POOL_WORTHY else 1


def options(platform: str, once: bool = False) -> dict[str, Any]:
    """A program that runs `once` is not worth optimising."""
    wanted = (_ONCE if once else _OPTIONS) if use_cpu_path(platform) else {}
    return {name: value for name, value in wanted.items() if name not in _dropped}


def compile(
    lowered: jax.stages.Lowered, platform: str, once: bool = False, **required: Any
) -> jax.stages.Compiled:
    """Compile for devices of `platform`, with some `required` options. Any thread may call this."""
    while True:
        tried = options(platform, once)
        try:
            if platform == "cpu":
                return collectives.compile_in_order(lowered, tried | required)
            return lowered.compile(tried | required)
        except jax.errors.JaxRuntimeError as error:
            refused = [name for name in tried if name in str(error)]
            if not refused:
                raise
            _drop(max(refused, key=len))


def flags(present: str) -> tuple[str, ...]:
    """What to add to the `present` XLA_FLAGS before a CPU backend starts."""
    if not is_tuned() or _EXTRAS in present:
        return ()
    return (f"--{_EXTRAS}={_ONE_KERNEL}",)


def _drop(name: str) -> None:
    with _lock:
        if name not in _dropped:
            _dropped.add(name)
            log.warning(f"the XLA of JAX {jax.__version__} does not take {name}, so it is dropped.")


def row_major(x: jax.Array) -> jax.Array:
    """For a program's result that has just gained an axis of 1, other than its first.

    XLA would lay that axis out first, and then copy the array twice to move it back. For the
    replay buffers of several members, that can take longer than a chunk's training.
    """
    is_plain = not jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)
    is_eager = jax.config.values["jax_disable_jit"]
    is_worth_it = use_cpu_path() and x.size >= _LARGE and is_plain and not is_eager
    return jax_internals.row_major(x) if is_worth_it else x


def stored(x: jax.Array) -> jax.Array:
    """Floats `x` exactly, computed once rather than again for each element that reads them.

    A barrier alone is gone before XLA fuses. But it will not repeat a division, and the barrier
    hides until then that this one is by 1.
    """
    return x / jax.lax.optimization_barrier(jnp.ones_like(x))


def is_worth_joining(leaves: list[Any]) -> bool:
    """Whether to treat several arrays as one.

    XLA shares a large concatenation between its threads, and it then takes about 25 ns an element.
    """
    are_floats = all(getattr(x, "dtype", None) == jnp.float32 for x in leaves)
    return use_cpu_path() and are_floats and len(leaves) > 1 and sum(map(jnp.size, leaves)) < _LARGE
