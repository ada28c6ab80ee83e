"""Building an experiment's environments, with the runs that they name as opponents."""

import functools
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from scanrl._config.experiment import Experiment
from scanrl._config.opponents import OpponentPath, copy_in
from scanrl._core.env.env import Env, held_out_of, vector_envs_of
from scanrl._core.env.evaluation import first_memory
from scanrl._core.env.vector import PythonVectorEnv
from scanrl._core.errors import InputError
from scanrl._core.options.settings import EnvConfig, Settings
from scanrl._runner.policy.policy import Policy, SavedRun
from scanrl._runner.store import upgrade
from scanrl._runner.store.files import writing
from scanrl._runner.store.opponents import frozen_copy, refuse_shared_paths, with_stored_opponents
from scanrl._tasks.project.loading import entry_of
from scanrl._tasks.user_tasks import user_task


class Opponent:
    """A run's greedy policy, for one game. A suite gets this as `config.opponent`."""

    def __init__(self, run: str | Path, name: str) -> None:
        self.saved = SavedRun(run)
        self.name = name  # the path that the user gave, where `run` may be a copy
        self._cfg, self._agent = self.saved.member(None)
        self.spaces = self.saved.spaces

    @functools.cached_property
    def policy(self) -> Policy:
        return Policy(self.saved, self._cfg, self._agent)

    def first_memory(self, count: int = 1) -> Any:
        return first_memory(self.saved.standalone, self._cfg, count)

    def __call__(self, obs: Any, mask: Any, memory: Any) -> tuple[jax.Array, Any]:
        obs, mask = jax.tree.map(lambda x: x[None], (obs, mask))
        action, memory = self.saved.act(self._cfg, self._agent, obs, mask, memory)
        return action[0], memory


def with_opponents(configs: Sequence[EnvConfig]) -> list[EnvConfig]:
    """The configs, with each opponent that is a run loaded."""
    loaded: dict[tuple[str, str], Opponent] = {}

    def with_opponent(config: EnvConfig) -> EnvConfig:
        path = config.opponent
        if not isinstance(path, OpponentPath):
            return config
        if (path, path.source) not in loaded:
            try:
                loaded[path, path.source] = Opponent(frozen_copy(path), str(path))
            except InputError as error:
                raise InputError(f"env.opponent: {error}") from error
        return config.replace(opponent=loaded[path, path.source])

    return [with_opponent(config) for config in configs]


def store_opponents(env: Env, run: Path) -> None:
    for vector in (*vector_envs_of(env), *held_out_of(env)):
        if isinstance(opponent := getattr(vector.task, "opponent", None), Opponent):
            with writing(place := copy_in(run, opponent.name)):
                if not place.is_dir():  # whole, or not at all
                    partial = place.with_suffix(".partial")
                    shutil.copytree(opponent.saved.path, partial, dirs_exist_ok=True).rename(place)


def training_env(settings: Settings, summary: Mapping[str, Any] | None, run: Path | None) -> Env:
    """`summary` and `run` are of a run that is being resumed."""
    if summary and run:
        settings = with_stored_opponents(settings, run)
    refuse_shared_paths((*settings.env, *settings.eval_env))
    configs = with_opponents((*settings.env, *settings.eval_env))
    count = len(settings.env)
    return upgrade.stored_env(configs[:count], summary, configs[count:])


def env_of(experiment: Experiment, saved: SavedRun | None = None, new_physics: bool = False) -> Env:
    """The environment, for use outside training. A user's task runs inside its own project."""
    files = (user_task(config.task) for config in experiment.settings.env)
    projects = [entry_of(own[0]).project if own and own[0].is_file() else None for own in files]
    configs = with_opponents(experiment.settings.env)
    env = upgrade.stored_env(configs, saved.summary if saved else None, (), new_physics)
    for project, vector in zip(projects, vector_envs_of(env), strict=True):
        if project and (project.cwd or project.tops) and not isinstance(vector, PythonVectorEnv):
            vector.reset_one = project.entered()(vector.reset_one)
            vector.step_one = project.entered()(vector.step_one)
    return env
