"""The products of dense and convolution layers, in the forms that XLA runs fastest on a CPU.

Results are lax's own, up to rounding. On any other backend, so is the program. They make the
`ppo-1` benchmark 1.4 times as fast.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from scanrl._speed import cpu

_FEW_ROWS = 32
_FEW_MULTIPLICATIONS = 2**17
_NARROW = 16  # inputs or outputs of a layer
_SMALL = 64  # inputs; with more, the narrower side is the one to transpose
_LARGE = 2**18  # weights; with more, transposing costs what it saves


def _is_for_cpu(x: Array) -> bool:
    """False too for the symbolic batch of an exported policy, which may run anywhere."""
    return cpu.use_cpu_path() and isinstance(x.shape[0], int)


@jax.custom_jvp
def _product(x: Array, w: Array) -> Array:
    if len(x) > _FEW_ROWS or len(x) * w.size > _FEW_MULTIPLICATIONS:
        return x @ w
    # XLA calls a library for a matrix, but inlines a vector's product. A loop with no such call
    # can become a single kernel (see `cpu.py`), which makes a rollout several times faster.
    return lax.map(lambda row: row @ w, x)


@_product.defjvp
def _product_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    """The gradient xᵀg is slow unless one side is really transposed. A barrier forces that."""
    (x, w), (dx, dw) = primals, tangents
    inputs, outputs = w.shape
    if w.size > _LARGE and outputs > _NARROW:
        by_weights = x @ dw
    elif inputs <= (max(_SMALL, outputs) if outputs > _NARROW else _NARROW):
        by_weights = lax.optimization_barrier(x.T).T @ dw
    else:
        by_weights = lax.optimization_barrier(lax.optimization_barrier(dw.T) @ x.T).T
    return x @ w, dx @ w + by_weights


def as_floats(x: Array) -> Array:
    """XLA casts booleans one at a time, but chooses between two numbers in whole vectors."""
    if x.dtype == bool and _is_for_cpu(x):
        return jnp.where(x, jnp.float32(1), jnp.float32(0))
    return x.astype(jnp.float32)


def dot(x: Array, w: Array, axes: Any, precision: Any = None) -> Array:
    if _is_for_cpu(x) and x.ndim == 2 and precision is None:
        return _product(x, w)
    return lax.dot_general(x, w, axes, precision)


def convolve(x: Array, w: Array, strides: Any, padding: Any, **options: Any) -> Array:
    """As one product with all the patches, whose gradient is far faster than a convolution's."""
    dilations = (*options["lhs_dilation"], *options["rhs_dilation"])
    is_plain = padding == "VALID" and {*dilations, options["feature_group_count"]} == {1}
    is_plain &= all(size % stride == 0 for size, stride in zip(w.shape, strides, strict=False))
    if not (_is_for_cpu(x) and x.ndim == 4 and is_plain and options["precision"] is None):
        return lax.conv_general_dilated(x, w, strides, padding, **options)
    return _by_patches(x, w) if set(strides) == {1} else _strided(tuple(strides), x, w)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _strided(strides: tuple[int, int], x: Array, w: Array) -> Array:
    """Without a gradient, XLA's own is faster, and needs no memory for patches."""
    return lax.conv_general_dilated(x, w, strides, "VALID", None, None, ("NHWC", "HWIO", "NHWC"))


@_strided.defjvp
def _strided_jvp(strides: tuple[int, int], primals: Any, tangents: Any) -> Any:
    """With each block of pixels that a stride spans as one pixel, the stride is 1."""
    down, across = strides

    def folded(images: Array) -> Array:
        rows, columns = images.shape[1] // down, images.shape[2] // across
        whole = images[:, : rows * down, : columns * across]
        blocks = whole.reshape(len(images), rows, down, columns, -1).swapaxes(2, 3)
        return blocks.reshape(len(images), rows, columns, -1)

    def product(x: Array, w: Array) -> Array:
        filters = jnp.moveaxis(folded(jnp.moveaxis(w, 3, 0)), 0, 3)
        return _by_patches(folded(x), filters)

    return jax.jvp(product, primals, tangents)


def _by_patches(x: Array, w: Array) -> Array:
    rows, columns = x.shape[1] - w.shape[0] + 1, x.shape[2] - w.shape[1] + 1
    shifts = [(i, j) for i in range(w.shape[0]) for j in range(w.shape[1])]
    patches = jnp.concatenate([x[:, i : i + rows, j : j + columns] for i, j in shifts], axis=3)
    out = _product(patches.reshape(-1, patches.shape[3]), w.reshape(-1, w.shape[3]))
    return out.reshape(*patches.shape[:3], -1)
