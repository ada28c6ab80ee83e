"""Faults of an environment that show only as it runs: their totals in a summary, in words."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class _Fault(NamedTuple):
    happened: str
    matters: str


# Each is a metric in training. With `eval_` before it, it is the count in evaluation.
FAULTS = {
    "nan_episodes": _Fault(
        "episodes cut by a reward or observation that was not finite",
        "An episode that goes NaN is cut short, so an agent can learn to cause it, and its "
        "return is flattered. Mend the environment; debug=true stops at the first in training.",
    ),
    "stray_indices": _Fault(
        "index observations outside their declared range",
        "The agent sees an out-of-range index as all zeros, so it cannot tell one from another. "
        "Declare a Discrete that holds every index.",
    ),
}
NAMES = tuple(prefix + name for name in FAULTS for prefix in ("", "eval_"))
SAME_EPISODES = (
    "every episode of {} was the same, as neither the task nor the policy drew anything at "
    "random. The return is that of one episode, and says nothing of any other."
)


def describe(totals: Mapping[str, Any], why: bool = True) -> Iterator[str]:
    """A line for each fault that has happened. Runs that predate the counts have none."""
    for name, fault in FAULTS.items():
        counts = {"training": totals.get(name), "evaluation": totals.get(f"eval_{name}")}
        parts = [f"{n:,} in {when}" for when, n in counts.items() if isinstance(n, int) and n]
        if parts:
            line = f"{fault.happened} ({name}): {' and '.join(parts)}."
            yield f"{line} {fault.matters}" if why else line
