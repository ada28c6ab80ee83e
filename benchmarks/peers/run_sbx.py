"""Run SB3, sb3-contrib or SBX, in their own environment, and print the measurements as JSON."""

import importlib
import json
import sys
import time
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

from benchmarks.timing import Part, late_mean, report, with_compile_time


class Marks(BaseCallback):
    """Reads the clock after each rollout, by when the update before it has ended too."""

    def __init__(self) -> None:
        super().__init__()
        self.marks: list[Part] = []
        self.returns: list[tuple[float, float]] = []  # of each episode, with its last step

    def _on_step(self) -> bool:
        ended = (info["episode"] for info in self.locals["infos"] if "episode" in info)
        self.returns += [(self.num_timesteps, episode["r"]) for episode in ended]
        return True

    def _on_rollout_end(self) -> None:
        self.marks.append((self.num_timesteps, time.perf_counter()))


def atari_game(name: str) -> gym.Env:
    """With the wrappers of scanrl's `gymnasium/pong`."""
    env = gym.wrappers.AtariPreprocessing(gym.make(f"ale_py:{name}", frameskip=1))
    return gym.wrappers.FrameStackObservation(gym.wrappers.ClipReward(env, -1, 1), 4)


def main(
    first_seed: int,
    steps: int,
    config: dict[str, Any],
    algorithm: str,
    kit: str = "sbx",
    policy: str = "MlpPolicy",
    num_envs: int = 1,
    processes: bool = False,
    episodes: int = 10,
    noise: float = 0.0,
    normalize: bool = False,
    relu: bool = False,
    atari: bool = False,
    hindsight_bits: int = 0,
) -> None:
    began, library = time.perf_counter(), importlib.import_module(kit)
    vector = SubprocVecEnv if processes else DummyVecEnv
    name = config.pop("env")
    task = partial(atari_game, name) if atari else name
    policy, clock = "CnnPolicy" if atari else policy, Marks()
    if hindsight_bits:
        task, policy = partial(BitFlippingEnv, hindsight_bits), "MultiInputPolicy"
        config["replay_buffer_class"] = HerReplayBuffer
    env = make_vec_env(task, num_envs, first_seed, vec_env_cls=vector)
    if normalize:
        env = VecNormalize(env, gamma=config["gamma"])
    if relu:
        config["policy_kwargs"]["activation_fn"] = torch.nn.ReLU
    if noise:
        ones = np.ones(env.action_space.shape)
        config["action_noise"] = NormalActionNoise(0 * ones, noise * ones)
    model = getattr(library, algorithm)(policy, env, seed=first_seed, **config).learn(steps, clock)
    # A rollout's mark comes before its update, so the first update lies after the first mark.
    times = with_compile_time(clock.marks[1:], began)
    env.training = False  # so that a normaliser stays as it is for evaluation
    score, done = evaluate_policy(model, env, episodes)[0], model.num_timesteps
    report(times, done, score, late_mean(clock.returns, done))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
