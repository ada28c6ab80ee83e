"""Checks across keys, other than those of sizes. Each returns its problems by key."""

import re
from pathlib import PurePosixPath, PureWindowsPath
from types import ModuleType
from typing import Any

import jax
import numpy as np

from scanrl._config.sizes import split_problems
from scanrl._config.teacher import takes_teacher
from scanrl._core.algorithm.contract import About, Needs
from scanrl._core.algorithm.layers import LEAST_SIDE, grid_parts, height_axis, is_frame
from scanrl._core.env.env import (
    Env,
    held_out_of,
    is_python,
    logged_roles,
    spaces_of,
    vector_envs_of,
)
from scanrl._core.env.spaces import Leaf, Spaces
from scanrl._core.errors import InputError, brief, log
from scanrl._core.options.problems import Problems
from scanrl._core.options.settings import (
    BufferConfig,
    ClusterConfig,
    LogConfig,
    RunConfig,
    SamplerConfig,
    Settings,
)
from scanrl._tasks.games import why_unsearchable
from scanrl._tasks.project.loading import is_workflow, load_algorithm, shipped_algorithms
from scanrl._tasks.suites import own_game
from scanrl._tasks.user_tasks import label

MODES = {
    "wandb": ("offline", "online", "shared", "disabled"),
    "swanlab": ("local", "cloud", "disabled"),
}
_FILLED = "ReplayBuffer", "transition"
_MOST_CHANNELS = 4  # that a first axis may have and still look like a stack of planes
_USE_GRIDS = (
    "Pass the observation through scanrl.as_grids(obs, env.history), and set "
    "Needs(history_as_channels=True), as the shipped files do."
)


def about(module: ModuleType) -> About:
    return getattr(module, "ABOUT", None) or About()


def needs_of(algorithm: Any, cfg: RunConfig) -> Needs:
    return algorithm.needs(cfg) if hasattr(algorithm, "needs") else Needs()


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
    if needs.buffer == "Dataset":
        return found | _offline_problems(settings, name)
    if settings.train.dataset and (needs.buffer, buffer.storage.unit) != _FILLED:
        found["train.dataset"] = (
            f"{name} keeps no replay buffer of transitions to fill. Learn from the data with "
            "offline, and start from that run with train.init_from; or use dqn, sac or td3."
        )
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


def _offline_problems(settings: Settings, name: str) -> dict[str, str]:
    usual, found = BufferConfig(sampler=SamplerConfig(type="uniform")), {}
    for key in ("capacity", "auto_truncate_episode", "storage", "sampler"):
        if settings.buffer[key] != usual[key]:
            found[f"buffer.{key}"] = f"{name} samples uniformly from train.dataset. Remove this."
    if any(env.num_envs != 1 for env in settings.env):
        found["env.num_envs"] = f"{name} steps no environment while it trains. Remove this."
    if any(env.schedule for env in settings.env):
        found["env.schedule"] = f"{name} steps no environment while it trains. Use init_params."
    return found


def space_problems(cfg: RunConfig, env: Env, algorithm: Any, name: str) -> dict[str, str]:
    handled, needs = about(algorithm).actions, needs_of(algorithm, cfg)
    if found := _agent_problems(about(algorithm), env, name):
        return found
    found = _key_problems(needs, spaces_of(env).observation) or image_problems(needs, cfg, env)
    found |= _role_problems(cfg.train.rank_by, env)
    choices = spaces_of(env).choices
    kind = "multi_discrete" if choices else "discrete" if env.discrete else "continuous"
    if kind not in handled:
        has = f"several discrete choices at once, {brief(str(list(choices)))}"
        found["env.task"] = (
            f"has {has if choices else f'{kind} actions'}, and {name} handles only "
            f"{' and '.join(handled)} {'actions' if choices else 'ones'}. "
            f"Use {' or '.join(_shipped_for(kind)[:3])}."
        )
        if choices and about(algorithm).buffer == "RolloutBuffer":
            found["env.task"] += (
                ' In a copy of those, add "multi_discrete" to About(actions=...), and make the '
                "policy scanrl.Categorical.masked(logits, mask, env.choices)."
            )
    return found


