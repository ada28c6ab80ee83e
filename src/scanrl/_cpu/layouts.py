"""Keeping XLA from copying a large array only to give it another layout."""

import jax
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
