"""Run SAC with SBX, in its own environment, and print the measurements as JSON."""

import json
import sys
import time
from typing import Any

import jax
import sbx
from stable_baselines3.common.evaluation import evaluate_policy


def main(first_seed: int, steps: int, config: dict[str, Any]) -> None:
    began = time.perf_counter()
    model = sbx.SAC("MlpPolicy", seed=first_seed, **config)
    model.learn(config["learning_starts"] + 3 * config["train_freq"])  # which compiles it all
    warm_at, warm_steps = time.perf_counter(), model.num_timesteps
    model.learn(steps - warm_steps, reset_num_timesteps=False)
    jax.block_until_ready(model.policy.actor_state)
    result = {
        "compile_s": warm_at - began,
        # Counted as scanrl's time is, in which the steps before the first update are nearly free.
        "train_s": (time.perf_counter() - warm_at)
        * (steps - config["learning_starts"])
        / (steps - warm_steps),
        "steps": model.num_timesteps,
        "return": float(evaluate_policy(model, model.get_env(), 10)[0]),
        "versions": {"jax": jax.__version__},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
