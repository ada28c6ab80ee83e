"""Counting a CPU's cores, and sharing them between members and XLA's thread pool."""

import math
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
_POOL_WORTHY = 2**22  # multiplications in one matrix product
PAIR_WORTHY = 256  # steps in an epoch; with fewer, two cores spend their gain on meeting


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
    return cores if busy < cores and largest_product >= _POOL_WORTHY else 1
