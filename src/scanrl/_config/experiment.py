"""`Experiment`: a validated config, with the code that it names."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any

from scanrl._config import dump
from scanrl._config.checks import space_problems
from scanrl._config.code import written_name
from scanrl._config.secrets import SECRETS_HEADER, References, as_stored, hidden, hidden_places
from scanrl._config.sizes import check_sizes, sized
from scanrl._core.env.env import Env, vector_envs_of
from scanrl._core.errors import InputError, describe
from scanrl._core.options.base import BaseConfig
from scanrl._core.options.declare import options
from scanrl._core.options.problems import Problems
from scanrl._core.options.settings import (
    AGENT_GROUPS,
    MOUNT,
    ActingConfig,
    RunConfig,
    Settings,
    with_options,
)
from scanrl._tasks.suites import default_kwargs
from scanrl._tasks.user_tasks import user_task

_NO_PATHS: Mapping[str, str] = MappingProxyType({})


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    algorithm: Any  # a module
    workflow: Any  # a module, or None
    pbt: Any  # the workflow's Config, or None
    algorithm_name: str
    origins: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    acting: ActingConfig = field(default_factory=ActingConfig)
    stored_as: Mapping[str, str] = field(default_factory=dict)  # a path in the config → its copy
    upgrade: str = ""  # what a resume takes from the run's own time, in words
    listed_seeds: tuple[int, ...] = ()  # those of `sweep.seed`, unless they count up by one
    secrets: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    references: References = field(default_factory=dict, compare=False, repr=False)

    def run_config(self, env: Env) -> RunConfig:
        """The algorithm's `cfg`, after the checks that need the environment."""
        problems = Problems(mounted=self.pbt is not None, origins=dict(self.origins))
        time_limit = max(batch.task.max_episode_steps for batch in vector_envs_of(env))
        cfg = sized(self.settings, self.pbt, time_limit)
        cfg = cfg.replace(is_async=self.acting.rollout_mode == "async")
        problems.add_all(space_problems(cfg, env, self.algorithm, self.algorithm_name))
        check_sizes(self.settings, self.pbt, cfg, problems)
        problems.add_all(self.algorithm_problems(cfg, env))
        problems.raise_any()
        return cfg

    def algorithm_problems(self, cfg: RunConfig, env: Env | None) -> dict[str, str]:
        """What the algorithm's `problems` finds in `cfg`, or with any swept value put in it."""
        first = {name: values[0] for name, values in self.settings.sweep.items()}
        each = [{name: x} for name, values in self.settings.sweep.items() for x in values[1:]]
        found: dict[str, str] = {}
        for change in ({}, *each):
            found |= ask(self.algorithm, "problems", with_options(cfg, first | change), env)
        return found

    def members(self) -> list[tuple[int, dict[str, float]]]:
        """Each member's seed and swept values. Seeds vary fastest."""
        first, sweep = self.settings.seed, self.settings.sweep
        count = self.settings.num_seeds * (1 if self.pbt is None else self.pbt.pop_size)
        return [
            (seed, dict(zip(sweep, values, strict=True)))
            for values in itertools.product(*sweep.values())
            for seed in self.listed_seeds or range(first, first + count)
        ]

    def to_dict(self, paths: Mapping[str, str] = _NO_PATHS) -> dict[str, Any]:
        """The config as a user writes it, less its secrets.

        `paths` gives other text for absolute .py paths.
        """
        return hidden(self._with_secrets(paths), self.secrets, self.references)

    def _with_secrets(self, paths: Mapping[str, str]) -> dict[str, Any]:
        written = {copy: text for text, copy in self.stored_as.items()}
        data = dump.plain(with_texts(self.settings, written) if written else self.settings)
        for env in (*data["env"], *data["eval_env"]):
            env["task"] = _moved(env["task"], paths)
            env["randomizer"] = _moved(env["randomizer"], paths)
            env["opponent"] = _moved(env["opponent"], paths)
            env["env_kwargs"] = default_kwargs(env["backend"]) | env["env_kwargs"]
            env["wrappers"] = _moved(env["wrappers"], paths)
        if len(data["env"]) == 1:
            data["env"] = data["env"][0]
        name = written_name(self.algorithm, paths)
        data["policy"] = {"type": name, **dump.plain(self.acting), **data["policy"]}
        if self.listed_seeds:
            data["sweep"]["seed"] = list(self.listed_seeds)
        if self.pbt is None:
            return data
        del data["sweep"], data["train"]["eval_interval"]
        agent = {group: data.pop(group) for group in AGENT_GROUPS}
        workflow = {"workflow_cls": written_name(self.workflow, paths), **dump.plain(self.pbt)}
        return {**workflow, **data, MOUNT: agent}

    def to_yaml(self, paths: Mapping[str, str] = _NO_PATHS, stored: Any = None) -> str:
        """`stored` is the config of a run that is being resumed, as plain data."""
        data = as_stored(self.to_dict(paths), stored)
        return (SECRETS_HEADER if any(hidden_places(data)) else "") + dump.to_yaml(data)


def _moved(named: Any, paths: Mapping[str, str]) -> Any:
    """`file.py:name`, a mapping whose `type` is that, or a list, with files as in `paths`."""
    if isinstance(named, list):
        return [_moved(item, paths) for item in named]
    if isinstance(named, dict) and "type" in named:
        return named | {"type": _moved(named["type"], paths)}
    own = user_task(named) if isinstance(named, str) else None
    return f"{paths.get(str(own[0]), own[0])}:{own[1]}" if own else named


def with_texts(value: Any, swaps: Mapping[str, str]) -> Any:
    """A config, or part of one, with some of its texts and paths exchanged for others."""
    if isinstance(value, str | Path):
        return type(value)(swaps[str(value)]) if str(value) in swaps else value
    if isinstance(value, BaseConfig):
        return value.replace(**{k: with_texts(value[k], swaps) for k in options(type(value))})
    if isinstance(value, dict):
        return {name: with_texts(item, swaps) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(with_texts(item, swaps) for item in value)
    return value


def ask(module: Any, hook: str, *args: Any) -> Mapping[str, str]:
    """What an optional function of an algorithm or workflow file returns."""
    if not hasattr(module, hook):
        return {}
    try:
        return dict(getattr(module, hook)(*args) or {})
    except Exception as error:
        path = Path(module.__file__)
        raise InputError(f"{path}: {hook}() failed. {describe(error, path)}") from error
