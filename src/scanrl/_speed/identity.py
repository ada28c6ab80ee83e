"""Telling whether two traces would compile to the same program."""

import hashlib
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

# These hold rules for `grad` and `vmap`, which each trace makes anew. By the time that a program
# is compiled, only the function that they call matters.
_CALLED = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


def identity_of(program: ClosedJaxpr) -> Any:
    """All its operations, types and numbers, to compare with `==`.

    A setting of an unknown kind is kept as it is, so at worst equal programs seem to differ.
    """
    seen: dict[int, Any] = {}

    def setting(x: Any) -> Any:
        if isinstance(x, Jaxpr | ClosedJaxpr):
            if id(x) not in seen:
                constants = [_numbers(each) for each in getattr(x, "consts", ())]
                seen[id(x)] = constants, operations(getattr(x, "jaxpr", x))
            return seen[id(x)]
        if isinstance(x, tuple | list):
            return [setting(part) for part in x]
        return _numbers(x) if isinstance(x, float | np.ndarray | jax.Array) else (type(x), x)

    def operations(jaxpr: Jaxpr) -> list[Any]:
        places: dict[Any, int] = {}

        def value(x: Any) -> Any:
            name = _numbers(x.val) if isinstance(x, Literal) else places.setdefault(x, len(places))
            return name, x.aval

        found: list[Any] = [[value(x) for x in (*jaxpr.constvars, *jaxpr.invars)]]
        for step in jaxpr.eqns:
            only = _CALLED.get(step.primitive.name)
            names = [only] if only in step.params else step.params
            settings = {name: setting(step.params[name]) for name in names}
            values = [value(x) for x in (*step.invars, *step.outvars)]
            found.append((step.primitive, step.ctx, settings, values))
        return [*found, [value(x) for x in jaxpr.outvars]]

    return setting(program)


def _numbers(x: Any) -> tuple[Any, ...]:
    is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(x) if is_key else x)
    return array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
