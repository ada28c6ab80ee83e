"""Methods compared: on each task, across tasks, in pairs and as performance profiles."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from scanrl._store import counts
from scanrl._tools import statistics
from scanrl._tools.methods import runs_of
from scanrl._tools.scores import Result, Scale, Scoring, own_scales, scaled
from scanrl._tools.selection import Selection

FEW_SEEDS = 5
ALL_PAIRS_UP_TO = 6  # methods; beyond it, only the leader is compared with the rest
_THRESHOLDS = 21
_SAME_BUDGET = 1.05  # budgets are rounded down to whole epochs, which differ between methods

Rows = list[dict[str, Any]]


class Comparison:
    """Each table is a list of rows, and is worked out when it is first asked for."""

    def __init__(
        self,
        chosen: Selection,
        results: list[Result],
        scoring: Scoring,
        reference: dict[str, Scale] | None = None,
    ) -> None:
        self.chosen, self.results, self.scoring = chosen, results, scoring
        self.has_reference = reference is not None
        scales = reference or own_scales(results, scoring)
        self.scaled: dict[str, dict[str, np.ndarray]] = defaultdict(dict)  # by method and task
        for entry, values in sorted(results, key=lambda result: result.entry.task):
            self.scaled[entry.method][entry.task] = scaled(values, scales[entry.task])
        self._tasks = {result.entry.task for result in results}
        self._ranked = sorted(
            self.scaled, key=lambda method: -statistics.mean_over_tasks(self.of(method))
        )
        self.complete = [m for m in self._ranked if len(self.scaled[m]) == len(self._tasks)]
        self.aggregated = self.complete if len(self._tasks) > 1 or self.has_reference else []

    def of(self, method: str) -> list[np.ndarray]:
        return list(self.scaled[method].values())

    @functools.cached_property
    def tasks(self) -> Rows:
        rows = map(self._task_row, self.results)
        return sorted(rows, key=lambda row: (row["task"], -self.scoring.sign * row["mean"].value))

    def _task_row(self, result: Result) -> dict[str, Any]:
        entry, values = result
        row = {
            "task": entry.task,
            "method": entry.method,
            "run": str(entry.runs[0].path),
            "runs": [str(run.path) for run in entry.runs],
            "steps": result.steps,
            "seeds": len(values),
            "diverged": result.diverged,
            "unfinished": result.unfinished,
            "mean": statistics.t_estimate(values),
            "iqm": statistics.stratified_bootstrap(statistics.iqm, [values]),
        }
        if self.has_reference:
            row["normalized"] = statistics.t_estimate(self.scaled[entry.method][entry.task])
        return row | {"scores": values.tolist()}

    @functools.cached_property
    def aggregate(self) -> Rows:
        kinds = {
            "mean": statistics.mean_over_tasks,
            "iqm": statistics.iqm,
            "median": statistics.median_over_tasks,
        }
        if self.has_reference:  # without one no score is above 1, and the gap is 1 - mean
            kinds["optimality_gap"] = statistics.optimality_gap
        rows = []
        for method in self.aggregated:
            found = statistics.stratified_bootstraps(list(kinds.values()), self.of(method))
            named = dict(zip(kinds, found, strict=True))
            rows.append({"method": method, "tasks": len(self._tasks), **named})
        return rows

    @functools.cached_property
    def improvement(self) -> Rows:
        rows, beaten = [], set()
        for ours, theirs in itertools.combinations(self._ranked, 2):
            if len(self._ranked) > ALL_PAIRS_UP_TO and theirs in beaten:
                continue
            if shared := sorted(self.scaled[ours].keys() & self.scaled[theirs].keys()):
                beaten.add(theirs)
                pair = ([self.scaled[method][task] for task in shared] for method in (ours, theirs))
                chance = statistics.probability_of_improvement(*pair)
                rows.append(
                    {"method": ours, "versus": theirs, "tasks": len(shared), "probability": chance}
                )
        return rows

    @functools.cached_property
    def span(self) -> tuple[float, float]:
        """From 0 to 1, or further if a scaled score is."""
        every = np.concatenate([[0, 1], *(x for method in self.complete for x in self.of(method))])
        return float(every.min()), float(every.max())

    @functools.cached_property
    def profile(self) -> Rows:
        thresholds = np.linspace(*self.span, _THRESHOLDS).round(12)
        return [
            {"method": method, "threshold": threshold, "fraction": fraction}
            for method in self.aggregated
            for threshold, fraction in zip(
                thresholds.tolist(),
                statistics.performance_profile(self.of(method), thresholds),
                strict=True,
            )
        ]

    def seed_warnings(self) -> Iterator[str]:
        seeds = [len(result.values) for result in self.results]
        if few := [count for count in seeds if count < FEW_SEEDS]:
            yield (
                f"too few seeds to tell methods apart: {len(few)} of {len(seeds)} results have "
                f"fewer than {FEW_SEEDS} (as few as {min(few)}). "
                f"Train with num_seeds={FEW_SEEDS} or more."
            )

    def other_warnings(self) -> Iterator[str]:
        for run in runs_of(result.entry for result in self.results):
            yield from (f"{run.path} has {line}" for line in counts.describe(run.summary))
        if partial := [method for method in self.scaled if method not in self.complete]:
            yield f"not run on every task, so left out across tasks: {', '.join(partial)}."
        for task, (fewest, most) in self.unequal_budgets.items():
            yield f"the methods on {task} have unequal budgets, of {fewest:,} to {most:,} steps."

    @functools.cached_property
    def unequal_budgets(self) -> dict[str, tuple[int, int]]:
        """The fewest and the most steps, on each task where finished methods differ in them."""
        steps = defaultdict(list)
        for result in self.results:
            if not result.unfinished and result.diverged < len(result.values):
                steps[result.entry.task].append(result.steps)
        return {t: (min(x), max(x)) for t, x in steps.items() if max(x) > _SAME_BUDGET * min(x)}
