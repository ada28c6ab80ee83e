"""The command line: `scanrl ...`, and `python algos/ppo.py ...`."""

import argparse
import contextlib
import gc
import importlib
import io
import os
import re
import shlex
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import jax

from scanrl._config import hydra_flags
from scanrl._config.experiment import Experiment
from scanrl._config.secrets import censored, print_traceback
from scanrl._config.sweeps import IsStudy
from scanrl._core.errors import InputError, ScanrlError, concealed, suggest
from scanrl._runner.backend import allocate_as_needed
from scanrl._runner.garbage import seldom_collected
from scanrl._runner.signals import Interrupted
from scanrl._runner.store.resume import load_experiment
from scanrl._tasks.project.loading import load_algorithm, one_run
from scanrl._tools.study import ORDER

# Each but `train` is a module with add_arguments(parser) and run(args).
COMMANDS = {
    "train": ("", "Train the algorithm that a config names."),
    "eval": ("scanrl._tools.eval", "Score a run's policy on new episodes."),
    "match": ("scanrl._tools.match", "Rate runs and other players of a game."),
    "plot": ("scanrl._tools.analysis.plot", "Draw learning curves across runs."),
    "report": ("scanrl._tools.analysis.report", "Compare runs, with intervals."),
    "render": ("scanrl._tools.render", "Watch a run's policy."),
    "export": ("scanrl._tools.export", "Save a run's policy as one file, for JAX or ONNX."),
    "collect": ("scanrl._tools.collect", "Save a policy's transitions, to learn from."),
    "check": ("scanrl._tools.check.command", "Test an algorithm against known answers, or a task."),
    "copy": ("scanrl._tools.copy", "Copy a shipped algorithm, to edit."),
    "list": ("scanrl._tools.list", "Show the shipped configs and each suite's tasks."),
}
_TRACED_OPTION = (
    "hint: options annotated `float` are traced, so that they can be swept. To use one in `if` "
    "or as a shape, declare it with scanrl.option(..., static=True)."
)


def main(file: str) -> NoReturn:
    """Run an algorithm file as a command: `if __name__ == "__main__": scanrl.main(__file__)`."""
    _exit(lambda: _train(sys.argv[1:], Path(file), f"python {sys.argv[0]}"))


def console() -> NoReturn:
    _exit(lambda: dispatch(sys.argv[1:]))


def dispatch(argv: Sequence[str]) -> int:
    name = argv[0] if argv else "--help"
    if name in ("-h", "--help"):
        lines = "".join(f"\n  {name:8}{text}" for name, (_, text) in COMMANDS.items())
        print(f"usage: scanrl COMMAND [--help]\n{lines}")
        return 0
    if name not in COMMANDS:
        raise InputError(f"there is no command '{name}'. {suggest(name, COMMANDS)}")
    if name == "train":
        return _train(argv[1:], None, "scanrl train")
    allocate_as_needed()  # so that a tool can share a GPU with a run that is training
    tool = importlib.import_module(COMMANDS[name][0])
    parser = argparse.ArgumentParser(f"scanrl {name}", description=COMMANDS[name][1])
    tool.add_arguments(parser)
    return tool.run(parser.parse_intermixed_args(argv[1:]))


@one_run()
def _train(argv: Sequence[str], file: Path | None, name: str) -> int:
    parser = argparse.ArgumentParser(name, add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="set a config key")
    parser.add_argument("--config", help="a YAML file, or a name from `scanrl list`")
    parser.add_argument("--resume", action="store_true", help="continue what log.name names")
    part = parser.add_mutually_exclusive_group()
    part.add_argument("--run", type=int, metavar="N", help="train only a study's run N, from 0")
    part.add_argument("--array", action="store_true", help="--run $SLURM_ARRAY_TASK_ID")
    parser.add_argument("--print-config", action="store_true", help="validate, print and exit")
    parser.add_argument("-h", "--help", action="store_true", help="show this and every option")
    hydra_flags.add_arguments(parser)
    args = parser.parse_intermixed_args(argv)
    hydra_flags.translate(args, file)
    if args.help:
        print(parser.format_help(), _options(args, file), sep="\n")
        return 0
    if ORDER in os.environ:
        from scanrl._tools.study.child import serve
        from scanrl._tools.study.grid import Source

        return serve(Source(args.config, args.overrides, file))
    with contextlib.suppress(IsStudy):
        experiment = load_experiment(args.config, args.overrides, file, resume=args.resume)
        return _train_run(experiment, args, argv)
    return _train_study(args, argv, file)


