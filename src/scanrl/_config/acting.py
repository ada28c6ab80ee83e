"""The keys that let a member act apart from learning. They have RLightning's names."""

from dataclasses import dataclass
from typing import Literal

from scanrl._core.options import BaseConfig, option


@dataclass
class WeightBufferConfig(BaseConfig):
    type: Literal["WeightBuffer", "CPUWeightBuffer"] | None = option(
        None, "Default: the one that `buffer_strategy` goes with."
    )
    buffer_strategy: Literal["None", "Double", "Shared", "Sharded"] | None = option(
        None, "Where the acting weights are. Default: `None` with sync, `Double` with async."
    )


@dataclass
class ActingConfig(BaseConfig):
    """The keys under `policy` that the harness reads, unless the algorithm declares them itself."""

    rollout_mode: Literal["sync", "async"] = option(
        "sync", "`async` collects the next rollout while the last is learned from."
    )
    weight_buffer: WeightBufferConfig = option(WeightBufferConfig)


@dataclass
class PlacementConfig(BaseConfig):
    strategy: Literal["colocate", "disaggregate"] | None = option(
        None, "Whether acting shares the learner's devices, or has its own."
    )
