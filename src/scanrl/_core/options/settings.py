"""Every config key of the harness. A new one is a field here."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

import jax

from scanrl._core.errors import InputError
from scanrl._core.options.base import BaseConfig
from scanrl._core.options.declare import option
from scanrl._core.options.problems import AGENT_GROUPS, MOUNT

# Of the rules by which tasks and logged data are read. A stored run keeps those that it began with:
# 0 before release 0.3, 1 in that release, 2 in release 0.4, and 3 since.
REVISION = 3
MAX_INT32 = 2**31 - 1
NO_LIMIT = MAX_INT32  # as a task's time limit
LONGEST_EVALUATED = 1_000_000  # steps of an episode, where an evaluation might never end
ENDLESS = (
    f"an evaluation episode has not ended after {LONGEST_EVALUATED:,} steps. "
    "Set env.max_episode_steps."
)
REPLAY_CAPACITY = 100_000
_PRIORITIZED = {"type": ("prioritized",)}
_Policy = TypeVar("_Policy")
HELD_OUT = "eval_env"
GROUPS = (*AGENT_GROUPS, MOUNT, "env", "log", "cluster")
MAX_MEMBERS = 100_000
MAX_SIMULATIONS = 10_000
Which = Literal["last", "best"] | int  # of a member's agents; a number is the epoch of a kept one
Numbers = float | tuple[float, ...]
Logger = Literal["tensorboard", "wandb", "swanlab", "none"]


@dataclass(kw_only=True)
class Range(BaseConfig):
    low: Numbers = option(help="The least value drawn; a list for an array.")
    high: Numbers = option(help="The greatest.")


@dataclass(kw_only=True)
class Steps(BaseConfig):
    low: int = option(help="The fewest steps drawn.", ge=0, le=1000)
    high: int = option(help="The most.", ge=0, le=1000)


@dataclass(kw_only=True)
class Scaled(BaseConfig):
    scale: Range = option(help="The range of a factor on the task's own value.")


@dataclass(kw_only=True)
class RunPlayer(BaseConfig):
    run: str = option(help="A run directory, one of whose agents plays.")
    member: int | None = option(None, "Which of its members. Default: the best.", ge=0)
    checkpoint: Which = option("last", "Which of that member's agents, or a kept epoch.", ge=1)
    search: int = option(0, "Simulations for each move. 0: no search.", ge=0, le=MAX_SIMULATIONS)
    sample: bool = option(False, "Sample its moves, in place of playing greedily.")


@dataclass(kw_only=True)
class Teacher(BaseConfig):
    """With an option `teacher: str | Teacher | None`, a file can call `env.teacher_action`."""

    run: str = option(help="A run directory, one of whose agents is the teacher.")
    member: int | None = option(None, "Which of its members. Default: the best.", ge=0)
    checkpoint: Which = option("last", "Which of that member's agents, or a kept epoch.", ge=1)
    any_task: bool = option(False, "Accept a run of another task that has the same spaces.")


@dataclass(kw_only=True)
class EnvConfig(BaseConfig):
    revision: ClassVar[int] = REVISION  # lower in a run that an earlier release began
    name: str | None = option(None, "Label in logs. Default: the task.")
    backend: str = option(help="The suite: a file's name in envs/.")
    task: str = option(help="The suite's id for it, `file.py:Class` or `package.module:Class`.")
    num_envs: int = option(1, "Parallel environments per member, over all its devices.", ge=1)
    max_episode_steps: int | None = option(
        None, "Time limit; reaching it truncates. Default: the task's.", ge=1, le=2**30
    )
    env_kwargs: dict[str, Any] = option(dict, "Arguments of the task's constructor.")
    init_params: dict[str, Any] = option(dict, "The task's parameters, such as `gravity`.")
    randomize: dict[str, Range | Scaled] = option(
        dict, "Parameters to draw for each episode: `{low, high}` or `{scale: {low, high}}`."
    )
    randomizer: str | None = option(
        None, "For Playground: `suite` for the task's own, or `file.py:function`."
    )
    schedule: dict[str, dict[int, Numbers]] = option(
        dict, "Parameter → its value at some steps, and linear between. Evaluation takes the last."
    )
    history: int | None = option(
        None, "Show the last so many observations, oldest first, on a new axis.", ge=1, le=1000
    )
    obs_noise: Numbers | dict[str, Numbers] = option(
        0.0, "Deviation of Gaussian noise on observations: for all, or by key.", ge=0, static=True
    )
    action_delay: int | Steps = option(
        0, "Steps before an action takes effect, or `{low, high}` for each episode.", ge=0, le=1000
    )
    action_repeat: int = option(1, "Steps that each action lasts; rewards add.", ge=1, le=1000)
    opponent: str | RunPlayer | tuple[str | RunPlayer, ...] | None = option(
        None, "In a game for two: `random`, a run, `file.py:function`, a mapping or a list."
    )
    info: dict[str, Literal["last", "sum", "mean", "max"]] = option(
        dict, "Names in the task's `info` to log, where `*` is any text → how episodes reduce them."
    )
    wrappers: tuple[Any, ...] = option(
        (), "Gymnasium's, innermost first: `module:Class`, or `{type: module:Class, ...arguments}`."
    )
    num_workers: int = option(
        0, "Processes that step a member's Gymnasium environments. 0: the run's own.", ge=0, le=256
    )

    @property
    def opponents(self) -> tuple[Any, ...]:
        """Each player that `opponent` gives."""
        given = self.opponent
        return given if type(given) is tuple else (given,) if given else ()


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
    compact: ClassVar[bool] = True  # whether replay may store each observation once
    fill: ClassVar[Any] = None  # from an empty replay buffer's state and `num_envs` to a full one
    type: Literal["RolloutBuffer", "ReplayBuffer", "Dataset"] | None = option(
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


@dataclass(kw_only=True)
class InitFrom(BaseConfig):
    run: str = option(help="A run directory, whose weights and normalisers this run starts from.")
    member: int | None = option(None, "Which of its members. Default: the best.", ge=0)
    checkpoint: Which = option("last", "Which of that member's agents, or a kept epoch.", ge=1)
    only: tuple[str, ...] | None = option(
        None, "Take only the arrays under these names, such as `actor`. Default: all."
    )


@dataclass(kw_only=True)
class Schedule(BaseConfig):
    until: tuple[int, ...] = option(help="The step at which each stretch ends.", ge=1)
    options: dict[str, tuple[float, ...]] = option(help="Option → its value in each stretch.")


@dataclass
class TrainConfig(BaseConfig):
    total_timesteps: int | None = option(
        None,
        "Budget per member, in steps (offline: updates), cut to whole epochs.",
        ge=1,
    )
    max_epochs: int | None = option(
        None, "Budget in epochs. Give one budget or both; the smaller holds.", ge=1, le=MAX_INT32
    )
    max_rollout_steps: int = option(
        -1,
        "Steps per environment per epoch (offline: updates). -1: the time limit.",
        ge=-1,
    )
    batch_size: int = option(64, "Samples per gradient step, over all of a member's devices.", ge=1)
    lr: float = option(3e-4, "Learning rate.", ge=0)
    precision: Literal["float32", "bfloat16"] = option(
        "float32", "What `scanrl.Dense` and `Conv` compute in while training. Weights stay float32."
    )
    parallel: Literal["ddp"] | None = option(
        "ddp", "How a member uses several devices. null: never split one."
    )
    eval_interval: int = option(10, "Epochs between evaluations. 0 or -1: only at the end.", ge=0)
    save_interval: int = option(50, "Epochs between checkpoints. 0 or -1: only at the end.", ge=0)
    keep_interval: int = option(0, "Epochs between agents that are kept for good. 0: none.", ge=0)
    eval_episodes: int = option(32, "Whole episodes in each evaluation.", ge=1, le=100_000)
    rank_by: str | None = option(
        None, "In a team: the role whose return chooses the best member and checkpoint."
    )
    save_dir: str | None = option(
        None, "Folder for checkpoints. Default: `checkpoints/` in the run."
    )
    init_from: str | InitFrom | None = option(None, "A run to start from: its path, or a mapping.")
    dataset: str | None = option(
        None, "Logged data to learn from, or to fill the replay buffer: `.npz`, HDF5 or Minari's."
    )
    dataset_actions: Literal["task", "unit"] | None = option(
        None, "The units of its continuous actions: `task` (default), or `unit` for [-1, 1]."
    )
    schedule: str | Schedule | None = option(
        None, "Values of tunable options to replay: a PBT run's `schedule.csv`, or a mapping."
    )


class Arguments(NamedTuple):
    """Numbers that a run's programs take as arguments, so that new values compile nothing."""

    epochs: Any  # the budget, as a float; None if a program has changed it
    tasks: Any  # the constants that follow from `env.init_params`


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
    dataset: Any = None  # `train.dataset`, as a `Transition` of arrays [rows, ...]
    arguments: Arguments | None = None  # the harness's own
    _array_fields: ClassVar[tuple[str, ...]] = ("dataset", "arguments")

    @property
    def epochs(self) -> int:
        """How many will be run: `train.max_epochs`, which is never None here."""
        return self.train.max_epochs or 0

    def progress(self, index: Any) -> Any:
        """`index / cfg.epochs`, for a schedule. With this, a new budget compiles nothing."""
        epochs = self.arguments.epochs if self.arguments else None
        return index / (self.epochs if epochs is None else epochs)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, and with the sizes that follow from a new `train`."""
        cfg, old = super().replace(**changes), self.train
        sizes = ("max_rollout_steps", "max_epochs", "total_timesteps")
        changed = {name for name in sizes if cfg.train[name] != old[name]}
        if changed and cfg.arguments:
            cfg = dataclasses.replace(cfg, arguments=cfg.arguments._replace(epochs=None))
        if not (changed and self.steps_per_epoch):
            return cfg
        train, buffer = cfg.train, cfg.buffer
        steps = self.steps_per_epoch // old.max_rollout_steps * train.max_rollout_steps
        steps = changes.get("steps_per_epoch", steps)
        if buffer.type != "ReplayBuffer" and buffer.capacity == self.steps_per_epoch:
            buffer = buffer.replace(capacity=steps)
        # A budget that was left as it was gives way to the other. Of two new ones, the less holds.
        epochs = train.max_epochs
        if train.total_timesteps and (not epochs or "max_epochs" not in changed):
            epochs = train.total_timesteps // steps
        elif train.total_timesteps and epochs and "total_timesteps" in changed:
            epochs = min(epochs, train.total_timesteps // steps)
        if not epochs or epochs < 0 or steps < 0:
            raise InputError(
                f"cfg.replace: the budget must be at least one epoch of {steps} steps."
            )
        train = train.replace(max_epochs=epochs, total_timesteps=epochs * steps)
        return dataclasses.replace(cfg, train=train, buffer=buffer, steps_per_epoch=steps)


def _options_only(cfg: RunConfig) -> RunConfig:
    return cfg.replace(dataset=None, arguments=None)


def keys_by_name(cfg: RunConfig) -> dict[str, str]:
    """Each tunable option's name and dotted key. The name is bare unless two options share it."""
    paths = [path for path, _ in jax.tree.leaves_with_path(_options_only(cfg))]
    keys = [".".join(part.name for part in path) for path in paths]
    uses = Counter(path[-1].name for path in paths)
    return {
        path[-1].name if uses[path[-1].name] == 1 else key: key
        for path, key in zip(paths, keys, strict=True)
    }


