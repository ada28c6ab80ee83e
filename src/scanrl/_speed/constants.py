"""Turning some of a function's constants into arguments, so that one compilation serves any values.

The function is traced as it is written, with Python's own numbers, so it may branch on them or
derive shapes and other numbers from them. Only then are its constants taken out.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from scanrl._speed.tracing import Dataflow, Value, form, scan_sizes

Function = Callable[..., Any]


class Lifted:
    """`function(*like)`, less the constants in which `other(*like)` differs from it.

    `other` only chooses them: `values`, a pytree, are all the function's own.
    """

    def __init__(self, function: Function, other: Function, *like: Any) -> None:
        self._function, self._form = function, form(like)
        self._flow, twin = Dataflow(function, *like), Dataflow(other, *like)
        for flow in (self._flow, twin):
            flow.open_calls(lambda call: True)
            flow.drop_aliases()
        self._names: list[list[Value]] = []  # of the constants that each argument stands for
        self._bodies: dict[Any, list[Lifted]] = {}  # by the equation of a loop or a branch
        if _outline(self._flow) == _outline(twin) and not self._flow.has_effects:
            self._names = _differing(self._flow, twin)
            for own, changed in zip(self._flow.operations, twin.operations, strict=True):
                self._lift_bodies(own.equation, changed.equation)
        inner = [[body.values for body in bodies] for bodies in self._bodies.values()]
        self.values: Any = [_numbers(self._flow, names[0]) for names in self._names], inner

    def _lift_bodies(self, own: Any, changed: Any) -> None:
        pairs = zip(_bodies_of(own), _bodies_of(changed), strict=False)
        bodies = [Lifted(jaxpr_as_fun(a), jaxpr_as_fun(b), *a.in_avals) for a, b in pairs]
        if len(bodies) == len(_bodies_of(own)) and jax.tree.leaves([x.values for x in bodies]):
            self._bodies[own] = bodies

    def given(self, values: Any) -> Function:
        """The function again, from `values`, which may now be traced."""
        if not jax.tree.leaves(values):
            return self._function
        flow, (own, inner) = self._flow, values
        constants = {name: x for names, x in zip(self._names, own, strict=True) for name in names}
        stand_ins = {
            equation: functools.partial(_rebuilt, equation, list(map(Lifted.given, bodies, each)))
            for (equation, bodies), each in zip(self._bodies.items(), inner, strict=True)
        }

        def function(*args: Any) -> Any:
            if form(args) != self._form:
                return self._function(*args)
            inputs = dict(zip(flow.inputs, jax.tree.leaves(args), strict=True))
            results = flow.run(flow.outputs, constants | inputs, stand_ins.get)
            return jax.tree.unflatten(jax.tree.structure(flow.result), results)

        return function


def _outline(flow: Dataflow) -> list[Any]:
    return [(x.equation.primitive, len(x.inputs)) for x in flow.operations]


def _numbers(flow: Dataflow, name: Value) -> np.ndarray:
    return np.asarray(flow.constants[name], flow.like(name).dtype)


def _differing(flow: Dataflow, twin: Dataflow) -> list[list[Value]]:
    """Equal constants form a group, so that XLA still merges what is computed twice."""
    operands = ([*(x for op in f.operations for x in op.inputs), *f.outputs] for f in (flow, twin))
    groups: dict[Any, list[Value]] = {}
    for ours, theirs in dict.fromkeys(zip(*operands, strict=False)):
        if ours in flow.constants and theirs in twin.constants and not flow.is_key(ours):
            own, changed = _numbers(flow, ours), _numbers(twin, theirs)
            if own.shape == changed.shape and own.tobytes() != changed.tobytes():
                key = own.shape, own.dtype, own.tobytes(), changed.tobytes()
                groups.setdefault(key, []).append(ours)
    return list(groups.values())


def _bodies_of(equation: Any) -> Sequence[Any]:
    match equation.primitive.name:
        case "scan" if scan_sizes(equation):
            return [equation.params["jaxpr"]]
        case "while":
            return [equation.params["cond_jaxpr"], equation.params["body_jaxpr"]]
        case "cond" if not equation.params.get("branches_platforms"):
            return equation.params["branches"]
    return []


def _rebuilt(equation: Any, bodies: list[Function], /, *args: Any, **_: Any) -> Sequence[Any]:
    """A loop or a branch, with functions in place of its `_bodies_of`."""
    params = equation.params
    if equation.primitive.name == "cond":
        return jax.lax.switch(args[0], bodies, *args[1:])
    if equation.primitive.name == "while":
        tested, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return jax.lax.while_loop(
            lambda carry: bodies[0](*args[:tested], *carry)[0],
            lambda carry: bodies[1](*args[tested:fixed], *carry),
            list(args[fixed:]),
        )
    fixed, carried = scan_sizes(equation) or (0, 0)

    def step(carry: list[Any], xs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = bodies[0](*args[:fixed], *carry, *xs)
        return results[:carried], results[carried:]

    first, xs = list(args[fixed : fixed + carried]), args[fixed + carried :]
    last, ys = jax.lax.scan(step, first, xs, params["length"], params["reverse"], params["unroll"])
    return [*last, *ys]
