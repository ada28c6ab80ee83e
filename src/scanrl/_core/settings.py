"""The harness's config keys that algorithms and adapters read."""

from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from scanrl._core.options import BaseConfig, option

MAX_INT32 = 2**31 - 1
REPLAY_CAPACITY = 100_000
_PRIORITIZED = {"type": ("prioritized",)}
_Policy = TypeVar("_Policy")


@dataclass(kw_only=True)
class Range(BaseConfig):
    low: float | tuple[float, ...] = option(help="The least value drawn; a list for an array.")
    high: float | tuple[float, ...] = option(help="The greatest.")


@dataclass(kw_only=True)
class EnvConfig(BaseConfig):
    name: str | None = option(None, "Label in logs. Default: the task.")
    backend: str = option(help="The suite: a file's name in envs/.")
    task: str = option(help="The suite's id for it, `file.py:Class` or `package.module:Class`.")
    num_envs: int = option(1, "Parallel environments per member, over all its devices.", ge=1)
    max_episode_steps: int | None = option(
        None, "Time limit; reaching it truncates. Default: the task's.", ge=1, le=2**30
    )
    env_kwargs: dict[str, Any] = option(dict, "Arguments of the task's constructor.")
    init_params: dict[str, Any] = option(dict, "The task's parameters, such as `gravity`.")
    randomize: dict[str, Range] = option(dict, "Parameters to draw uniformly for each episode.")
    action_repeat: int = option(1, "Steps that each action lasts; rewards add.", ge=1, le=1000)
    info: dict[str, Literal["last", "sum", "mean", "max"]] = option(
        dict, "Numbers from the task's `info` to log, and how an episode's are reduced to one."
    )
    wrappers: tuple[Any, ...] = option(
        (), "Gymnasium's, innermost first: `module:Class`, or `{type: module:Class, ...arguments}`."
    )
    num_workers: int = option(
        0, "Processes that step a member's Gymnasium environments. 0: the run's own.", ge=0, le=256
    )


@dataclass
class StorageConfig(BaseConfig):
    mode: Literal["circular", "fixed"] = option(
        "circular", "When full, overwrite the oldest (`circular`) or stop accepting (`fixed`)."
    )
    unit: Literal["transition", "episode"] = option(
        "transition", "What is stored, evicted and sampled."
    )
    type: Literal["sharded", "unified"] = option(
        "sharded", "Whether each of a member's devices sees its own experience, or all of it."
    )
    device: Literal["auto", "cpu", "cuda"] = option(
        "auto", "`cpu` keeps replay in host memory while an accelerator learns. `cuda` needs a GPU."
    )


@dataclass
class SamplerConfig(BaseConfig):
    type: Literal["all", "batch", "uniform", "prioritized"] | None = option(
        None,
        "Everything once, shuffled; in stored order; at random; or by error. "
        "Default: `all` for a rollout, `uniform` for replay.",
    )
    alpha: float = option(0.6, "Exponent on priorities.", ge=0, le=1, needs=_PRIORITIZED)
    beta: float = option(0.4, "Exponent on importance weights.", ge=0, le=1, needs=_PRIORITIZED)


@dataclass
class BufferConfig(BaseConfig):
    type: Literal["RolloutBuffer", "ReplayBuffer"] | None = option(
        None, "Default: the one that the algorithm uses."
    )
    capacity: int | None = option(
        None, "Transitions per member. Default: the rollout's size, or 100000 for replay.", ge=1
    )
    auto_truncate_episode: bool = option(
        False, "With episode units: close an episode on `terminated` or `truncated`."
    )
    storage: StorageConfig = option(StorageConfig)
    sampler: SamplerConfig = option(SamplerConfig)


@dataclass
class WholeItems(BufferConfig):
    """The same options, for a run that began before replay could store an observation once."""


@dataclass(kw_only=True)
class InitFrom(BaseConfig):
    run: str = option(help="A run directory, whose weights and normalisers this run starts from.")
    member: int | None = option(None, "Which of its members. Default: the best.", ge=0)
    checkpoint: Literal["last", "best"] = option("last", "Which of that member's agents.")


@dataclass(kw_only=True)
class Schedule(BaseConfig):
    until: tuple[int, ...] = option(help="The step at which each stretch ends.", ge=1)
    options: dict[str, tuple[float, ...]] = option(help="Option → its value in each stretch.")


@dataclass
class TrainConfig(BaseConfig):
    total_timesteps: int | None = option(
        None, "Budget per member, in environment steps, rounded down to whole epochs.", ge=1
    )
    max_epochs: int | None = option(
        None, "Budget in epochs. Give one budget or both; the smaller holds.", ge=1, le=MAX_INT32
    )
    max_rollout_steps: int = option(
        -1, "Steps per environment per epoch. -1: the episode time limit.", ge=-1
    )
    batch_size: int = option(64, "Samples per gradient step, over all of a member's devices.", ge=1)
    lr: float = option(3e-4, "Learning rate.", ge=0)
    parallel: Literal["ddp"] | None = option(
        "ddp", "How a member uses several devices. null: never split one."
    )
    eval_interval: int = option(10, "Epochs between evaluations. 0 or -1: only at the end.", ge=0)
    save_interval: int = option(50, "Epochs between checkpoints. 0 or -1: only at the end.", ge=0)
    eval_episodes: int = option(32, "Whole episodes in each evaluation.", ge=1, le=100_000)
    save_dir: str | None = option(
        None, "Folder for checkpoints. Default: `checkpoints/` in the run."
    )
    init_from: str | InitFrom | None = option(None, "A run to start from: its path, or a mapping.")
    schedule: str | Schedule | None = option(
        None, "Values of tunable options to replay: a PBT run's `schedule.csv`, or a mapping."
    )


@dataclass
class RunConfig(BaseConfig, Generic[_Policy]):
    """The `cfg` that an algorithm's functions get, with every default worked out.

    In an annotation, `RunConfig[Config]` tells editors and mypy what `cfg.policy` holds.
    `train.max_epochs` and `train.total_timesteps` both hold the budget that will really be run.
    """

    policy: _Policy
    train: TrainConfig
    buffer: BufferConfig
    steps_per_epoch: int  # environment steps of one member, over all its devices
    is_async: bool = False  # whether `learn` gets rollouts from weights that are one epoch old

    @property
    def epochs(self) -> int:
        """How many will be run: `train.max_epochs`, which is never None here."""
        return self.train.max_epochs or 0