def _agent_problems(needs: About, env: Env, name: str) -> dict[str, str]:
    handled = needs.agents
    kinds = [_agents_of(vector.spaces) for vector in vector_envs_of(env)]
    if (kind := next((x for x in kinds if x != handled), None)) is None:
        if needs.looks_ahead and (why := why_unsearchable(vector_envs_of(env)[0])):
            return {"env.task": f"{why}, so {name} cannot search it. Use ppo_selfplay."}
        return {}
    if kind == "self_play":
        fix = "Give random, a run or file.py:function; or use ppo_selfplay or alphazero."
        return {"env.opponent": f"{name} plays one side. {fix}"}
    if kind == "team":
        why = f"has {env.num_agents} agents, and {name} cannot train a team. Use mappo."
        return {"env.task": why + own_game() if env.num_agents == 2 else why}
    if handled == "team":
        return {"env.task": f"has one agent, and {name} trains a team. Use ppo."}
    if any(vector.config and vector.config.opponents for vector in vector_envs_of(env)):
        fix = "Remove it; eval_env.opponent is whom it is scored against."
        return {"env.opponent": f"{name} plays both sides. {fix}"}
    why = f"{name} plays both sides of a game of two players, such as tic_tac_toe. Give one."
    return {"env.task": why + own_game()}


def _role_problems(rank_by: str | None, env: Env) -> dict[str, str]:
    names = env.roles.names
    if rank_by is not None and rank_by not in names:
        fix = f"Choose from {', '.join(names)}." if names else "It is for teams. Remove it."
        return {"train.rank_by": f"the task has no role '{brief(rank_by)}'. {fix}"}
    tasks = [x.name for x in (*vector_envs_of(env), *held_out_of(env))]
    if len(tasks) > 1 and (both := [role for role in logged_roles(env) if role in tasks]):
        return {"env.name": f"'{brief(both[0])}' names a role too. Give the task another name."}
    return {}


def _agents_of(spaces: Spaces) -> str:
    return "self_play" if spaces.self_play else "team" if spaces.num_agents else "one"


def self_play_problems(settings: Settings, name: str) -> dict[str, str]:
    """These keys would mix up the players' turns, or show a search another game."""
    if len(settings.env) > 1:
        return {"env": f"{name} plays one game. Give one entry."}
    usual = {"history": None, "obs_noise": 0, "action_delay": 0, "action_repeat": 1}
    return {
        f"{group}.{key}": f"{name} plays both sides of the game as it is. Remove this."
        for group in ("env", "eval_env")
        for key, x in usual.items()
        if any(env[key] != x for env in settings[group])
    }


def _key_problems(needs: Needs, observation: Any) -> dict[str, str]:
    """Whether the observation has the keys that the actor and the critic are to see."""
    found = {}
    for name, keys in (("actor_obs", needs.actor_obs), ("critic_obs", needs.critic_obs)):
        if keys is None:
            continue
        key = f"policy.model_cfg.{name}"
        if not isinstance(observation, dict):
            found[key] = "this task's observation is not a dict, so it has no keys. Remove this."
        elif (unknown := [x for x in keys if x not in observation]) or not keys:
            why = f"the observation has no '{brief(unknown[0])}'" if unknown else "is empty"
            found[key] = f"{why}. Choose from {', '.join(observation)}, or use null for all."
    return found


def _shipped_for(kind: str) -> list[str]:
    """The shipped algorithms that handle a kind of action, the plainest first."""
    modules = {name.upper(): load_algorithm(name) for name in shipped_algorithms()}
    plain = {k: x for k, x in modules.items() if not is_workflow(x) and about(x).agents == "one"}
    unaided = {
        k: x
        for k, x in plain.items()
        if about(x).buffer != "Dataset" and not takes_teacher(x.Config)
    }
    able = [k for k, x in unaided.items() if kind in about(x).actions]

    def order(name: str) -> tuple[Any, ...]:
        is_recurrent = hasattr(modules[name], "initial_memory")
        return is_recurrent, len(about(modules[name]).actions), len(name), name

    return sorted(able, key=order)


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


