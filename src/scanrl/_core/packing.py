"""Several small arrays as one, so that an accelerator writes them with one kernel."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from scanrl._cpu import switch

COUNTERS = 2  # a limit that takes in counters and the like, but no weights
_TYPES = ("float32", "int32", "bool")


def trees(like: Any, limit: int) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """Functions that pack a tree shaped `like`, and unpack it under any new leading axes.

    Arrays of up to `limit` elements become one row. It is of float32, so that gradients pass
    through it, and holds an int32 as two exact halves. On a CPU, where a kernel costs next to
    nothing to start, both functions do nothing.
    """
    leaves, structure = jax.tree.flatten(like)
    small = [i for i, x in enumerate(leaves) if str(x.dtype) in _TYPES and x.size <= limit]
    if len(small) < 2 or switch.is_on():
        return lambda tree: tree, lambda tree: tree
    sizes = [leaves[i].size for i in small for _ in range(1 + (leaves[i].dtype == "int32"))]

    def pack(tree: Any) -> Any:
        arrays = jax.tree.leaves(tree)
        parts = (part for i in small for part in _parts(jnp.asarray(arrays[i], leaves[i].dtype)))
        row = jnp.concatenate([part.astype(jnp.float32).ravel() for part in parts])
        return row, [None if i in small else x for i, x in enumerate(arrays)]

    def unpack(packed: Any) -> Any:
        row, arrays = packed[0], list(packed[1])
        parts = iter(lax.split(row, sizes, axis=row.ndim - 1))
        for i in small:
            x = next(parts).astype(leaves[i].dtype)
            if x.dtype == "int32":
                x = x << 16 | next(parts).astype(x.dtype)
            arrays[i] = x.reshape(row.shape[:-1] + leaves[i].shape)
        return jax.tree.unflatten(structure, arrays)

    return pack, unpack


def _parts(x: Array) -> list[Array]:
    return [x >> 16, x & 0xFFFF] if x.dtype == "int32" else [x]
