"""What `eval`, `render` and `export` share: choosing a run's policy, and rebuilding its task."""

import argparse
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any, cast

from scanrl._config.aliases import explain_key
from scanrl._config.envs import read_envs, with_changed_envs
from scanrl._config.experiment import Experiment
from scanrl._config.load import read
from scanrl._core.env.env import Env, spaces_of, vector_envs_of
from scanrl._core.errors import InputError
from scanrl._core.options.problems import Problems
from scanrl._core.options.settings import EnvConfig, RunConfig, Settings, Which
from scanrl._runner import cache
from scanrl._runner.policy.envs import env_of
from scanrl._runner.policy.policy import SavedRun
from scanrl._runner.store.hashes import check_at_hand
from scanrl._runner.store.inputs import Inputs
from scanrl._runner.store.stored_project import StoredProject
from scanrl._tasks import suites
from scanrl._tasks.project.loading import one_run


def add_policy_arguments(
    parser: argparse.ArgumentParser, allow_all: bool = False, run_help: str = "a run directory"
) -> None:
    def index(text: str) -> int | str:
        return text if allow_all and text == "all" else int(text)

    def checkpoint(text: str) -> Which:
        if text in ("last", "best") or text.isdecimal():
            return int(text) if text.isdecimal() else cast(Which, text)
        raise argparse.ArgumentTypeError(f"invalid choice: {text!r}. Give last, best or an epoch.")

    parser.add_argument("run", metavar="RUN", help=run_help)
    parser.add_argument(
        "--member", type=index, metavar="I",
        help=f"a member's index{', or all' if allow_all else ''} (default: the best)",
    )  # fmt: skip
    parser.add_argument(
        "--checkpoint", type=checkpoint, default="last", metavar="{last,best,EPOCH}",
        help="the member's last agent (default), its best evaluated, or one that was kept",
    )  # fmt: skip


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="change a key of env or eval_env"
    )


def check_range(flag: str, value: int, low: int, high: int) -> None:
    if not low <= value <= high:
        raise InputError(f"{flag} is {value}. Give {low} to {high:,}.")


def check_seed(seed: int) -> None:
    """JAX takes a seed of 32 bits."""
    check_range("--seed", seed, 0, 2**32 - 1)


def open_run(args: argparse.Namespace) -> SavedRun:
    cache.use_compilation_cache()
    return SavedRun(args.run, args.checkpoint)


def sound_member(saved: SavedRun, index: int, checkpoint: Which) -> tuple[RunConfig, Any]:
    """A member's `cfg` and `agent`, unless it diverged and its last are asked for."""
    return saved.member(index, or_earlier=checkpoint != "last")


def changed_settings(saved: SavedRun, overrides: Sequence[str]) -> Settings:
    own = saved.experiment.settings
    return with_changed_envs(own, overrides) if overrides else own


def given_game(overrides: Sequence[str]) -> EnvConfig:
    """For players that are no runs, the one entry of `env` that a command line gives."""
    problems = Problems(explain=explain_key)
    _, tree = read(os.devnull, overrides, problems)
    problems.raise_any()
    if set(tree) != {"env"} or isinstance(tree["env"], list):
        suite = next(x for x in suites.names() if hasattr(suites.adapter(x), "OWN_GAME"))
        raise InputError(
            "only a run comes with a game. Without one, give one entry of env and no other key, "
            f"as in env={suite}/tic_tac_toe."
        )
    configs = read_envs(tree["env"], problems, True)
    problems.raise_any()
    return configs[0]


def trained_env(saved: SavedRun, settings: Settings) -> Env:
    """The run's tasks, as `changed_settings` has them."""
    # Equal settings are not enough: an override may name what has replaced a stored opponent.
    is_same = settings is saved.experiment.settings
    return live_env(saved) if is_same else other_env(saved, settings.env)


@contextlib.contextmanager
def same_inputs(saved: SavedRun, configs: Sequence[EnvConfig]) -> Iterator[Callable[[], None]]:
    """Refuse, on leaving, a file that these tasks have read and that has changed since the run.

    The function that is yielded does so sooner.
    """
    own = saved.experiment.settings
    settings = own.replace(env=tuple(configs), eval_env=(), train=own.train.replace(dataset=None))

    def check() -> None:
        if path := StoredProject(saved.path).changed(inputs):
            raise InputError(
                f"{path} has changed since {saved.path.name} was trained, so this would be another "
                "task. Restore it. To play the new one, give it another name, in env.env_kwargs."
            )

    with one_run():
        inputs = Inputs(dataclasses.replace(saved.experiment, settings=settings))
        inputs.settle()
        check()
        yield check
        check()


def _built(saved: SavedRun, experiment: Experiment, new_physics: bool) -> Env:
    check_at_hand(saved.experiment, saved.summary, experiment.settings.env)
    return Env([x.scored for x in vector_envs_of(env_of(experiment, saved, new_physics))])


def other_env(saved: SavedRun, configs: Sequence[EnvConfig]) -> Env:
    """Tasks that the run's policy was not trained on, but can play."""
    own = saved.experiment.settings
    physics = attrgetter("init_params", "randomize", "randomizer", "schedule")
    is_new = any(physics(x) not in map(physics, (*own.env, *own.eval_env)) for x in configs)
    experiment = dataclasses.replace(saved.experiment, settings=own.replace(env=tuple(configs)))
    env = _built(saved, experiment, is_new)
    if spaces_of(env) != saved.spaces:
        raise InputError(
            f"the run's policy cannot play '{vector_envs_of(env)[0].name}', as their spaces "
            f"differ in {saved.spaces.difference(spaces_of(env))}. Keep those as they were."
        )
    return env


def live_env(saved: SavedRun) -> Env:
    """The run's environment, with its dynamics."""
    try:
        env = _built(saved, saved.experiment, False)
    except InputError as error:
        raise saved.explained(str(error), error) from error
    if spaces_of(env) != saved.spaces:
        raise InputError(
            f"{saved.path}: the task's observations or actions are not those that the policy was "
            "trained on. Restore the run's config.yaml and environment, or the suite's version."
        )
    return env
