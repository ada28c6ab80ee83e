"""Whether a member gains from a second CPU core, as a lane."""

import math
from typing import Any

import jax

from scanrl._config.checks import about, needs_of
from scanrl._config.experiment import Experiment
from scanrl._core.env.env import Env, spaces_of
from scanrl._core.options.settings import RunConfig
from scanrl._core.replay.frames import size_of
from scanrl._speed import cpu

_FEW_ROWS = 64  # in a batch; with fewer, the work is mostly the optimiser's, which both lanes do
_LEAST_PRODUCT = 2**20  # multiplications; with fewer, a busy machine loses the gain in meeting
_COPIED = 2**30  # bytes of replay or data, which each lane holds


def may_pair(experiment: Experiment, cfg: RunConfig) -> bool:
    """As far as the config tells, before the tasks are built."""
    if not about(experiment.algorithm).side_by_side:
        return False
    if cfg.buffer.type == "RolloutBuffer":
        return True
    # Off-policy updates go by half batches. For larger products, a thread pool does as well.
    needs, rows = needs_of(experiment.algorithm, cfg), cfg.train.batch_size
    has_halves = rows >= _FEW_ROWS and rows % 2 == 0 and not needs.images
    return has_halves and _LEAST_PRODUCT <= rows * needs.width**2 < cpu.POOL_WORTHY


def is_paired(experiment: Experiment, cfg: RunConfig, env: Env, dataset: Any) -> bool:
    if not may_pair(experiment, cfg):
        return False
    if cfg.buffer.type == "RolloutBuffer":
        return cfg.steps_per_epoch >= cpu.PAIR_WORTHY
    leaves = jax.tree.leaves(spaces_of(env).stacked)
    numbers = sum(math.prod(x.shape) * max(x.categories, 1) for x in leaves)
    replay = 2 * 4 * numbers * (cfg.buffer.capacity or 0)  # two observations of float32
    return replay + size_of(dataset) <= _COPIED
