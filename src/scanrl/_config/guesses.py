"""What the harness assumes of an algorithm file that has no `needs`, such as a released copy."""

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
