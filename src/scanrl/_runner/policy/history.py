"""A policy that was trained with `env.history`, as one that takes a single observation.

It keeps the earlier ones in its memory: one row of floats, which is zeros at an episode's start.
The first number says whether the episode has begun, and the frames follow, oldest first.
"""

import math
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.env.spaces import Spaces


def with_history(algorithm: Any, spaces: Spaces) -> Any:
    """The algorithm's `act`, `value` and `initial_memory`. Its own memory comes second."""
    if not spaces.history:
        return algorithm
    raw = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), spaces.observation)
    sizes = [math.prod(x.shape) for x in jax.tree.leaves(jax.eval_shape(spaces.encode, raw))]
    ends = np.cumsum(sizes).tolist()

    def initial_memory(cfg: Any) -> Any:
        kept = jnp.zeros(1 + spaces.history * ends[-1], jnp.float32)
        own = algorithm.initial_memory(cfg) if hasattr(algorithm, "initial_memory") else None
        return kept if own is None else (kept, own)

    def stacked(obs: Any, memory: Any) -> tuple[Any, jax.Array, Any]:
        kept, own = memory if isinstance(memory, tuple) else (memory, None)
        (parts, structure), count = jax.tree.flatten(obs), kept.shape[0]
        flat = [
            x.reshape(count, 1, n).astype(jnp.float32) for x, n in zip(parts, sizes, strict=True)
        ]
        now, past = jnp.concatenate(flat, axis=2), kept[:, 1:].reshape(count, spaces.history, -1)
        past = jnp.where(kept[:, :1, None] > 0, past, now)
        frames = jnp.concatenate([past, now], axis=1)[:, 1:]
        parts = [
            frames[:, :, end - n : end].reshape(count, spaces.history, *x.shape[1:]).astype(x.dtype)
            for x, n, end in zip(parts, sizes, ends, strict=True)
        ]
        kept = jnp.concatenate([jnp.ones_like(kept[:, :1]), frames.reshape(count, -1)], axis=1)
        return jax.tree.unflatten(structure, parts), kept, own

    def act(cfg: Any, env: Any, agent: Any, obs: Any, mask: Any, memory: Any, key: Any) -> Any:
        obs, kept, own = stacked(obs, memory)
        action, own = algorithm.act(cfg, env, agent, obs, mask, own, key)
        return action, (kept, own) if isinstance(memory, tuple) else kept

    def value(cfg: Any, env: Any, agent: Any, obs: Any, mask: Any, memory: Any) -> Any:
        obs, _, own = stacked(obs, memory)
        return algorithm.value(cfg, env, agent, obs, mask, own)

    return SimpleNamespace(act=act, value=value, initial_memory=initial_memory)
