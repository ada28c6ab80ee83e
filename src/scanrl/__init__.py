"""Reinforcement learning in pure JAX. The names in `__all__` are the whole public interface."""

from scanrl._api import build, train
from scanrl._cli import main
from scanrl._config.code.modules import load_algorithm
from scanrl._core.contract import (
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
from scanrl._core.custom import Task
from scanrl._core.distributions import Categorical, Gaussian
from scanrl._core.env import Env, EnvState, Transition
from scanrl._core.episodes import EpisodeBuffer
from scanrl._core.errors import InputError, ScanrlError
from scanrl._core.layers import Conv, Dense, NatureCNN, flatten
from scanrl._core.loops import discounted_sums, map_ensemble, map_rollout, run_updates
from scanrl._core.moments import Moments
from scanrl._core.options import BaseConfig, option
from scanrl._core.replay import BufferState, ReplayBuffer
from scanrl._core.sampling import minibatches
from scanrl._core.scan import scan
from scanrl._core.settings import RunConfig
from scanrl._cpu.lanes import side_by_side
from scanrl._run.population import Population, Round
from scanrl._store.policy import Policy, load_policy
from scanrl._tools.metrics import load_metrics

__all__ = [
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
    "Metrics",
    "Moments",
    "NatureCNN",
    "Needs",
    "Obs",
    "Params",
    "Policy",
    "Population",
    "ReplayBuffer",
    "Round",
    "RunConfig",
    "Scalar",
    "ScanrlError",
    "State",
    "Task",
    "Total",
    "Transition",
    "build",
    "device_count",
    "device_mean",
    "discounted_sums",
    "flatten",
    "load_algorithm",
    "load_metrics",
    "load_policy",
    "main",
    "map_ensemble",
    "map_rollout",
    "minibatches",
    "option",
    "run_epochs",
    "run_updates",
    "scan",
    "side_by_side",
    "train",
]
