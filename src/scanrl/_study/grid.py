"""From a command to every point of its sweep, each a validated experiment."""

import contextlib
import itertools
import json
import logging
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from scanrl._config.code.entries import one_run
from scanrl._config.compose import find_config
from scanrl._config.experiment import Experiment
from scanrl._config.overrides import Override
from scanrl._config.sweeps import Axis, IsStudy
from scanrl._core.errors import InputError
from scanrl._core.log import log
from scanrl._core.options.nodes import Node
from scanrl._store.loading import load_experiment
from scanrl._study import names

MAX_RUNS = 1_000
_MOST_SHOWN = 10


class Source(NamedTuple):
    """What the user gave."""

    config: str | Path | Node | None
    overrides: Sequence[str | Override]
    file: Path | None

    def load(self, more: Sequence[str | Override], resume: bool = False) -> Experiment:
        return load_experiment(self.config, [*self.overrides, *more], self.file, resume=resume)

    def chosen(self, picks: Sequence[int]) -> list[Override]:
        """The overrides of the point that has these `picks`."""
        chosen: list[Override] = []
        while len(chosen) < len(picks):
            try:
                self.load(chosen)
                break
            except IsStudy as study:
                pairs = zip(study.axes, picks[len(chosen) :], strict=False)
                chosen += [axis.choose(axis.values[at % len(axis.values)]) for axis, at in pairs]
        return chosen


class Point(NamedTuple):
    """One value of each key that takes a run."""

    picks: tuple[int, ...]  # each value's place in its list
    chosen: tuple[Override, ...]
    experiment: Experiment
    values: dict[str, Any]  # without PBT's seed, as runs that differ only in seeds are pooled

    @property
    def seeds(self) -> list[int]:
        """Of each population, only the first."""
        seeds = list(dict.fromkeys(seed for seed, _ in self.experiment.members()))
        return seeds if self.experiment.pbt is None else seeds[:: self.experiment.pbt.pop_size]

    @property
    def label(self) -> str:
        return names.label(self.chosen)


class Faults:
    """What is wrong with a study's runs. A fault that several share is said once."""

    def __init__(self) -> None:
        self._runs: dict[str, list[str]] = {}

    def add(self, run: str, message: str) -> None:
        self._runs.setdefault(message, []).append(run)

    @contextlib.contextmanager
    def of(self, run: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if not run:
                raise
            self.add(run, str(error))

    def raise_any(self) -> None:
        lines = [
            f"the run with {runs[0]}{f' (and {len(runs) - 1} more)' * (len(runs) > 1)}: {message}"
            for message, runs in self._runs.items()
        ]
        if len(lines) > _MOST_SHOWN:
            lines[_MOST_SHOWN:] = ["... and more."]
        if len(lines) > 1:
            indented = (line.replace("\n", "\n  ") for line in lines)
            raise InputError("The study has several problems:\n  " + "\n  ".join(indented))
        if lines:
            raise InputError(lines[0])


def points_of(source: Source) -> list[Point]:
    """In the order of the sweep's values, with the last key varying fastest."""
    if isinstance(source.config, str | Path) and not os.path.isfile(find_config(source.config)):
        raise InputError(
            f"{source.config}: a study reads its config again for each run. Save it as a file."
        )
    faults, points = Faults(), []
    waiting: list[tuple[tuple[int, ...], tuple[Override, ...]]] = [((), ())]
    count = 1
    while waiting:
        picks, chosen = waiting.pop()
        with faults.of(names.label(chosen)), one_run():
            try:
                experiment = source.load(chosen)
                points.append(Point(picks, chosen, experiment, names.values(chosen, experiment)))
            except IsStudy as study:  # a swept config or file may bring more keys
                size = math.prod(len(axis.values) for axis in study.axes)
                if (count := count + size - 1) > MAX_RUNS:
                    break
                waiting += reversed([(picks + a, chosen + b) for a, b in _crossed(study.axes)])
    check_count(count)
    _find_twins(points, source, faults)
    faults.raise_any()
    return points


def check_count(count: int) -> None:
    if count > MAX_RUNS:
        raise InputError(
            f"sweep: makes {count:,} runs or more, and the limit for a study is {MAX_RUNS:,}. "
            "Sweep fewer values. Seeds and tunable floats do not count, as they share a run."
        )


@contextlib.contextmanager
def warning_once(said_already: bool = False) -> Iterator[None]:
    """Within this, a message that many runs' configs give is shown for the first alone."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        before = len(said)
        said.add(record.getMessage())
        return len(said) > before and not said_already

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def _crossed(axes: Sequence[Axis]) -> Iterator[tuple[tuple[int, ...], tuple[Override, ...]]]:
    for picks in itertools.product(*(range(len(axis.values)) for axis in axes)):
        yield picks, tuple(x.choose(x.values[at]) for x, at in zip(axes, picks, strict=True))


def _find_twins(points: list[Point], source: Source, faults: Faults) -> None:
    first: dict[str, Point] = {}
    for point in points:
        text = json.dumps(point.experiment.to_dict(), sort_keys=True, default=str)
        if (twin := first.setdefault(text, point)) is not point:
            fix = "Remove one of the values."
            if source.file and "policy.type" in point.values:
                fix = "The file that is run wins over policy.type, so use `scanrl train`."
            faults.add(point.label, f"is the same as the one with {twin.label}. {fix}")
