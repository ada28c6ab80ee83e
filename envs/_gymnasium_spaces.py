"""Reading Gymnasium's spaces, and the values that belong to them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from scanrl.suite import InputError, Leaf, kind_of


def is_nested(space: Any) -> bool:
    return kind_of(space) in ("Dict", "Tuple")


def _children(space: Any) -> list[tuple[Any, Any]]:
    """Less those that may be text: a `Text`, or a class of the user's, as MiniGrid's mission is."""
    return [(key, x) for key, x in _all_children(space) if not _may_be_text(x)]


def _all_children(space: Any) -> Any:
    return space.items() if hasattr(space, "items") else enumerate(space)


def _may_be_text(space: Any) -> bool:
    is_own = kind_of(space) is None and type(space).__name__ not in ("Sequence", "Graph", "OneOf")
    return is_own or any(x.__name__ == "Text" for x in type(space).__mro__)


def unread(space: Any, obs: Any) -> Iterator[tuple[Any, Any]]:
    """The parts of an observation that `read` leaves out, each with its space."""
    for key, child in _all_children(space) if is_nested(space) else ():
        if _may_be_text(child):
            yield child, obs.get(key, "") if hasattr(obs, "get") else obs[key]
        else:
            yield from unread(child, obs[key])


def shapeless(space: Any) -> InputError:
    return InputError(
        f"its observation_space has a {type(space).__name__}, which has no fixed shape. "
        "Use a wrapper that turns it into a Box."
    )


def declared(space: Any) -> Any:
    """A tree like the observation, of its arrays' spaces."""
    if kind_of(space) is None:
        raise shapeless(space)
    if not is_nested(space):
        return space
    parts = {str(key): declared(child) for key, child in _children(space)}
    return parts if kind_of(space) == "Dict" else tuple(parts.values())


def read(space: Any, obs: Any) -> Any:
    """An observation as plain dicts and tuples of arrays."""
    if not is_nested(space):
        return np.asarray(obs)
    parts = {str(key): read(child, obs[key]) for key, child in _children(space)}
    return parts if kind_of(space) == "Dict" else tuple(parts.values())


def as_index(leaf: Leaf, space: Any, each_apart: bool) -> Leaf:
    """A `Discrete` or `MultiDiscrete` part. Without `each_apart`, all get the widest range."""
    counts = np.ravel(space.nvec if kind_of(space) == "MultiDiscrete" else space.n)
    starts = np.ravel(space.start)
    ranges = tuple(zip(starts.tolist(), counts.tolist(), strict=True))
    if each_apart and len(set(ranges)) > 1 and len(ranges) == np.prod(leaf.shape):
        return dataclasses.replace(leaf, categories=int(counts.sum()), ranges=ranges)
    start, stop = int(starts.min()), int((starts + counts).max())
    return dataclasses.replace(leaf, categories=stop - start, start=start)


def typed(space: Any, action: Any) -> Any:
    """An action that its space contains."""
    kind = kind_of(space)
    if kind == "Dict":
        return {key: typed(child, action[str(key)]) for key, child in space.items()}
    if kind == "Tuple":
        return tuple(map(typed, space, action))
    if kind == "Discrete":
        return int(action)
    array = np.array(action, space.dtype)
    if kind == "Box":  # float32 may have rounded past a bound
        array.clip(space.low, space.high, out=array)
    return array
