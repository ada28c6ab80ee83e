"""Refusing a run that cannot fit, before anything is allocated."""

import math
from pathlib import Path
from typing import Any

import jax
import psutil

from scanrl._core.errors import InputError
from scanrl._cpu.cores import CGROUP
from scanrl._cpu.lanes import LANE


def host_bytes(cgroup: Path = CGROUP) -> int:
    """The memory that the machine, and the container if there is one, can give."""
    limit = psutil.virtual_memory().available
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        try:
            limit = min(limit, int((cgroup / name).read_text()))
        except (OSError, ValueError):  # no such controller, or "max"
            continue
    return limit


def check_fits(shapes: Any, members: int, mesh: Any, scratch: int = 0) -> None:
    """`shapes` describes the whole state; `scratch` is what a program needs on each device."""
    state = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(shapes))
    limit = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit")
    if limit:
        needed, limit = state + scratch * mesh.size, limit * mesh.size
    else:  # on a CPU, a checkpoint that is being written holds one more copy of the state
        needed, limit = (
            (1 + mesh.shape.get(LANE, 1)) * state + scratch * mesh.size,
            host_bytes() * jax.process_count(),
        )
    if needed <= limit:
        return
    fit = int(members * limit / needed)
    advice = f"At most {fit} members would fit; or lower" if fit else "Not even one fits. Lower"
    raise InputError(
        f"{members} member(s) need about {needed / 2**30:.1f} GiB of memory, and there are "
        f"{limit / 2**30:.1f} GiB. {advice} buffer.capacity, env.num_envs or "
        "train.max_rollout_steps."
    )
