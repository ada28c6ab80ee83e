"""Playing whole episodes with a policy."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from scanrl._core.copies import Copies
from scanrl._core.env import Env, copies_of
from scanrl._core.task import Snapshot


class Episodes(NamedTuple):
    returns: jax.Array  # [tasks, episodes]
    lengths: jax.Array


class _Play(NamedTuple):
    moment: Snapshot
    memory: Any
    playing: jax.Array
    returns: jax.Array
    lengths: jax.Array
    time: jax.Array


def first_memory(algorithm: Any, cfg: Any, count: int) -> Any:
    """A recurrent policy's memory at the start of `count` episodes; None for any other."""
    if not hasattr(algorithm, "initial_memory"):
        return None
    memory = algorithm.initial_memory(cfg)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *jnp.shape(x))), memory)


def evaluate(
    algorithm: Any, cfg: Any, env: Env, agent: Any, key: jax.Array, count: int, greedy: bool = True
) -> Episodes:
    """Play `count` episodes of each task.

    Each has an environment to itself and runs to its end. Taking the first episodes to finish
    would favour short ones.
    """

    def play(batch: Copies, key: jax.Array) -> Episodes:
        def step(now: _Play) -> _Play:
            act_key, step_key = jax.random.split(jax.random.fold_in(key, now.time + 1))
            _, obs, mask = now.moment
            action, memory = algorithm.act(
                cfg, env, agent, obs, mask, now.memory, None if greedy else act_key
            )
            moment, reward, terminated, truncated, _ = batch.step(now.moment, action, step_key)
            returns = now.returns + jnp.where(now.playing, reward, 0.0)
            playing = now.playing & ~(terminated | truncated)
            return _Play(moment, memory, playing, returns, now.lengths + now.playing, now.time + 1)

        first = _Play(
            moment=batch.reset(jax.random.fold_in(key, 0), count),
            memory=first_memory(algorithm, cfg, count),
            playing=jnp.ones(count, bool),
            returns=jnp.zeros(count),
            lengths=jnp.zeros(count, jnp.int32),
            time=jnp.zeros((), jnp.int32),
        )
        limit = batch.task.max_episode_steps
        last = jax.lax.while_loop(lambda now: now.playing.any() & (now.time < limit), step, first)
        return Episodes(last.returns, last.lengths)

    played = [play(batch, jax.random.fold_in(key, i)) for i, batch in enumerate(copies_of(env))]
    return jax.tree.map(lambda *xs: jnp.stack(xs), *played)
