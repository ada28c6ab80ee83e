"""A caller's function that is shown each logging point's rows, and may end the run."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from scanrl._store.columns import numbers

Callback = Callable[[list[dict[str, Any]]], object]
GO_ON, STOP, FAILED = range(3)  # of several processes' verdicts, the highest holds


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
