"""Checking an environment: finding it from the arguments, and running each check on it."""

import inspect
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from scanrl._check import behaviour, hosted
from scanrl._check.player import Player
from scanrl._check.verdicts import Verdict, judge, report
from scanrl._config import references, spellings, suites
from scanrl._config.compose import compose
from scanrl._config.declared import declared
from scanrl._config.envs import read_envs
from scanrl._config.own_tasks import is_own, located, task_class
from scanrl._config.problems import Problems
from scanrl._config.shorthands import without_shorthands
from scanrl._core.copies import Hosted
from scanrl._core.env import copies_of
from scanrl._core.errors import InputError
from scanrl._core.log import set_level
from scanrl._core.options import BaseConfig, option
from scanrl._core.options.convert import build
from scanrl._core.options.nodes import Node
from scanrl._core.settings import EnvConfig

CHECKS: dict[str, Callable[[Player], str | None]] = {
    "repeatability": behaviour.repeatability,
    "bounds": behaviour.bounds,
    "masks": behaviour.masks,
    "ends": behaviour.ends,
}
SETTABLE = ("seed", "debug", "env.*")
_EMPTY = Node("")


@dataclass
class _Options(BaseConfig):
    seed: int = option(0, ge=0, le=2**32 - 1)
    debug: bool = False


def check(
    task: str | None, config: str | None, overrides: Sequence[str], only: Sequence[str]
) -> int:
    set_level("INFO")
    configs, options = _read(task, config, overrides)
    try:
        env = suites.make_env(configs)
    except InputError:
        if options.debug:
            traceback.print_exc()
        raise
    players = [
        (hosted.HostPlayer if isinstance(copies, Hosted) else Player)(config, copies, options.seed)
        for config, copies in zip(configs, copies_of(env), strict=True)
    ]
    print(f"Checking {', '.join(p.name for p in players)}, with random actions.", file=sys.stderr)

    def cause(error: Exception) -> str:
        if options.debug:
            traceback.print_exception(error)
        return "a mistake in that line. debug=true shows the traceback."

    def verdicts() -> Iterator[tuple[str, Verdict]]:
        for player in players:
            is_hosted = isinstance(player, hosted.HostPlayer)
            checks = CHECKS | ({"repeatability": hosted.repeatability} if is_hosted else {})
            for name in (name for name in checks if name in only or not only):
                verdict = judge(partial(checks[name], player), player.file, cause)
                yield f"{name} ({player.name})", verdict

    return report(verdicts())


def _read(
    task: str | None, config: str | None, overrides: Sequence[str]
) -> tuple[tuple[EnvConfig, ...], _Options]:
    """The `env` group, as training would read it. The config need not name an algorithm."""

    def composed(*words: str) -> tuple[Node, Problems]:
        problems = Problems()
        tree = compose(config or os.devnull, words, problems, None).tree
        tree = references.resolved(tree, partial(declared, None), problems)
        return spellings.respelt(without_shorthands(tree, problems)), problems

    words = [f"env.task={json.dumps(task, ensure_ascii=False)}"] if task else []
    env = composed(*words, *overrides)[0].entries.get("env", _EMPTY).entries
    is_stated = any(word.lstrip("+").startswith("env.backend=") for word in overrides)
    if "task" in env and ("backend" not in env or (task and not is_stated)):
        words.append(f"env.backend={_suite_of(env['task'])}")
    tree, problems = composed(*words, *overrides)
    configs = read_envs(tree.entries.get("env", _EMPTY), problems, True)
    own = {key: node for key, node in tree.entries.items() if key in ("seed", "debug")}
    options = build(_Options, tree.holding(own), "", problems)
    problems.raise_any()
    return configs, options


def _suite_of(node: Node) -> str:
    """The suite whose base class a user's class extends, or which has a task of this name."""
    task = node.text or ""
    if own := is_own(task):
        try:
            cls = task_class(located(task, node), object)
        except InputError as error:
            hint = " For an id that it registers, set env.backend." * ("no class" in str(error))
            raise InputError(f"env.task {task}: {error}{hint}") from error
        found = _extended_by(cls)
    else:
        found = next(
            (s for s in suites.in_guessing_order() if task in suites.adapter(s).tasks()), None
        )
    if found is None:
        why = "extends no suite's environment class" if own else "is in no suite's list of tasks"
        raise InputError(
            f"env.task {task}: it {why}. Check it, or set env.backend to one of: "
            f"{', '.join(suites.names())}."
        )
    return found


def _extended_by(cls: type) -> str | None:
    packages = {base.__module__.partition(".")[0] for base in inspect.getmro(cls)}

    def is_dear(suite: str) -> bool:
        """Asking it would import a library that the class does not use, which can take seconds."""
        return bool(suites.packages(suite)) and suite not in packages

    for suite in sorted(suites.names(), key=is_dear):
        base_class = getattr(suites.adapter(suite), "base_class", None)
        with suppress(InputError):  # a suite that is not installed
            if base_class and issubclass(cls, base_class()):
                return suite
    return None
