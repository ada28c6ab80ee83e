"""Every config key that the harness owns. An algorithm's own are in its file."""

from dataclasses import dataclass
from typing import Any, Literal

from scanrl._config.base import BaseConfig, option

MAX_INT32 = 2**31 - 1
MAX_MEMBERS = 100_000
_PRIORITIZED = {"type": ("prioritized",)}
Logger = Literal["tensorboard", "wandb", "swanlab", "none"]


@dataclass(kw_only=True)
class EnvConfig(BaseConfig):
    name: str | None = option(None, "Label in logs. Default: the task.")
    backend: Literal["gymnax", "brax", "pgx"] = option(help="The suite.")
    task: str = option(help="The suite's id for it, or `file.py:Class`.")
    num_envs: int = option(1, "Parallel environments per member, over all its devices.", ge=1)
    max_episode_steps: int | None = option(
        None, "Time limit; reaching it truncates. Default: the task's.", ge=1, le=2**30
    )
    env_kwargs: dict[str, Any] = option(dict, "Constructor arguments, such as brax's `backend`.")
    init_params: dict[str, Any] = option(dict, "The task's parameters, such as `gravity`.")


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
        "auto", "Insist on where the buffer lives; an error if training is elsewhere."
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
    eval_interval: int = option(10, "Epochs between evaluations. 0: only at the end.", ge=0)
    save_interval: int = option(50, "Epochs between checkpoints. 0: only at the end.", ge=0)
    eval_episodes: int = option(32, "Whole episodes in each evaluation.", ge=1, le=100_000)
    save_dir: str | None = option(
        None, "Folder for checkpoints. Default: `checkpoints/` in the run."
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


@dataclass
class ClusterConfig(BaseConfig):
    train_worker_num: int | Literal["auto"] = option(
        1, "Devices that share one member. `auto`: all that the members leave free.", ge=1
    )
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
        dict, "Tunable option → list of values. The grid is crossed with the seeds."
    )
    debug: bool = option(False, "Stop at the first NaN and name where it arose; show tracebacks.")
    verbose: bool = option(True, "Show progress.")
    env: tuple[EnvConfig, ...] = option()
    policy: BaseConfig = option()
    train: TrainConfig = option(TrainConfig)
    buffer: BufferConfig = option(BufferConfig)
    log: LogConfig = option(LogConfig)
    cluster: ClusterConfig = option(ClusterConfig)


@dataclass
class RunConfig(BaseConfig):
    """The `cfg` that an algorithm's functions get, with every default worked out.

    `train.max_epochs` and `train.total_timesteps` both hold the budget that will really be run.
    """

    policy: Any
    train: TrainConfig
    buffer: BufferConfig
    steps_per_epoch: int  # environment steps of one member, over all its devices


_ONE_PROGRAM = "environments, buffer and learner are one compiled program on the same devices"
_SPLIT = "use cluster.train_worker_num to split a member over devices"
_DEVICES = "use cluster.num_devices to choose how many devices to use"
_EVAL = "evaluation runs on the training devices; see train.eval_episodes"
RAY_KEYS = {
    "env.num_workers": "use env.num_envs for parallel environments",
    "env.num_cpus": _DEVICES,
    "env.num_gpus": _DEVICES,
    "env.policy_setup": _ONE_PROGRAM,
    "buffer.node_affinity_env": "use buffer.storage.type",
    "buffer.node_affinity_train": "use buffer.storage.type",
    "policy.backend": "the backend is always JAX",
    "policy.train_num_gpus": _SPLIT,
    "policy.eval_num_gpus": _EVAL,
    "policy.rollout_mode": "rollouts are always synchronous; see train.max_rollout_steps",
    "policy.router_type": _ONE_PROGRAM,
    "policy.weight_buffer": "rollouts always use the learner's current weights",
    "cluster.ray_address": "use cluster.coordinator_address",
    "cluster.eval_worker_num": _EVAL,
    "cluster.train_each_gpu_num": _SPLIT,
    "cluster.eval_each_gpu_num": _EVAL,
    "cluster.buffer_worker_num": "the buffer is split with its member, by cluster.train_worker_num",
    "cluster.remote_train": _ONE_PROGRAM,
    "cluster.remote_eval": _ONE_PROGRAM,
    "cluster.remote_storage": _ONE_PROGRAM,
    "cluster.remote_env": _ONE_PROGRAM,
    "cluster.is_colocated": _ONE_PROGRAM,
    "cluster.enable_offload": "all state stays on the device; lower buffer.capacity to save memory",
    "cluster.placement": _SPLIT,
}
