"""The products of dense and convolution layers, in the forms that XLA runs fastest on a CPU.

Results are lax's own, up to rounding. On any other backend, so is the program. They make the
`ppo-1` benchmark 1.4 times as fast.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from scanrl._speed import cpu

_FEW_ROWS = 32
_FEW_MULTIPLICATIONS = 2**17
_NARROW = 16  # inputs or outputs of a layer
_SMALL = 64  # inputs; with more, the narrower side is the one to transpose
_LARGE = 2**18  # weights; with more, transposing costs what it saves
_SMALL_PATCH = 128  # numbers; with so few, patches are faster even without a gradient
_PIECE = 2**20  # numbers in the patches of one product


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
    if outputs == 1:  # a critic's head: a vector times a matrix needs no transposing
        by_weights = jnp.inner(dw[:, 0], x)[:, None]
    elif w.size > _LARGE and outputs > _NARROW:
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
    """As products with the patches, whose gradient is far faster than a convolution's."""
    dilations = (*options["lhs_dilation"], *options["rhs_dilation"])
    is_plain = padding == "VALID" and {*dilations, options["feature_group_count"]} == {1}
    if not (_is_for_cpu(x) and x.ndim == 4 and is_plain and options["precision"] is None):
        return lax.conv_general_dilated(x, w, strides, padding, **options)
    is_small = math.prod(w.shape[:3]) <= _SMALL_PATCH
    return (_by_patches if is_small else _convolution)(tuple(strides), x, w)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _convolution(strides: tuple[int, ...], x: Array, w: Array) -> Array:
    """Without a gradient, XLA's own is faster, and needs no memory for patches."""
    return lax.conv_general_dilated(x, w, strides, "VALID", None, None, ("NHWC", "HWIO", "NHWC"))


@_convolution.defjvp
def _convolution_jvp(strides: tuple[int, ...], primals: Any, tangents: Any) -> Any:
    return jax.jvp(partial(_by_patches, strides), primals, tangents)


def _by_patches(strides: tuple[int, ...], x: Array, w: Array) -> Array:
    """Patches are many times the size of their images, so they are made for a few at a time.

    They then stay in the cache, which makes `NatureCNN`'s gradient 1.3 times as fast.
    """

    def product(images: Array) -> Array:
        patches = _patches(w.shape[:2], strides, images)
        out = _product(patches.reshape(-1, patches.shape[3]), w.reshape(-1, w.shape[3]))
        return out.reshape(*patches.shape[:3], -1)

    each = math.prod((*x.shape[1:], *w.shape[:2])) / math.prod(strides)
    most = 2 ** max(0, int(math.log2(_PIECE / each)))
    if len(x) <= most:
        return product(x)
    count = math.ceil(len(x) / most)
    whole = jnp.pad(x, [(0, -len(x) % count), (0, 0), (0, 0), (0, 0)])
    pieces = whole.reshape(count, -1, *x.shape[1:])
    out = lax.map(jax.checkpoint(product, prevent_cse=False), pieces)
    return out.reshape(-1, *out.shape[2:])[: len(x)]


def _patches(window: Sequence[int], strides: Sequence[int], x: Array) -> Array:
    """[B, rows, columns, a patch's numbers]. A gather copies each row of a patch in one run."""
    count, height, width, channels = x.shape
    rows, columns = (height - window[0]) // strides[0] + 1, (width - window[1]) // strides[1] + 1
    corners = np.indices((count, rows, columns)).reshape(3, -1).T
    patches = lax.gather(
        x.reshape(count, height, -1),
        (corners * [1, strides[0], strides[1] * channels]).astype(np.int32),
        lax.GatherDimensionNumbers((1, 2, 3), (), (0, 1, 2)),
        (1, window[0], window[1] * channels),
        mode="promise_in_bounds",
    )
    return patches.reshape(count, rows, columns, -1)
