"""Attention over a sliding window, in time and memory that grow with steps × window.

Shapes: N sequences, T steps, P earlier steps in a window, H features, and K heads of D numbers.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from scanrl._speed.recurrence import products_with


def attend(
    own: Array, past: Array, episodes: Array, kernels: Sequence[Array], bias: Array, after: bool
) -> Array:
    """softmax(q · k / √D + bias) · v, over each step's own row and the P before it: [N, T, K · D].

    Args:
        own: [N, T, H], each step's own row.
        past: [N, P + T, H], the rows of P earlier steps and then of the T steps.
        episodes: [N, P + T]. A step sees only the rows that have its number.
        kernels: [H, K · D] each, for queries, keys and values.
        bias: [K, P + 1], by how many steps back a row lies.
        after: Whether `own[t]` comes just after step t, in the same episode, and not at it.
    """
    heads = len(bias)

    def projected(x: Array, kernels: Sequence[Array]) -> list[Array]:
        """[N, K, T, D] each."""
        return [
            y.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for y in products_with(x, kernels)
        ]

    (query,) = projected(own, kernels[:1])
    query /= query.shape[3] ** 0.5
    if own.shape[1] == 1 and not after:
        return _one_step(query[:, :, 0], past, episodes, kernels[1:], bias)
    keys, values = projected(past, kernels[1:])
    if after:
        own_key, own_value = projected(own, kernels[1:])
    else:
        own_key, own_value = keys[:, :, -own.shape[1] :], values[:, :, -own.shape[1] :]
    out = _by_blocks(query, (own_key, own_value), (keys, values), episodes[:, None], bias, after)
    return out.swapaxes(1, 2).reshape(*own.shape[:2], -1)


def _one_step(
    query: Array, rows: Array, episodes: Array, kernels: Sequence[Array], bias: Array
) -> Array:
    """q · (K x) is (Kᵀ q) · x, and Σ w V x is V Σ w x, so acting projects none of the window."""
    key, value = (kernel.reshape(len(kernel), *query.shape[1:]) for kernel in kernels)
    scores = jnp.einsum("nkh,nsh->nks", jnp.einsum("nkd,hkd->nkh", query, key), rows)
    is_seen = (episodes == episodes[:, -1:])[:, None]
    weights = jax.nn.softmax(jnp.where(is_seen, scores + bias[:, ::-1], -jnp.inf))
    out = jnp.einsum("nkh,hkd->nkd", jnp.einsum("nks,nsh->nkh", weights, rows), value)
    return out.reshape(out.shape[0], 1, -1)


def _by_blocks(
    query: Array,
    own: Sequence[Array],
    past: Sequence[Array],
    episodes: Array,
    bias: Array,
    after: bool,
) -> Array:
    """Steps are cut into blocks about as long as the window. Each reads its own rows and P more."""
    length, reach = query.shape[2], bias.shape[1] - 1
    count = max(length // reach, 1)
    size = -(-length // count)

    def blocks(x: Array) -> Array:
        """[N, K, T, ...] as [N, K, count, size, ...]."""
        missing = [(0, 0), (0, 0), (0, count * size - length), *[(0, 0)] * (x.ndim - 3)]
        return jnp.pad(x, missing).reshape(*x.shape[:2], count, size, *x.shape[3:])

    def windows(x: Array) -> Array:
        """[N, K, P + T, ...] as [N, K, count, P + size, ...]."""
        earlier, rows = x[:, :, None, :reach], blocks(x[:, :, reach:])
        if count > 1:
            earlier = jnp.concatenate([earlier, rows[:, :, :-1, -reach:]], axis=2)
        return jnp.concatenate([earlier, rows], axis=3)

    lag = reach + after + np.arange(size)[:, None] - np.arange(reach + size)
    is_seen = blocks(episodes[:, :, reach:])[..., None] == windows(episodes)[:, :, :, None]
    is_seen &= (lag >= 1) & (lag <= reach)
    query, own_key, own_value = map(blocks, (query, *own))
    keys, values = past
    # A weight of 0 would not hide a NaN. A step that does see one has it in its scores too.
    values = jnp.where(jnp.isfinite(values), values, 0.0)

    scores = query @ windows(keys).mT + _by_place(bias[:, 1:], size, after)[:, None]
    scores = jnp.where(is_seen, scores, -jnp.inf)
    own_score = (query * own_key).sum(axis=-1, keepdims=True) + bias[:, :1, None, None]
    highest = lax.stop_gradient(jnp.maximum(scores.max(axis=-1, keepdims=True), own_score))
    weights, own_weight = jnp.exp(scores - highest), jnp.exp(own_score - highest)
    total = weights @ windows(values) + own_weight * own_value
    mean = total / (weights.sum(axis=-1, keepdims=True) + own_weight)
    return mean.reshape(*mean.shape[:2], count * size, -1)[:, :, :length]


def _by_place(bias: Array, size: int, after: bool) -> Array:
    """From [K, P] for lags 1 to P, to [K, size, P + size] for each step and row of a block.

    Lines that are read back one shorter than they were written each start one place later. That
    needs no gather, whose gradient is a slow scatter.
    """
    heads, reach = bias.shape
    line = jnp.pad(bias[:, ::-1], [(0, 0), (int(after), size + 1 - after)])
    return jnp.tile(line, (1, size))[:, : size * (reach + size)].reshape(heads, size, -1)
