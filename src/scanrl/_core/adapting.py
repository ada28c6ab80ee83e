"""What the adapters in `envs/` share. `envs/__init__.py` says what an adapter defines."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from scanrl._core.errors import InputError, suggest
from scanrl._core.task import Snapshot


class Scene(NamedTuple):
    """A task that is shown as a GIF."""

    draw: Callable[[Any, Snapshot, Any], None]  # on a `canvas.Canvas`, given a moment and the task
    milliseconds: int  # for each frame


class Page(NamedTuple):
    """A task that is shown as a web page."""

    write: Callable[[Iterable[Snapshot], Any], str | None]  # None if the task has nothing to show
    note: str  # said when a page is written


def unpacked(result: Any, origin: str, *names: str) -> Any:
    """What a user's method returned, if it is one value for each name."""
    if isinstance(result, tuple | list) and len(result) == len(names):
        return result
    count = len(result) if isinstance(result, tuple | list) else int(result is not None)
    raise InputError(
        f"{origin} returns {count} value{'s' * (count != 1)}. "
        f"Return {len(names)}: {', '.join(names)}."
    )


def construct(factory: Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
    """Call an environment's constructor, naming any argument that it does not take."""
    try:
        return factory(**kwargs)
    except TypeError as error:
        unknown = [name for name in kwargs if f"keyword argument '{name}'" in str(error)]
        if not unknown:
            raise
        known = [name for name in inspect.signature(factory).parameters if name != "kwargs"]
        raise InputError(
            f"env_kwargs has no '{unknown[0]}'. {suggest(unknown[0], known)}"
        ) from None


def converted_params(overrides: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Check `init_params` against the task's own values, and give them the same types."""
    converted = {}
    for name, value in overrides.items():
        if name not in defaults:
            raise InputError(f"init_params has no '{name}'. {suggest(name, defaults)}")
        own = defaults[name]
        if isinstance(own, str) or own is None:
            converted[name] = value
            continue
        given, like = np.asarray(value), np.asarray(own)
        if given.dtype.kind not in ("b" if like.dtype == bool else "iuf") or (
            given.shape != like.shape
        ):
            raise InputError(f"init_params.{name} is {value!r}. Give a value like {like.tolist()}.")
        if like.shape:
            converted[name] = jnp.asarray(given, jnp.result_type(like, given))
        else:
            converted[name] = float(value) if like.dtype.kind == "f" else value
    return converted
