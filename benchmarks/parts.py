"""For a benchmark that is made of parts, each of which trains some runs and judges them."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.measure import HERE, Result, Results, run_process
from scanrl._tools.analysis.statistics import t_interval

SEEDS = 3  # from 0. Configs were tuned on seeds from 100.


def parser_for(description: str, parts: Sequence[Callable[..., Result]]) -> argparse.ArgumentParser:
    names = ", ".join(part.__name__ for part in parts)
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"of {names}; default: all")
    parser.add_argument("--report", action="store_true", help="run nothing: write what there is")
    return parser


def measure(
    file: str, parts: Sequence[Callable[..., Result]], args: argparse.Namespace, *more: Any
) -> Results:
    """Call each chosen part with a folder for its runs and `more`, and save what it returns."""
    known = {part.__name__: part for part in parts}
    if unknown := set(args.parts) - known.keys():
        sys.exit(f"No part {', '.join(unknown)}. Choose from {', '.join(known)}.")
    results = Results(HERE / "results" / file)
    for name in [] if args.report else args.parts or known:
        with tempfile.TemporaryDirectory() as folder:
            results.put(name, known[name](Path(folder), *more))
    return results


def printed(*words: Any) -> Any:
    """What a command of scanrl gives with `--json`."""
    return json.loads(run_process([sys.executable, "-m", "scanrl", *words, "--json"])[0])


def interval(values: Sequence[float], digits: int) -> str:
    """The mean, with a 95% t interval."""
    mean, spread = t_interval(values)
    return f"{mean:,.{digits}f} ± {spread:,.{digits}f}"
