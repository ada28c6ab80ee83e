"""Settings for the probes, guessed for a file whose `About` has no `check_overrides`."""

from collections.abc import Mapping
from typing import Any

# The options of the first release's algorithm files. A file gets those that it accepts.
OVERRIDES = (
    "policy.model_cfg.hidden_sizes=[32]",
    "policy.model_cfg.memory_size=16",
    "policy.optim_cfg.anneal_lr=true",
    "policy.entropy_coeff=1e-3",  # a soft value is then close to the plain one
    "policy.learning_starts=256",
    "policy.updates_per_epoch=8",
    "policy.target_period=16",
    "policy.tau=0.2",
    "policy.exploration_config.epsilon_timesteps=5000",
)


def corrections(policy: Mapping[str, Any]) -> list[str]:
    """What to set after `OVERRIDES`, given the options that they led to."""
    # A learned temperature falls to about 0 by itself. Starting there, the tanh can saturate early.
    is_learned = "entropy_coeff" in policy and policy.get("learn_temperature")
    return ["policy.entropy_coeff=0.1"] if is_learned else []
