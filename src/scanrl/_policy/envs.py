"""Building an experiment's environments, with the runs that they name as opponents."""

import atexit
import functools
import hashlib
import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from scanrl._config.experiment import Experiment
from scanrl._env.env import Env, held_out_of, vector_envs_of
from scanrl._env.evaluation import first_memory
from scanrl._env.user_tasks import user_task
from scanrl._env.vector import PythonVectorEnv
from scanrl._errors import InputError
from scanrl._options.settings import EnvConfig, Settings
from scanrl._policy.policy import SavedRun
from scanrl._project.loading import FOLDER, MANIFEST, entry_of
from scanrl._store import upgrade
from scanrl._store.directory import StoredAgents
from scanrl._store.files import writing

_OPPONENTS = "opponents"  # in a run, with a folder for each


class Opponent:
    """A run's greedy policy, for one game. A suite gets this as `config.opponent`."""

    def __init__(self, run: str | Path) -> None:
        self.run, self.saved = Path(run), SavedRun(run)
        self._cfg, self._agent = self.saved.member(None)
        self.spaces = self.saved.spaces

    def first_memory(self) -> Any:
        return first_memory(self.saved.standalone, self._cfg, 1)

    def __call__(self, obs: Any, mask: Any, memory: Any) -> tuple[jax.Array, Any]:
        obs, mask = jax.tree.map(lambda x: x[None], (obs, mask))
        action, memory = self.saved.act(self._cfg, self._agent, obs, mask, memory)
        return action[0], memory


def with_opponents(configs: Sequence[EnvConfig], run: Path | None = None) -> list[EnvConfig]:
    """Each is the copy that `run` has stored, or else a new copy of its source."""

    @functools.cache
    def load(source: str) -> Opponent:
        name = hashlib.sha256(source.encode()).hexdigest()[:12]
        try:
            is_stored = run and (run / _OPPONENTS / name).is_dir()
            return Opponent(run / _OPPONENTS / name if run and is_stored else _copy(source, name))
        except InputError as error:
            raise InputError(f"env.opponent: {error}") from error

    return [
        x if x.opponent in (None, "random") else x.replace(opponent=load(x.opponent))
        for x in configs
    ]


def _copy(source: str, name: str) -> Path:
    """All that loading a run's policy needs. The run may be training, and dropping checkpoints."""
    stored = StoredAgents(source)
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="scanrl-"), True)
    newest, _ = stored.newest()
    with writing(copy := Path(folder, name)):
        shutil.copytree(newest, copy / "checkpoints" / newest.name)
        for file in (
            *stored.path.glob("*.py"),
            *map(stored.path.joinpath, ("config.yaml", MANIFEST)),
        ):
            if file.is_file():
                shutil.copy(file, copy)
        if (stored.path / FOLDER).is_dir():
            shutil.copytree(stored.path / FOLDER, copy / FOLDER)
        summary = stored.summary | {"checkpoint_dir": "checkpoints"}
        (copy / "summary.json").write_text(json.dumps(summary))
    return copy


def store_opponents(env: Env, run: Path) -> None:
    for vector in (*vector_envs_of(env), *held_out_of(env)):
        if isinstance(opponent := getattr(vector.task, "opponent", None), Opponent):
            with writing(place := run / _OPPONENTS / opponent.run.name):
                if not place.is_dir():  # whole, or not at all
                    partial = place.with_suffix(".partial")
                    shutil.copytree(opponent.run, partial, dirs_exist_ok=True).rename(place)


def training_env(settings: Settings, summary: Mapping[str, Any] | None, run: Path | None) -> Env:
    """`summary` and `run` are of a run that is being resumed."""
    configs, count = (
        with_opponents((*settings.env, *settings.eval_env), run if summary else None),
        len(settings.env),
    )
    return upgrade.stored_env(configs[:count], summary, configs[count:])


def env_of(experiment: Experiment, saved: SavedRun | None = None, new_physics: bool = False) -> Env:
    """The environment, for use outside training. A user's task runs inside its own project."""
    files = (user_task(config.task) for config in experiment.settings.env)
    projects = [entry_of(own[0]).project if own and own[0].is_file() else None for own in files]
    configs = with_opponents(experiment.settings.env, saved.path if saved else None)
    env = upgrade.stored_env(configs, saved.summary if saved else None, (), new_physics)
    for project, vector in zip(projects, vector_envs_of(env), strict=True):
        if project and (project.cwd or project.tops) and not isinstance(vector, PythonVectorEnv):
            vector.reset_one = project.entered()(vector.reset_one)
            vector.step_one = project.entered()(vector.step_one)
    return env
