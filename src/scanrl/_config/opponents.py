"""Reading a player, in `env.opponent` or on a command line.

A player is `random`, `file.py:function`, a run's path or a `RunPlayer`. A path means the run that
is there, or a copy that another run has stored.
"""

import hashlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, cast

from scanrl._config.code import locate
from scanrl._config.read import is_run, read_value
from scanrl._core.errors import brief
from scanrl._core.options.data import Data, as_list, at, source_of
from scanrl._core.options.problems import Problems
from scanrl._core.options.settings import EnvConfig, RunPlayer
from scanrl._core.options.validate import build
from scanrl._tasks.user_tasks import user_task

RANDOM = "random"


class OpponentPath(str):
    """The absolute path of an opponent or a teacher. It is written and compared as that text.

    Attributes:
        readings: Each place that the path may mean: beside its config, or in the working directory.
        stored_in: The run whose own config gave the path. That run's copy is the one that plays.
    """

    readings: tuple[str, ...] = ()
    stored_in: Path | None = None

    @property
    def source(self) -> str:
        """The folder that holds the policy."""
        return str(copy_in(self.stored_in, self) if self.stored_in else self)


def copy_in(run: Path, opponent: str) -> Path:
    """Where a run keeps its copy of the opponent that its config names."""
    return run / "opponents" / hashlib.sha256(opponent.encode()).hexdigest()[:12]


def run_of(player: Any) -> RunPlayer | None:
    """A player that is a run, in the long form."""
    if isinstance(player, OpponentPath):
        return RunPlayer(run=player)
    return player if isinstance(player, RunPlayer) else None


def runs_among(configs: Iterable[EnvConfig]) -> list[RunPlayer]:
    return [run for env in configs for run in map(run_of, env.opponents) if run]


def path_of(run: RunPlayer) -> OpponentPath:
    """Of a player that has been read."""
    return cast(OpponentPath, run.run)


def with_each_opponent(env: EnvConfig, change: Callable[[Any], Any]) -> EnvConfig:
    changed = tuple(map(change, env.opponents))
    if not changed:
        return env
    return env.replace(opponent=changed if isinstance(env.opponent, tuple) else changed[0])


def with_each_path(env: EnvConfig, change: Callable[[OpponentPath], str]) -> EnvConfig:
    """With other paths for the opponents that are runs."""

    def changed(player: Any) -> Any:
        if isinstance(player, RunPlayer):
            return player.replace(run=changed(player.run))
        return change(player) if isinstance(player, OpponentPath) else player

    return with_each_opponent(env, changed)


def with_located_opponents(env: EnvConfig, data: Data, key: str, problems: Problems) -> EnvConfig:
    """`data` is what the config has at `key`, the entry's `opponent`."""
    items = iter(as_list(data))
    return with_each_opponent(env, lambda player: _located(player, next(items), key, problems))


def read_player(word: str) -> str | RunPlayer:
    """One word of a command line."""
    problems, player = Problems(), word
    if word.lstrip().startswith("{") and not os.path.exists(word):
        data = read_value(word, f"player {brief(word)}", problems)
        problems.locate(data, "player")
        player = build(RunPlayer, data, "player", problems)
        problems.raise_any()
    found = _located(player, None, "player", problems)
    problems.raise_any()
    return run_of(found) or found


def _located(player: Any, data: Data, key: str, problems: Problems) -> Any:
    if isinstance(player, RunPlayer):
        return player.replace(run=located_run(player.run, source_of(at(data, "run")).folder))
    folder = source_of(data).folder
    if player == RANDOM:
        return player
    if own := user_task(player):
        return f"{locate(str(own[0]), folder)}:{own[1]}"
    if player.endswith(".py") and not os.path.isdir(locate(player, folder)):
        problems.add(key, f"name the function too: {player}:function")
    return located_run(player, folder)


def located_run(text: str, folder: Path | None) -> OpponentPath:
    """The run that a config in `folder` names. An override has no folder."""
    if folder and is_run(folder) and os.path.isabs(text):
        return stored_opponent(folder, text)
    path = os.path.expanduser(text)
    beside = os.path.realpath((folder or Path()) / path)
    here = os.path.realpath(path)
    opponent = OpponentPath(beside if os.path.exists(beside) else here)
    opponent.readings = (beside, here)
    return opponent


def stored_opponent(run: Path, text: str) -> OpponentPath:
    """The opponent that the run's own config names as `text`."""
    opponent = OpponentPath(text)
    opponent.readings = (text,)
    opponent.stored_in = run.resolve()
    return opponent
