"""Checking an algorithm file: which checks apply to it, and running them."""

import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import ModuleType

import jax

from scanrl._config.checks import about
from scanrl._config.code import load_module
from scanrl._config.experiment import Experiment
from scanrl._config.load import load
from scanrl._core.env.evaluation import has_memory
from scanrl._core.errors import InputError
from scanrl._tasks.project.loading import NotAnAlgorithm, is_workflow
from scanrl._tools.check import answers, interface
from scanrl._tools.check.configured import ConfiguredSubject, watched_env
from scanrl._tools.check.subject import Subject, configure
from scanrl._tools.check.verdicts import Verdict, judge, report

CHECKS: dict[str, Callable[[Subject], None]] = {
    "shapes": interface.shapes,
    "purity": interface.purity,
    "members": interface.members,
    "chunks": interface.chunks,
    "keys": interface.keys,
    "halves": interface.halves,
    "constant": answers.constant,
    "observation": answers.observation,
    "discount": answers.discount,
    "action": answers.action,
    "time-limit": answers.time_limit,
    "last-observation": answers.last_observation,
    "masks": answers.masks,
    "bounds": answers.bounds,
    "memory": answers.memory,
    "turns": answers.turns,
    "finished": answers.finished,
    "replicas": interface.replicas,
}
_OF_CONTRACT = ("shapes", "purity", "members", "chunks", "keys", "halves", "replicas")
_ONE_KIND = {"masks": "discrete", "bounds": "continuous"}
_ONE_MODE = ("shapes", "purity", "members", "replicas")  # async would repeat them, at some cost
_NEEDS = {"memory": "initial_memory", "halves": "halves=True in its ABOUT, and async rollouts"}
_OF_AGENTS = {"turns": "self_play", "finished": "team"}
_NEEDS |= {name: f'agents="{kind}" in its ABOUT' for name, kind in _OF_AGENTS.items()}
SETTABLE = ("seed", "policy.*", "train.*", "buffer.*")


def check(file: str, config: str | None, overrides: Sequence[str], only: Sequence[str]) -> int:
    try:
        algorithm = load_module(file)
    except NotAnAlgorithm as error:
        raise InputError(f"{error}\nFor an environment, name its class: {file}:Class") from None
    if is_workflow(algorithm):
        raise InputError(
            f"{file}: is a workflow. It drives a population and has no train, act or value "
            "to check. Check the algorithm that it trains."
        )
    if config and (probed := [name for name in only if name not in _OF_CONTRACT]):
        raise InputError(
            f"--only: {probed[0]} trains on a task with a known answer. Remove it, or --config."
        )
    subjects = (
        _configured(algorithm, config, overrides) if config else _on_probes(algorithm, overrides)
    )
    plan = _plan(algorithm, subjects, only)
    print(f"Checking {file}. Most of the wait is compiling.", file=sys.stderr)
    titles = (f"{name} ({subject.title})" for name, subject in plan)
    return report(zip(titles, _verdicts(plan), strict=True))


def _modes(experiment: Experiment) -> list[Experiment]:
    """With async rollouts too, if the file has them and no mode is stated."""
    if not about(experiment.algorithm).halves or "policy.rollout_mode" in experiment.origins:
        return [experiment]
    acting = experiment.acting.replace(rollout_mode="async")
    return [experiment, dataclasses.replace(experiment, acting=acting)]


def _configured(algorithm: ModuleType, config: str, overrides: Sequence[str]) -> list[Subject]:
    experiment = load(config, overrides, Path(str(algorithm.__file__)))
    env, (stated, *others) = watched_env(experiment), _modes(experiment)
    subjects: list[Subject] = [ConfiguredSubject(stated, env)]
    try:
        subjects += [ConfiguredSubject(mode, env) for mode in others]
    except InputError as refusal:
        print(f"Leaving out async rollouts: {refusal}", file=sys.stderr)
    return subjects


def _on_probes(algorithm: ModuleType, overrides: Sequence[str]) -> list[Subject]:
    """One for each kind of action that the file takes with these options, in each mode."""
    experiment, subjects = configure(algorithm, overrides), []
    refusals: dict[str, tuple[str, InputError]] = {}
    said = about(algorithm).actions
    kinds = [kind for kind in said if kind != "multi_discrete"]  # no probe has several choices
    if not kinds or not set(kinds) <= set(_ONE_KIND.values()):
        raise InputError(
            f'ABOUT.actions is {said!r}. Give a tuple with "discrete" or "continuous" in it.'
        )
    for mode, kind in itertools.product(_modes(experiment), kinds):
        try:
            subjects.append(Subject(mode, kind, kind))
        except InputError as error:
            rollouts = "" if mode is experiment else " with async rollouts"
            refusals[kind] = refusals.get(kind) or (f"{kind} actions{rollouts}", error)
    for what, refusal in refusals.values():
        if not subjects:
            raise InputError(f"{refusal}\nIf the probes do not fit, name a task with --config.")
        print(f"Leaving out {what}: {refusal}", file=sys.stderr)
    return subjects


def _plan(
    algorithm: ModuleType, subjects: list[Subject], only: Sequence[str]
) -> list[tuple[str, Subject]]:
    plan = [
        (name, subject)
        for name in CHECKS
        for subject in subjects
        if (subject.has_probes or name in _OF_CONTRACT)
        and _ONE_KIND.get(name, subject.kind) == subject.kind
        and (name != "memory" or has_memory(algorithm, subject.cfg))
        and _OF_AGENTS.get(name) in (None, about(algorithm).agents)
        and (name != "halves" or subject.is_async)
        and (name not in _ONE_MODE or subject.is_async == subjects[0].is_async)
    ]
    for name in only:
        if name not in dict(plan):
            need = f"{_ONE_KIND[name]} actions" if name in _ONE_KIND else _NEEDS[name]
            raise InputError(f"--only: {name} is for an algorithm with {need}. Leave it out.")
    return [(name, subject) for name, subject in plan if name in only or not only]


def _verdicts(plan: list[tuple[str, Subject]]) -> Iterator[Verdict]:
    """Checks that share compiled programs share a thread, so that the others compile meanwhile."""
    owners = [name if name == "replicas" else subject.title for name, subject in plan]
    queues = {owner: ThreadPoolExecutor(1) for owner in set(owners)}
    try:
        # `chunks` goes first, as it needs the largest program and traces nothing else.
        order = sorted(range(len(plan)), key=lambda i: plan[i][0] != "chunks")
        futures = {i: queues[owners[i]].submit(_verdict, *plan[i]) for i in order}
        yield from (futures[i].result() for i in range(len(plan)))
    finally:
        for queue in queues.values():
            queue.shutdown(wait=False, cancel_futures=True)


def _verdict(name: str, subject: Subject) -> Verdict:
    file = Path(subject.algorithm.__file__)
    return judge(partial(CHECKS[name], subject), file, partial(_cause, name))


def _cause(name: str, error: Exception) -> str:
    if isinstance(error, jax.errors.JAXTypeError):
        return (
            "a traced value is used in `if`, as a shape or in numpy. start, stop and options "
            "annotated `float` are traced; scanrl.option(..., static=True) keeps one a number."
        )
    if name == "replicas":
        return (
            "if the other checks pass, a size is the whole member's and not this device's. "
            "Use env.num_envs, and divide batch sizes by scanrl.device_count()."
        )
    return "a mistake in that line, or in what the function returns. Training shows the traceback."
