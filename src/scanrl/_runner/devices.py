"""Starting JAX's backend, and laying members out on its devices."""

import contextlib
import math
import os
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from scanrl._config.acting import placement_of
from scanrl._config.checks import about, needs_of
from scanrl._config.experiment import Experiment
from scanrl._config.sizes import sized
from scanrl._core.algorithm.contract import DATA, MEMBER
from scanrl._core.errors import InputError, log
from scanrl._core.options.settings import Settings
from scanrl._runner import backend, cache, hosts, memory, restart
from scanrl._runner.backend import Plan
from scanrl._speed import cpu
from scanrl._speed.cpu import pool_size, usable_cores
from scanrl._speed.jax_internals import has_started
from scanrl._speed.lanes import LANE
from scanrl._tasks.suites import has_own_memory, is_python_suite

_AMPERE = 8
_START_LATER = (
    "Use the command `scanrl train`, or make no array and import no task suite before the run."
)


def start(experiment: Experiment, own_process: bool) -> None:
    """Set up the backend for this run. In a process that is not ours, later runs share it."""
    cluster = experiment.settings.cluster
    if own_process or not has_started():
        memory.lift_host_limit(experiment.settings.buffer)
    if any(map(has_own_memory, (*experiment.settings.env, *experiment.settings.eval_env))):
        backend.allocate_as_needed()
    if not has_started():
        with backend.prepared(_plan(experiment, own_process)):
            hosts.join(cluster)
            backend.open_devices()
    else:
        _take_over(experiment, own_process)
    backend.warn_of_idle_gpu()
    cache.use_compilation_cache()
    cache.drop_unless_shared()


def choices(experiment: Experiment) -> tuple[Any, ...]:
    """All that `start` settles for good. Runs that agree in it may share a process."""
    settings = experiment.settings
    shares = any(map(has_own_memory, (*settings.env, *settings.eval_env)))
    return _plan(experiment, True), settings.cluster, settings.buffer.storage.device, shares


def ready_for_any_run() -> contextlib.AbstractContextManager[None]:
    """For loading a user's files, which may start JAX, in a process that cannot be restarted."""
    if has_started() or backend.platform() != "cpu":
        return contextlib.nullcontext()
    count = None if _is_count_preset() else usable_cores()
    return backend.prepared(Plan(_cpu_flags(), count, 1 if cpu.is_tuned() else None))


def _cpu_flags() -> tuple[str, ...]:
    return cpu.flags(os.environ.get("XLA_FLAGS", ""))


def _is_count_preset() -> bool:
    return jax.config.values["jax_num_cpu_devices"] > 0 or backend.has_flag("platform_device_count")


def _largest_product(experiment: Experiment) -> float:
    """In multiplications."""
    settings = experiment.settings
    limit = max(env.max_episode_steps or 1 for env in settings.env)  # the tasks are not built yet
    needs = needs_of(experiment.algorithm, sized(settings, experiment.pbt, limit))
    return math.inf if needs.images else settings.train.batch_size * needs.width**2


def wants_lanes(experiment: Experiment) -> bool:
    """With no rollout to slow down, XLA's threads share large products better than lanes do."""
    if not about(experiment.algorithm).side_by_side:
        return False
    is_offline = experiment.settings.buffer.type == "Dataset"
    return not is_offline or _largest_product(experiment) < cpu.POOL_WORTHY


def _plan(experiment: Experiment, own_process: bool) -> Plan:
    settings, cluster = experiment.settings, experiment.settings.cluster
    if backend.platform() != "cpu":
        return Plan()
    cores, split, members = usable_cores(), cluster.train_worker_num, len(experiment.members())
    is_paired = own_process and cpu.is_tuned() and wants_lanes(experiment)
    is_paired &= not any(is_python_suite(env.backend) for env in settings.env)
    placement, least = placement_of(experiment), 1 if split == "auto" else split
    lanes = 2 if is_paired and not placement else 1
    busy = cores if split == "auto" else members * split
    if placement and placement.is_apart is not False:
        workers = 1 if placement.on_host else placement.workers or least
        busy += 1 if placement.on_host else members * workers
        least += workers if placement.is_apart or workers != least else 0
    count: int | None = None
    if cluster.num_devices != "auto":
        count = max(cluster.num_devices, 0 if own_process else cores)
    elif not _is_count_preset():
        # XLA keeps a thread for each device and hands work to idle ones, so make none to spare.
        useful = min(cores, max(busy, members * lanes)) if own_process else cores
        count = max(useful, math.ceil(least / (cluster.num_processes or 1)))
    if not cpu.is_tuned():
        return Plan((), count)
    threads = pool_size(cores, busy * lanes, _largest_product(experiment))
    return Plan(_cpu_flags(), count, None if os.environ.get("PJRT_NPROC") else threads)


