"""What `eval`, `render` and `export` share: choosing a run's policy, and rebuilding its task."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from scanrl._config.code.entries import one_run
from scanrl._core.env import Env, copies_of, spaces_of
from scanrl._core.errors import InputError
from scanrl._core.settings import EnvConfig, RunConfig
from scanrl._run import cache
from scanrl._store.policy import SavedRun, env_of


def add_policy_arguments(parser: argparse.ArgumentParser, allow_all: bool = False) -> None:
    def index(text: str) -> int | str:
        return text if allow_all and text == "all" else int(text)

    parser.add_argument("run", type=Path, metavar="RUN", help="a run directory")
    parser.add_argument(
        "--member", type=index, metavar="I",
        help=f"a member's index{', or all' if allow_all else ''} (default: the best)",
    )  # fmt: skip
    parser.add_argument(
        "--checkpoint", choices=("last", "best"), default="last",
        help="the member's last agent, or the one with its highest evaluation (default: last)",
    )  # fmt: skip


def open_run(args: argparse.Namespace) -> SavedRun:
    cache.use_compilation_cache()
    return SavedRun(args.run, args.checkpoint)


def sound_member(saved: SavedRun, index: int, checkpoint: str) -> tuple[RunConfig, Any]:
    """A member's `cfg` and `agent`, unless it diverged and its last are asked for."""
    return saved.member(index, or_earlier=checkpoint != "last")


def other_env(saved: SavedRun, configs: Sequence[EnvConfig]) -> Env:
    """Tasks that the run's policy was not trained on, but can play."""
    settings = saved.experiment.settings.replace(env=tuple(configs))
    with one_run():
        env = env_of(dataclasses.replace(saved.experiment, settings=settings), saved.summary)
    if spaces_of(env) != saved.spaces:
        raise InputError(
            f"the run's policy cannot play '{copies_of(env)[0].name}', as their spaces differ in "
            f"{saved.spaces.difference(spaces_of(env))}. Keep those as they were."
        )
    return env


def live_env(saved: SavedRun) -> Env:
    """The run's environment, with its dynamics."""
    try:
        with one_run():
            env = env_of(saved.experiment, saved.summary)
    except InputError as error:
        raise saved.explained(str(error)) from error
    if spaces_of(env) != saved.spaces:
        raise InputError(
            f"{saved.path}: the task's observations or actions are not those that the policy was "
            "trained on. Restore the run's config.yaml and environment, or the suite's version."
        )
    return env
