"""What an exported file says of itself, for whoever runs it without scanrl."""

from typing import Any

import jax

from scanrl._core.options.settings import Steps
from scanrl._runner.policy.policy import Greedy, SavedRun


def description(saved: SavedRun, greedy: Greedy) -> dict[str, Any]:
    """All but the file's inputs and outputs. In a mix, delays and repeats cover every task."""
    envs, spaces = saved.experiment.settings.env, greedy.spaces
    delays = [
        steps
        for delay in (env.action_delay for env in envs)
        for steps in ((delay.low, delay.high) if isinstance(delay, Steps) else (delay,))
    ]
    has_bounds = not (spaces.discrete or spaces.role_spaces)
    return {
        "algorithm": saved.summary["algorithm"],
        "task": saved.summary["task"],
        "history": spaces.history or None,
        "action_bounds": {"low": spaces.low, "high": spaces.high} if has_bounds else None,
        "action_delay": {"low": min(delays), "high": max(delays)},
        "action_repeat": max(env.action_repeat for env in envs),
        **saved.summary.get("simulator", {}),
    }


def arrays_in_words(arrays: dict[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
    """Each shape leads with "batch"."""
    return {
        name: {"shape": ["batch", *x.shape[1:]], "dtype": x.dtype.name}
        for name, x in arrays.items()
    }
