"""While loops under `vmap` that write in place, as in a search of many trees.

Such a loop runs until its last row is done. So that the other rows stand still, JAX chooses between
the old and the new of every array, which copies each tree whole at each trip. Dropping those rows'
writes gives the same results, and makes the `alphazero` benchmark 1.25 times as fast on a CPU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from scanrl._speed import cpu
from scanrl._speed.tracing import Dataflow

Carry = TypeVar("Carry")


def fori_loop(lower: Any, upper: Any, body: Callable[[Any, Carry], Carry], first: Carry) -> Carry:
    """`jax.lax.fori_loop`, faster on a CPU if `body` maps a while loop that writes to arrays."""
    if not cpu.use_cpu_path() or jax.config.values["jax_disable_jit"]:
        return lax.fori_loop(lower, upper, body, first)

    def rewritten(*args: Any) -> Carry:
        flow = Dataflow(body, *args)
        if flow.has_effects:
            return body(*args)
        given = dict(zip(flow.inputs, jax.tree.leaves(args), strict=True))
        results = flow.run(flow.outputs, given, _stand_in)
        return jax.tree.unflatten(jax.tree.structure(flow.result), results)

    return lax.fori_loop(lower, upper, rewritten, first)


def _stand_in(equation: Any) -> Callable[..., Any] | None:
    if equation.primitive.name != "while" or equation.params["cond_jaxpr"].out_avals[0].ndim != 1:
        return None
    body = equation.params["body_jaxpr"]
    flow = Dataflow(jaxpr_as_fun(body), *body.in_avals)
    carried = list(zip(flow.inputs[-len(flow.outputs) :], flow.outputs, strict=True))
    writes = {
        carried.index(ends): x.equation
        for x in flow.operations
        if _writes_each_row(x.equation) and (ends := (x.inputs[0], x.outputs[0])) in carried
    }
    return partial(_loop, flow, writes) if writes else None


def _writes_each_row(equation: Any) -> bool:
    """Whether each row has its own indices, and writes nothing if they are out of bounds."""
    if equation.primitive.name not in ("scatter", "scatter-add"):
        return False
    axes, index = equation.params["dimension_numbers"], equation.invars[1].aval
    is_by_row = axes.operand_batching_dims == axes.scatter_indices_batching_dims == (0,)
    drops = equation.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return is_by_row and drops and index.size > 0 and index.dtype == jnp.int32


def _loop(flow: Dataflow, writes: dict[int, Any], *args: Array, **params: Any) -> list[Array]:
    """`flow` is the loop's body, and `writes` its equations, by the place of what they write to."""
    start, count = params["cond_nconsts"], len(flow.outputs)

    def goes_on(carry: list[Array]) -> Array:
        return jaxpr_as_fun(params["cond_jaxpr"])(*args[:start], *carry)[0]

    def trip(carry: list[Array]) -> list[Array]:
        is_going = goes_on(carry)

        def if_going(new: Array, otherwise: Array) -> Array:
            return lax.select(lax.broadcast_in_dim(is_going, new.shape, (0,)), new, otherwise)

        def write(primitive: Any, array: Array, index: Array, new: Array, **options: Any) -> Array:
            index = if_going(index, jnp.full_like(index, -1))
            return primitive.bind(array, index, new, **options | {"indices_are_sorted": False})

        def stand_in(equation: Any) -> Callable[..., Any] | None:
            is_write = any(equation is x for x in writes.values())
            return partial(write, equation.primitive) if is_write else None

        given = dict(zip(flow.inputs, [*args[start:-count], *carry], strict=True))
        pairs = enumerate(zip(flow.run(flow.outputs, given, stand_in), carry, strict=True))
        return [new if i in writes else if_going(new, old) for i, (new, old) in pairs]

    return lax.while_loop(lambda carry: goes_on(carry).any(), trip, list(args[-count:]))
