"""Several processes in one run: joining them, and keeping their decisions the same."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from scanrl._config.schema import ClusterConfig
from scanrl._core.errors import InputError, ScanrlError

T = TypeVar("T")


def join(cluster: ClusterConfig) -> None:
    """Connect to the other processes, if the config names any."""
    address = cluster.coordinator_address
    if address is None or jax.distributed.is_initialized():
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would take over SIGTERM

    def give_up() -> None:
        print(
            f"error: not every process reached {address} within {cluster.timeout_s} s. Start all "
            "of them with the same cluster.coordinator_address, or raise cluster.timeout_s.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(1)  # the main thread is stuck inside XLA, whose own timeout aborts with a dump

    watchdog = threading.Timer(cluster.timeout_s, give_up)
    watchdog.start()
    loopback = address.startswith(("127.", "localhost:", "[::1]"))
    try:
        jax.distributed.initialize(
            None if address == "auto" else address,
            cluster.num_processes,
            cluster.process_id,
            coordinator_bind_address=address if loopback else None,
            initialization_timeout=cluster.timeout_s + 10,
            heartbeat_timeout_seconds=cluster.timeout_s,
            shutdown_timeout_seconds=cluster.timeout_s,
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"cluster.coordinator_address: cannot join '{address}' ({error}) Outside Slurm, MPI "
            "or a TPU pod, give host:port with cluster.num_processes and cluster.process_id."
        ) from error
    finally:
        watchdog.cancel()


def is_leader() -> bool:
    """Whether this is the process that writes the run directory."""
    return jax.process_index() == 0


def fetch(tree: Any) -> Any:
    """Whole numpy copies of arrays that may be spread over processes."""
    if jax.process_count() == 1:
        return jax.device_get(tree)
    return multihost_utils.process_allgather(tree, tiled=True)


def gather(*numbers: int) -> np.ndarray:
    """Every process's numbers, [processes, len(numbers)]."""
    mine = np.array([numbers], np.int32)
    return mine if jax.process_count() == 1 else fetch(mine)


def together(step: Callable[[], T]) -> T:
    """Run `step` on every process. If it is refused on any, all stop, so that none hangs."""
    try:
        result = step()
    except ScanrlError as error:
        gather(error.exit_status)
        raise
    statuses = gather(0)[:, 0]
    if statuses.any():
        kind = InputError if statuses.max() == InputError.exit_status else ScanrlError
        raise kind(f"process {statuses.argmax()} stopped; its output says why.")
    return result
