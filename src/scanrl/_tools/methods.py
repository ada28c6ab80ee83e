"""Runs as the things that plots and reports compare: one named method on one task."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from scanrl._store import records
from scanrl._store.records import Row, Summary


class Entry(NamedTuple):
    """The seeds of one setting of one run."""

    method: str
    run: Path
    summary: Summary
    indices: list[int]

    @property
    def task(self) -> str:
        return self.summary["task"]

    @property
    def samples(self) -> list[Row]:
        """Independent members. Those of a PBT run are not: it has one, its winner."""
        members = [self.summary["members"][index] for index in self.indices]
        if not self.summary.get("pbt"):
            return members
        best, fresh = records.winner_of(self.summary), self.summary.get("best_eval_return")
        if best is None:
            return [members[0] | {"status": self.summary["status"]}]
        return [members[best] if fresh is None else members[best] | {"eval_return": fresh}]


def read_entries(runs: Iterable[Path]) -> list[Entry]:
    """Every setting of every run, each run's best first.

    A method is named by its algorithm and swept values. Runs that would then be confused on a
    task are named by their folders, with as many parent folders as tell them apart.
    """
    summaries = {run: records.read_summary(run) for run in runs}
    distinct = {run.resolve(): run for run in summaries}.values()
    depth = dict.fromkeys(distinct, 0)
    for _ in range(1 + max(len(run.resolve().parts) for run in distinct)):
        entries = [entry for run in depth for entry in _entries(run, summaries[run], depth[run])]
        uses = Counter((entry.method, entry.task) for entry in entries)
        confused = {entry.run for entry in entries if uses[entry.method, entry.task] > 1}
        if not confused:
            break
        depth.update({run: depth[run] + 1 for run in confused})
    return entries


def _entries(run: Path, summary: Summary, depth: int) -> list[Entry]:
    name = summary["algorithm"] + (" PBT" if summary.get("pbt") else "")
    if depth:
        name = Path(*run.resolve().parts[-depth:]).as_posix()
    swept = records.swept_names(summary)
    settings = records.ranked_settings(summary)
    hypers = [summary["members"][setting[0]]["hyper"] for setting in settings]
    for spec in ("g", ""):  # six digits, unless it takes more to tell two settings apart
        labels = [name + "".join(f" {key}={h[key]:{spec}}" for key in swept) for h in hypers]
        if len(set(labels)) == len(labels):
            break
    return [Entry(label, run, summary, each) for label, each in zip(labels, settings, strict=True)]