def image_problems(needs: Needs, cfg: RunConfig, env: Env) -> dict[str, str]:
    if not needs.images:
        return {}
    spaces = spaces_of(env)
    observation = spaces.observation if needs.history_as_channels else spaces.stacked
    if needs.actor_obs and needs.critic_obs:
        observation = {key: observation[key] for key in (*needs.actor_obs, *needs.critic_obs)}
    parts = jax.tree.leaves(observation)
    chosen: Any = cfg
    for name in needs.images.split("."):
        chosen = getattr(chosen, name, None)
    if chosen == "nature":
        why = _frame_problem(needs.images, parts)
        _warn_of_unscaled_pixels(needs.images, env)
    elif needs.history_as_channels:
        shapes = _encoded_shapes(parts)
        why = _grid_problem(needs.images, shapes, any(grid_parts(shapes)), is_python(env))
    else:
        shapes = [list(part.shape) for part in parts]
        has_grid = any(len(shape) == 3 for shape in shapes)
        why = _grid_problem(needs.images, shapes, has_grid, is_python(env))
        if spaces.history and has_grid and not why:
            log.warning(f"{needs.images}: the history is taken for a grid's height. {_USE_GRIDS}")
        elif spaces.history and any(grid_parts([shape[1:] for shape in shapes])):
            why = f"this file does not take env.history as a grid's channels. {_USE_GRIDS}"
    return {needs.images: why} if why else {}


def _encoded_shapes(parts: list[Leaf]) -> list[list[int]]:
    """The shapes that the algorithm sees, in which an index is one-hot."""
    arrays = (jax.ShapeDtypeStruct(part.shape, part.dtype) for part in parts)
    return [list(jax.eval_shape(x.encode, y).shape) for x, y in zip(parts, arrays, strict=True)]


def _frame_problem(key: str, parts: list[Leaf]) -> str | None:
    shapes = _encoded_shapes(parts)
    wanted = f"nature needs images of at least {LEAST_SIDE}×{LEAST_SIDE}"
    if not any(map(is_frame, shapes)):
        return (
            f"{wanted}, and this task's observation is {', '.join(map(str, shapes))}. "
            "Resize them, or use cnn for a small grid and mlp for anything else."
        )
    for part, shape in zip(parts, shapes, strict=True):
        if is_frame(shape):
            try:
                height_axis(shape)
            except InputError as error:
                return f"nature {error}"
        elif len(shape) > 2:
            log.warning(f"{key}: {wanted}, so the part that is {part} is only flattened.")
    return None


def _warn_of_unscaled_pixels(key: str, env: Env) -> None:
    task = vector_envs_of(env)[0].task
    if (declared := task.declared_bounds()) is None:
        return
    structure: Any
    parts, structure = jax.tree.flatten(task.spaces.observation)
    for part, bounds in zip(parts, structure.flatten_up_to(declared), strict=True):
        if is_frame(part.shape) and part.dtype != "uint8" and bounds and np.max(bounds.high) == 255:
            log.warning(
                f"{key}: nature divides only uint8 pixels by 255, and these are {part}, up to 255. "
                "Unless they are normalised, give them as uint8, or scale them to [0, 1]."
            )


def _grid_problem(
    key: str, shapes: list[list[int]], has_grid: bool, is_stacked_first: bool
) -> str | None:
    images = [shape for shape in shapes if len(shape) == 3]
    wanted = "cnn needs an observation of shape [height, width, channels]"
    move = "If the channels come first, put them last in the environment"
    if not has_grid:
        other = "nature" if any(map(is_frame, shapes)) else "mlp"
        return f"{wanted}, and this task's is {', '.join(map(str, shapes))}. Use {other}."
    for shape in images:
        # Gymnasium stacks frames first. Other tasks only warn, as stored runs must resume.
        if is_stacked_first and shape[0] < LEAST_SIDE <= min(shape[1:]):
            return f"{wanted}, and this task's is {shape}. Use nature, or put the channels last."
        if 1 < shape[0] <= _MOST_CHANNELS < shape[1] == shape[2]:
            log.warning(f"{key}: {wanted}, and this task's is {shape}. {move}.")
    return None
