"""Reinforcement learning in pure JAX. The names in `__all__` are the whole public interface.

Importing scanrl loads the core alone. The runner and the tools load when a name of theirs is used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from scanrl._core.algorithm.contract import (
    About,
    Key,
    Mask,
    Mean,
    Metrics,
    Needs,
    Obs,
    Params,
    Scalar,
    State,
    Total,
    device_count,
    device_mean,
    run_epochs,
)
from scanrl._core.algorithm.distributions import Categorical, Gaussian
from scanrl._core.algorithm.layers import Conv, Dense, NatureCNN, as_grids, flatten, precision
from scanrl._core.algorithm.loops import (
    discounted_sums,
    map_ensemble,
    map_rollout,
    next_values,
    run_updates,
)
from scanrl._core.algorithm.memory import GRU, Memory, MinGRU, Transformer
from scanrl._core.algorithm.moments import Moments
from scanrl._core.algorithm.population import Population, Round
from scanrl._core.env.adapter import Task
from scanrl._core.env.env import Env, EnvState, Transition
from scanrl._core.env.roles import Roles
from scanrl._core.errors import InputError, ScanrlError
from scanrl._core.options.base import BaseConfig
from scanrl._core.options.declare import option
from scanrl._core.options.settings import RunConfig, Teacher
from scanrl._core.replay.buffer import BufferState, ReplayBuffer
from scanrl._core.replay.episodes import EpisodeBuffer
from scanrl._core.replay.sampling import minibatches
from scanrl._speed.batched_loops import fori_loop
from scanrl._speed.lanes import side_by_side
from scanrl._speed.scan import gradient, scan

if TYPE_CHECKING:
    from scanrl._runner.policy.policy import Policy, load_policy
    from scanrl._tasks.project.loading import load_algorithm
    from scanrl._tools.analysis.curves import load_metrics
    from scanrl._tools.api import build, make_train, train
    from scanrl._tools.cli import main

_ON_FIRST_USE = {
    "Policy": "scanrl._runner.policy.policy",
    "build": "scanrl._tools.api",
    "load_algorithm": "scanrl._tasks.project.loading",
    "load_metrics": "scanrl._tools.analysis.curves",
    "load_policy": "scanrl._runner.policy.policy",
    "main": "scanrl._tools.cli",
    "make_train": "scanrl._tools.api",
    "train": "scanrl._tools.api",
}

__all__ = [
    "GRU",
    "About",
    "BaseConfig",
    "BufferState",
    "Categorical",
    "Conv",
    "Dense",
    "Env",
    "EnvState",
    "EpisodeBuffer",
    "Gaussian",
    "InputError",
    "Key",
    "Mask",
    "Mean",
    "Memory",
    "Metrics",
    "MinGRU",
    "Moments",
    "NatureCNN",
    "Needs",
    "Obs",
    "Params",
    "Policy",
    "Population",
    "ReplayBuffer",
    "Roles",
    "Round",
    "RunConfig",
    "Scalar",
    "ScanrlError",
    "State",
    "Task",
    "Teacher",
    "Total",
    "Transformer",
    "Transition",
    "as_grids",
    "build",
    "device_count",
    "device_mean",
    "discounted_sums",
    "flatten",
    "fori_loop",
    "gradient",
    "load_algorithm",
    "load_metrics",
    "load_policy",
    "main",
    "make_train",
    "map_ensemble",
    "map_rollout",
    "minibatches",
    "next_values",
    "option",
    "precision",
    "run_epochs",
    "run_updates",
    "scan",
    "side_by_side",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'scanrl' has no attribute {name!r}")
    return getattr(importlib.import_module(_ON_FIRST_USE[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