def _options(args: argparse.Namespace, file: Path | None) -> str:
    from scanrl._config.help import help_text
    from scanrl._tools.study.grid import Source, points_of

    if file or not args.config:
        return help_text(*([load_algorithm(file)] if file else []))
    named = points_of(Source(args.config, args.overrides, None))[0].experiment
    return help_text(*(module for module in (named.workflow, named.algorithm) if module))


def _train_run(experiment: Experiment, args: argparse.Namespace, argv: Sequence[str]) -> int:
    if args.array or args.run is not None:
        raise InputError(
            "--array and --run choose among a study's runs, but this config is one run: its seeds "
            "and tunable floats train together. Remove the flag, and give each task its own "
            "seed and log.name."
        )
    if args.print_config:
        print(experiment.to_yaml(), end="")
        return 0

    from scanrl._runner.launch import launch
    from scanrl._tools.analysis.figures import preload
    from scanrl._tools.analysis.plot import write_curves
    from scanrl._tools.analysis.results import print_results

    try:
        run = launch(experiment, args.resume, True, write_curves, meanwhile=preload)
    except Interrupted as stop:
        return _say_how_to_go_on(stop, bool(experiment.settings.log.name), args.resume, argv)
    except ScanrlError as error:
        if experiment.settings.debug:
            print_traceback(error)
        raise
    if jax.process_index() == 0:
        print_results(run)
    return 0


def _train_study(args: argparse.Namespace, argv: Sequence[str], file: Path | None) -> int:
    from scanrl._tools.study.grid import Source, warning_once
    from scanrl._tools.study.plan import study_of

    only = _array_index() if args.array else args.run
    with warning_once():
        study = study_of(Source(args.config, args.overrides, file))
        shown = study if only is None else study.point(only).experiment
        if args.print_config:
            print(shown.to_yaml(), end="")
            return 0

        from scanrl._tools.study.run import train_apart

        try:
            train_apart(study, args.resume, only, argv)
        except Interrupted as stop:
            return _say_how_to_go_on(stop, study.is_named, args.resume, argv)
    return 0


def _array_index() -> int:
    text = os.environ.get("SLURM_ARRAY_TASK_ID", "")
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise InputError(
            "--array needs a number in SLURM_ARRAY_TASK_ID. Submit with sbatch --array, "
            "or choose a run with --run N."
        )
    return int(text)


def _say_how_to_go_on(stop: Interrupted, is_named: bool, resumed: bool, argv: Sequence[str]) -> int:
    extra = [] if is_named else [f"log.name={stop.name}"]
    started = sys.orig_argv[1 : len(sys.orig_argv) - len(argv)]
    words = [sys.executable, *started, *argv, *extra, *([] if resumed else ["--resume"])]
    print(
        f"Interrupted and saved. To go on:\n  {shlex.join(map(censored, words))}", file=sys.stderr
    )
    return 128 + stop.number


@seldom_collected()
def _exit(command: Callable[[], int]) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # help has symbols that not every locale has
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = command()
        sys.stdout.flush()
    except ScanrlError as error:
        print(f"error: {error}", file=sys.stderr)
        status = error.exit_status
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError):
        print(concealed(traceback.format_exc()), _TRACED_OPTION, file=sys.stderr)
        status = 1
    except Exception as error:
        if concealed(traceback.format_exc()) == traceback.format_exc():
            raise
        print_traceback(error)
        status = 1
    gc.freeze()  # or Python would search it all again on exit
    sys.exit(status)
