"""Small operations on pytrees of arrays."""

from typing import Any

import jax
import jax.numpy as jnp


def where(flag: jax.Array, yes: Any, no: Any) -> Any:
    """Choose between two batched pytrees, row by row."""
    return jax.tree.map(
        lambda a, b: jnp.where(flag.reshape(flag.shape + (1,) * (a.ndim - flag.ndim)), a, b),
        yes,
        no,
    )


def form(tree: Any) -> Any:
    """What a loop must keep the same: the structure, and each array's shape and dtype."""
    return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def first_change(before: Any, after: Any) -> tuple[str, str, str] | None:
    """The path of the first array whose dtype or shape differs, and what it is in each tree."""

    def described(tree: Any) -> dict[str, str]:
        leaves = jax.tree.leaves_with_path(tree)
        return {jax.tree_util.keystr(path): f"{x.dtype}{list(x.shape)}" for path, x in leaves}

    was, now = described(before), described(after)
    changed = (path for path in was | now if was.get(path) != now.get(path))
    return next(((x, was.get(x, "missing"), now.get(x, "missing")) for x in changed), None)


def is_finite(tree: Any) -> jax.Array:
    floats = [x.ravel() for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.isfinite(jnp.concatenate([jnp.zeros(0, jnp.float32), *floats])).all()  # one kernel


def strong(tree: Any) -> Any:
    """Arrays without weak types, which would differ between a new state and a restored one."""
    arrays = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda x: jnp.asarray(x, x.dtype) if jax.typeof(x).weak_type else x, arrays)