def options_of(cfg: RunConfig) -> dict[str, Any]:
    return dict(zip(keys_by_name(cfg), jax.tree.leaves(_options_only(cfg)), strict=True))


def with_options(cfg: RunConfig, options: Mapping[str, Any]) -> RunConfig:
    leaves = [options.get(name, value) for name, value in options_of(cfg).items()]
    structure = jax.tree.structure(_options_only(cfg))
    changed = jax.tree.unflatten(structure, leaves)
    return changed.replace(dataset=cfg.dataset, arguments=cfg.arguments)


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


@dataclass
class LogConfig(BaseConfig):
    level: Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"] = option(
        "INFO", "The least severe message shown."
    )
    backend: tuple[Logger, ...] = option(
        ("tensorboard",), "One logger or a list. `metrics.jsonl` is always written."
    )
    mode: Literal["offline", "online", "shared", "local", "cloud", "disabled"] | None = option(
        None,
        "wandb: `offline` (default), `online`, `shared` or `disabled`. "
        "swanlab: `local` (default), `cloud` or `disabled`.",
    )
    project: str = option("default_project", "The project in wandb or swanlab.")
    name: str | None = option(None, "The run's folder. Default: algorithm, task and time.")
    log_dir: str = option("./runs", "The folder that holds runs.")
    store_files: tuple[str, ...] = option(
        (), "Paths or globs of files to copy into the run if it reads them, beside those in git."
    )


