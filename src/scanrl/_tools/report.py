"""`scanrl report`: final returns compared across runs and tasks."""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from scanrl._core.errors import InputError
from scanrl._store import counts, records
from scanrl._tools import formats, statistics
from scanrl._tools.formats import Table, printable, show
from scanrl._tools.methods import Entry, read_entries
from scanrl._tools.statistics import Estimate

FEW_SEEDS = 5
ALL_PAIRS_UP_TO = 6  # methods; beyond it, only the leader is compared with the rest
FORMATS = {".txt": "text", ".md": "markdown", ".csv": "csv", ".tex": "latex", ".json": "json"}
TITLES = {
    "tasks": "Final evaluation return, with 95% intervals over seeds",
    "aggregate": "Across tasks, each scaled from its lowest seed (0) to its highest (1)",
    "improvement": "Probability that a seed of one method beats a seed of the other",
}
HEADS = {"iqm": "IQM"}

Scores = dict[str, dict[str, np.ndarray]]  # method -> task -> a score per seed
Report = dict[str, list[dict[str, Any]]]  # the rows of each of TITLES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="run directories")
    parser.add_argument(
        "--out", type=Path, metavar="FILE",
        help=f"write to a file, in the format of its extension: {' '.join(FORMATS)}",
    )  # fmt: skip
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--format", choices=list(FORMATS.values()), help="default: text")
    choice.add_argument("--json", action="store_true", help="print JSON on stdout")


def run(args: argparse.Namespace) -> int:
    out = args.out and args.out.expanduser()
    kind = args.format or (FORMATS.get(out.suffix.lower()) if out else "text")
    if kind is None:
        raise InputError(f"--out {out}: end the name in {', '.join(FORMATS)}, or give --format.")
    entries = read_entries(path.expanduser() for path in args.runs)
    scores = _scores(entries)
    if not scores:
        raise InputError(
            f"{', '.join(map(str, args.runs))}: no member has an evaluation return. "
            "Each has diverged, or has not been evaluated yet."
        )
    report = _compare(entries, scores)
    notes = list(dict.fromkeys(_warnings(entries, scores)))
    for note in notes:
        print(f"Warning: {printable(note)}", file=sys.stderr)
    if out:
        formats.write_file(out, f"{_render(report, notes, kind)}\n".encode())
    if args.json:
        formats.emit(_render(report, notes, "json"))
    else:
        formats.emit(printable(str(out)) if out else _render(report, notes, kind))
    return 0


def _floors(entries: list[Entry]) -> dict[str, float | None]:
    """What a diverged seed scores on each task."""
    return {
        task: records.lowest_score(m for e in entries if e.task == task for m in e.samples)
        for task in dict.fromkeys(entry.task for entry in entries)
    }


def _scores(entries: list[Entry]) -> Scores:
    scores: Scores = {}
    floors = _floors(entries)
    for entry in entries:
        if values := records.scores_of(entry.samples, floors[entry.task]):
            scores.setdefault(entry.method, {})[entry.task] = np.array(values, float)
    return scores


def _compare(entries: list[Entry], scores: Scores) -> Report:
    scaled = _scaled(scores)
    ranked = sorted(scaled, key=lambda m: -statistics.mean_over_tasks(list(scaled[m].values())))
    aggregated = _on_all_tasks(scores)
    rows = [_task_row(e, scores) for e in entries if e.task in scores.get(e.method, {})]
    return {
        "tasks": sorted(rows, key=lambda row: (row["task"], -row["mean"].value)),
        "aggregate": [_aggregate_row(m, scaled[m]) for m in ranked if m in aggregated],
        "improvement": list(_improvement_rows(ranked, scores)),
    }


def _tasks(scores: Scores) -> set[str]:
    return {task for by_task in scores.values() for task in by_task}


def _on_all_tasks(scores: Scores) -> list[str]:
    tasks = len(_tasks(scores))
    return [method for method in scores if len(scores[method]) == tasks > 1]


def _scaled(scores: Scores) -> Scores:
    """Scores on [0, 1] within each task. Where every seed ties, they are all 0.5."""
    scaled: Scores = {method: {} for method in scores}
    for task in sorted(_tasks(scores)):
        present = {method: scores[method][task] for method in scores if task in scores[method]}
        pooled = np.concatenate(list(present.values()))
        low, span = pooled.min(), np.ptp(pooled)
        for method, values in present.items():
            scaled[method][task] = (values - low) / span if span else np.full_like(values, 0.5)
    return scaled


