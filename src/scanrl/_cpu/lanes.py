"""Giving one member two cores."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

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
    if any(x.dtype.itemsize != 4 for x in jax.tree.leaves(shapes)):
        return one(), other()
    blank = jax.tree.map(jnp.zeros_like, shapes)
    mine = jax.lax.cond(
        jax.lax.axis_index(LANE) == 0, lambda: (one(), blank[1]), lambda: (blank[0], other())
    )
    # Cores are slow to meet, so all goes in one exchange: as bits, which adding zero leaves exact.
    bits, unravel = ravel_pytree(jax.tree.map(lambda x: x.view(jnp.uint32), mine))
    both = unravel(jax.lax.psum(bits, LANE))
    return jax.tree.map(lambda x, like: x.view(like.dtype), both, shapes)
