"""Whether an object that was made again from its source is like the one in memory."""

import dataclasses
import dis
import functools
import inspect
from collections.abc import Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

_DEEPEST = 40


class Comparison:
    """Classes and functions count as alike if they have the same names, data and constants."""

    def __init__(self) -> None:
        self._seen: dict[tuple[int, int], tuple[Any, Any]] = {}  # held, so that no id is reused

    def alike(self, a: Any, b: Any, depth: int = 0) -> bool:
        if a is b or (id(a), id(b)) in self._seen or depth > _DEEPEST:
            return True
        self._seen[id(a), id(b)] = a, b
        if type(a).__name__ != type(b).__name__:
            return False
        if isinstance(a, str | bytes | int | float | complex):
            return bool(a == b or (a != a and b != b))
        if isinstance(a, np.ndarray | np.generic | jax.Array):
            return a.dtype == b.dtype and a.shape == b.shape and _bytes(a) == _bytes(b)
        if isinstance(a, ModuleType):
            return a.__name__ == b.__name__
        ours, theirs = _parts(a), _parts(b)
        if isinstance(a, FunctionType) and a.__code__ is b.__code__:  # a library made both
            ours, theirs = (
                x + [c.cell_contents for c in f.__closure__ or ()]
                for x, f in ((ours, a), (theirs, b))
            )
        return len(ours) == len(theirs) and all(
            self.alike(x, y, depth + 1) for x, y in zip(ours, theirs, strict=True)
        )


def _bytes(array: Any) -> bytes:
    is_key = jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array).tobytes()


def _parts(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, type):
        return _class_parts(value)
    if isinstance(value, property | functools.cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if hasattr(value, "__wrapped__"):
        return [inspect.unwrap(value)]
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, CodeType):
        names = {*value.co_names, *value.co_freevars, *value.co_varnames, *value.co_cellvars}
        steps = dis.get_instructions(value)
        operators = [x.argrepr for x in steps if x.opname in ("BINARY_OP", "COMPARE_OP")]
        return [names, operators, [x for x in value.co_consts if not isinstance(x, str)]]
    try:
        return [x for x in value.__reduce_ex__(4) if not hasattr(x, "__next__")]
    except Exception:  # it cannot be looked into
        return []


def _class_parts(cls: type) -> list[Any]:
    own: Mapping[str, Any] = {
        name: value
        for name, value in vars(cls).items()
        if not name.startswith("__") or name in ("__call__", "__init__", "__post_init__")
    }
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    declared = [(field.name, field.default, field.default_factory) for field in fields]
    return [cls.__name__, cls.__bases__, declared, sorted(own.items())]