def _take_over(experiment: Experiment, own_process: bool) -> None:
    """JAX is running already. Start again if that loses anything, or else say what it loses."""
    cluster, followed = experiment.settings.cluster, backend.followed()
    plan = _plan(experiment, own_process)
    must_join = cluster.coordinator_address and not jax.distributed.is_initialized()
    files = [module.__file__ for module in (experiment.algorithm, experiment.workflow) if module]
    may_restart = own_process and followed is None and not jax.distributed.is_initialized()
    if may_restart and (must_join or plan != Plan()) and restart.is_possible(files):
        restart.restart(plan, cluster)
    if must_join:
        raise InputError(
            f"cluster.coordinator_address: JAX has already started, alone. {_START_LATER} "
            "Or call jax.distributed.initialize first."
        )
    if followed is None and jax.default_backend() == "cpu" and not _is_count_preset():
        if plan.flags or plan.cpu_threads or (plan.cpu_devices or 0) > jax.local_device_count():
            log.warning(
                "JAX had already started, so this run has one CPU device and lacks some tuning. "
                + _START_LATER
            )
    elif followed and (followed.cpu_threads or math.inf) < (plan.cpu_threads or 0):
        log.warning(
            "JAX had already started, without the thread pool that networks of this size gain "
            f"from. Set PJRT_NPROC={plan.cpu_threads}, or use the command `scanrl train`."
        )


def available(settings: Settings) -> list[Any]:
    """The devices that this run may use, over all processes."""
    wanted = settings.cluster.num_devices
    if wanted != "auto" and wanted > jax.local_device_count():
        on_cpu = jax.default_backend() == "cpu"
        raise InputError(
            f"cluster.num_devices: {wanted} are asked for, but this process has "
            f"{jax.local_device_count()}. "
            + ("JAX had already started; use a new process." if on_cpu else "Ask for fewer.")
        )
    if settings.buffer.storage.device == "cuda" and jax.default_backend() != "gpu":
        raise InputError(
            "buffer.storage.device: 'cuda' is asked for, but training runs on "
            f"{jax.default_backend()}. Use auto or cpu, or set JAX_PLATFORMS."
        )
    is_replay = settings.buffer.type == "ReplayBuffer"
    if settings.buffer.storage.device == "cpu" and jax.default_backend() != "cpu" and not is_replay:
        raise InputError(
            "buffer.storage.device: only replay can stay in host memory. A rollout stays on the "
            f"{jax.default_backend()} that learns from it. Use auto, or JAX_PLATFORMS=cpu."
        )
    count = None if wanted == "auto" else wanted
    usable = [d for p in range(jax.process_count()) for d in jax.local_devices(p)[:count]]
    if settings.train.precision == "bfloat16":
        _check_bfloat16(usable)
    return usable


def _check_bfloat16(devices: list[Any]) -> None:
    for device in devices:
        capability = str(getattr(device, "compute_capability", ""))  # AMD's are like gfx90a
        if (major := capability.partition(".")[0]).isdecimal() and int(major) < _AMPERE:
            raise InputError(
                f"train.precision: bfloat16 needs an Ampere GPU or later (compute capability "
                f"{_AMPERE}.0), and the {device.device_kind} has {capability}. Use float32."
            )


def host() -> Any:
    """The CPU beside the accelerators."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        raise InputError(
            "policy.weight_buffer.buffer_strategy: with Shared the host acts, but JAX has no CPU "
            "device. Add cpu to JAX_PLATFORMS, as in JAX_PLATFORMS=cuda,cpu."
        ) from error


def make_mesh(
    devices: list[Any], members: int, split: int, paired: bool, in_python: bool = False
) -> Mesh:
    """A (member, data) mesh in which `split` devices share each member.

    With `paired`, each member gets two lanes if there are cores to spare.
    Python environments must take no step twice, so they get no lanes and no spare slots.
    """
    several = len({device.process_index for device in devices}) > 1
    if split > len(devices) or (several and len(devices) % split):
        fits = [n for n in range(1, len(devices) + 1) if not several or len(devices) % n == 0]
        raise InputError(
            f"cluster.train_worker_num: {split} devices cannot share a member when there are "
            f"{len(devices)}. Use {' or '.join(map(str, fits[-2:]))}, or raise cluster.num_devices."
        )
    paired &= 2 * members <= min(len(devices), usable_cores())
    if (
        paired
        and cpu.use_cpu_path(devices[0].platform)
        and split == 1
        and not several
        and not in_python
    ):
        return Mesh(np.array(devices[: 2 * members]).reshape(members, 1, 2), (MEMBER, DATA, LANE))
    rows = len(devices) // split
    if in_python and several and members % rows:
        raise InputError(
            f"num_seeds: {members} member(s) cannot be split evenly over {rows} sets of devices, "
            f"as environments that Python steps must be. Use a multiple of {rows} members, or "
            "change cluster.num_devices or cluster.train_worker_num."
        )
    if in_python:
        rows = max(n for n in range(1, rows + 1) if members % n == 0)
    elif not several:  # with several processes, each must keep a place in the mesh
        rows = math.ceil(members / math.ceil(members / rows))
    return Mesh(np.array(devices[: rows * split]).reshape(rows, split), (MEMBER, DATA))
