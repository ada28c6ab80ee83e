"""What the adapters in `envs/` share."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from scanrl._core.errors import InputError, suggest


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
