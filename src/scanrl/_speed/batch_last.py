"""`vmap` with the batch as the last axis of every intermediate array.

Rigid-body physics is thousands of operations on vectors of 3 or 4. `jax.vmap` puts the batch
first, so those short axes stay innermost: a CPU's vector units idle, and an accelerator starts a
matrix kernel for each 3×3 product. Here the function's program is run again with the batch
innermost. An operation with no rule goes through `jax.vmap`. On a CPU, it makes MJX's
WalkerWalk 1.9 times as fast.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from scanrl._speed import cpu
from scanrl._speed.tracing import scan_sizes

_SHORT = 4  # a product with a longer sum is left to the library
_FEW_TERMS = 8192  # unless, on a CPU, it has no more multiplications than this
_LONG = 64  # terms of a sum that is written out
_FEW_ROWS = 8
_SMALL_MATRIX = 20  # rows; a larger one is factored by the library
_ELEMENTWISE = (
    "abs acos add and asin atan2 clamp convert_element_type copy cos div eq exp ge gt integer_pow "
    "is_finite le log lt max min mul ne neg not or pow rem rsqrt select_n sign sin sqrt square sub"
)
# A CPU calls the C library for each element of these, and again for each part of a concatenation.
_DEAR = ("acos", "asin", "atan2", "cos", "sin")
_REDUCTIONS = {
    "reduce_and": lax.bitwise_and,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_sum": lax.add,
}


class _Batched(NamedTuple):
    array: Array  # [..., N]


def vmap(function: Callable[..., Any]) -> Callable[..., Any]:
    """What `jax.vmap(function)` computes, up to rounding. Arguments and results are [N, ...]."""

    def mapped(*args: Any) -> Any:
        leaves = jax.tree.leaves(args)
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), args)
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*one)
        count = len(leaves[0])
        outs = _run(program, count, [_Batched(jnp.moveaxis(x, 0, -1)) for x in leaves])
        outs = [jnp.moveaxis(_spread(x, count), -1, 0) for x in outs]
        return jax.tree.unflatten(jax.tree.structure(shapes), outs)

    return mapped


def _run(program: Any, count: int, args: Sequence[Any]) -> list[Any]:
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *args], strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _apply(eqn, count, *map(read, eqn.invars)), strict=True))
    return [read(var) for var in jaxpr.outvars]


def _apply(eqn: Any, count: int, *args: Any) -> Sequence[Any]:
    def bind(*args: Any) -> Sequence[Array]:
        outs = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
        return outs if eqn.primitive.multiple_results else [outs]

    if not any(isinstance(x, _Batched) for x in args):
        return bind(*args)
    if eqn.primitive.name == "jit":
        return _run(eqn.params["jaxpr"], count, args)
    if eqn.primitive.name == "custom_linear_solve" and cpu.use_cpu_path():
        sizes = eqn.params["const_lengths"]
        given = args[sizes.matvec + sizes.vecmat :]
        given = *given[: sizes.solve], *given[sizes.solve + sizes.transpose_solve :]
        return _run(eqn.params["jaxprs"].solve, count, given)
    rule = _RULES.get(eqn.primitive.name)
    outs: Any = rule(eqn, count, *args) if rule else None
    if outs is None:
        axes = tuple(-1 if isinstance(x, _Batched) else None for x in args)
        outs = jax.vmap(bind, axes, -1)(*(x.array if isinstance(x, _Batched) else x for x in args))
    return [_Batched(x) for x in (outs if isinstance(outs, list | tuple) else [outs])]


def _spread(x: Any, count: int, shape: tuple[int, ...] | None = None) -> Array:
    """`x` as [*shape, N], whether or not it is batched. The shape is its own unless given."""
    is_batched = isinstance(x, _Batched)
    array, own = (x.array, x.array.shape[:-1]) if is_batched else (x, np.shape(x))
    shape = own if shape is None else shape
    axes = (*range(len(own)), *([len(shape)] if is_batched else []))
    return (
        array if is_batched and own == shape else lax.broadcast_in_dim(array, (*shape, count), axes)
    )


# A rule returns its operation's results as [..., N], or None to leave it to `jax.vmap`.


def _elementwise(eqn: Any, count: int, *args: Any) -> Array:
    shape = eqn.outvars[0].aval.shape
    arrays = [_spread(x, count, shape) for x in args]
    out = eqn.primitive.bind(*arrays, **eqn.params)
    return cpu.stored(out) if eqn.primitive.name in _DEAR and cpu.use_cpu_path() else out


def _broadcast(eqn: Any, count: int, x: _Batched) -> Array:
    shape, axes = eqn.params["shape"], eqn.params["broadcast_dimensions"]
    return lax.broadcast_in_dim(x.array, (*shape, count), (*axes, len(shape)))


def _reshape(eqn: Any, count: int, x: _Batched) -> Array | None:
    transposes = eqn.primitive.name == "reshape" and eqn.params["dimensions"]
    return None if transposes else lax.reshape(x.array, (*eqn.outvars[0].aval.shape, count))


def _slice(eqn: Any, count: int, x: _Batched) -> Array:
    start, stop, strides = (eqn.params[k] for k in ("start_indices", "limit_indices", "strides"))
    return lax.slice(x.array, (*start, 0), (*stop, count), strides and (*strides, 1))


def _transpose(eqn: Any, count: int, x: _Batched) -> Array:
    return lax.transpose(x.array, (*eqn.params["permutation"], x.array.ndim - 1))


def _concatenate(eqn: Any, count: int, *args: Any) -> Array:
    return _joined([_spread(x, count) for x in args], eqn.params["dimension"])


def _stack(eqn: Any, count: int, *args: Any) -> Array:
    axis = eqn.params["axis"]
    return _joined([jnp.expand_dims(_spread(x, count), axis) for x in args], axis)


def _joined(parts: list[Array], axis: int) -> Array:
    """On an accelerator, a concatenation ends a kernel, but a sum of padded parts does not.

    On a CPU it should end one: fused into what reads it, it is a branch at each element.
    """
    if not jnp.issubdtype(parts[0].dtype, jnp.floating):
        return lax.concatenate(parts, axis)
    if cpu.use_cpu_path():
        return cpu.stored(lax.concatenate(parts, axis))
    ends = np.cumsum([x.shape[axis] for x in parts]).tolist()

    def padded(x: Array, end: int) -> Array:
        edges = [(0, 0, 0)] * x.ndim
        edges[axis] = (end - x.shape[axis], ends[-1] - end, 0)
        return lax.pad(x, jnp.array(-0.0, x.dtype), edges)  # which changes no sum, not even -0.0

    return functools.reduce(lax.add, map(padded, parts, ends))


def _reduce(eqn: Any, count: int, x: _Batched) -> Array:
    axes, join = eqn.params["axes"], _REDUCTIONS[eqn.primitive.name]
    if cpu.use_cpu_path() and len(axes) == 1 and _SHORT < x.array.shape[axes[0]] <= _LONG:
        return _folded(join, jnp.unstack(x.array, axis=axes[0]))
    return eqn.primitive.bind(x.array, **eqn.params)


def _dot(eqn: Any, count: int, *args: Any) -> Array | None:
    """A result's axes are the shared ones, the left's own, then the right's own."""
    (summed, shared), out = eqn.params["dimension_numbers"], eqn.outvars[0].aval
    if len(summed[0]) != 1 or not (length := eqn.invars[0].aval.shape[summed[0][0]]):
        return None
    if length > _SHORT and not (
        cpu.use_cpu_path() and length <= _LONG and length * out.size <= _FEW_TERMS
    ):
        return None
    factors, start = [], 1 + len(shared[0])
    for x, inner, outer in zip(args, summed, shared, strict=True):
        x = _spread(x, count).astype(out.dtype)
        x = cpu.stored(x) if length > _SHORT and out.dtype == jnp.float32 else x
        own = [axis for axis in range(x.ndim - 1) if axis not in (*inner, *outer)]
        places = (*range(1 + len(outer)), *range(start, start + len(own)), 1 + out.ndim)
        x = lax.transpose(x, (*inner, *outer, *own, x.ndim - 1))
        factors.append(lax.broadcast_in_dim(x, (length, *out.shape, count), places))
        start += len(own)
    if length <= _SHORT:
        return (factors[0] * factors[1]).sum(axis=0)
    return _folded(lax.add, [factors[0][i] * factors[1][i] for i in range(length)])


