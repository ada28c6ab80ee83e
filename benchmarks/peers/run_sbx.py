"""Run Stable-Baselines3 or SBX, in their own environment, and print the measurements as JSON."""

import importlib
import json
import sys
import time
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize


def main(
    first_seed: int,
    steps: int,
    config: dict[str, Any],
    algorithm: str,
    kit: str = "sbx",
    num_envs: int = 1,
    processes: bool = False,
    episodes: int = 10,
    noise: float = 0.0,
    normalize: bool = False,
    relu: bool = False,
) -> None:
    began, library = time.perf_counter(), importlib.import_module(kit)
    vector = SubprocVecEnv if processes else DummyVecEnv
    env = make_vec_env(config.pop("env"), num_envs, first_seed, vec_env_cls=vector)
    if normalize:
        env = VecNormalize(env, gamma=config["gamma"])
    if relu:
        config["policy_kwargs"]["activation_fn"] = torch.nn.ReLU
    if noise:
        ones = np.ones(env.action_space.shape)
        config["action_noise"] = NormalActionNoise(0 * ones, noise * ones)
    model = getattr(library, algorithm)("MlpPolicy", env, seed=first_seed, **config)
    idle = config.get("learning_starts", 0)
    model.learn(idle + 3 * config.get("train_freq", 0) or 1)  # which compiles it all
    warm_at, warm_steps = time.perf_counter(), model.num_timesteps
    model.learn(steps - warm_steps, reset_num_timesteps=False)
    model.predict(env.observation_space.sample())  # which waits for the last update
    env.training = False  # so that a normaliser stays as it is for evaluation
    result = {
        "compile_s": warm_at - began,
        # Counted as scanrl's time is, in which the steps before the first update are nearly free.
        "train_s": (time.perf_counter() - warm_at) * (steps - idle) / (steps - warm_steps),
        "steps": model.num_timesteps,
        "return": float(evaluate_policy(model, env, episodes)[0]),
        "versions": {kit: library.__version__},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
