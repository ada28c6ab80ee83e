"""Reading the observations and masks that a user gives to a loaded policy.

What is not yet in JAX stays in NumPy, as one operation of JAX takes as long as a small policy.
"""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.env.spaces import Leaf, Spaces, legal, plain
from scanrl._core.errors import InputError

_PLAIN = (list, tuple, int, float, np.generic)


def only(observation: Any, keys: Collection[str] | None) -> Any:
    """Those keys of a dict observation; all of it for None."""
    return observation if keys is None else {key: observation[key] for key in keys}


def filled(observation: Any, obs: Any) -> Any:
    """The batch `obs`, with zeros for the keys of the task's `observation` that it lacks."""
    if not isinstance(observation, dict):
        return obs
    count = jax.tree.leaves(obs)[0].shape[0]
    rest = {key: part for key, part in observation.items() if key not in obs}
    return obs | jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), rest)


def read_obs(
    observation: Any, obs: Any, needed: Collection[str] | None, reader: str
) -> tuple[Any, tuple[int, ...]]:
    """`obs` as arrays, and its batch shape: () or (B,). It may lack keys that are not `needed`."""
    wanted = only(observation, needed)
    try:
        if isinstance(observation, dict):
            obs = _by_name(obs)
            if lacking := [x for x, part in wanted.items() if part != {} and x not in obs]:
                raise InputError(
                    f"obs is not of this task's form: it has no '{lacking[0]}', which {reader} "
                    f"reads. Give arrays of shape {_shapes(wanted)}."
                )
            observation = only(observation, [x for x in observation if x in obs or x in wanted])
        obs = _arrays(observation, obs)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError):
        raise InputError(
            f"obs is not of this task's form. Give arrays of shape {_shapes(wanted)}."
        ) from None
    parts, leaves = jax.tree.leaves(obs), jax.tree.leaves(observation)
    lead = parts[0].shape[:1] if parts[0].ndim > len(leaves[0].shape) else ()
    for array, leaf in zip(parts, leaves, strict=True):
        if array.shape != lead + leaf.shape:
            shapes = _shapes(observation)
            raise InputError(f"obs has shape {array.shape}. Give {shapes}, or a batch of that.")
    return obs, lead


def _shapes(observation: Any) -> Any:
    return jax.tree.map(lambda leaf: list(leaf.shape), observation)


def as_jax(given: Any) -> jax.Array:
    return given if isinstance(given, jax.Array) else jnp.asarray(given)


def _as_is(given: Any, dtype: Any = None) -> Any:
    """An array of JAX, or plain numbers in NumPy. None for all else, which JAX judges."""
    if type(given) is not np.ndarray and not isinstance(given, _PLAIN):
        is_ready = isinstance(given, jax.Array) and (dtype is None or given.dtype == dtype)
        return given if is_ready else None
    try:
        found = np.asarray(given).dtype
    except TypeError:  # a list of traced values
        return None
    if found.kind not in "biuf":
        return None
    return np.asarray(given, jax.dtypes.canonicalize_dtype(dtype or found))


def _arrays(like: Any, given: Any) -> Any:
    """The parts of `given` that the policy was trained on. Others, such as text, are left out."""
    if isinstance(like, Leaf):
        if (array := _as_is(given, like.dtype)) is not None:
            return array
        parts = jax.tree.leaves(given, is_leaf=lambda x: x is None)
        if any(x is None or isinstance(x, str) for x in parts):  # to skip one would shift the rest
            raise InputError(f"obs holds None or text. Give numbers of shape {list(like.shape)}.")
        return jnp.asarray(plain(given), like.dtype)
    if isinstance(like, dict):
        named = _by_name(given) if like else {}
        return {name: _arrays(part, named.get(name)) for name, part in like.items()}
    if not isinstance(parts := plain(given), tuple):
        raise TypeError
    return tuple(_arrays(*pair) for pair in zip(like, parts, strict=True))


def _by_name(given: Any) -> dict[str, Any]:
    """The parts of a mapping, a named tuple or a dataclass."""
    if hasattr(given, "_asdict"):
        given = given._asdict()
    if not hasattr(given, "items") and not isinstance(given := plain(given), dict):
        raise TypeError
    return {str(name): part for name, part in given.items() if part is not None}


def read_mask(spaces: Spaces, mask: Any, lead: tuple[int, ...]) -> Any:
    """`mask` as [*lead, num_actions]. One environment's mask may stand for a whole batch."""
    shape = (*lead, spaces.num_actions)
    if mask is None:
        return None
    if not spaces.discrete:
        raise InputError("a mask was given, but this task's actions are continuous.")
    try:
        if (flat := _as_is(mask)) is None and not isinstance(mask, dict):
            flat = jnp.asarray(mask)
    except (ValueError, TypeError, OverflowError):  # as for parts of different sizes
        flat = None
    if flat is not None and flat.shape in (shape, shape[-1:]):
        return _broadcast(flat, shape)
    if not spaces.choices:
        found = "is not an array" if flat is None or not flat.ndim else f"has shape {flat.shape}"
        raise InputError(f"mask {found}. Give {shape}.")
    try:
        parts = _mask_arrays(mask, lead)
        if sum(x.size for x in jax.tree.leaves(parts)) == spaces.num_actions:
            return _broadcast(spaces.flat_mask(parts), shape)
        if lead and all(x.shape[:1] == lead for x in jax.tree.leaves(parts)):
            return jax.vmap(spaces.flat_mask)(parts)
    except (InputError, ValueError, TypeError):
        pass
    raise InputError(
        f"mask does not fit choices of {list(spaces.choices)} options. Give an array of shape "
        f"{shape}, or one array for each choice, in the dicts and tuples of the task's action."
    )


def legal_actions(spaces: Spaces, mask: jax.Array | None, count: int) -> jax.Array | None:
    """What an algorithm gets for a batch of masks from `read_mask`."""
    if mask is None:
        return jnp.ones((count, spaces.num_actions), bool) if spaces.masked else None
    return jax.vmap(legal)(mask)


def _broadcast(x: Any, shape: tuple[int, ...]) -> Any:
    if x.shape == shape:
        return x
    return (jnp if isinstance(x, jax.Array) else np).broadcast_to(x, shape)


def _mask_arrays(mask: Any, lead: tuple[int, ...]) -> Any:
    if hasattr(mask, "items"):
        return {name: _mask_arrays(part, lead) for name, part in mask.items()}
    if not isinstance(mask, tuple | list) or all(map(np.isscalar, mask)):
        array = _as_is(mask, bool)
        array = jnp.asarray(mask, bool) if array is None else array
        return array if array.ndim else array[None]
    if isinstance(mask, list) and (len(mask),) == lead != (1,):
        raise ValueError  # it could as well list the environments as the choices
    return tuple(_mask_arrays(part, lead) for part in mask)
