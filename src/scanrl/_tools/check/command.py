"""`scanrl check`: its arguments, which name an algorithm file or an environment."""

import argparse
import os
from collections.abc import Collection, Sequence

import jax

from scanrl._core.errors import InputError, suggest
from scanrl._runner import backend
from scanrl._runner.cache import use_compilation_cache
from scanrl._speed import cpu
from scanrl._speed.jax_internals import has_started
from scanrl._tools.check import algorithm, environment

_EXTRAS = "xla_backend_extra_options"
# XLA's older emitters compile in under half the time. It ignores an extra option that it lacks.
_QUICK_EMITTERS = f"--{_EXTRAS}=xla_cpu_disable_new_fusion_emitters"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", metavar="FILE.py[:Class]",
        help="an algorithm's file or shipped name; or an environment's class, in a file or module",
    )  # fmt: skip
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value",
        help="seed; policy.*, train.* or buffer.* for an algorithm; env.* for an environment",
    )  # fmt: skip
    parser.add_argument(
        "--config", metavar="FILE",
        help="check this config's environment; or with an algorithm, its contract on that task",
    )  # fmt: skip
    parser.add_argument(
        "--only", nargs="+", action="extend", metavar="NAME",
        help=f"for an algorithm: {', '.join(algorithm.CHECKS)}. "
        f"For an environment: {', '.join(environment.CHECKS)}",
    )  # fmt: skip


def run(args: argparse.Namespace) -> int:
    # --only takes every word that follows it, overrides too.
    target, words = args.file, args.only or []
    overrides = [*args.overrides, *(word for word in words if "=" in word)]
    only = [word for word in words if "=" not in word]
    if target and "=" in target and not os.path.isfile(target.rpartition(":")[0] or target):
        target, overrides = None, [target, *overrides]

    if target and (":" not in target or target.endswith(".py")):
        _refuse_unknown(only, algorithm.CHECKS)
        if args.config:
            _refuse_idle(overrides, (*algorithm.SETTABLE, "env.*"), "keeps no run")
        else:
            _refuse_idle(overrides, algorithm.SETTABLE, "brings its own tasks and logs nothing")
        _start_backend(_QUICK_EMITTERS)
        return algorithm.check(target, args.config, overrides, only)
    if not (target or args.config or any(_group(word) == "env" for word in overrides)):
        raise InputError(
            "say what to check: an algorithm, as in `scanrl check mine.py`, or an environment, "
            "as in `scanrl check envs.py:Class` or `scanrl check --config FILE`."
        )
    _refuse_unknown(only, environment.CHECKS)
    _refuse_idle(overrides, environment.SETTABLE, "plays this environment at random")
    _start_backend()
    return environment.check(target, args.config, overrides, only)


def _group(override: str) -> str:
    return override.partition("=")[0].strip().lstrip("+~").split(".")[0].split("[")[0]


def _refuse_unknown(only: Sequence[str], checks: Collection[str]) -> None:
    for name in only:
        if name not in checks:
            raise InputError(f"--only: there is no check '{name}'. {suggest(name, checks)}")


def _refuse_idle(overrides: Sequence[str], settable: Sequence[str], why: str) -> None:
    for override in overrides:
        key, equals, _ = override.partition("=")
        if equals and _group(override) not in map(_group, settable):
            raise InputError(
                f"{key}: has no effect on a check, which {why}. "
                f"Set only {', '.join(settable[:-1])} or {settable[-1]}."
            )


def _start_backend(*flags: str) -> None:
    """Two CPU devices: the probes are too small for an accelerator, and results repeat exactly."""
    use_compilation_cache()
    if has_started():
        return
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # so that threads compute at once
    is_ours = cpu.is_tuned() and not backend.has_flag(_EXTRAS)
    with backend.prepared(backend.Plan(flags if is_ours else (), cpu_devices=2)):
        backend.open_devices()
