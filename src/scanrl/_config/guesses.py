"""What the harness assumes of an algorithm file that has no `needs`, such as a released copy.

Newer files say it themselves, in `needs` and `problems`. Here it is guessed from options' names.
"""

import math
from typing import Any

from scanrl._core.contract import Needs
from scanrl._core.settings import RunConfig


def needs_of(algorithm: Any, cfg: RunConfig) -> Needs:
    if hasattr(algorithm, "needs"):
        return algorithm.needs(cfg)
    model = cfg.policy.get("model_cfg")
    widths = getattr(model, "hidden_sizes", None)
    encoder = getattr(model, "encoder", "mlp")
    is_recurrent = hasattr(algorithm, "initial_memory") and cfg.buffer.type == "RolloutBuffer"
    return Needs(
        width=max(widths or (), default=1) if widths is not None and encoder == "mlp" else math.inf,
        images="policy.model_cfg.encoder" if encoder == "cnn" else None,
        sequence=cfg.train.max_rollout_steps if is_recurrent else 1,
    )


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


def _options(algorithm: Any, cfg: RunConfig) -> Any:
    return {} if hasattr(algorithm, "needs") else cfg.policy
