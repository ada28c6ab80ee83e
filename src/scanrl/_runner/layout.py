"""From an experiment to its members' places on the devices, and the programs that run there."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from scanrl._config.acting import Placement, placement_of
from scanrl._config.checks import needs_of
from scanrl._config.experiment import Experiment
from scanrl._config.sizes import split_problems
from scanrl._core.algorithm.contract import DATA, MEMBER
from scanrl._core.env.env import is_python
from scanrl._core.errors import InputError, log
from scanrl._core.options.settings import RunConfig
from scanrl._runner import devices
from scanrl._runner.executor import ACTING, Executor
from scanrl._runner.policy.envs import training_env
from scanrl._runner.programs import Programs
from scanrl._runner.staged import Staged
from scanrl._runner.store import upgrade
from scanrl._runner.store.dataset import load_dataset
from scanrl._speed.cpu import PAIR_WORTHY


def build_programs(experiment: Experiment, executor: Executor) -> Programs:
    if executor.actors is None:
        return Staged(experiment, executor)
    from scanrl._runner.async_rollouts.pipeline import Pipeline

    return Pipeline(experiment, executor)


def build_executor(
    experiment: Experiment,
    earlier: dict[str, Any] | None = None,
    usable: list[Any] | None = None,
    run: Path | None = None,
) -> Executor:
    """Lay the members out on the `usable` devices, which are by default this run's own.

    `earlier` is the summary of the `run` that is being resumed.
    """
    earlier_split = earlier["mesh"][DATA] if earlier else None
    settings, seeds = experiment.settings, [seed for seed, _ in experiment.members()]
    usable = list(usable or devices.available(settings))
    env = training_env(settings, earlier, run)
    cfg = upgrade.stored_config(experiment.run_config(env), earlier)
    split, dataset = settings.cluster.train_worker_num, load_dataset(cfg, env)
    if (placement := placement_of(experiment)) and earlier:
        placement = _as_before(placement, earlier["mesh"].get(ACTING, earlier_split))
    if split == "auto":
        split = earlier_split or _widest_split(experiment, cfg, len(usable), placement)
    if earlier_split and (split != earlier_split or split > len(usable)):
        raise InputError(
            f"cluster.train_worker_num: this run split each member's environments and buffer over "
            f"{earlier_split} device(s), and they cannot be split again. Resume with "
            f"cluster.train_worker_num={earlier_split}, on at least that many devices."
        )
    if placement:
        meshes = _two_meshes(placement, usable, len(seeds), split, is_python(env))
        learners = Executor(experiment.algorithm, cfg, env, meshes[0], seeds, dataset=dataset)
        learners.actors = Executor(experiment.algorithm, cfg, env, meshes[1], seeds, learners.slots)
        return learners
    is_long = cfg.steps_per_epoch >= PAIR_WORTHY or cfg.buffer.type == "Dataset"  # of updates
    paired = is_long and devices.wants_lanes(experiment)
    mesh = devices.make_mesh(usable, len(seeds), split, paired, is_python(env))
    return Executor(experiment.algorithm, cfg, env, mesh, seeds, dataset=dataset)


def _as_before(placement: Placement, workers: int) -> Placement:
    if (1 if placement.on_host else placement.workers) not in (None, workers):
        also = ", and not on the host" if placement.on_host else ""
        raise InputError(
            f"cluster.eval_worker_num: this run split each member's environments over {workers} "
            "acting device(s), and they cannot be split again. Resume with "
            f"cluster.eval_worker_num={workers}{also}."
        )
    return placement._replace(workers=workers)


def _two_meshes(
    placement: Placement, usable: list[Any], members: int, split: int, in_python: bool
) -> tuple[Mesh, Mesh]:
    """Where members learn, and where they act."""

    def mesh_of(some: list[Any]) -> Mesh:
        return devices.make_mesh(some, members, split, False, in_python)

    workers, is_apart = placement.workers or split, placement.is_apart
    if jax.process_count() > 1 and (placement.on_host or is_apart or workers != split):
        raise InputError(
            "cluster.placement.strategy: with several processes, a member acts on the devices that "
            "it learns on. Use colocate and the buffer_strategy Double, and leave "
            "cluster.eval_worker_num unset; or use one process."
        )
    if placement.on_host:
        host = usable[-1] if usable[-1].platform == "cpu" else devices.host()
        others = [device for device in usable if device != host]
        learning = mesh_of(others if len(others) >= split else usable)
        return learning, Mesh(np.array([[host]]), (MEMBER, DATA))
    if is_apart is None:
        has_room = members * (split + workers) <= len(usable) and jax.process_count() == 1
        is_apart = has_room or workers != split
    if not is_apart and workers != split:  # only a resume comes to this
        raise InputError(
            f"cluster.eval_worker_num: this run acts on {workers} device(s) and learns on {split}, "
            "so the two cannot be colocated. Resume with cluster.placement.strategy=disaggregate."
        )
    if not is_apart:
        return mesh_of(usable), mesh_of(usable)
    if not (most := len(usable) // (split + workers)):
        raise InputError(
            f"cluster.eval_worker_num: a member needs {workers} device(s) to act on beside the "
            f"{split} that it learns on, and there are {len(usable)} in all. Raise "
            "cluster.num_devices, or set cluster.placement.strategy=colocate with as many devices "
            "acting as learning."
        )
    learning = mesh_of(usable[: most * split])
    acting = np.array(usable[learning.size :][: learning.shape[MEMBER] * workers])
    if usable[0].platform == "cpu" and min(learning.size, acting.size) > 1:
        log.warning(
            "acting and learning will take turns: each has several devices, and on a CPU XLA runs "
            "only one such program at a time. policy.rollout_mode=sync is faster here."
        )
    return learning, Mesh(acting.reshape(-1, workers), (MEMBER, DATA))


def _widest_split(
    experiment: Experiment, cfg: RunConfig, count: int, placement: Placement | None
) -> int:
    """The most of `count` devices that each member can learn on."""
    settings, members = experiment.settings, len(experiment.members())
    free = count // members
    if placement and placement.on_host:
        free = (count - (jax.default_backend() == "cpu")) // members
    elif placement and placement.is_apart is not False and jax.process_count() == 1:
        free = free - placement.workers if placement.workers else free // 2
    free = max(1, free) if settings.train.parallel else 1
    sizes = [count] if jax.process_count() > 1 else []  # every process must have a place
    if (sequence := needs_of(experiment.algorithm, cfg).sequence) > 1:
        sizes.append(cfg.train.batch_size // sequence)  # each device takes whole sequences
    fitting = (n for n in range(free, 0, -1) if all(size % n == 0 for size in sizes))
    return next(n for n in fitting if not split_problems(settings, n))
