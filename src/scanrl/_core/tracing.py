"""Tracing a function once, wherever it is then called."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun


class Once:
    """Like its function, whose Python runs once for each set of shapes and dtypes.

    `jax.jit` alone would run it again inside every mesh, and for weakly typed arguments.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._traced: dict[Any, tuple[Any, Any]] = {}

    def shapes(self, *args: Any) -> Any:
        """The shapes of its results. Arguments may be shapes too."""
        return self._trace(args)[1]

    def __call__(self, *args: Any) -> Any:
        leaves = jax.tree.leaves(args)
        if jax.config.jax_disable_jit or any(map(_varies, leaves)):  # type: ignore[attr-defined]
            return self._function(*args)
        program, shapes = self._trace(args)
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(program)(*leaves))

    def _trace(self, args: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(jax.tree.map(_shape, args))
        key = (structure, *((x.shape, x.dtype) for x in leaves))
        if key not in self._traced:
            trace = jax.make_jaxpr(self._function, return_shape=True)
            self._traced[key] = trace(*jax.tree.unflatten(structure, leaves))
        return self._traced[key]


def _shape(x: Any) -> jax.ShapeDtypeStruct:
    like = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    return jax.ShapeDtypeStruct(like.shape, like.dtype, weak_type=like.weak_type)


def _varies(x: Any) -> bool:
    """Under `shard_map(check_vma=True)`, a program must be traced with the axes in its types."""
    return bool(jax.typeof(x).manual_axis_type.varying)
