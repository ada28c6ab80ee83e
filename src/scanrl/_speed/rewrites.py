"""Rewriting an environment's operations into forms that an accelerator fuses.

A write to one cell of a small grid becomes a select. A short loop is unrolled: a trip of MJX's line
search is 11 kernels as a loop's body, and under 4 when unrolled.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from scanrl._speed import cpu
from scanrl._speed.tracing import Dataflow, work_of

_SMALL = 4096  # elements
_FEW_TRIPS = 10
_SHORT_TRIP = 1500  # operations in a trip; more would take long to compile, and gain little


def with_selects(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of one environment, with such writes replaced. On a CPU it is left alone."""
    if cpu.use_cpu_path():
        return function

    def replaced(*args: Any) -> Any:
        flow = Dataflow(function, *args)
        if flow.has_effects:
            return function(*args)
        flow.open_calls(_has_cell_write)
        given = dict(zip(flow.inputs, jax.tree.leaves(args), strict=True))
        results = flow.run(flow.outputs, given, lambda x: _write if _is_cell_write(x) else None)
        return jax.tree.unflatten(jax.tree.structure(flow.result), results)

    return replaced


def _has_cell_write(equation: Any) -> bool:
    if equation.primitive.name != "jit":
        return _is_cell_write(equation)
    return any(map(_has_cell_write, equation.params["jaxpr"].eqns))


def _is_cell_write(equation: Any) -> bool:
    """Whether it sets one index along some axes, and everything along the rest."""
    if equation.primitive.name != "scatter" or equation.params["update_jaxpr"] is not None:
        return False
    (grid, index, new), axes = (
        (x.aval for x in equation.invars),
        equation.params["dimension_numbers"],
    )
    rest = tuple(n for axis, n in enumerate(grid.shape) if axis not in axes.inserted_window_dims)
    is_plain = sorted(axes.scatter_dims_to_operand_dims) == list(axes.inserted_window_dims)
    is_numeric = not jax.dtypes.issubdtype(grid.dtype, jax.dtypes.extended)
    return grid.size <= _SMALL and index.ndim == 1 and new.shape == rest and is_plain and is_numeric


def _write(grid: Array, index: Array, new: Array, **options: Any) -> Array:
    """Cells are numbered, so that finding one takes a single comparison with a constant."""
    axes = options["dimension_numbers"].scatter_dims_to_operand_dims
    numbers, wanted, is_inside = np.zeros((1,) * grid.ndim, np.int32), jnp.int32(0), jnp.bool(True)
    for place, axis in enumerate(axes):
        at, size = index[place].astype(jnp.int32), grid.shape[axis]
        if options["mode"] == lax.GatherScatterMode.CLIP:
            at = at.clip(0, size - 1)
        numbers = numbers * size + np.indices(grid.shape, np.int32, sparse=True)[axis]
        wanted, is_inside = wanted * size + at, is_inside & (at >= 0) & (at < size)
    is_cell = numbers == jnp.where(is_inside, wanted, -1)
    return jnp.where(is_cell, jnp.expand_dims(new, sorted(axes)), grid)


def with_short_loops_unrolled(function: Callable[..., Any]) -> Callable[..., Any]:
    """On a CPU it is left alone."""
    if cpu.use_cpu_path() or jax.config.values["jax_disable_jit"]:
        return function

    def replaced(*args: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        results = jaxpr_as_fun(_unrolled(program))(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return replaced


def _unrolled(x: Any) -> Any:
    """A program, or any other parameter of an equation. What has no such loop stays itself."""
    if type(x) is tuple:
        parts = tuple(map(_unrolled, x))
        return x if _are_same(parts, x) else parts
    if isinstance(x, Jaxpr):
        equations = list(map(_equation, x.eqns))
        return x if _are_same(equations, x.eqns) else x.replace(eqns=equations)
    if isinstance(x, ClosedJaxpr):  # a class of its own before JAX 0.11
        inner = _unrolled(x.jaxpr)
        return x if inner is x.jaxpr else x.replace(jaxpr=inner)
    return x


def _equation(equation: Any) -> Any:
    given = equation.params
    if equation.primitive.name == "scan" and 1 < given["length"] <= _FEW_TRIPS:
        work = work_of([equation])
        if work.written <= _SHORT_TRIP and work.run == work.written * given["length"]:  # innermost
            return equation.replace(params=given | {"unroll": given["length"]})
    params = {name: _unrolled(x) for name, x in given.items()}
    return (
        equation if _are_same(params.values(), given.values()) else equation.replace(params=params)
    )


def _are_same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
