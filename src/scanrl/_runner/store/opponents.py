"""A run's copies of its opponents and its teacher, so that their sources cannot change a result."""

import atexit
import json
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scanrl._config.opponents import (
    RANDOM,
    OpponentPath,
    copy_in,
    path_of,
    runs_among,
    stored_opponent,
    with_each_opponent,
    with_each_path,
)
from scanrl._config.read import is_run
from scanrl._config.teacher import teacher_of, with_teacher_path
from scanrl._core.errors import InputError
from scanrl._core.options.data import as_list
from scanrl._core.options.settings import MOUNT, EnvConfig, Settings, Which
from scanrl._runner.store import records
from scanrl._runner.store.directory import StoredAgents, checkpoint_folder
from scanrl._runner.store.files import writing
from scanrl._runner.store.stored_project import StoredProject
from scanrl._tasks.project.loading import FOLDER, MANIFEST
from scanrl._tasks.suites import code_named
from scanrl._tasks.user_tasks import own_problem, user_task


def frozen_copy(opponent: OpponentPath, wanted: Sequence[Which]) -> Path:
    """A folder with all that loading these agents of a run needs, and that will not change."""
    if not opponent.stored_in:
        return _temporary_copy(opponent, wanted)
    if not is_run(copy := Path(opponent.source)):
        raise InputError(
            f"{opponent.stored_in} has no copy of {opponent}. Restore {copy}, or name another run "
            "on the command line."
        )
    return copy


def _temporary_copy(source: str, wanted: Sequence[Which]) -> Path:
    """The source may be training, and dropping checkpoints."""
    stored = StoredAgents(source)
    holders = {stored.holder_of(checkpoint)[0] for checkpoint in set(wanted)}
    folder = checkpoint_folder(stored.path, stored.summary)
    copy = Path(tempfile.mkdtemp(prefix="scanrl-"), "opponent")
    atexit.register(shutil.rmtree, copy.parent, ignore_errors=True)
    with writing(copy):
        for holder in holders:
            shutil.copytree(holder, copy / "checkpoints" / holder.relative_to(folder))
        files = [*stored.path.glob("*.py"), stored.path / "config.yaml", stored.path / MANIFEST]
        for file in filter(Path.is_file, files):
            shutil.copy(file, copy)
        if (stored.path / FOLDER).is_dir():
            shutil.copytree(stored.path / FOLDER, copy / FOLDER)
        summary = stored.summary | {"checkpoint_dir": "checkpoints"}
        (copy / "summary.json").write_text(json.dumps(summary))
    return copy


def refuse_shared_paths(configs: Sequence[EnvConfig]) -> None:
    """A run keeps one copy for each path."""
    paths = [path_of(run) for run in runs_among(configs)]
    for path in paths:
        if path.stored_in and any(x == path and x.source != path.source for x in paths):
            raise InputError(
                f"env.opponent: {path} stands both for the run at that path and for the copy in "
                f"{path.stored_in}. Name that copy as {path.source}."
            )


def with_stored_opponents(settings: Settings, run: Path) -> Settings:
    """The settings that resume `run`, with its own copies of the players that it began with."""
    envs = (*settings.env, *settings.eval_env)
    has_opponents = any(player != RANDOM for env in envs for player in env.opponents)
    if not (has_opponents or teacher_of(settings.policy)):
        return settings
    config = records.read_config(run)
    entries = [*as_list(config.get("env", [])), *as_list(config.get("eval_env", []))]
    players = [x for entry in entries for x in as_list(entry.get("opponent") or [])]
    if teacher_of(settings.policy):
        players += as_list(config.get(MOUNT, config)["policy"].get("teacher") or [])
    stored = [x["run"] if isinstance(x, dict) else x for x in players]
    # A file that also holds a task must stay as it was, like any task's.
    named = (name for env in envs for name in code_named(env.replace(opponent=None)))
    of_tasks = {own[0] for own in map(user_task, named) if own}

    def copied_run(given: OpponentPath) -> str:
        same = [x for x in (given, *given.readings) if x in stored]
        if not same and (identity := _identity(Path(given.source))):  # it may have been moved
            same = [x for x in stored if _identity(copy_in(run, x)) == identity]
        return stored_opponent(run, same[0]) if same else given

    def copied_function(player: Any) -> Any:
        own = user_task(player) if type(player) is str else None
        copy = own and own[0] not in of_tasks and _copy_of(own[0], run)
        return f"{copy}:{own[1]}" if own and copy else player

    def with_copies(env: EnvConfig) -> EnvConfig:
        return with_each_opponent(with_each_path(env, copied_run), copied_function)

    return settings.replace(
        env=tuple(map(with_copies, settings.env)),
        eval_env=tuple(map(with_copies, settings.eval_env)),
        policy=with_teacher_path(settings.policy, copied_run),
    )


def _copy_of(file: Path, run: Path) -> Path | None:
    """The run's copy of a Python file, which may since have been changed or deleted."""
    project = StoredProject(run)
    manifest = project.manifest
    for name, record in manifest["entries"].items():
        tops = manifest["origin"], run / manifest.get("from_run", manifest["origin"])
        places = [Path(os.path.normpath(Path(top, record["path"]))) for top in tops]
        is_same = file in places or (file.name == places[0].name and not file.exists())
        if is_same and name != "algorithm.py":
            return run.resolve() / project.file_of(name)
    return None


def refuse_missing_functions(settings: Settings) -> None:
    for env in (*settings.env, *settings.eval_env):
        for player in (x for x in env.opponents if type(x) is str and user_task(x)):
            if why := own_problem(player):
                raise InputError(f"env.opponent: {why}")


def _identity(run: Path) -> tuple[Any, ...] | None:
    """What tells one run's policy from another's, wherever the run lies."""
    if not is_run(run):
        return None
    summary = records.read_summary(run)
    return summary.get("id"), summary["steps"]
