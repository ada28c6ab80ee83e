"""Writes to one cell of a small array, as in a grid world, in a form that an accelerator fuses.

`grid.at[row, column].set(x)` is a scatter, which starts a kernel of its own and often a copy.
`where(is_that_cell, x, grid)` is the same, and joins the operations around it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from scanrl._core.dataflow import Dataflow
from scanrl._cpu import switch

_SMALL = 4096  # elements


def with_selects(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of one environment, with such writes replaced. On a CPU it is left alone."""
    if switch.is_on():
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
