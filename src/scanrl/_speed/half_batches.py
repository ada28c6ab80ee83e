"""An update on two cores, each of which takes every other row of the batch.

A matrix product is halved by its rows, and what follows from it stays halved for as long as
`half_rules` knows how. The lanes meet only when nothing else is left to do, and then exchange all
that is waited for, such as a network's gradients. So any function keeps its results, up to
rounding, even one that mixes a batch's rows. The `flashsac` benchmark gains 1.4 times.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.flatten_util import ravel_pytree

from scanrl._speed import lanes
from scanrl._speed.half_rules import SUM, Rule, rule_for
from scanrl._speed.jax_internals import blamed_on
from scanrl._speed.lanes import LANE
from scanrl._speed.tracing import Dataflow, Operation, Value

_FEW_ROWS = 32
_EXCHANGE = 2**21  # multiplications; halving fewer saves less than one exchange costs
_JOINED = 2**14  # elements; a larger array is exchanged on its own, which saves copying it
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}

# Where this is false, as for PPO, the lanes are left to `scan`, which gives each a network.
allowed = jax.make_user_context(False)


class _Round(NamedTuple):
    steps: list[tuple[Operation, Rule | None]]  # those without a rule are done whole on both lanes
    exchanged: dict[Value, int]  # after them; each with the axis along which it is halved, or SUM


def shared(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, on two cores if the member has a spare one and the work repays it."""
    if not (allowed.value and lanes.has_spare()) or jax.config.values["jax_disable_jit"]:
        return function

    def on_both(*args: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
        run = jaxpr_as_fun(program) if lanes.are_used_by(program) else partial(_run, program)
        results = run(*jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return on_both


def _run(program: ClosedJaxpr, *args: Any) -> list[Array]:
    def plain(consts: Any, args: Any) -> list[Array]:
        return jaxpr_as_fun(ClosedJaxpr(program.jaxpr, consts))(*args)

    given = list(program.consts), args
    flow = Dataflow(plain, *given)
    flow.operations = [x for operation in flow.operations for x in _opened(flow, operation)]
    flow.drop_aliases()
    flow.operations = flow.needed_for(flow.outputs)
    if flow.has_effects or not _is_worth_it(flow, rounds := _plan(flow)):
        return plain(*given)
    halved = jax.custom_jvp(lambda *given: _follow(flow, rounds, jax.tree.leaves(given)))
    halved.defjvp(partial(jax.jvp, plain))  # whose calls still have their own derivatives
    return halved(*given)


def _opened(flow: Dataflow, operation: Operation) -> list[Operation]:
    equation = operation.equation
    if equation is None or not (key := _CALLS.get(equation.primitive.name)):
        return [operation]
    call = operation._replace(equation=equation.replace(params={"jaxpr": equation.params[key]}))
    return [x for inner in flow.opened(call) for x in _opened(flow, inner)]


def _plan(flow: Dataflow) -> list[_Round]:
    unknown = {x for operation in flow.operations for x in operation.outputs}
    parts: dict[Value, int] = {}  # what neither lane has whole
    rounds, left = [], flow.operations
    while left:
        steps, wanted, waiting = [], list(flow.outputs), []
        for operation in left:
            if not unknown.isdisjoint(operation.inputs):
                waiting.append(operation)
                continue
            rule = _rule(operation, parts)
            if rule is None and not parts.keys().isdisjoint(operation.inputs):
                waiting.append(operation)
                wanted += operation.inputs
                continue
            steps.append((operation, rule))
            unknown.difference_update(operation.outputs)
            parts |= dict.fromkeys(operation.outputs, rule.output) if rule else {}
        rounds.append(_Round(steps, {x: parts.pop(x) for x in wanted if x in parts}))
        left = waiting
    return rounds


def _rule(operation: Operation, parts: dict[Value, int]) -> Rule | None:
    """One that suits the operands as the lanes have them."""
    equation, axes = operation.equation, [parts.get(x) for x in operation.inputs]
    halved = [(place, axis) for place, axis in enumerate(axes) if axis is not None]
    if SUM in axes and set(axes) != {SUM}:
        return None
    if halved:
        rule = rule_for(equation, *halved[0])
        return rule if rule and all(rule.inputs[place] == axis for place, axis in halved) else None
    if equation.primitive.name != "dot_general":
        return None
    (summed, _), (batch, _) = equation.params["dimension_numbers"]
    for axis, rows in enumerate(equation.invars[0].aval.shape):
        if axis not in (*summed, *batch) and rows >= _FEW_ROWS and rows % 2 == 0:
            return rule_for(equation, 0, axis)
    return None


def _is_worth_it(flow: Dataflow, rounds: list[_Round]) -> bool:
    def multiplications(product: Operation) -> int:
        (summed, _), _ = product.equation.params["dimension_numbers"]
        depth = math.prod(flow.like(product.inputs[0]).shape[axis] for axis in summed)
        return depth * flow.like(product.outputs[0]).size

    halved = [operation for steps, _ in rounds for operation, rule in steps if rule]
    work = sum(multiplications(x) for x in halved if x.equation.primitive.name == "dot_general")
    return work > _EXCHANGE * sum(bool(exchanged) for _, exchanged in rounds)


def _follow(flow: Dataflow, rounds: list[_Round], given: list[Array]) -> list[Array]:
    made = {x: operation for operation in flow.operations for x in operation.outputs}
    read = [*flow.outputs, *(x for operation in flow.operations for x in operation.inputs)]
    first = [x for x in read if x not in made]  # inputs and constants
    whole = dict(
        zip(first, flow.run(first, dict(zip(flow.inputs, given, strict=True))), strict=True)
    )
    parts: dict[Value, Array] = {}
    lane = lax.axis_index(LANE)

    def operand(value: Value, axis: int | None) -> Array:
        if axis is None or value in parts:
            return (whole if axis is None else parts)[value]
        if value in made and len(made[value].inputs) == 1:  # keep a layer's transposes after this
            equation, (source,), _ = made[value]
            if equation.primitive.name in ("transpose", "optimization_barrier") and source in whole:
                before = equation.params.get("permutation", range(axis + 1))[axis]
                return _bind(equation, [operand(source, before)], {})[0]
        x = whole[value]
        pairs = x.reshape(*x.shape[:axis], x.shape[axis] // 2, 2, *x.shape[axis + 1 :])
        return lax.dynamic_index_in_dim(pairs, lane, axis + 1, False, allow_negative_indices=False)

    for steps, exchanged in rounds:
        for (equation, inputs, outputs), rule in steps:
            axes, _, params = rule or Rule([None] * len(inputs), 0, {})
            results = _bind(equation, list(map(operand, inputs, axes)), params)
            (parts if rule else whole).update(zip(outputs, results, strict=True))
        whole |= _exchange({x: parts.pop(x) for x in exchanged}, exchanged)
    return [whole[x] for x in flow.outputs]


def _bind(equation: Any, operands: list[Array], changes: dict[str, Any]) -> list[Array]:
    primitive, params = equation.primitive, equation.params | changes
    if primitive.name == "cond" and not params.get("branches_platforms"):
        branches = [partial(_run, branch) for branch in params["branches"]]
        return lax.switch(operands[0], branches, *operands[1:])
    with blamed_on(equation.source_info.traceback), equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]


def _exchange(parts: dict[Value, Array], axes: dict[Value, int]) -> dict[Value, Array]:
    """The lanes wait for each other once for every array, so small ones go as one."""

    def whole(x: Array, axis: int) -> Array:
        if axis == SUM:
            return lax.psum(x, LANE)
        return lax.collapse(lax.all_gather(x, LANE, axis=axis + 1), axis, axis + 2)

    small = {
        name: x
        for name, x in parts.items()
        if axes[name] == SUM and x.dtype == jnp.float32 and x.size <= _JOINED
    }
    flat, unravel = ravel_pytree(small)
    joined = unravel(whole(flat, SUM)) if small else {}
    return joined | {name: whole(x, axes[name]) for name, x in parts.items() if name not in small}
