"""A whole config file, and the keys that only the runner reads."""

from dataclasses import dataclass
from typing import Literal

from scanrl._config.acting import PlacementConfig
from scanrl._core.options import BaseConfig, option
from scanrl._core.settings import BufferConfig, EnvConfig, TrainConfig

MAX_MEMBERS = 100_000
Logger = Literal["tensorboard", "wandb", "swanlab", "none"]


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
