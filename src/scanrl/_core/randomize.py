"""`env.randomize`: a task whose parameters are drawn for each episode, and kept in its state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from scanrl._core.door import Admitted
from scanrl._core.errors import InputError, describe, suggest
from scanrl._core.settings import Range
from scanrl._core.task import Outcome, Snapshot, Task
from scanrl._core.tracing import Once


class Drawn(NamedTuple):
    """Checkpoints store these fields by name."""

    state: Any
    parameters: dict[str, jax.Array]


def randomized(task: Task, plain: Admitted, ranges: Mapping[str, Range]) -> Admitted:
    present = task.parameters()
    bounds = {name: _bounds(name, ranges[name], present) for name in sorted(ranges)}
    like = {name: jax.ShapeDtypeStruct(low.shape, low.dtype) for name, (low, _) in bounds.items()}
    reset_with = Once(lambda drawn, key: plain.door.reset_of(task.with_parameters(drawn), key))
    step_with = Once(lambda drawn, *args: plain.door.step_of(task.with_parameters(drawn), *args))
    _check_use(plain, reset_with, step_with, like)

    def reset(key: jax.Array) -> Snapshot:
        key, *keys = jax.random.split(key, 1 + len(bounds))
        drawn = {
            name: jax.random.uniform(key, low.shape, low.dtype, low, high)
            for key, (name, (low, high)) in zip(keys, bounds.items(), strict=True)
        }
        moment = reset_with(drawn, key)
        return moment._replace(state=Drawn(moment.state, drawn))

    def step(now: Drawn, action: jax.Array, key: jax.Array) -> Outcome:
        outcome = step_with(now.parameters, now.state, action, key)
        state = Drawn(outcome.moment.state, now.parameters)
        return outcome._replace(moment=outcome.moment._replace(state=state))

    return plain._replace(reset=reset, step=step, state=Drawn(plain.state, like))  # type: ignore[arg-type]


def _bounds(name: str, given: Range, present: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value, in the parameter's shape."""
    floats = [each for each, value in present.items() if _is_float(value)]
    if name not in present:
        raise InputError(
            f"randomize.{name}: it has no such parameter that can be drawn. {suggest(name, floats)}"
        )
    if name not in floats:
        raise InputError(
            f"randomize.{name}: it is {present[name]!r:.60}, and only floats can be drawn. "
            "For a few fixed values, give env an entry for each."
        )
    own = np.asarray(present[name])
    low, high = (np.asarray(x, np.float32) for x in (given.low, given.high))
    fits = [()] * (own.size == 1) + [own.shape, own.shape[-1:]]
    if low.shape not in fits or high.shape not in fits:
        row = np.round(own[(0,) * (own.ndim - 1)].astype(float), 4).tolist()
        raise InputError(
            f"randomize.{name}: it has shape {own.shape}. Give low and high like {row}."
        )
    return np.broadcast_to(low, own.shape), np.broadcast_to(high, own.shape)


def _is_float(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return bool(value) and all(isinstance(x, float) for x in value)
    return isinstance(value, float) or jnp.issubdtype(getattr(value, "dtype", bool), jnp.floating)


def _check_use(plain: Admitted, reset: Once, step: Once, like: dict[str, Any]) -> None:
    """Refuse a parameter that cannot be traced, or whose drawn values would be ignored."""

    def both(drawn: Any, state: Any, action: jax.Array, key: jax.Array) -> Any:
        return reset(drawn, key), step(drawn, state, action, key)

    key = jax.eval_shape(jax.random.key, 0)
    try:
        program = jax.make_jaxpr(both)(like, plain.state, plain.door.action, key).jaxpr
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"randomize: it needs {' or '.join(like)} as a fixed Python number. {describe(error)}\n"
            "Use it only through jax.numpy, or give env an entry for each of a few values."
        ) from error
    for name, is_used in zip(like, dce_jaxpr(program, True)[1], strict=False):
        if not is_used:
            raise InputError(
                f"randomize.{name}: neither reset nor step reads it, so drawing it would change "
                "nothing. Draw a parameter that they read."
            )