def _folded(join: Callable[..., Array], terms: Sequence[Array]) -> Array:
    """A CPU would reduce a leading axis one element at a time, but joins terms in whole vectors."""
    total = functools.reduce(join, terms)
    return cpu.stored(total) if jnp.issubdtype(total.dtype, jnp.floating) else total


def _gather(eqn: Any, count: int, x: Any, index: Any) -> Array | None:
    if isinstance(index, _Batched):
        return None
    axes, sizes = eqn.params["dimension_numbers"], eqn.params["slice_sizes"]
    axes = axes._replace(offset_dims=(*axes.offset_dims, eqn.outvars[0].aval.ndim))
    changes = {"dimension_numbers": axes, "slice_sizes": (*sizes, count)}
    return eqn.primitive.bind(x.array, index, **eqn.params | changes)


def _scatter(eqn: Any, count: int, x: Any, index: Any, updates: Any) -> Array | None:
    if isinstance(index, _Batched):
        return None
    axes, last = eqn.params["dimension_numbers"], eqn.invars[2].aval.ndim
    axes = axes._replace(update_window_dims=(*axes.update_window_dims, last))
    arrays = (_spread(x, count), index, _spread(updates, count))
    return eqn.primitive.bind(*arrays, **eqn.params | {"dimension_numbers": axes})


