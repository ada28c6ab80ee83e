"""One set of spaces for agents whose own spaces differ, and the way between the two.

Observations get zeros at the end of each axis. If their parts differ too, each is first flattened
to one vector. Choices get further options that are never legal, and an agent with fewer choices
gets some that have one option. Continuous actions get further dimensions, which are dropped.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.env.spaces import Leaf, Spaces, box_spaces
from scanrl._core.errors import InputError


def padded_spaces(by_role: Mapping[str, Spaces]) -> Spaces:
    """Spaces that hold those of each role."""
    own = list(by_role.values())
    observation = _padded_leaves([_encoded(spaces) for spaces in own])
    if len(kinds := {spaces.discrete: role for role, spaces in by_role.items()}) > 1:
        raise InputError(
            f"the actions of {kinds[True]} are discrete, and those of {kinds[False]} continuous. "
            "Make them all choices, or all a Box."
        )
    if not own[0].discrete:
        padded = box_spaces(observation, -1, 1, (max(spaces.num_actions for spaces in own),))
    else:
        counts = [_counts(spaces) for spaces in own]
        most = tuple(map(max, itertools.zip_longest(*counts, fillvalue=1)))
        masked = len(set(counts)) > 1 or any(spaces.masked for spaces in own)
        choices = most if any(spaces.choices for spaces in own) else ()
        padded = Spaces(observation, sum(most), masked, choices=choices)
    return replace(padded, role_spaces=tuple(own))


def _encoded(spaces: Spaces) -> Any:
    """The shapes of an observation as an algorithm gets it."""
    raw = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), spaces.observation)
    return jax.eval_shape(spaces.encode, raw)


def _padded_leaves(each: list[Any]) -> Any:
    def widest(*arrays: Any) -> Leaf:
        return Leaf(tuple(map(max, zip(*(x.shape for x in arrays), strict=True))), "float32")

    ranks = [jax.tree.map(lambda x: x.ndim, obs) for obs in each]
    if all(x == ranks[0] for x in ranks):
        return jax.tree.map(widest, *each)
    return Leaf((max(sum(x.size for x in jax.tree.leaves(obs)) for obs in each),), "float32")


def _counts(spaces: Spaces) -> tuple[int, ...]:
    return spaces.choices or (spaces.num_actions,)


def padded_obs(padded: Spaces, obs: Any, batch_axes: int = 1) -> Any:
    """A batch of one role's encoded observations, in the shapes of `padded`."""

    def pad(leaf: Leaf, x: jax.Array) -> jax.Array:
        ends = [(0, n - own) for n, own in zip(leaf.shape, x.shape[batch_axes:], strict=True)]
        return jnp.pad(x.astype(leaf.dtype), [(0, 0)] * batch_axes + ends)

    def flat(x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:batch_axes], math.prod(x.shape[batch_axes:]))

    ranks = jax.tree.map(lambda leaf: batch_axes + len(leaf.shape), padded.observation)
    if jax.tree.map(jnp.ndim, obs) != ranks:
        obs = jnp.concatenate([flat(x) for x in jax.tree.leaves(obs)], axis=batch_axes)
    return jax.tree.map(pad, padded.observation, obs)


def padded_mask(padded: Spaces, own: Spaces, mask: jax.Array | None, rows: int) -> jax.Array | None:
    """One role's masks [rows, its actions], or None for all legal, as masks of `padded`."""
    if not padded.discrete or (mask is None and not padded.masked):
        return None
    mask = jnp.ones((rows, own.num_actions), bool) if mask is None else mask
    parts = jnp.split(mask, np.cumsum(_counts(own))[:-1].tolist(), axis=1)
    pairs = itertools.zip_longest(parts, _counts(padded), fillvalue=jnp.ones((rows, 1), bool))
    return jnp.concatenate([jnp.pad(x, [(0, 0), (0, n - x.shape[1])]) for x, n in pairs], axis=1)


def own_action(padded: Spaces, own: Spaces, action: jax.Array) -> jax.Array:
    """A batch of an algorithm's actions for `padded`, as it would give them for `own`."""
    if not own.discrete:
        return action[:, : own.num_actions]
    if own.choices:
        return action[:, : len(own.choices)]
    return action[:, 0] if padded.choices else action
