"""Reinforcement learning in pure JAX. The names in `__all__` are the whole public interface."""

from scanrl._api import build, train
from scanrl._cli import main
from scanrl._config.base import BaseConfig, option
from scanrl._contract import (
    About,
    Mean,
    Metrics,
    State,
    Total,
    device_count,
    device_mean,
    run_epochs,
    side_by_side,
)
from scanrl._env import Env, EnvState, Transition
from scanrl._episodes import EpisodeBuffer
from scanrl._errors import InputError, ScanrlError
from scanrl._layers import Conv, Dense
from scanrl._modules import load_algorithm
from scanrl._moments import Moments
from scanrl._policy import Policy, load_policy
from scanrl._replay import BufferState, ReplayBuffer
from scanrl._run.population import Population, Round
from scanrl._sampling import minibatches

__all__ = [
    "About",
    "BaseConfig",
    "BufferState",
    "Conv",
    "Dense",
    "Env",
    "EnvState",
    "EpisodeBuffer",
    "InputError",
    "Mean",
    "Metrics",
    "Moments",
    "Policy",
    "Population",
    "ReplayBuffer",
    "Round",
    "ScanrlError",
    "State",
    "Total",
    "Transition",
    "build",
    "device_count",
    "device_mean",
    "load_algorithm",
    "load_policy",
    "main",
    "minibatches",
    "option",
    "run_epochs",
    "side_by_side",
    "train",
]
