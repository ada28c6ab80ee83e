"""The clock of a peer's race to a score. It runs in the peer's own environment."""

import json
import math
import time
from collections.abc import Callable
from typing import Any

import jax.monitoring

CHECKS = 40  # evaluations in a budget
EPISODES = 32  # of each


class Stopwatch:
    """Counts the time since `start`, less evaluation and whatever JAX spends compiling."""

    def __init__(self, score: float, limit_s: float) -> None:
        self._score, self._limit_s = score, limit_s
        self._compiling: list[tuple[float, float]] = []
        self._seconds, self._best = 0.0, -math.inf
        self._steps, self._since = 0, time.time()
        jax.monitoring.register_event_time_span_listener(self._note)

    def _note(self, event: str, start_time: float, end_time: float, **_: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            self._compiling.append((start_time, end_time))

    def start(self) -> None:
        self._compiling.clear()
        self._since = time.time()  # JAX's spans are on this clock

    def goes_on(self, steps: int, evaluate: Callable[[], Any]) -> bool:
        """Call it once training has finished its work so far. `evaluate` gives a mean return."""
        now, counted_to = time.time(), self._since
        for began, ended in sorted([*self._compiling, (now, now)]):  # they can nest
            self._seconds += max(began - counted_to, 0)
            counted_to = max(counted_to, ended)
        self._steps, self._best = steps, max(self._best, float(evaluate()))
        self.start()
        return self._best < self._score and self._seconds < self._limit_s

    def report(self) -> None:
        found = {"seconds": self._seconds, "steps": self._steps, "best": self._best}
        print(json.dumps(found | {"reached": self._best >= self._score}))
