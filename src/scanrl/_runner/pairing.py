"""Whether a member gains from a second CPU core, as a lane."""

import math
from typing import Any

import jax

from scanrl._config.checks import about, needs_of
from scanrl._config.experiment import Experiment
from scanrl._core.env.env import Env, is_python, spaces_of
from scanrl._core.options.settings import RunConfig
from scanrl._core.replay.frames import size_of
from scanrl._runner import backend
from scanrl._speed import cpu

_FEW_ROWS = 64  # in a batch; with fewer, the work is mostly the optimiser's, which both lanes do
_WIDE = 512  # above this a pool is as good, as it also shares the optimiser's work
_LEAST_PRODUCT = 400_000  # multiplications
_FOR_EACH_STEP = 2**21  # multiplications that repay handing the other lane a step from Python
_COPIED = 2**30  # bytes of replay or data, which each lane holds


def halves_batches(experiment: Experiment, cfg: RunConfig, cores: int, in_python: bool) -> bool:
    """Whether `run_updates` would gain from lanes, as far as the config tells."""
    needs, rows = needs_of(experiment.algorithm, cfg), cfg.train.batch_size
    product = rows * needs.width**2
    if not needs.updates or needs.images or rows % 2 or rows < _FEW_ROWS or needs.width > _WIDE:
        return False
    if in_python and needs.updates * product < _FOR_EACH_STEP * cfg.train.max_rollout_steps:
        return False
    has_large_pool = cpu.pool_size(cores // len(experiment.members()), 1, product) >= 4
    return product >= _LEAST_PRODUCT and not has_large_pool


def is_paired(experiment: Experiment, cfg: RunConfig, env: Env, dataset: Any) -> bool:
    if about(experiment.algorithm).side_by_side and not is_python(env):
        return cfg.steps_per_epoch >= cpu.PAIR_WORTHY
    if is_python(env) and not backend.has_flag(cpu.PATIENCE):
        return False
    leaves = jax.tree.leaves(spaces_of(env).stacked)
    numbers = sum(math.prod(x.shape) * max(x.categories, 1) for x in leaves)
    replay = 2 * 4 * numbers * (cfg.buffer.capacity or 0)  # two observations of float32
    is_small = replay + size_of(dataset) <= _COPIED
    return is_small and halves_batches(experiment, cfg, cpu.usable_cores(), is_python(env))
