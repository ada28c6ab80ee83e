"""Looking for garbage less often.

Importing and tracing make millions of objects that live on. Searching among them at Python's usual
pace takes a fifth of a short run.
"""

import contextlib
import gc
from collections.abc import Iterator

_THRESHOLDS = 100_000, 100  # new objects between searches; searches between those of older objects


@contextlib.contextmanager
def seldom_collected() -> Iterator[None]:
    before = gc.get_threshold()
    if before[0]:  # or else the user has turned the search off
        gc.set_threshold(*map(max, before, _THRESHOLDS))
    try:
        yield
    finally:
        gc.set_threshold(*before)
