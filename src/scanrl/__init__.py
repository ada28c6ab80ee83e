from scanrl._config.base import BaseConfig, option
from scanrl._contract import About, Mean, Metrics, State, device_count, device_mean, run_epochs
from scanrl._env import Env, EnvState, Transition
from scanrl._moments import Moments
from scanrl._sampling import minibatches

Population = Round = object
from scanrl._episodes import EpisodeBuffer
from scanrl._replay import BufferState, ReplayBuffer