def _scatter_add(eqn: Any, count: int, x: Any, index: Any, updates: Any) -> Array | None:
    """On an accelerator, a few rows are added with selects, which join the kernels around them."""
    (whole, places, rows), axes = (v.aval for v in eqn.invars), eqn.params["dimension_numbers"]
    is_by_row = (axes.inserted_window_dims, axes.scatter_dims_to_operand_dims) == ((0,), (0,))
    is_by_row &= places.shape[1:] == (1,) and rows.shape[1:] == whole.shape[1:]
    is_by_row &= axes.update_window_dims == tuple(range(1, rows.ndim))
    is_plain = not isinstance(index, _Batched) and eqn.params["mode"] != lax.GatherScatterMode.CLIP
    if cpu.use_cpu_path() or not (is_by_row and is_plain and places.size <= _FEW_ROWS):
        return _scatter(eqn, count, x, index, updates)
    x, updates = _spread(x, count), _spread(updates, count)
    row = lax.broadcasted_iota(places.dtype, x.shape, 0)
    for number in range(len(updates)):
        x = jnp.where(row == index[number, 0], x + updates[number], x)
    return x


def _scan(eqn: Any, count: int, *args: Any) -> list[Array] | None:
    if not (sizes := scan_sizes(eqn)):
        return None
    fixed, carried = sizes

    def step(carry: list[Array], xs: Sequence[Any]) -> tuple[list[Array], list[Array]]:
        outs = _run(eqn.params["jaxpr"], count, [*args[:fixed], *map(_Batched, carry), *xs])
        outs = [_spread(x, count) for x in outs]
        return outs[:carried], outs[carried:]

    first = [_spread(x, count) for x in args[fixed : fixed + carried]]
    length, reverse = eqn.params["length"], eqn.params["reverse"]
    carry, ys = lax.scan(step, first, args[fixed + carried :], length, reverse)
    return [*carry, *ys]


def _while(eqn: Any, count: int, *args: Any) -> list[Array]:
    tests, fixed = (
        eqn.params["cond_nconsts"],
        eqn.params["cond_nconsts"] + eqn.params["body_nconsts"],
    )

    def checked(carry: list[Array]) -> tuple[list[Array], Array]:
        (flag,) = _run(eqn.params["cond_jaxpr"], count, [*args[:tests], *map(_Batched, carry)])
        return carry, _spread(flag, count)

    def step(now: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
        carry, goes_on = now
        outs = _run(eqn.params["body_jaxpr"], count, [*args[tests:fixed], *map(_Batched, carry)])
        pairs = zip(outs, carry, strict=True)
        return checked([jnp.where(goes_on, _spread(new, count), old) for new, old in pairs])

    first = checked([_spread(x, count) for x in args[fixed:]])
    return lax.while_loop(lambda now: now[1].any(), step, first)[0]


def _is_small_matrix(aval: Any) -> bool:
    is_plain = aval.ndim == 2 and aval.dtype == jnp.float32
    return cpu.use_cpu_path() and is_plain and 0 < aval.shape[0] <= _SMALL_MATRIX


def _cholesky(eqn: Any, count: int, x: _Batched) -> Array | None:
    """Column by column, where a CPU would call the library for each matrix."""
    if not _is_small_matrix(eqn.invars[0].aval):
        return None
    columns: list[Array] = []
    for j in range(size := len(x.array)):
        rest = x.array[:, j]
        for column in columns:
            rest -= column * column[j]
        columns.append(jnp.where(np.arange(size)[:, None] >= j, rest, 0) / jnp.sqrt(rest[j]))
    return jnp.stack(columns, axis=1)


def _triangular_solve(eqn: Any, count: int, a: Any, b: Any) -> Array | None:
    options = eqn.params
    if (
        not _is_small_matrix(eqn.invars[0].aval)
        or options["unit_diagonal"]
        or not options["left_side"]
    ):
        return None
    a, b = _spread(a, count), _spread(b, count)
    a, order = a.swapaxes(0, 1) if options["transpose_a"] else a, range(len(a))
    solved: dict[int, Array] = {}
    for i in order if options["lower"] != options["transpose_a"] else reversed(order):
        rest = b[i]
        for j, x in solved.items():
            rest -= a[i, j] * x
        solved[i] = rest / a[i, i]
    return jnp.stack([solved[i] for i in order])


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    "broadcast_in_dim": _broadcast,
    "cholesky": _cholesky,
    "concatenate": _concatenate,
    "dot_general": _dot,
    "gather": _gather,
    "scan": _scan,
    "scatter": _scatter,
    "scatter-add": _scatter_add,
    "slice": _slice,
    "stack": _stack,
    "transpose": _transpose,
    "triangular_solve": _triangular_solve,
    "while": _while,
}