@dataclass
class ClusterConfig(BaseConfig):
    train_worker_num: int | Literal["auto"] = option(
        1, "Devices that share one member. `auto`: all that the members leave free.", ge=1
    )
    eval_worker_num: int | None = option(
        None, "With async rollouts: devices that act for a member.", ge=1, le=256
    )
    is_colocated: bool | None = option(None, "Whether acting shares the learner's devices.")
    placement: PlacementConfig = option(PlacementConfig)
    num_devices: int | Literal["auto"] = option(
        "auto", "Devices to use in each process. On a CPU it creates that many.", ge=1, le=256
    )
    coordinator_address: str | None = option(
        None, "`host:port` of process 0, or `auto` to detect Slurm, MPI or a TPU pod."
    )
    num_processes: int | None = option(None, "How many processes take part.", ge=1)
    process_id: int | None = option(None, "This process's number, from 0.", ge=0)
    timeout_s: int = option(120, "Seconds to wait for a missing process.", ge=5, le=86_400)
    deterministic: bool = option(
        False, "On a GPU, use XLA's deterministic operations, so that a resume is exact."
    )


@dataclass(kw_only=True)
class Settings(BaseConfig):
    """A whole config file."""

    seed: int = option(0, "Seed of the first member.", ge=0, le=2**32 - 1)
    num_seeds: int = option(1, "Members with seeds `seed`, `seed`+1, ...", ge=1, le=MAX_MEMBERS)
    sweep: dict[str, tuple[float, ...]] = option(
        dict, "Any key → list of values. Keys other than tunable floats and `seed` make a study."
    )
    debug: bool = option(False, "Stop at the first NaN and name where it arose; show tracebacks.")
    verbose: bool = option(True, "Show progress.")
    env: tuple[EnvConfig, ...] = option()
    eval_env: tuple[EnvConfig, ...] = option(
        (), "Held-out tasks to evaluate on. Each takes from `env` what it leaves out."
    )
    policy: BaseConfig = option()
    train: TrainConfig = option(TrainConfig)
    buffer: BufferConfig = option(BufferConfig)
    log: LogConfig = option(LogConfig)
    cluster: ClusterConfig = option(ClusterConfig)
