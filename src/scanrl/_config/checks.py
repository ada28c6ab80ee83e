"""Checks across keys, other than those of sizes. Each returns its problems by key."""

import re
from pathlib import PurePosixPath, PureWindowsPath
from types import ModuleType
from typing import Any

import jax

from scanrl._config.own_tasks import label
from scanrl._config.problems import Problems
from scanrl._config.schema import ClusterConfig, LogConfig, Settings
from scanrl._config.sizes import split_problems
from scanrl._core.contract import About
from scanrl._core.env import spaces_of
from scanrl._core.options.problems import brief
from scanrl._core.settings import RunConfig

MODES = {
    "wandb": ("offline", "online", "shared", "disabled"),
    "swanlab": ("local", "cloud", "disabled"),
}


def about(module: ModuleType) -> About:
    return getattr(module, "ABOUT", None) or About()


def check_settings(settings: Settings, problems: Problems) -> None:
    """All that needs neither the algorithm nor the environment."""
    problems.add_all(_name_problems(settings))
    if problems.sound("log.backend"):
        problems.add_all(_logger_problems(settings.log))
    if problems.sound("cluster", "log.name"):
        problems.add_all(_host_problems(settings.cluster, settings.log))
    workers = settings.cluster.train_worker_num
    if workers != "auto" and workers > 1:
        if settings.train.parallel is None:
            problems.add(
                "train.parallel", f"null forbids cluster.train_worker_num={workers}. Use ddp."
            )
        split = split_problems(settings, workers)
        problems.add_all({key: why for key, why in split.items() if problems.sound(key)})


def buffer_problems(settings: Settings, needs: About, name: str) -> dict[str, str]:
    buffer, found = settings.buffer, {}
    if buffer.type != needs.buffer:
        found["buffer.type"] = f"{name} uses a {needs.buffer}, not a {buffer.type}. Leave it unset."
    if needs.buffer == "RolloutBuffer" and buffer.storage.mode == "fixed":
        found["buffer.storage.mode"] = f"{name} refills its rollout every epoch. Use circular."
    if buffer.storage.unit not in needs.units:
        units = " or ".join(needs.units)
        found["buffer.storage.unit"] = (
            f"{name} cannot use {buffer.storage.unit} units. Use {units}."
        )
    elif buffer.auto_truncate_episode and buffer.storage.unit != "episode":
        found["buffer.auto_truncate_episode"] = (
            "has no effect unless buffer.storage.unit is episode."
        )
    return found


def space_problems(cfg: RunConfig, env: Any, needs: About, name: str) -> dict[str, str]:
    found, kind = {}, "discrete" if env.discrete else "continuous"
    if kind not in needs.actions:
        found["env.task"] = (
            f"has {kind} actions, and {name} handles only {' and '.join(needs.actions)} ones. "
            f"Use {'DQN' if env.discrete else 'SAC'} or PPO."
        )
    shapes = [list(part.shape) for part in jax.tree.leaves(spaces_of(env).observation)]
    encoder = getattr(getattr(cfg.policy, "model_cfg", None), "encoder", None)
    if encoder == "cnn" and all(len(shape) != 3 for shape in shapes):
        found["policy.model_cfg.encoder"] = (
            "cnn needs an observation of shape [height, width, channels], "
            f"and this task's is {', '.join(map(str, shapes))}. Use mlp."
        )
    return found


def _name_problems(settings: Settings) -> dict[str, str]:
    found, seen = {}, set()
    for index, name in enumerate(map(label, settings.env)):
        if name in seen:
            found[f"env.{index}.name"] = f"'{brief(name)}' is taken. Give each entry its own name."
        seen.add(name)
    if (run := settings.log.name) is None:
        return found
    parts = PureWindowsPath(run).parts  # splits at both kinds of slash
    if not run.strip() or not parts or ".." in parts or PurePosixPath(run.replace("\\", "/")).root:
        found["log.name"] = (
            f"'{brief(run)}' is not a folder inside log.log_dir. "
            "Give a plain name, and set log.log_dir for another place."
        )
    elif re.search(r"[\x00-\x1f\x7f]", run) or any(len(part.encode()) > 255 for part in parts):
        found["log.name"] = "must have no control characters, and at most 255 bytes."
    return found


def _logger_problems(log: LogConfig) -> dict[str, str]:
    found = {}
    if not log.backend:
        found["log.backend"] = "is empty. Write none for no logger."
    elif len(set(log.backend)) < len(log.backend):
        found["log.backend"] = "names a logger twice. Keep one."
    elif "none" in log.backend and len(log.backend) > 1:
        found["log.backend"] = "has none beside other loggers. Remove it, or them."
    taken = list(dict.fromkeys(mode for name in log.backend for mode in MODES.get(name, ())))
    if log.mode and log.mode not in taken:
        owners = " or ".join(name for name, modes in MODES.items() if log.mode in modes)
        fix = f"Use one of {', '.join(taken)}" if taken else "Remove it"
        found["log.mode"] = f"{log.mode} is a mode of {owners}. {fix}, or change log.backend."
    return found


def _host_problems(cluster: ClusterConfig, log: LogConfig) -> dict[str, str]:
    address, count, rank = cluster.coordinator_address, cluster.num_processes, cluster.process_id
    trio = {"coordinator_address": address, "num_processes": count, "process_id": rank}
    given = " and ".join(f"cluster.{name}" for name, value in trio.items() if value is not None)
    found = {}
    if given and address != "auto":
        missing = [name for name, value in trio.items() if value is None]
        found = {f"cluster.{name}": f"is required beside {given}." for name in missing}
    if address not in (None, "auto"):
        match = re.fullmatch(r"[^\s/]+:([0-9]{1,5})", str(address))
        if not match or not 0 < int(match[1]) < 2**16:
            found["cluster.coordinator_address"] = "expected host:port, or auto."
    if count is not None and rank is not None and rank >= count:
        found["cluster.process_id"] = f"must be from 0 to {count - 1}, with {count} processes."
    if log.name is None and (count > 1 if count else address == "auto"):
        found["log.name"] = "is required with several processes, so that all use one run directory."
    return found
