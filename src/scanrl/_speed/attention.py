"""Attention over a sliding window, in time and memory that grow with steps × window.

Steps are cut into blocks as long as the window, so each needs only its own block and the one
before. Shapes: N sequences, T steps, P earlier steps in a window, K heads, H features.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def attend(
    query: Array, own: Array, past: Array, episodes: Array, bias: Array, after: bool = False
) -> Array:
    """For each step and head, the mean of a window's rows, weighted by softmax(query · row + bias).

    Args:
        query: [N, T, K, H].
        own: [N, T, H], the row of each query's own step.
        past: [N, P + T, H], the rows of P earlier steps and then of the T steps.
        episodes: [N, P + T]. A step sees only the rows that have its number.
        bias: [K, P + 1], by how many steps back a row lies.
        after: Whether query t comes just after step t, in the same episode, and not at it.
    """
    length, reach = query.shape[1], bias.shape[1] - 1
    size = min(length, reach)
    count = -(-length // size)

    def blocks(x: Array, size: int = size) -> Array:
        """[N, up to count · size, ...] as [N, count, size, ...]."""
        missing = [(0, 0), (0, count * size - x.shape[1]), *[(0, 0)] * (x.ndim - 2)]
        return jnp.pad(x, missing).reshape(x.shape[0], count, size, *x.shape[2:])

    def windows(x: Array) -> Array:
        """Each block's rows, after the P before them: [N, count, P + size, ...]."""
        return jnp.concatenate([blocks(x[:, : count * reach], reach), blocks(x[:, reach:])], axis=2)

    lag = reach + after + np.arange(size)[:, None] - np.arange(reach + size)
    is_seen = blocks(episodes[:, reach:])[..., None] == windows(episodes)[:, :, None]
    is_seen &= (lag >= 1) & (lag <= reach)
    query, own, rows = blocks(query), blocks(own)[:, :, :, None], windows(past)

    scores = jnp.einsum("nbtkh,nbsh->nbtks", query, rows) + _by_place(bias[:, 1:], size, after)
    scores = jnp.where(is_seen[:, :, :, None], scores, -jnp.inf)
    own_score = (query * own).sum(axis=-1, keepdims=True) + bias[:, :1]
    highest = lax.stop_gradient(jnp.maximum(scores.max(axis=-1, keepdims=True), own_score))
    weights, own_weight = jnp.exp(scores - highest), jnp.exp(own_score - highest)

    # A weight of 0 would not hide a NaN. One that a step does see has spoilt its scores already.
    rows = jnp.where(jnp.isfinite(rows), rows, 0.0)
    total = jnp.einsum("nbtks,nbsh->nbtkh", weights, rows) + own_weight * own
    mean = total / (weights.sum(axis=-1, keepdims=True) + own_weight)
    return mean.reshape(mean.shape[0], count * size, *mean.shape[3:])[:, :length]


def _by_place(bias: Array, size: int, after: bool) -> Array:
    """From [K, P] for lags 1 to P, to [size, K, P + size] for each step and row of a block.

    Lines that are read back one shorter than they were written each start one place later. That
    needs no gather, whose gradient is a slow scatter.
    """
    heads, reach = bias.shape
    line = jnp.pad(bias[:, ::-1], [(0, 0), (int(after), size + 1 - after)])
    lines = jnp.tile(line, (1, size))[:, : size * (reach + size)]
    return lines.reshape(heads, size, reach + size).swapaxes(0, 1)
