"""`env.randomize` and `env.action_repeat`, as wrappers around a validated task."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._env.adapter import Adapter, Outcome, TimeStep
from scanrl._env.info import STEPS, Rules, joined
from scanrl._env.spaces import Spaces
from scanrl._env.validation import Validated, cast
from scanrl._errors import InputError, describe, suggest
from scanrl._jax_internals import inputs_read
from scanrl._options.settings import Range
from scanrl._speed.tracing import Once
from scanrl._trees import is_finite


class Drawn(NamedTuple):
    """Checkpoints store these fields by name."""

    state: Any
    parameters: dict[str, jax.Array]


def randomized(task: Adapter, plain: Validated, ranges: Mapping[str, Range]) -> Validated:
    present = task.parameters()
    bounds = {name: _bounds(name, ranges[name], present) for name in sorted(ranges)}
    like = {name: jax.ShapeDtypeStruct(low.shape, low.dtype) for name, (low, _) in bounds.items()}
    like |= jax.eval_shape(task.derived, like)
    reset_with = Once(lambda drawn, key: plain.validator.reset_of(task.with_parameters(drawn), key))
    step_with = Once(
        lambda drawn, *args: plain.validator.step_of(task.with_parameters(drawn), *args)
    )
    _check_use(plain, reset_with, step_with, like, bounds)

    def reset(key: jax.Array) -> TimeStep:
        key, *keys = jax.random.split(key, 1 + len(bounds))
        drawn = {
            name: jax.random.uniform(key, low.shape, low.dtype, low, high)
            for key, (name, (low, high)) in zip(keys, bounds.items(), strict=True)
        }
        drawn |= task.derived(drawn)
        timestep = reset_with(drawn, key)
        return timestep._replace(state=Drawn(timestep.state, drawn))

    def step(now: Drawn, action: jax.Array, key: jax.Array) -> Outcome:
        outcome = step_with(now.parameters, now.state, action, key)
        state = Drawn(outcome.timestep.state, now.parameters)
        return outcome._replace(timestep=outcome.timestep._replace(state=state))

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
    fits = [own.shape, own.shape[-1:], *([()] if own.size == 1 else [])]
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


def _check_use(
    plain: Validated, reset: Once, step: Once, like: dict[str, Any], names: Collection[str]
) -> None:
    """Refuse a parameter that cannot be traced, or whose drawn values would be ignored."""

    def both(drawn: Any, state: Any, action: jax.Array, key: jax.Array) -> Any:
        return reset(drawn, key), step(drawn, state, action, key)

    key = jax.eval_shape(jax.random.key, 0)
    try:
        program = jax.make_jaxpr(both)(like, plain.state, plain.validator.action, key).jaxpr
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"randomize: it needs {' or '.join(names)} as a fixed Python number. "
            f"{describe(error)}\n"
            "Use it only through jax.numpy, or give env an entry for each of a few values."
        ) from error
    for name, is_used in zip(sorted(like), inputs_read(program), strict=False):
        if name in names and not is_used:
            raise InputError(
                f"randomize.{name}: neither reset nor step reads it, so drawing it would change "
                "nothing. Draw a parameter that they read."
            )


class Timed(NamedTuple):
    """Checkpoints store these fields by name."""

    state: Any
    time: Any  # the task's own steps in this episode


def repeated(task: Adapter, plain: Validated, times: int, rules: Rules) -> Validated:
    """After this, `task.max_episode_steps` is the most actions that an episode can take."""
    spaces, limit = task.spaces, task.max_episode_steps
    if not spaces.masked:  # or else any action may last only one step
        task.max_episode_steps = math.ceil(limit / times)

    def reset(key: jax.Array) -> TimeStep:
        timestep = plain.reset(key)
        return timestep._replace(state=Timed(timestep.state, jnp.int32(0)))

    def step(first: Timed, action: jax.Array, key: jax.Array) -> Outcome:
        def once(carry: tuple[Outcome, jax.Array], key: jax.Array) -> tuple[Any, None]:
            before, has_stopped = carry
            now = before.timestep.state
            (state, obs, mask), *numbers, info = plain.step(now.state, action, key)
            reward, terminated, truncated = map(cast, before[1:4], numbers)
            time, obs = now.time + 1, jax.tree.map(cast, spaces.observation, obs)
            mask = None if mask is None else mask.astype(bool)
            truncated |= time >= limit
            timestep = TimeStep(Timed(jax.tree.map(cast, plain.state, state), time), obs, mask)
            info = {
                name: jnp.where(
                    time > first.time + 1, joined(rules[name], x, info[name]), info[name]
                )
                for name, x in before.info.items()
            }
            after = Outcome(timestep, before.reward + reward, terminated, truncated, info)
            stops = terminated | truncated | ~is_finite((obs, reward))
            stops |= False if mask is None else ~_is_legal(spaces, action, mask)
            kept = jax.tree.map(lambda a, b: jnp.where(has_stopped, a, b), before, after)
            return (kept, has_stopped | stops), None

        obs = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), spaces.observation)
        mask = jnp.ones(spaces.num_actions, bool) if spaces.masked else None
        zero, no = jnp.float32(0), jnp.bool(False)
        first = Timed(jax.tree.map(cast, plain.state, first.state), first.time)
        start = Outcome(TimeStep(first, obs, mask), zero, no, no, dict.fromkeys(rules, zero))
        (last, _), _ = jax.lax.scan(once, (start, no), jax.random.split(key, times))
        steps = (last.timestep.state.time - first.time).astype(jnp.float32)
        info = {name: x / steps if rules[name] == "mean" else x for name, x in last.info.items()}
        return last._replace(info=info and info | {STEPS: steps})

    state = Timed(plain.state, jax.ShapeDtypeStruct((), jnp.int32))
    return plain._replace(reset=reset, step=step, state=state)


def _is_legal(spaces: Spaces, action: jax.Array, mask: jax.Array) -> jax.Array:
    if spaces.choices:
        return mask[action + np.cumsum((0, *spaces.choices[:-1]))].all()
    return mask[action - spaces.action_start]
