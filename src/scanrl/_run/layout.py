"""From an experiment to its members' places on the devices, and the programs that run there."""

from typing import Any

import jax

from scanrl._config.checks import about
from scanrl._config.experiment import Experiment
from scanrl._config.guesses import needs_of
from scanrl._config.sizes import split_problems
from scanrl._config.suites import make_env
from scanrl._core.contract import DATA
from scanrl._core.env import is_hosted
from scanrl._core.errors import InputError
from scanrl._core.settings import RunConfig
from scanrl._cpu.cores import PAIR_WORTHY
from scanrl._run import devices
from scanrl._run.executor import Executor
from scanrl._run.programs import Programs


def build_programs(experiment: Experiment, executor: Executor) -> Programs:
    return Programs(experiment, executor)


def build_executor(
    experiment: Experiment, earlier: dict[str, Any] | None = None, usable: list[Any] | None = None
) -> Executor:
    """Lay the members out on the `usable` devices, which are by default this run's own.

    `earlier` is the summary of the run that is being resumed.
    """
    earlier_split = earlier["mesh"][DATA] if earlier else None
    settings, seeds = experiment.settings, [seed for seed, _ in experiment.members()]
    usable = list(usable or devices.available(settings))
    env = make_env(settings.env, earlier, settings.eval_env)
    cfg, split = experiment.run_config(env), settings.cluster.train_worker_num
    if split == "auto":
        split = earlier_split or _widest_split(experiment, cfg, len(usable))
    if earlier_split and (split != earlier_split or split > len(usable)):
        raise InputError(
            f"cluster.train_worker_num: this run split each member's environments and buffer over "
            f"{earlier_split} device(s), and they cannot be dealt again. Resume with "
            f"cluster.train_worker_num={earlier_split}, on at least that many devices."
        )
    paired = about(experiment.algorithm).side_by_side and cfg.steps_per_epoch >= PAIR_WORTHY
    mesh = devices.make_mesh(usable, len(seeds), split, paired, is_hosted(env))
    return Executor(experiment.algorithm, cfg, env, mesh, seeds)


def _widest_split(experiment: Experiment, cfg: RunConfig, count: int) -> int:
    """The most of `count` devices that each member can have."""
    settings = experiment.settings
    free = max(1, count // len(experiment.members())) if settings.train.parallel else 1
    sizes = [count] if jax.process_count() > 1 else []  # every process must have a place
    if (sequence := needs_of(experiment.algorithm, cfg).sequence) > 1:
        sizes.append(cfg.train.batch_size // sequence)  # each device takes whole sequences
    fitting = (n for n in range(free, 0, -1) if all(size % n == 0 for size in sizes))
    return next(n for n in fitting if not split_problems(settings, n))
