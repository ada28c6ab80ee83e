"""Reporting progress: to the terminal, and to a caller's callback."""

import datetime
import math
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from scanrl._store.files import finite_mean, numbers

_LINE_EVERY_S = 2.0
Callback = Callable[[list[dict[str, Any]]], object]
GO_ON, STOP, FAILED = range(3)  # of several processes' verdicts, the highest holds


class Progress:
    def __init__(self, total_steps: int, members: int, shown: bool, unit: str) -> None:
        self._unit = unit
        self._total, self._members, self._shown = total_steps, members, shown
        self._returns: dict[str, float] = {}
        self._last_line = -_LINE_EVERY_S
        self._bar: Any = None
        if shown and sys.stderr.isatty():
            from rich import console, progress

            self._bar = progress.Progress(
                progress.BarColumn(bar_width=None),
                progress.TextColumn("{task.description}", markup=False),
                console=console.Console(stderr=True),
                refresh_per_second=4,
                redirect_stdout=False,
            )
            self._task = self._bar.add_task("", total=total_steps)
            self._bar.start()

    def note(self, columns: dict[str, np.ndarray]) -> None:
        """Remember the latest returns, as means over members."""
        for key, word in (("episode_return", "return"), ("eval_return", "eval")):
            if key in columns and math.isfinite(mean := finite_mean(columns[key])):
                self._returns[word] = mean

    def show(self, steps: int, seconds: float) -> None:
        rate = steps / max(seconds, 1e-9)
        left = datetime.timedelta(seconds=round((self._total - steps) / max(rate, 1e-3)))
        returns = "".join(f"  {word} {value:.1f}" for word, value in self._returns.items())
        speed = f"{rate * self._members:,.0f} {self._unit}/s"
        text = f"{steps / self._total:4.0%}{returns}  {speed}  {left} left"
        if self._bar:
            self._bar.update(self._task, completed=steps, description=text)
        elif self._shown and (
            steps == self._total or time.monotonic() - self._last_line >= _LINE_EVERY_S
        ):
            self._last_line = time.monotonic()
            place = f"{self._unit[:-1]} {steps:,}/{self._total:,}"
            print(place, text, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()


class Watcher:
    """What the callback raises is kept, so that the run can be saved first."""

    def __init__(self, callback: Callback | None) -> None:
        self._callback = callback
        self.is_watching = callback is not None
        self.verdict = GO_ON
        self.error: BaseException | None = None

    def show(self, columns: Mapping[str, np.ndarray]) -> None:
        if self._callback is None or self.verdict != GO_ON:
            return
        cells = zip(*map(numbers, columns.values()), strict=True)
        try:
            answer = self._callback([dict(zip(columns, row, strict=True)) for row in cells])
        except BaseException as error:
            self.verdict, self.error = FAILED, error
        else:
            self.verdict = STOP if _is_false(answer) else GO_ON


def _is_false(answer: object) -> bool:
    """A comparison with a number of numpy's or JAX's gives their own False."""
    if isinstance(answer, np.generic | np.ndarray | jax.Array):
        return answer.shape == () and answer.item() is False
    return answer is False
