"""Building an experiment's environments, with its opponents and its teacher."""

import functools
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from scanrl._config.experiment import Experiment
from scanrl._config.opponents import (
    RANDOM,
    OpponentPath,
    copy_in,
    path_of,
    run_of,
    runs_among,
    with_each_opponent,
)
from scanrl._core.env.env import Env, held_out_of, vector_envs_of
from scanrl._core.env.vector import PythonVectorEnv
from scanrl._core.errors import InputError
from scanrl._core.options.settings import EnvConfig, Settings
from scanrl._runner.policy.players import Game, function_player, game_of, run_player
from scanrl._runner.policy.policy import SavedRun
from scanrl._runner.policy.teacher import with_teacher
from scanrl._runner.store import upgrade
from scanrl._runner.store.files import writing
from scanrl._runner.store.opponents import frozen_copy, refuse_shared_paths, with_stored_opponents
from scanrl._tasks.project.loading import entry_of
from scanrl._tasks.user_tasks import user_task


def with_opponents(configs: Sequence[EnvConfig]) -> list[EnvConfig]:
    """The configs, with a `Player` for each opponent but `random`."""
    runs = runs_among(configs)

    @functools.cache
    def opened(path: OpponentPath, source: str) -> SavedRun:
        """All the players of a run come from one copy of it."""
        wanted = [x.checkpoint for x in runs if x.run == path and path_of(x).source == source]
        return SavedRun(frozen_copy(path, wanted), wanted[0])

    def loaded(game: Game, player: Any) -> Any:
        if run := run_of(player):
            saved = opened(path := path_of(run), path.source)
            try:
                return run_player(saved, run, game)._replace(copies=(str(path), saved.path))
            except InputError as error:
                raise InputError(f"{path}: {error}") from error
        return player if player == RANDOM else function_player(player, game)

    try:
        return [with_each_opponent(x, functools.partial(loaded, game_of(x))) for x in configs]
    except InputError as error:
        raise InputError(f"env.opponent: {error}") from error


def store_opponents(env: Env, run: Path) -> None:
    """Those that are runs, and the teacher. A function's file is stored as the user's code is."""
    tasks = (vector.task for vector in (*vector_envs_of(env), *held_out_of(env)))
    players = [x for task in tasks for x in getattr(task, "opponents", ()) if x != RANDOM]
    players += filter(None, [vector_envs_of(env)[0].teacher])
    for name, copy in dict(x.copies for x in players if x.copies).items():
        with writing(place := copy_in(run, name)):
            if not place.is_dir():  # whole, or not at all
                partial = place.with_suffix(".partial")
                shutil.copytree(copy, partial, dirs_exist_ok=True).rename(place)


def training_env(settings: Settings, summary: Mapping[str, Any] | None, run: Path | None) -> Env:
    """`summary` and `run` are of a run that is being resumed."""
    if summary and run:
        settings = with_stored_opponents(settings, run)
    refuse_shared_paths((*settings.env, *settings.eval_env))
    configs = with_opponents((*settings.env, *settings.eval_env))
    count = len(settings.env)
    return with_teacher(upgrade.stored_env(configs[:count], summary, configs[count:]), settings)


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
