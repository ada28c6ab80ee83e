"""Reading an action space. Suites give its kinds the same names, so they are known by those."""

import dataclasses
import math
from typing import Any

import numpy as np

from scanrl._core.errors import InputError
from scanrl._core.spaces import Form, Spaces, box_spaces

_KINDS = ("Discrete", "MultiDiscrete", "MultiBinary", "Box", "Tuple", "Dict")


def kind_of(space: Any) -> str | None:
    return next((cls.__name__ for cls in type(space).__mro__ if cls.__name__ in _KINDS), None)


def spaces_for(observation: Any, space: Any, masked: bool = False) -> Spaces:
    """A task's `Spaces`, from its observation's `Leaf`s and its action space."""
    if kind_of(space) == "Discrete":
        return Spaces(observation, int(space.n), masked, action_start=_starts(space)[0])
    parts: list[Any] = []
    form = _form(space, parts)
    boxes = [part for part in parts if kind_of(part) == "Box"]
    if not boxes:
        choices = tuple(count for part in parts for count in _counts(part))
        if not choices or min(choices) < 1:
            raise InputError("a part of its action space is empty. Give each one choice or more.")
        return Spaces(observation, sum(choices), masked, choices=choices, action_form=form)
    is_whole = {np.dtype(box.dtype or float).kind in "iub" for box in boxes}
    if len(boxes) < len(parts) or len(is_whole) > 1:
        raise InputError(
            "its actions are partly discrete and partly continuous, which no algorithm here "
            "handles. Make every part a choice, or every part a Box of floats."
        )
    dtype = "int32" if is_whole.pop() else "float32"
    if kind_of(space) == "Box":
        return box_spaces(observation, space.low, space.high, _shape(space), dtype)
    low, high = (
        np.concatenate([np.broadcast_to(getattr(box, end), _shape(box)).ravel() for box in boxes])
        for end in ("low", "high")
    )
    flat = box_spaces(observation, low, high, low.shape, dtype)
    return dataclasses.replace(flat, action_form=form)


def _form(space: Any, parts: list[Any]) -> Form:
    """How a space nests its arrays, whose own spaces are added to `parts` in order."""
    kind = kind_of(space)
    if kind == "Dict":
        return "dict", tuple((str(name), _form(x, parts)) for name, x in space.spaces.items())
    if kind == "Tuple":
        return "tuple", tuple(_form(x, parts) for x in space.spaces)
    if kind is None:
        raise InputError(
            f"its action space has {'None' if space is None else f'a {type(space).__name__}'}. "
            f"Use {', '.join(_KINDS[:4])}, or a Tuple or Dict of them."
        )
    parts.append(space)
    return "array", (_shape(space), () if kind == "Box" else _starts(space))


def _shape(space: Any) -> tuple[int, ...]:
    return tuple(int(n) for n in np.atleast_1d(space.shape))


def _counts(space: Any) -> list[int]:
    if kind_of(space) == "MultiBinary":
        return [2] * math.prod(_shape(space))
    return np.ravel(space.nvec if kind_of(space) == "MultiDiscrete" else space.n).tolist()


def _starts(space: Any) -> tuple[int, ...]:
    return tuple(np.broadcast_to(getattr(space, "start", 0), _shape(space)).ravel().tolist())
