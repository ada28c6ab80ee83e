"""`env.action_repeat`: a task in which one action lasts several steps."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.door import Admitted, cast
from scanrl._core.info import STEPS, Rules, joined
from scanrl._core.spaces import Spaces
from scanrl._core.task import Outcome, Snapshot, Task
from scanrl._core.trees import is_finite


class Timed(NamedTuple):
    """Checkpoints store these fields by name."""

    state: Any
    time: Any  # the task's own steps in this episode


def repeated(task: Task, plain: Admitted, times: int, rules: Rules) -> Admitted:
    """After this, `task.max_episode_steps` is the most actions that an episode can take."""
    spaces, limit = task.spaces, task.max_episode_steps
    if not spaces.masked:  # or else any action may last only one step
        task.max_episode_steps = math.ceil(limit / times)

    def reset(key: jax.Array) -> Snapshot:
        moment = plain.reset(key)
        return moment._replace(state=Timed(moment.state, jnp.int32(0)))

    def step(first: Timed, action: jax.Array, key: jax.Array) -> Outcome:
        def once(carry: tuple[Outcome, jax.Array], key: jax.Array) -> tuple[Any, None]:
            before, has_stopped = carry
            now = before.moment.state
            (state, obs, mask), *numbers, info = plain.step(now.state, action, key)
            reward, terminated, truncated = map(cast, before[1:4], numbers)
            time, obs = now.time + 1, jax.tree.map(cast, spaces.observation, obs)
            mask = None if mask is None else mask.astype(bool)
            truncated |= time >= limit
            moment = Snapshot(Timed(jax.tree.map(cast, plain.state, state), time), obs, mask)
            info = {
                name: jnp.where(
                    time > first.time + 1, joined(rules[name], x, info[name]), info[name]
                )
                for name, x in before.info.items()
            }
            after = Outcome(moment, before.reward + reward, terminated, truncated, info)
            stops = terminated | truncated | ~is_finite((obs, reward))
            stops |= False if mask is None else ~_is_legal(spaces, action, mask)
            kept = jax.tree.map(lambda a, b: jnp.where(has_stopped, a, b), before, after)
            return (kept, has_stopped | stops), None

        obs = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), spaces.observation)
        mask = jnp.ones(spaces.num_actions, bool) if spaces.masked else None
        zero, no = jnp.float32(0), jnp.bool(False)
        first = Timed(jax.tree.map(cast, plain.state, first.state), first.time)
        start = Outcome(Snapshot(first, obs, mask), zero, no, no, dict.fromkeys(rules, zero))
        (last, _), _ = jax.lax.scan(once, (start, no), jax.random.split(key, times))
        steps = (last.moment.state.time - first.time).astype(jnp.float32)
        info = {name: x / steps if rules[name] == "mean" else x for name, x in last.info.items()}
        return last._replace(info=info and info | {STEPS: steps})

    state = Timed(plain.state, jax.ShapeDtypeStruct((), jnp.int32))
    return plain._replace(reset=reset, step=step, state=state)


def _is_legal(spaces: Spaces, action: jax.Array, mask: jax.Array) -> jax.Array:
    if spaces.choices:
        return mask[action + np.cumsum((0, *spaces.choices[:-1]))].all()
    return mask[action - spaces.action_start]
