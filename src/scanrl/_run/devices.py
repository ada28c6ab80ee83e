"""Starting JAX's backend, and laying members out on its devices."""

import math
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import xla_bridge
from jax.sharding import Mesh

from scanrl._config.schema import Settings
from scanrl._core.contract import DATA, MEMBER
from scanrl._core.errors import InputError
from scanrl._cpu import switch, xla
from scanrl._cpu.lanes import LANE
from scanrl._run import hosts

CGROUP = Path("/sys/fs/cgroup")
_POOL_WORTHY = 2**22  # multiplications in one matrix product
# On a CPU, XLA makes one kernel of a loop whose body touches fewer bytes than this and calls no
# library. Its own limit, 1 KiB, leaves a rollout as thousands of operations, dispatched one by one.
_ONE_KERNEL = f"xla_cpu_small_while_loop_byte_threshold={2**20}"


def usable_cores(cgroup: Path = CGROUP) -> int:
    """The cores that affinity and a container's quota leave to this process."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
        except (OSError, ValueError):  # no such controller, or "max"
            continue
        if quota > 0:
            cores = min(cores, math.ceil(quota / period))
    return cores


def use_compilation_cache() -> None:
    """Keep compiled programs between runs, unless the user has chosen a place of their own."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "scanrl"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError:
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def start(settings: Settings, members: int, lanes: int | None = None) -> None:
    """Set up the backend for this run. One that is already running is taken as it is.

    `lanes` is how many cores a member can use. With None, later runs may want all the cores.
    """
    cluster = settings.cluster
    use_compilation_cache()
    if xla_bridge.backends_are_initialized():
        if cluster.deterministic and jax.default_backend() == "gpu" and not _has_flag("determin"):
            raise InputError("cluster.deterministic: JAX has already started. Use a new process.")
        if cluster.coordinator_address and not jax.distributed.is_initialized():
            raise InputError(
                "cluster.coordinator_address: JAX has already started, alone. Use a new process, "
                "or call jax.distributed.initialize first."
            )
        return
    if cluster.deterministic:
        _add_flag("--xla_gpu_deterministic_ops")
    if not _has_flag("backend_extra_options"):  # XLA takes this one only from the environment
        _add_flag(f"--xla_backend_extra_options={_ONE_KERNEL}")
    cores, split = usable_cores(), cluster.train_worker_num
    busy = cores if split == "auto" else members * split
    preset = jax.config.values["jax_num_cpu_devices"] > 0 or _has_flag("platform_device_count")
    if cluster.num_devices != "auto":
        jax.config.update("jax_num_cpu_devices", max(cluster.num_devices, 0 if lanes else cores))
    elif not preset:
        # XLA keeps a thread for each device and hands work to idle ones, so make none to spare.
        useful = min(cores, max(busy, members * lanes)) if lanes else cores
        needed = 1 if split == "auto" else math.ceil(split / (cluster.num_processes or 1))
        jax.config.update("jax_num_cpu_devices", max(useful, needed))
    # Handing a small product to a thread pool costs more than it saves, and so does a pool on
    # cores that members and their lanes already fill.
    has_room = busy * (lanes or 1) < cores
    threads = cores if has_room and _largest_product(settings) >= _POOL_WORTHY else 1
    ours = "PJRT_NPROC" not in os.environ
    os.environ.setdefault("PJRT_NPROC", str(threads))
    hosts.join(cluster)
    jax.devices()
    if ours:
        del os.environ["PJRT_NPROC"]  # child processes make their own choice


def _has_flag(text: str) -> bool:
    return text in os.environ.get("XLA_FLAGS", "")


def _add_flag(flag: str) -> None:
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}"


def _largest_product(settings: Settings) -> float:
    model: Any = settings.policy.get("model_cfg")
    widths = getattr(model, "hidden_sizes", None)
    if widths is None or getattr(model, "encoder", "mlp") != "mlp":
        return math.inf
    return settings.train.batch_size * max(widths, default=1) ** 2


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
    place = settings.buffer.storage.device
    if place != "auto" and jax.default_backend() != {"cuda": "gpu"}.get(place, place):
        raise InputError(
            f"buffer.storage.device: '{place}' is asked for, but training runs on "
            f"{jax.default_backend()}, and the buffer lives with it. Use auto, or JAX_PLATFORMS."
        )
    count = None if wanted == "auto" else wanted
    return [d for p in range(jax.process_count()) for d in jax.local_devices(p)[:count]]


def make_mesh(devices: list[Any], members: int, split: int, paired: bool) -> Mesh:
    """A (member, data) mesh in which `split` devices share each member.

    With `paired`, each member gets two lanes if there are cores to spare.
    """
    several = len({device.process_index for device in devices}) > 1
    if split > len(devices) or (several and len(devices) % split):
        fits = [n for n in range(1, len(devices) + 1) if not several or len(devices) % n == 0]
        raise InputError(
            f"cluster.train_worker_num: {split} devices cannot share a member when there are "
            f"{len(devices)}. Use {' or '.join(map(str, fits[-2:]))}, or raise cluster.num_devices."
        )
    spare = 2 * members <= min(len(devices), usable_cores()) and switch.is_on(devices[0].platform)
    if paired and spare and split == 1 and not several:
        return Mesh(np.array(devices[: 2 * members]).reshape(members, 1, 2), (MEMBER, DATA, LANE))
    rows = len(devices) // split
    if not several:  # with several processes, each must keep a place in the mesh
        rows = math.ceil(members / math.ceil(members / rows))
    return Mesh(np.array(devices[: rows * split]).reshape(rows, split), (MEMBER, DATA))


def compiler_options(once: bool = False) -> dict[str, Any]:
    """XLA settings for this backend. A program that runs `once` is not worth optimising."""
    return xla.options(jax.default_backend(), once)
