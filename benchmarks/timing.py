"""How every side of `benchmarks.speed` is timed. It also runs in the peers' own environments."""

import json
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

Part = tuple[float, float]  # steps and seconds
_PARTS = 3
_ENOUGH_S = 2.0


def steady_parts(marks: Sequence[Part]) -> list[Part]:
    """Up to three stretches of a run, from the steps done and the clock at some points of it.

    The first quarter is left out, as it compiles, warms up and fills any replay buffer.
    """
    kept = [mark for mark in marks if 4 * mark[0] >= marks[-1][0]]
    if len(kept) < 2:
        raise ValueError("the run is too short to time: give it a larger budget")
    ends = sorted({round(part * (len(kept) - 1) / _PARTS) for part in range(_PARTS + 1)})
    return [(kept[b][0] - kept[a][0], kept[b][1] - kept[a][1]) for a, b in pairwise(ends)]


def with_compile_time(marks: Sequence[Part], began: float) -> dict[str, Any]:
    """The times of a run that compiles as it goes: what steady training does not explain."""
    parts = steady_parts(marks)
    unexplained = marks[-1][1] - began - marks[-1][0] / rate(parts)
    return {"compile_s": max(unexplained, 0.0), "parts": parts}


def rate(parts: Sequence[Part]) -> float:
    return sum(steps for steps, _ in parts) / sum(seconds for _, seconds in parts)


def time_function(
    train: Callable[[Any], Any], first_seed: int, seeds: int, steps: Callable[[Any], Any]
) -> tuple[Any, dict[str, Any]]:
    """Compile a whole run, as a function of its seed, and call it for two seconds or more.

    Several seeds are mapped, and spread over the devices. Returns what the last call gave, with
    an axis of seeds, and the times. From the former, `steps` counts those that one seed learned in.
    """
    import jax
    import numpy as np

    def alone(numbers: jax.Array) -> Any:
        return jax.tree.map(lambda x: jax.numpy.asarray(x)[None], train(numbers[0]))

    run = alone if seeds == 1 else jax.vmap(train)
    if seeds > 1 and jax.device_count() > 1:
        mesh, spread = jax.sharding.Mesh(jax.devices(), ("seeds",)), jax.P("seeds")
        run = jax.shard_map(run, mesh=mesh, in_specs=spread, out_specs=spread, check_vma=False)
    numbers, began = np.arange(first_seed, first_seed + seeds), time.perf_counter()
    compiled = jax.jit(run).lower(numbers).compile()
    compile_s, parts = time.perf_counter() - began, list[Part]()
    while sum(part[1] for part in parts) < _ENOUGH_S:
        began = time.perf_counter()
        result = jax.block_until_ready(compiled(numbers))
        seconds = time.perf_counter() - began
        parts.append((seeds * int(steps(result)), seconds))
    return result, {"compile_s": compile_s, "parts": parts}


def late_mean(returns: Sequence[tuple[float, float | None]], steps: float) -> float | None:
    """Of the returns in the last quarter of a run, from each one's step and value."""
    late = [value for step, value in returns if 4 * step > 3 * steps and value is not None]
    return statistics.fmean(late) if late else None


def report(times: dict[str, Any], steps: int, score: Any, in_training: Any = None) -> None:
    """A side's last line of output. `steps` are one seed's, and a return may be None."""
    returns = {"return": score, "training_return": in_training}
    known = {name: float(value) for name, value in returns.items() if value is not None}
    print(json.dumps(times | {"steps": int(steps)} | known))
