"""Tasks whose class declares an `action_space` and an `observation_space`, as Gymnasium's do."""

import dataclasses
import functools
import inspect
import math
from typing import Any

import jax
import numpy as np

from scanrl._core.actions import kind_of, spaces_for
from scanrl._core.errors import InputError
from scanrl._core.spaces import Bounds, Leaf, Spaces, box_spaces, leaves_of
from scanrl._core.task import Snapshot, Task


class DeclaringTask(Task):
    """Each space is an attribute of `env`, or a method that may take `params`."""

    params: Any = None
    binary = False  # whether its observations hold only 0 and 1

    def _is(self, space: Any, kind: str) -> bool:
        return kind_of(space) == kind

    def find_spaces(self, first: Snapshot) -> Spaces:
        """Shapes and dtypes come from a real observation, as several tasks declare wrong ones."""

        def describe(leaf: Leaf, space: Any) -> Leaf:
            if not (self._is(space, "Discrete") and leaf.shape == ()):
                return dataclasses.replace(leaf, binary=self.binary)
            return dataclasses.replace(leaf, categories=int(space.n), start=_start(space))

        leaves, masked = leaves_of(first.obs), first.mask is not None
        if self.is_own:
            self._compare(leaves)
        observation = jax.tree.map(describe, leaves, _declared(leaves, self.observation_space))
        action, origin = self._space("action_space"), self.origin("action_space")
        if self._is(action, "Discrete"):
            return Spaces(observation, int(action.n), masked, action_start=_start(action))
        if any(self._is(action, x) for x in ("MultiDiscrete", "MultiBinary", "Tuple", "Dict")):
            return spaces_for(observation, action, masked)
        if not self._is(action, "Box"):
            kind = f"{type(action).__module__.split('.')[0]}'s {type(action).__name__}"
            raise InputError(
                f"{origin} gives {'None' if action is None else kind}. "
                "Use a Discrete or a Box, a MultiDiscrete or a MultiBinary, or a Tuple or Dict of "
                "them, as gymnasium.spaces has them."
            )
        is_whole = np.dtype(action.dtype or float).kind in "iub"
        dtype = jax.dtypes.canonicalize_dtype(action.dtype).name if is_whole else "float32"
        return box_spaces(observation, *self._box(action), dtype)

    def _compare(self, leaves: Any) -> None:
        origin = self.origin("observation_space")

        def compare(path: Any, leaf: Leaf, space: Any) -> None:
            if self.observation_space is None or _shape(space) == leaf.shape:
                return
            said = "no such array" if _shape(space) is None else f"shape {_shape(space)}"
            self.warn(
                f"observation{jax.tree_util.keystr(path)} has shape {leaf.shape}, but {origin} "
                f"declares {said}. What is returned is used."
            )

        jax.tree.map_with_path(compare, leaves, _declared(leaves, self.observation_space))

    def declared_bounds(self) -> Any:
        def bounds(leaf: Leaf, space: Any) -> Bounds | None:
            if self._is(space, "Box") and _fits(space, leaf.shape):
                return Bounds(np.asarray(space.low), np.asarray(space.high))
            return None

        leaves = self.spaces.observation
        return jax.tree.map(bounds, leaves, _declared(leaves, self.observation_space))

    @functools.cached_property
    def observation_space(self) -> Any:
        try:
            return self._space("observation_space")
        except NotImplementedError:
            return None
        except Exception as error:  # its suite may never ask for it
            self.warn(
                f"{self.origin('observation_space')} raised {error!r}, so it is left unread: "
                "an index is not shown one-hot."
            )
            return None

    def _space(self, name: str) -> Any:
        space = getattr(self.env, name)
        if not callable(space):
            return space
        return space(self.params) if inspect.signature(space).parameters else space()

    def _box(self, box: Any) -> tuple[Any, Any, tuple[int, ...]]:
        """An action Box's low, high and shape. Bounds that contradict the shape overrule it."""
        shape = _shape(box)
        if shape is not None and _fits(box, shape):
            return box.low, box.high, shape
        low, high = np.broadcast_arrays(box.low, box.high)
        if shape is not None and low.size == math.prod(shape):
            return low.reshape(shape), high.reshape(shape), shape
        self.warn(
            f"{self.origin('action_space')} declares shape {shape}, but bounds of shape "
            f"{low.shape}. Actions take the shape of the bounds."
        )
        return low, high, low.shape


def _start(space: Any) -> int:
    return int(getattr(space, "start", 0))


def _shape(space: Any) -> tuple[int, ...] | None:
    try:
        return tuple(int(n) for n in np.atleast_1d(space.shape))
    except (AttributeError, TypeError, ValueError):  # it declares none that can be read
        return None


def _fits(box: Any, shape: tuple[int, ...]) -> bool:
    try:
        return np.broadcast_shapes(np.shape(box.low), np.shape(box.high), shape) == shape
    except ValueError:
        return False


def _declared(leaves: Any, space: Any) -> Any:
    """A tree like `leaves`, with the space that is declared for each, or None."""
    children: Any = getattr(space, "spaces", space)
    if isinstance(leaves, dict):
        named = {str(k): x for k, x in children.items()} if hasattr(children, "items") else {}
        return {name: _declared(x, named.get(name)) for name, x in leaves.items()}
    if isinstance(leaves, tuple):
        listed = dict(enumerate(children if isinstance(children, list | tuple) else ()))
        return tuple(_declared(x, listed.get(index)) for index, x in enumerate(leaves))
    return space
