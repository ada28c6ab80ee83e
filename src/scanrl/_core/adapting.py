"""What the adapters in `envs/` share. `envs/__init__.py` says what an adapter defines."""

import copy
import dataclasses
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
    milliseconds: int | Callable[[Any], float]  # for each step, or a function of the task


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
    for name, value in _dotted(overrides, defaults).items():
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


def _dotted(overrides: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
    """A command line nests a name like `opt.timestep`. Join its parts again."""
    found: dict[str, Any] = {}
    for name, value in overrides.items():
        is_stem = name not in known and any(str(x).startswith(f"{name}.") for x in known)
        if is_stem and value and isinstance(value, Mapping):
            found |= _dotted({f"{name}.{inner}": x for inner, x in value.items()}, known)
        else:
            found[name] = value
    return found


def fields_of(params: Any) -> dict[str, Any]:
    """A task's parameters by name, whatever holds them."""
    if dataclasses.is_dataclass(params):
        return {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    if hasattr(params, "_asdict"):
        return params._asdict()
    return dict(params) if isinstance(params, Mapping) else getattr(params, "__dict__", {})


def traceable_fields(params: Any) -> dict[str, Any]:
    """Those that are not marked static. One that is annotated `float` is given as a float."""
    found = fields_of(params)
    for field in dataclasses.fields(params) if dataclasses.is_dataclass(params) else ():
        if field.metadata.get("static") or not field.metadata.get("pytree_node", True):
            del found[field.name]
        elif field.type in (float, "float") and type(found[field.name]) is int:
            found[field.name] = float(found[field.name])
    return found


def replaced(params: Any, changes: Mapping[str, Any]) -> Any:
    if dataclasses.is_dataclass(params) and changes.keys() <= fields_of(params).keys():
        return dataclasses.replace(params, **changes)  # type: ignore[type-var]
    if hasattr(params, "_replace"):
        return params._replace(**changes)
    if isinstance(params, Mapping) and not isinstance(params, dict):
        return {**params, **changes}
    changed = copy.copy(params)
    (changed if isinstance(changed, dict) else vars(changed)).update(changes)
    return changed


def as_mask(mask: Any) -> Any:
    """A user's mask as an array, or for several choices as dicts and tuples of them."""
    if isinstance(mask, Mapping):
        return {name: as_mask(part) for name, part in mask.items()}
    if isinstance(mask, tuple | list):
        parts = tuple(map(as_mask, mask))
        if any(getattr(part, "ndim", 1) for part in parts):
            return parts
    return jnp.asarray(mask)
