"""From runs to the lines of a figure: one for each method in each panel."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scanrl._core.errors import InputError, suggest
from scanrl._tools.curves import Block, Logged, on_one_grid, read_curves
from scanrl._tools.methods import Entry, Run, Seed, Warn, runs_of
from scanrl._tools.selection import METRICS, Selection


class Line(NamedTuple):
    method: str
    x: np.ndarray  # (points,)
    values: np.ndarray  # (points, seeds), with no gap
    lost: np.ndarray  # the x at which each seed that diverged did so


class Panels(NamedTuple):
    lines: dict[tuple[str, str], list[Line]]  # by title and metric
    entries: list[Entry]  # with the seeds that the lines stand for


def read_panels(selection: Selection, metrics: Sequence[str], x: str, warn: Warn) -> Panels:
    """Without `metrics`, both returns, and those of each part of a mix and each held-out task."""

    def wanted(name: str) -> bool:
        return name in metrics if metrics else name.partition("/")[0] in METRICS

    logs = {
        run: read_curves(run.rows(), len(run.samples), wanted, x)
        for run in runs_of(selection.entries)
    }
    known = sorted({name for log in logs.values() for name in log.names})
    if unknown := next((name for name in metrics if name not in known), None):
        raise InputError(f"--metric {unknown}: no run has it. {suggest(unknown, known)}")
    for run in (run for run, log in logs.items() if not log.x_at):
        warn(f"{run.path} has logged nothing yet, and is left out.")

    entries = [
        entry._replace(seeds=seeds)
        for entry in selection.entries
        if (seeds := [seed for seed in entry.seeds if logs[seed.run].x_at])
    ]
    lines: dict[tuple[str, str], list[Line]] = {
        (task, name): [] for task in selection.tasks for name in metrics or METRICS
    }
    metric_of = {}
    for entry in entries:
        by_run = [(logs[run], seeds) for run, seeds in _by_run(entry).items()]
        for name in dict.fromkeys(itertools.chain(metrics, *(log.curves for log, _ in by_run))):
            metric, _, part = (name, "", "") if metrics else name.partition("/")
            panel = _title(entry, part, len(selection.tasks) > 1), metric
            blocks = [_block(log, name, seeds, x) for log, seeds in by_run]
            grid, values = on_one_grid(blocks)
            lost = np.concatenate([block.lost for block in blocks])
            lines.setdefault(panel, [])
            metric_of[panel] = name
            if len(grid):
                lines[panel].append(Line(entry.method, grid, values, lost[np.isfinite(lost)]))
            else:
                warn(
                    f"{entry.method} on {entry.task} has no line for {name}: at no point does "
                    "every seed have a value."
                )
        for note in _notes(entry):
            warn(note)
    filled = {
        panel: _with_worst(each, selection.is_lower_better(metric_of.get(panel, "")))
        for panel, each in lines.items()
    }
    return Panels(filled, entries)


def _by_run(entry: Entry) -> dict[Run, list[Seed]]:
    seeds = defaultdict(list)
    for seed in entry.seeds:
        seeds[seed.run].append(seed)
    return seeds


def _title(entry: Entry, part: str, among_tasks: bool) -> str:
    if not part:
        return entry.task
    if f"+{part}+" in f"+{entry.seeds[0].run.summary['task']}+":
        return f"{part} (in {entry.task if among_tasks else 'a mix'})"
    return f"{part} (held out{f' from {entry.task}' if among_tasks else ''})"


def _block(log: Logged, name: str, seeds: list[Seed], x: str) -> Block:
    if name in log.curves:
        xs, values = log.curves[name].points([seed.sample for seed in seeds])
    else:
        xs, values = np.zeros(0), np.zeros((0, len(seeds)))
    lost = np.full(len(seeds), np.inf)
    for index in (index for index, seed in enumerate(seeds) if seed.has_diverged):
        last = xs[~np.isnan(values[:, index])].max(initial=0)
        lost[index] = log.x_at.get(seeds[index].member.get("diverged_at", -1), last + 1e-3)
    # Against time, a seed that has finished sooner than another still has its result.
    holds = x == "time" and seeds[0].run.has_ended
    return Block(xs, values, lost, np.inf if holds else max(log.x_at.values()))


def _with_worst(lines: list[Line], lower_is_better: bool) -> list[Line]:
    """From where it diverged, a seed has the worst value in the panel: it cannot lift its line."""
    if not any(len(line.lost) for line in lines):
        return lines
    values = np.concatenate([line.values.ravel() for line in lines])
    if np.isnan(values).all():
        return []
    worst = np.nanmax(values) if lower_is_better else np.nanmin(values)
    return [line._replace(values=np.nan_to_num(line.values, nan=worst)) for line in lines]


def _notes(entry: Entry) -> Iterator[str]:
    name, count = f"{entry.method} on {entry.task}", len(entry.seeds)
    if diverged := sum(seed.has_diverged for seed in entry.seeds):
        yield (
            f"{name}: {diverged} of {count} seeds diverged. From its × on, each counts as the "
            "worst value in the panel."
        )
    if unfinished := sum(seed.is_unfinished for seed in entry.seeds):
        yield (
            f"{name}: {unfinished} of {count} seeds have not finished. The line ends with the "
            "shortest."
        )
