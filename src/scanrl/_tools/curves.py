"""Metrics as curves of bounded length, however many rows a run has."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from scanrl._store.records import Row

MAX_POINTS = 512


class Curve:
    """One metric of each member. Whenever it fills, neighbouring points are averaged in pairs."""

    def __init__(self, members: int) -> None:
        self._sums = np.zeros((MAX_POINTS, members))
        self._counts = np.zeros((MAX_POINTS, members))
        self._x_sums = np.zeros(MAX_POINTS)
        self._step, self._point, self._stride = -1, -1, 1

    def add(self, step: int, x: float, member: int, value: float) -> None:
        if step != self._step:
            self._step, self._point = step, self._point + 1
        if self._point == MAX_POINTS * self._stride:
            self._halve()
        slot = self._point // self._stride
        self._sums[slot, member] += value
        self._counts[slot, member] += 1
        self._x_sums[slot] += x

    def _halve(self) -> None:
        for array in (self._sums, self._counts, self._x_sums):
            array[: MAX_POINTS // 2] = array[0::2] + array[1::2]
            array[MAX_POINTS // 2 :] = 0
        self._stride *= 2

    def points(self, members: list[int] | slice = slice(None)) -> tuple[np.ndarray, np.ndarray]:
        """x (points,) and values (points, members), with NaN where a member has none."""
        counts = self._counts[:, members]
        used = counts.any(axis=1)
        x = self._x_sums[used] / self._counts[used].sum(axis=1)
        with np.errstate(invalid="ignore"):
            return x, self._sums[:, members][used] / counts[used]


def read_curves(
    rows: Iterable[Row], members: int, wanted: Callable[[str], bool], x: str
) -> tuple[dict[str, Curve], list[str]]:
    """The curve of each wanted metric that has a value, and the names of all metrics."""
    curves: dict[str, Curve] = defaultdict(lambda: Curve(members))
    is_wanted: dict[str, bool] = {}
    for row in rows:
        for name, value in row.items():
            if name not in is_wanted:
                is_wanted[name] = wanted(name)
            if is_wanted[name] and isinstance(value, int | float) and math.isfinite(value):
                curves[name].add(row["step"], row[x], row["member"], value)
    return dict(curves), [name for name in is_wanted if name != "member"]
