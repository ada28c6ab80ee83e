"""Derivatives of functions whose loops stop early.

JAX has no reverse derivative of a `while_loop`. By a few numbers, a function that is made
`differentiable` takes its derivative forwards instead, which also needs no memory for past steps.
By more, it is traced again, and only then do its loops take a form that has a reverse derivative.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.flatten_util import ravel_pytree

Carry = TypeVar("Carry")
_FEW = 8  # numbers, each of which costs a pass forwards
_is_reversible = jax.make_user_context(False)


def differentiable(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which must close over no tracer, with a derivative for either mode."""
    wrapped = jax.custom_jvp(function)

    def jvp(primals: Any, tangents: Any) -> Any:
        (values, structure), changes = jax.tree.flatten(primals), jax.tree.leaves(tangents)
        # A tangent of zeros is left out, as it would still make a NaN of any infinite slope.
        moved = {i: x for i, x in enumerate(changes) if not isinstance(x, SymbolicZero)}
        point, unravel = ravel_pytree({i: values[i] for i in moved})
        direction, _ = ravel_pytree(moved)

        def at(point: jax.Array) -> Any:
            leaves = dict(enumerate(values)) | unravel(point)
            return function(*jax.tree.unflatten(structure, list(leaves.values())))

        if point.size <= _FEW:
            return _by_jacobian(at, point, direction)
        with _is_reversible(True):
            return jax.jvp(at, (point,), (direction,))

    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped


def _by_jacobian(function: Callable[..., Any], point: jax.Array, direction: jax.Array) -> Any:
    """`jax.jvp`, as a product with the whole Jacobian, which reverse mode has only to transpose."""

    def along(axis: jax.Array) -> Any:
        return jax.jvp(function, (point,), (axis,))

    def tangent(result: jax.Array, slopes: jax.Array) -> Any:
        if not jnp.issubdtype(result.dtype, jnp.inexact):
            return np.zeros(result.shape, jax.dtypes.float0)
        return jnp.tensordot(direction, slopes, 1, precision="highest").astype(result.dtype)

    results, jacobian = jax.vmap(along)(jnp.eye(point.size, dtype=point.dtype))
    results = jax.tree.map(lambda x: x[0], results)
    return results, jax.tree.map(tangent, results, jacobian)


def while_loop(
    goes_on: Callable[[Carry], Any], body: Callable[[Carry], Carry], first: Carry, most: int | None
) -> Carry:
    """`lax.while_loop`, for a loop of at `most` trips. With None it has no reverse derivative."""
    if most is None or not _is_reversible.value:
        return lax.while_loop(goes_on, body, first)

    def trip(_: Any, carry: Carry) -> Carry:
        return lax.cond(goes_on(carry), body, lambda same: same, carry)

    return lax.fori_loop(0, most, trip, first)


def with_derivative_of(plain: Callable[[], jax.Array], fast: Callable[[], jax.Array]) -> jax.Array:
    """`fast()`, or under a derivative `plain()`, which gives the same with no `while_loop`."""
    programs = [jax.make_jaxpr(jax.jit(function))() for function in (fast, plain)]

    def run(which: int, inputs: Any) -> jax.Array:
        return jaxpr_as_fun(ClosedJaxpr(programs[which].jaxpr, inputs[which]))()[0]

    either = jax.custom_jvp(partial(run, 0))
    either.defjvp(partial(jax.jvp, partial(run, 1)))
    return either([list(program.consts) for program in programs])


def recomputed(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a loop's body, so that a derivative keeps its inputs and not all that it computes."""
    return jax.checkpoint(function, prevent_cse=False) if _is_reversible.value else function
