"""Metrics as curves of bounded length, in which every point stands for every seed."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from scanrl._store.records import Row

MAX_POINTS = 512
_ROWS_AT_ONCE = 2048


class Curve:
    """One metric of each member. Whenever it fills, neighbouring points are averaged in pairs."""

    def __init__(self, members: int) -> None:
        self._sums = np.zeros((MAX_POINTS, members))
        self._counts = np.zeros((MAX_POINTS, members))
        self._x_sums, self._x_counts = np.zeros((2, MAX_POINTS))
        self._step, self._point, self._stride = -1.0, -1, 1

    def add(self, step: np.ndarray, x: np.ndarray, member: np.ndarray, value: np.ndarray) -> None:
        """Each is [rows], in the order of the file. A new step begins a new point."""
        point = self._point + np.cumsum(np.diff(step, prepend=self._step) != 0)
        self._step, self._point = step[-1], point[-1]
        while self._point >= MAX_POINTS * self._stride:
            self._halve()
        slot = point // self._stride
        np.add.at(self._sums, (slot, member), value)
        np.add.at(self._counts, (slot, member), 1)
        np.add.at(self._x_sums, slot, x)
        np.add.at(self._x_counts, slot, 1)

    def _halve(self) -> None:
        for array in (self._sums, self._counts, self._x_sums, self._x_counts):
            array[: MAX_POINTS // 2] = array[0::2] + array[1::2]
            array[MAX_POINTS // 2 :] = 0
        self._stride *= 2

    def points(self, members: list[int] | slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """x (points,) and values (points, members), with NaN where a member has none."""
        counts = self._counts[:, members]
        used = counts.any(axis=1)
        x = self._x_sums[used] / self._x_counts[used]
        with np.errstate(invalid="ignore"):
            return x, self._sums[:, members][used] / counts[used]


class Logged(NamedTuple):
    """What was read of one run."""

    curves: dict[str, Curve]  # of each wanted metric that has a value
    names: list[str]  # of all metrics
    x_at: dict[float, float]  # each logging point's x, by its step


def read_curves(rows: Iterable[Row], members: int, wanted: Callable[[str], bool], x: str) -> Logged:
    curves: dict[str, Curve] = defaultdict(lambda: Curve(members))
    names: Row = {}
    x_at: dict[float, float] = {}
    rows = iter(rows)
    while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        for row in some:
            names.update(row)
        step, xs, member = (np.array([row[key] for row in some]) for key in ("step", x, "member"))
        steps, first = np.unique(step, return_index=True)
        x_at.update(zip(steps.tolist(), xs[first].tolist(), strict=True))
        for name in filter(wanted, names):
            cells = (row.get(name) for row in some)
            values = np.array([c if isinstance(c, (int, float)) else None for c in cells], float)
            if (has := np.isfinite(values)).any():
                curves[name].add(step[has], xs[has], member[has], values[has])
    return Logged(dict(curves), [name for name in names if name != "member"], x_at)


class Block(NamedTuple):
    """Some seeds of one run, as they were logged."""

    x: np.ndarray  # (points,)
    values: np.ndarray  # (points, seeds), with NaN in the gaps
    lost: np.ndarray  # (seeds,): the x at which each diverged, or infinity
    end: float  # beyond this x, nothing is known of those that did not


def on_one_grid(blocks: Sequence[Block]) -> tuple[np.ndarray, np.ndarray]:
    """x (points,) and values (points, seeds), where NaN marks only a seed that has diverged.

    The grid begins when the last seed has its first value, and ends where the shortest one does.
    A seed's gaps are bridged by straight lines, and its last value holds.
    """
    if len(blocks) == 1:
        x, values, lost, _ = blocks[0]
        if len(x) and np.isinf(lost).all() and not np.isnan(values).any():
            return x, values
    seeds = []
    for x, values, losses, _ in blocks:
        for column, lost in zip(values.T, losses, strict=True):
            has = ~np.isnan(column) & (x < lost)
            seeds.append((x[has], column[has], lost))
    start = max(x[0] if len(x) else lost for x, _, lost in seeds)
    ends = [block.end for block in blocks if np.isinf(block.lost).any()]
    every_loss = [] if ends else [block.lost for block in blocks]  # so that the fall is seen
    grid = np.unique(np.concatenate([block.x for block in blocks] + every_loss))
    grid = grid[(start <= grid) & (grid <= min(ends, default=np.inf))]
    if len(grid) > MAX_POINTS:
        grid = grid[np.linspace(0, len(grid) - 1, MAX_POINTS).round().astype(int)]
    values = np.full((len(grid), len(seeds)), np.nan)
    for column, (x, y, lost) in zip(values.T, seeds, strict=True):
        if len(x):
            column[grid < lost] = np.interp(grid[grid < lost], x, y)
    return grid, values


def smoothed(values: np.ndarray, window: int) -> np.ndarray:
    """Each seed's centred moving average. The window narrows at both ends, so that nothing lags."""
    if window < 2:
        return values
    index = np.arange(len(values))
    reach = np.minimum(np.minimum(index, index[::-1]), min(window // 2, len(values)))
    sums = np.concatenate([np.zeros_like(values[:1]), values.cumsum(axis=0)])
    return (sums[index + reach + 1] - sums[index - reach]) / (2 * reach + 1)[:, None]
