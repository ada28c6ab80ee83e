"""The table for a paper: tasks by methods, with the best on each task marked."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from scanrl._tools import statistics
from scanrl._tools.comparison import Comparison
from scanrl._tools.formats import Cell, Score, Table, show
from scanrl._tools.scores import SCORES, Result
from scanrl._tools.statistics import Estimate

AGGREGATES = {"iqm": "IQM", "mean": "Mean", "optimality_gap": "Optimality gap"}
NOTES = {
    "†": "† A diverged seed counts as the worst on its task.",
    "‡": "‡ Not every seed has finished.",
    "§": "§ Methods had unequal budgets.",
}
_WIDEST = 84  # letters; about a page


class _Cell(NamedTuple):
    estimate: Estimate
    marks: str
    may_win: bool
    seeds: int | None = None


def score_table(comparison: Comparison, stat: str, best: str) -> Table:
    """`best` says how the format marks it."""
    chosen, scoring = comparison.chosen, comparison.scoring
    found = {(r.entry.method, r.entry.task): r for r in comparison.results}
    counts = [len(result.values) for result in comparison.results]
    methods, most = chosen.methods, max(counts)
    rows: list[list[Cell]] = []
    for task in chosen.tasks:
        results = (found.get((method, task)) for method in methods)
        cells = [result and _cell(result, stat, most) for result in results]
        name = task + " §" * (task in comparison.unequal_budgets)
        rows.append([name, *_scores(cells, scoring.sign, plus_minus=stat == "mean")])
    totals = _totals(comparison, found)
    head, rows = ["Task", *methods], rows + totals

    seeds = f"{most} seeds" if min(counts) == most else f"{min(counts)} to {most} seeds"
    how = "mean ± 95% t interval" if stat == "mean" else "IQM [95% bootstrap interval]"
    title = f"{described(comparison)}: {f'{how} over {seeds}' if most > 1 else 'one seed'}."
    if len(methods) > 1:
        title += f" The {'lowest' if scoring.lower_is_better else 'highest'} is {best}."
    if totals:
        title += f" Scores are normalised {scale_of(comparison)}, with stratified 95% intervals."
    used = {mark for row in rows for x in row if isinstance(x, Score) for mark in x.marks}
    used |= {"§"} if comparison.unequal_budgets else set()
    notes = [note for mark, note in NOTES.items() if mark in used]
    if len(methods) > 1 and not all(_may_win([result]) for result in comparison.results):
        notes.insert(1, "With half its seeds diverged, a method is never the best.")
    kept = rows[: len(chosen.tasks) + 1]  # turned, there is room for one column of totals
    first, *turned = map(list, zip(["Method", *methods], *kept, strict=True))
    if _width([head, *rows]) > max(_WIDEST, _width([first, *turned])):
        return Table(title, first, turned, 0, notes)
    return Table(title, head, rows, len(totals), notes)


def described(comparison: Comparison) -> str:
    scoring = comparison.scoring
    return f"{comparison.chosen.title(scoring.metric)}, {SCORES[scoring.score]}"


def scale_of(comparison: Comparison) -> str:
    if comparison.has_reference:
        return "by the reference scores"
    return "from each task's worst seed (0) to its best (1)"


def _cell(result: Result, stat: str, most: int) -> _Cell:
    values = result.values
    if stat == "mean":
        estimate = statistics.t_estimate(values)
    else:
        estimate = statistics.stratified_bootstrap(statistics.iqm, [values])
    fewer = len(values) if len(values) < most else None
    return _Cell(estimate, _marks([result]), _may_win([result]), fewer)


def _marks(results: Sequence[Result]) -> str:
    return "†" * any(r.diverged for r in results) + "‡" * any(r.unfinished for r in results)


def _may_win(results: Sequence[Result]) -> bool:
    """The worst score on a task may be a good one, so it cannot stand for half the seeds."""
    return all(2 * result.diverged < len(result.values) for result in results)


def _totals(comparison: Comparison, found: dict[tuple[str, str], Result]) -> list[list[Cell]]:
    aggregate = {row["method"]: row for row in comparison.aggregate}
    if len(aggregate) < (1 if comparison.has_reference else 2):
        return []  # alone, a method would be scaled by its own seeds
    own = {m: [found[m, task] for task in comparison.scaled[m]] for m in aggregate}
    rows: list[list[Cell]] = []
    for key, name in AGGREGATES.items():
        if key in comparison.aggregate[0]:
            cells = [
                _Cell(aggregate[m][key], _marks(own[m]), _may_win(own[m])) if m in own else None
                for m in comparison.chosen.methods
            ]
            is_gap = key == "optimality_gap"
            scores = _scores(cells, -1 if is_gap else 1, plus_minus=False, places=2)
            rows.append([name if is_gap else f"{name}, normalised", *scores])
    return rows


def _scores(
    cells: Sequence[_Cell | None], sign: int, plus_minus: bool, places: int | None = None
) -> list[Cell]:
    """One task's cells, all to the same digit. Those that then read the same as the best tie."""
    present = [cell for cell in cells if cell]
    if not present:
        return [None] * len(cells)
    text = _rounding([cell.estimate for cell in present], places)
    rivals = [cell.estimate.value for cell in present if cell.may_win and len(present) > 1]
    best = text(max(rivals, key=lambda value: sign * value)) if rivals else None

    def score(cell: _Cell) -> Score:
        value, low, high = cell.estimate
        if low is None or high is None:
            spread = ""
        else:
            spread = f"± {text((high - low) / 2)}" if plus_minus else f"[{text(low)}, {text(high)}]"
        is_best = cell.may_win and text(value) == best
        return Score(text(value), spread, is_best, cell.marks, cell.seeds)

    return [cell and score(cell) for cell in cells]


def _rounding(estimates: list[Estimate], places: int | None) -> Callable[[float], str]:
    """Three digits of the largest value, and up to two more if its interval would then be 0."""
    size = max(abs(estimate.value) for estimate in estimates) or 1
    if places is None:
        if not 1e-4 <= size < 1e7:
            return "{:z.2e}".format
        places = 2 - math.floor(math.log10(size))
        if widest := max((high or 0) - (low or 0) for _, low, high in estimates) / 2:
            places = min(max(places, -math.floor(math.log10(widest))), places + 2)
    return f"{{:z.{max(places, 0)}f}}".format


def _width(rows: Sequence[Sequence[Cell]]) -> int:
    return sum(2 + max(len(show(cell)) for cell in column) for column in zip(*rows, strict=True))
