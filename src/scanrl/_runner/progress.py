"""Reporting progress to the terminal."""

import datetime
import math
import sys
import time
from typing import Any

import numpy as np

from scanrl._runner.store.files import finite_mean

_LINE_EVERY_S = 2.0
_FIGURES = {"episode_return": "return {:.1f}", "eval_return": "eval {:.1f}"}
# There an episode's return adds up the rewards of both players' moves, and says nothing of skill.
_OF_SELF_PLAY = {"episode_length": "moves/game {:.1f}", "eval_return": "eval {:.2f}"}


class Progress:
    def __init__(
        self,
        total_steps: int,
        members: int,
        shown: bool,
        unit: str,
        is_self_play: bool = False,
        roles: tuple[str, ...] = (),
    ) -> None:
        self._unit, self._figures = unit, _OF_SELF_PLAY if is_self_play else _FIGURES
        self._roles = roles
        self._total, self._members, self._shown = total_steps, members, shown
        self._latest: dict[str, str] = {}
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
        """Remember the latest figures, as means over members."""
        for role in self._roles:  # in place of their mean, which is no score for opposed sides
            key = f"episode_return/{role}"
            if key in columns and math.isfinite(mean := finite_mean(columns[key])):
                self._latest[role] = f"{role} {mean:.1f}"
        for key, form in () if self._roles else self._figures.items():
            if key in columns and math.isfinite(mean := finite_mean(columns[key])):
                self._latest[key] = form.format(mean)

    def show(self, steps: int, seconds: float) -> None:
        rate = steps / max(seconds, 1e-9)
        left = datetime.timedelta(seconds=round((self._total - steps) / max(rate, 1e-3)))
        figures = "".join(f"  {text}" for text in self._latest.values())
        speed = f"{rate * self._members:,.0f} {self._unit}/s"
        text = f"{steps / self._total:4.0%}{figures}  {speed}  {left} left"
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
