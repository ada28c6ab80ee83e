"""Refusing a run that cannot fit, before anything is allocated."""

import math
import socket
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import jax
import psutil

from scanrl._core.errors import InputError
from scanrl._core.log import log
from scanrl._cpu.cores import CGROUP, control_groups
from scanrl._run import host_memory, hosts

_SAVING = 2  # copies of the state that a save holds on the host: as it was, and compressed
_WORKING = 320 * 2**20  # bytes that compiling, writing and drawing go on to add to a process


class _Use(NamedTuple):
    """What one process takes from one memory, in bytes."""

    memory: str  # processes that name the same one share it
    limit: int
    fixed: int  # however few the members
    least: int  # for the members, if their state compresses to nothing
    most: int


def _host_limits(cgroup: Path = CGROUP) -> dict[str, int]:
    limits = {"": psutil.virtual_memory().available}
    for group in control_groups("memory", cgroup):
        for name in ("memory.max", "memory.limit_in_bytes"):
            try:
                limits[str(group)] = int((group / name).read_text())
            except (OSError, ValueError):  # no such controller, or "max"
                continue
    return limits


def _on_each_device(leaves: list[Any]) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)


def _uses(shapes: Any, mesh: Any, scratch: int, host_scratch: int) -> list[_Use]:
    leaves, devices = jax.tree.leaves(shapes), mesh.local_devices
    each = _on_each_device(leaves)
    away = _on_each_device([x for x in leaves if x.sharding.memory_kind == host_memory.KIND])
    whole = sum(math.prod(x.shape) * x.dtype.itemsize for x in leaves)
    saved, held = min(whole, each * len(devices)), each + scratch  # copies are saved only once
    limits = [(device.memory_stats() or {}).get("bytes_limit", 0) for device in devices]
    machine = f" on {socket.gethostname()}" if jax.process_count() > 1 else ""
    uses, own = [], psutil.Process().memory_info()
    if all(limits):
        where = f"memory on each {devices[0].platform.upper()}{machine}|{jax.process_index()}"
        uses.append(_Use(where, min(limits), 0, held - away, held - away))
        away += host_scratch
        if away and devices[0].platform == "gpu":
            where = f"host memory for each GPU ({host_memory.LIMIT}){machine}|{jax.process_index()}"
            uses.append(_Use(where, host_memory.limit(), 0, away, away))
        where = f"host memory for {'replay and ' * bool(away)}checkpoints{machine}"
        least, most = away * len(devices), away * len(devices) + _SAVING * saved
    else:
        where, on_host = f"memory{machine}", held * len(devices)
        least, most = on_host + saved, on_host + _SAVING * saved
    for group, limit in _host_limits().items():
        # What is available leaves out this process's share, unlike a group's limit.
        taken = 0 if group else own.rss - getattr(own, "shared", 0)
        uses.append(_Use(f"{where}|{group}", limit + taken, own.rss + _WORKING, least, most))
    return uses


def check_fits(
    shapes: Any,
    members: int,
    mesh: Any,
    scratch: int = 0,
    has_saved: bool = False,
    host_scratch: int = 0,
) -> None:
    """`shapes` describes the whole state; `scratch` is what a program needs on each device.

    `host_scratch` is what it needs in host memory for each, when replay lies there.
    All processes call this, and come to the same answer. A run that `has_saved` is refused only
    if it cannot fit at best.
    """
    limits: dict[str, int] = {}
    fixed, least, most = Counter[str](), Counter[str](), Counter[str]()
    for uses in hosts.exchange(_uses(shapes, mesh, scratch, host_scratch)):
        for use in map(_Use._make, uses):
            limits[use.memory] = min(use.limit, limits.get(use.memory, use.limit))
            fixed[use.memory] += use.fixed
            least[use.memory] += use.least
            most[use.memory] += use.most
    worst = min(limits, key=lambda name: (limits[name] - fixed[name]) / max(most[name], 1))
    needed, limit = fixed[worst] + most[worst], limits[worst]
    estimate = (
        f"{members} member(s) need about {math.ceil(needed / 2**30 * 10) / 10} GiB of "
        f"{worst.split('|')[0]}, and there are {limit / 2**30:.1f} GiB."
    )
    if needed <= limit:
        log.debug(estimate)
        return
    if has_saved and all(least[name] <= limits[name] for name in limits):
        if scratch:  # the second check of two
            log.warning(f"{estimate} The run goes on, but may be killed as it saves.")
        return
    fit = max(0, members * (limit - fixed[worst]) // most[worst])
    advice = f"At most {fit} members would fit; or lower" if fit else "Not even one fits. Lower"
    raise InputError(
        f"{estimate} {advice} buffer.capacity, env.num_envs or train.max_rollout_steps."
    )