def _task_row(entry: Entry, scores: Scores) -> dict[str, Any]:
    values = scores[entry.method][entry.task]
    return {
        "task": entry.task,
        "method": entry.method,
        "run": str(entry.run),
        "steps": entry.summary["steps"] * (len(entry.indices) // len(entry.samples)),
        "seeds": len(values),
        "diverged": records.count_diverged(entry.samples),
        "mean": statistics.t_estimate(values),
        "iqm": statistics.stratified_bootstrap(statistics.iqm, [values]),
    }


def _aggregate_row(method: str, by_task: dict[str, np.ndarray]) -> dict[str, Any]:
    tasks = list(by_task.values())
    return {
        "method": method,
        "tasks": len(tasks),
        "mean": statistics.stratified_bootstrap(statistics.mean_over_tasks, tasks),
        "iqm": statistics.stratified_bootstrap(statistics.iqm, tasks),
    }


def _improvement_rows(ranked: list[str], scores: Scores) -> Iterator[dict[str, Any]]:
    pairs = itertools.combinations(ranked, 2)
    beaten: set[str] = set()
    for ours, theirs in pairs:
        shared = sorted(scores[ours].keys() & scores[theirs].keys())
        if not shared or (len(ranked) > ALL_PAIRS_UP_TO and theirs in beaten):
            continue
        beaten.add(theirs)
        probability = statistics.probability_of_improvement(
            [scores[ours][task] for task in shared], [scores[theirs][task] for task in shared]
        )
        yield {"method": ours, "versus": theirs, "tasks": len(shared), "probability": probability}


def _warnings(entries: list[Entry], scores: Scores) -> Iterator[str]:
    seeds = [len(values) for by_task in scores.values() for values in by_task.values()]
    if few := [count for count in seeds if count < FEW_SEEDS]:
        yield (
            f"too few seeds to tell methods apart: {len(few)} of {len(seeds)} results have fewer "
            f"than {FEW_SEEDS} (as few as {min(few)}). Train with num_seeds={FEW_SEEDS} or more."
        )
    floors = _floors(entries)
    for entry in entries:
        yield from _entry_warnings(entry, scores, floors[entry.task])
    for run, summary in {entry.run: entry.summary for entry in entries}.items():
        yield from (f"{run} has {line}" for line in counts.describe(summary))
    complete = _on_all_tasks(scores)
    if len(_tasks(scores)) > 1 and (partial := [m for m in scores if m not in complete]):
        yield f"not run on every task, so left out across tasks: {', '.join(partial)}."


def _entry_warnings(entry: Entry, scores: Scores, floor: float | None) -> Iterator[str]:
    name = f"{entry.method} on {entry.task}"
    if entry.task not in scores.get(entry.method, {}):
        yield f"{name} has no evaluation return, and is left out."
        return
    if entry.summary["status"] in ("running", "interrupted"):
        yield f"{entry.run} has not finished: its returns are from its last evaluation."
    if entry.summary.get("pbt"):
        yield f"{entry.run} is a PBT run: it counts as one seed, with the steps of all its members."
    if diverged := records.count_diverged(entry.samples):
        yield (
            f"{name}: {diverged} of {len(entry.samples)} seeds diverged. "
            f"Each counts as the lowest return on that task, {show(floor)}."
        )


def _render(report: Report, notes: list[str], kind: str) -> str:
    if kind == "json":
        return json.dumps({**_plain(report), "warnings": notes}, indent=2, allow_nan=False)
    if kind == "csv":
        return formats.as_csv(_long_rows(report))
    draw = {"text": formats.as_text, "markdown": formats.as_markdown, "latex": formats.as_latex}
    return "\n\n".join(draw[kind](_table(name, rows)) for name, rows in report.items() if rows)


def _table(name: str, rows: list[dict[str, Any]]) -> Table:
    hidden = ["run"] if any(row.get("diverged") for row in rows) else ["run", "diverged"]
    keys = [key for key in rows[0] if key not in hidden]
    head = [HEADS.get(key, key) for key in keys]
    return Table(TITLES[name], head, [[row[key] for key in keys] for row in rows])


def _plain(report: Report) -> Report:
    def plain(row: dict[str, Any]) -> dict[str, Any]:
        return {k: v._asdict() if isinstance(v, Estimate) else v for k, v in row.items()}

    return {name: list(map(plain, rows)) for name, rows in report.items()}


def _long_rows(report: Report) -> Iterator[list[Any]]:
    """All the tables as one, with a row per statistic."""
    keys = ["task", "method", "versus", "steps", "seeds", "diverged"]
    yield ["table", *keys, "statistic", *Estimate._fields]
    for name, rows in report.items():
        for row in rows:
            estimates = [(key, *value) for key, value in row.items() if isinstance(value, Estimate)]
            yield from ([name, *map(row.get, keys), *estimate] for estimate in estimates)
