"""Metrics as curves of bounded length, however many rows a run has."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable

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


def read_curves(
    rows: Iterable[Row], members: int, wanted: Callable[[str], bool], x: str
) -> tuple[dict[str, Curve], list[str]]:
    """The curve of each wanted metric that has a value, and the names of all metrics."""
    curves: dict[str, Curve] = defaultdict(lambda: Curve(members))
    names: Row = {}
    rows = iter(rows)
    while some := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        for row in some:
            names.update(row)
        step, xs, member = (np.array([row[key] for row in some]) for key in ("step", x, "member"))
        for name in filter(wanted, names):
            cells = (row.get(name) for row in some)
            values = np.array([c if isinstance(c, (int, float)) else None for c in cells], float)
            if (has := np.isfinite(values)).any():
                curves[name].add(step[has], xs[has], member[has], values[has])
    return dict(curves), [name for name in names if name != "member"]
