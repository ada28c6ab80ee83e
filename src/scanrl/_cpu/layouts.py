"""Telling XLA how to hold an array, where its own choice is slow."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

from scanrl._cpu import switch

_LARGE = 2**16  # elements


def row_major(x: jax.Array) -> jax.Array:
    """For a program's result that has just gained an axis of 1, other than its first.

    XLA would lay that axis out first, and then copy the array twice to move it back. For the
    replay buffers of several members, that can take longer than a chunk's training.
    """
    is_plain = not jax.dtypes.issubdtype(x.dtype, jax.dtypes.extended)
    if (
        switch.is_on()
        and x.size >= _LARGE
        and is_plain
        and not jax.config.values["jax_disable_jit"]
    ):
        return with_layout_constraint(x, Layout(tuple(range(x.ndim))))
    return x


def stored(x: jax.Array) -> jax.Array:
    """Floats `x` exactly, computed once rather than again for each element that reads them.

    A barrier alone is gone before XLA fuses. But it will not repeat a division, and the barrier
    hides until then that this one is by 1.
    """
    return x / jax.lax.optimization_barrier(jnp.ones_like(x))


def is_worth_joining(leaves: list[Any]) -> bool:
    """Whether to treat several arrays as one.

    XLA shares a large concatenation between its threads, and it then takes about 25 ns an element.
    """
    are_floats = all(getattr(x, "dtype", None) == jnp.float32 for x in leaves)
    return switch.is_on() and are_floats and len(leaves) > 1 and sum(map(jnp.size, leaves)) < _LARGE
