"""Several processes in one run: joining them, and keeping their decisions the same."""

import itertools
import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils

from scanrl._config.schema import ClusterConfig
from scanrl._core.errors import InputError, ScanrlError
from scanrl._core.log import log
from scanrl._run import backend, gpus

T = TypeVar("T")
_VISIBLE = ("jax_cuda_visible_devices", "jax_rocm_visible_devices")
_PATIENCE_MS = 86_400_000  # a process that has died is noticed by its heartbeat, not by this
_rounds = itertools.count()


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
    is_told = address != "auto" and None not in (cluster.num_processes, cluster.process_id)
    before = {name: jax.config.values[name] for name in _VISIBLE}
    try:
        jax.distributed.initialize(
            None if address == "auto" else address,
            cluster.num_processes,
            cluster.process_id,
            cluster_detection_method="deactivate" if is_told else None,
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
    if not os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        for name, value in before.items():  # under Slurm or MPI, JAX has just taken a single GPU
            jax.config.update(name, value)
    _take_gpus()


def _take_gpus() -> None:
    """Leave each GPU to one process, and an equal number to each, unless the user has chosen."""
    on_gpu, me = backend.platform() == "gpu", distributed.global_state.process_id
    has_chosen = any(jax.config.values[name] != "all" for name in _VISIBLE)
    told = exchange([socket.gethostname(), gpus.visible(on_gpu), has_chosen])
    machines, seen, chosen = zip(*told, strict=True)
    if any(chosen):
        return
    if all(seen):
        shares = gpus.deal(list(seen))
        each, most = min(map(len, shares)), max(map(len, shares))
        if on_gpu and not each:
            raise InputError(
                f"process {shares.index([])} is left without a GPU, as its machine runs more "
                "processes than it has GPUs. Start one process for each machine, or for each GPU."
            )
        if on_gpu and each < most:
            log.warning(f"some GPUs stay idle, as not every process can have more than {each}.")
        mine = shares[me][:each]
    else:  # they cannot be counted, so a process has them all, or one if it has neighbours
        mine = [machines[:me].count(machines[me])] if len(set(machines)) < len(machines) else []
    for name in _VISIBLE if mine else ():
        jax.config.update(name, ",".join(map(str, mine)))


def exchange(value: Any) -> list[Any]:
    """Every process's `value`, which must be JSON. It needs no device, and all must call it."""
    state = distributed.global_state
    if state.client is None or state.num_processes == 1:
        return [value]
    key = f"scanrl/{next(_rounds)}"
    state.client.key_value_set(f"{key}/{state.process_id}", json.dumps(value))
    get = state.client.blocking_key_value_get
    return [json.loads(get(f"{key}/{i}", _PATIENCE_MS)) for i in range(state.num_processes)]


def from_leader(value: T) -> T:
    """The leader's `value`, on every process."""
    return exchange(value if is_leader() else None)[0]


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


def by_leader(step: Callable[[], T]) -> T:
    """Run `step` on the leader alone. All processes get its result, or stop if it is refused."""
    result: Any = together(step if is_leader() else lambda: None)
    return from_leader(result)
