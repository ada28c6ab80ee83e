"""Sharing out a machine's GPUs between the processes of one run."""

import ctypes
import os
import socket
from collections import Counter

Gpus = list[str] | None  # names that are the same in every process, in this one's order


def visible(ask_driver: bool) -> Gpus:
    """The GPUs that this process can open, or None if that cannot be told."""
    if ask_driver and (found := _from_driver()):
        return found
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [f"{socket.gethostname()}/{name}" for name in listed.split(",")] if listed else None


def _from_driver() -> Gpus:
    """By UUID: where Slurm or a container fences GPUs off, each process calls its own one 0."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return None
    found = []
    for index in range(count.value):
        if cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetUuid_v2(uuid, device):
            return None
        found.append(uuid.raw.hex())
    return found


def deal(seen: list[list[str]]) -> list[list[int]]:
    """Give each GPU to one process that sees it. Returns places in each process's own list."""
    viewers = Counter(gpu for gpus in seen for gpu in gpus)
    shares: list[list[int]] = [[] for _ in seen]
    for gpu in sorted(viewers, key=viewers.__getitem__):
        able = (process for process, gpus in enumerate(seen) if gpu in gpus)
        taker = min(able, key=lambda process: len(shares[process]))
        shares[taker].append(seen[taker].index(gpu))
    return [sorted(share) for share in shares]
