"""Giving one member two cores."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

LANE = "lane"  # two cores that hold the same state, and part only inside `side_by_side`


def axis_size(name: str) -> int:
    try:
        return jax.lax.axis_size(name)
    except NameError:
        return 1


def has_spare() -> bool:
    return axis_size(LANE) > 1


def side_by_side(first: Callable[[], Any], second: Callable[[], Any]) -> tuple[Any, Any]:
    """`first(), second()`, computed on two cores at once if the member has a spare one."""
    if not has_spare():
        return first(), second()
    one, other = jax.jit(first), jax.jit(second)
    shapes = (one.eval_shape(), other.eval_shape())
    if {x.dtype.itemsize for x in jax.tree.leaves(shapes)} != {4}:
        return one(), other()
    # Cores are slow to meet, so all goes in one exchange: as bits, which adding zero leaves exact.
    leaves, structure = jax.tree.flatten(shapes)
    before, after = (sum(x.size for x in jax.tree.leaves(side)) for side in shapes)

    def bits(function: Callable[[], Any], edges: tuple[int, int]) -> jax.Array:
        parts = [x.ravel().view(jnp.uint32) for x in jax.tree.leaves(function())]
        zeros = [jnp.zeros(size, jnp.uint32) for size in edges]
        return jnp.concatenate([zeros[0], *parts, zeros[1]])

    mine = jax.lax.cond(
        jax.lax.axis_index(LANE) == 0,
        lambda: bits(one, (0, after)),
        lambda: bits(other, (before, 0)),
    )
    parts = jax.lax.split(jax.lax.psum(mine, LANE), [x.size for x in leaves])
    arrays = [part.view(x.dtype).reshape(x.shape) for part, x in zip(parts, leaves, strict=True)]
    return jax.tree.unflatten(structure, arrays)
