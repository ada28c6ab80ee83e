"""Runs' logged rows, as one list for pandas."""

import os
from pathlib import Path
from typing import Any

from scanrl._core.errors import InputError
from scanrl._core.log import log
from scanrl._store import records


def load_metrics(*runs: str | Path, pool: bool = False) -> list[dict[str, Any]]:
    """The rows of each run's `metrics.jsonl`, with `run`, `method`, `task` and `seed` added.

    Args:
        runs: Run directories, or studies' folders. Methods are named as in `scanrl report`.
        pool: Give runs that differ only in their seeds one method, and each seed once.
    """
    from scanrl._tools.methods import Seed, read_entries, runs_of

    if not runs or not all(isinstance(run, str | os.PathLike) for run in runs):
        raise InputError(
            'load_metrics takes one folder or more, as in load_metrics("runs/a", "runs/b") or '
            "load_metrics(*folders)."
        )
    entries = read_entries((Path(run).expanduser() for run in runs), pool, log.warning)
    entry_of = {seed: entry for entry in entries for seed in entry.seeds}
    rows = []
    for run in runs_of(entries):
        added = [
            (entry := entry_of.get(Seed(run, index // run.sample_size)))
            and {"run": str(run.path), "method": entry.method, "task": entry.task}
            | {"seed": member["seed"]}
            for index, member in enumerate(run.summary["members"])
        ]
        for row in records.iter_metrics(run.path, run.summary):
            if ours := added[row["member"]]:
                for name in ours.keys() & row.keys():  # an algorithm's own metric of that name
                    row[f"algorithm/{name}"] = row.pop(name)
                rows.append(ours | row)
    return rows
