"""Checks for an algorithm file that has no `needs`, such as a released copy.

Newer files make them in `problems`. Here they are guessed from the names of the options.
"""

from typing import Any

import jax

from scanrl._core.env import Env, spaces_of
from scanrl._core.settings import RunConfig


def warmup_problems(algorithm: Any, cfg: RunConfig) -> dict[str, str]:
    capacity, warmup = cfg.buffer.capacity, _options(algorithm, cfg).get("learning_starts")
    if cfg.buffer.type != "ReplayBuffer" or not (capacity and warmup and capacity < warmup):
        return {}
    return {
        "buffer.capacity": f"{capacity} is below policy.learning_starts ({warmup}). "
        "Raise it, or lower that."
    }


def advantage_problems(algorithm: Any, cfg: RunConfig) -> dict[str, str]:
    if cfg.train.batch_size > 1 or _options(algorithm, cfg).get("normalize_advantage") is not True:
        return {}
    return {
        "train.batch_size": "with 1, policy.normalize_advantage makes every advantage 0, and "
        "nothing is learned. Raise it, or set that to false."
    }


def encoder_problems(algorithm: Any, cfg: RunConfig, env: Env) -> dict[str, str]:
    encoder = getattr(_options(algorithm, cfg).get("model_cfg"), "encoder", None)
    shapes = [list(part.shape) for part in jax.tree.leaves(spaces_of(env).observation)]
    if encoder != "cnn" or any(len(shape) == 3 for shape in shapes):
        return {}
    return {
        "policy.model_cfg.encoder": "cnn needs an observation of shape [height, width, channels], "
        f"and this task's is {', '.join(map(str, shapes))}. Use mlp."
    }


def _options(algorithm: Any, cfg: RunConfig) -> Any:
    return {} if hasattr(algorithm, "needs") else cfg.policy
