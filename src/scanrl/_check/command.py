"""`scanrl check`: the contract and the known answers, for any algorithm file."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import jax
from jax._src import xla_bridge

from scanrl._check import answers, contract
from scanrl._check.subject import Failure, Skip, Subject, configure
from scanrl._config.checks import about
from scanrl._config.files import load_module
from scanrl._core.errors import InputError, suggest
from scanrl._core.modules import describe, is_workflow
from scanrl._run.devices import use_compilation_cache

CHECKS: dict[str, Callable[[Subject], None]] = {
    "shapes": contract.shapes,
    "purity": contract.purity,
    "members": contract.members,
    "chunks": contract.chunks,
    "keys": contract.keys,
    "constant": answers.constant,
    "observation": answers.observation,
    "discount": answers.discount,
    "action": answers.action,
    "time-limit": answers.time_limit,
    "last-observation": answers.last_observation,
    "masks": answers.masks,
    "bounds": answers.bounds,
    "memory": answers.memory,
    "replicas": contract.replicas,
}
_ONE_KIND = {"masks": "discrete", "bounds": "continuous"}
_SETTABLE = ("policy", "train", "buffer", "seed")
_NO_ERROR = "no exception"
Verdict = Failure | Skip | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE.py", help="an algorithm file, or a shipped name")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="set seed, policy.*, train.* or buffer.*"
    )
    parser.add_argument(
        "--only", nargs="+", action="extend", metavar="NAME", help=f"from: {', '.join(CHECKS)}"
    )


def run(args: argparse.Namespace) -> int:
    # --only takes every word that follows it, overrides too.
    words = args.only or []
    overrides = [*args.overrides, *(word for word in words if "=" in word)]
    only = [word for word in words if "=" not in word]
    _refuse_unknown(only, overrides)
    _start_backend()
    algorithm = load_module(args.file)
    if is_workflow(algorithm):
        raise InputError(
            f"{args.file}: is a workflow. It drives a population and has no train, act or value "
            "to check. Check the algorithm that it trains."
        )
    plan = _plan(algorithm, _subjects(algorithm, overrides), only)

    print(f"Checking {args.file}. Most of the wait is compiling.", file=sys.stderr)
    counts, errors = dict.fromkeys(("ok", "FAIL", "skip"), 0), set[str]()
    for (name, subject), verdict in zip(plan, _verdicts(plan), strict=True):
        word = "ok" if verdict is None else "skip" if isinstance(verdict, Skip) else "FAIL"
        counts[word] += 1
        print(f"{word:5}{name} ({subject.kind}){_explanation(verdict, errors)}", flush=True)
    skipped = f", {counts['skip']} skipped" if counts["skip"] else ""
    print(f"{counts['ok']} passed, {counts['FAIL']} failed{skipped}")
    return 1 if counts["FAIL"] else 0


def _refuse_unknown(only: Sequence[str], overrides: Sequence[str]) -> None:
    for name in only:
        if name not in CHECKS:
            raise InputError(f"--only: there is no check '{name}'. {suggest(name, CHECKS)}")
    for override in overrides:
        key, equals, _ = override.partition("=")
        if equals and key.strip().lstrip("+").split(".")[0] not in _SETTABLE:
            raise InputError(
                f"{key}: has no effect on a check, which brings its own tasks and logs nothing. "
                "Set only seed, policy.*, train.* or buffer.*."
            )


def _start_backend() -> None:
    """Two CPU devices: the probes are too small for an accelerator, and results repeat exactly."""
    use_compilation_cache()
    if not xla_bridge.backends_are_initialized():
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", 2)


def _subjects(algorithm: ModuleType, overrides: Sequence[str]) -> list[Subject]:
    """One for each kind of action that the file takes with these options."""
    experiment, subjects, refusals = configure(algorithm, overrides), [], {}
    kinds = about(algorithm).actions
    if not kinds or not set(kinds) <= set(_ONE_KIND.values()):
        raise InputError(f'ABOUT.actions is {kinds!r}. Give a tuple, such as ("discrete",).')
    for kind in kinds:
        try:
            subjects.append(Subject(experiment, kind))
        except InputError as error:
            refusals[kind] = error
    for kind, refusal in refusals.items():
        if not subjects:
            raise refusal
        print(f"Leaving out {kind} actions: {refusal}", file=sys.stderr)
    return subjects


def _plan(
    algorithm: ModuleType, subjects: list[Subject], only: Sequence[str]
) -> list[tuple[str, Subject]]:
    plan = [
        (name, subject)
        for name in CHECKS
        for subject in subjects
        if _ONE_KIND.get(name, subject.kind) == subject.kind
        and (name != "memory" or hasattr(algorithm, "initial_memory"))
    ]
    for name in only:
        if name not in dict(plan):
            need = f"{_ONE_KIND[name]} actions" if name in _ONE_KIND else "initial_memory"
            raise InputError(f"--only: {name} is for an algorithm with {need}. Leave it out.")
    return [(name, subject) for name, subject in plan if name in only or not only]


def _verdicts(plan: list[tuple[str, Subject]]) -> Iterator[Verdict]:
    """Checks that share compiled programs share a thread, so that the others compile meanwhile."""
    queues = {queue: ThreadPoolExecutor(1) for queue in ("discrete", "continuous", "replicas")}
    try:
        futures = [
            queues[name if name in queues else subject.kind].submit(_verdict, name, subject)
            for name, subject in plan
        ]
        yield from (future.result() for future in futures)
    finally:
        for queue in queues.values():
            queue.shutdown(wait=False, cancel_futures=True)


def _verdict(name: str, subject: Subject) -> Verdict:
    try:
        CHECKS[name](subject)
    except (Failure, Skip) as verdict:
        return verdict
    except Exception as error:
        return Failure(
            _NO_ERROR, describe(error, Path(subject.algorithm.__file__)), _cause(name, error)
        )
    return None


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


def _explanation(verdict: Verdict, errors: set[str]) -> str:
    """What follows a check's name. An exception that is in `errors` has been shown already."""
    if not isinstance(verdict, Failure):
        return f": {verdict}" if verdict else ""
    if verdict.got in errors:
        return ": the same exception"
    if verdict.expected == _NO_ERROR:
        errors.add(verdict.got)
    parts = {"expected:": verdict.expected, "got:": verdict.got, "likely cause:": verdict.cause}
    return "".join(f"\n       {label:14}{text}" for label, text in parts.items())
