"""`scan`: `jax.lax.scan`, rearranged so that a step launches as few kernels as it can."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from scanrl._speed import cpu, lanes
from scanrl._speed.tracing import Dataflow, Operation, Value, form, strong

COUNTERS = 2  # a limit that takes in counters and the like, but no weights
_TYPES = ("float32", "int32", "bool")
Carry = TypeVar("Carry")
Output = TypeVar("Output")
_PACKED = 1024  # elements; a larger array is worth a kernel of its own, and not worth a copy
_SMALL = 4096  # bytes a step that may be drawn ahead, however little the step itself puts out


def packed_trees(like: Any, limit: int) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    """Functions that pack a tree shaped `like`, and unpack it under any new leading axes.

    Arrays of up to `limit` elements become one row. It is of float32, so that gradients pass
    through it, and holds an int32 as two exact halves. On a CPU, where a kernel costs next to
    nothing to start, both functions do nothing.
    """
    leaves, structure = jax.tree.flatten(like)
    small = [i for i, x in enumerate(leaves) if str(x.dtype) in _TYPES and x.size <= limit]
    if len(small) < 2 or cpu.use_cpu_path():
        return lambda tree: tree, lambda tree: tree
    sizes = [leaves[i].size for i in small for _ in range(1 + (leaves[i].dtype == "int32"))]

    def pack(tree: Any) -> Any:
        arrays = jax.tree.leaves(tree)
        parts = (part for i in small for part in _parts(jnp.asarray(arrays[i], leaves[i].dtype)))
        row = jnp.concatenate([part.astype(jnp.float32).ravel() for part in parts])
        return row, [None if i in small else x for i, x in enumerate(arrays)]

    def unpack(packed: Any) -> Any:
        row, arrays = packed[0], list(packed[1])
        parts = iter(lax.split(row, sizes, axis=row.ndim - 1))
        for i in small:
            x = next(parts).astype(leaves[i].dtype)
            if x.dtype == "int32":
                x = x << 16 | next(parts).astype(x.dtype)
            arrays[i] = x.reshape(row.shape[:-1] + leaves[i].shape)
        return jax.tree.unflatten(structure, arrays)

    return pack, unpack


def _parts(x: Array) -> list[Array]:
    return [x >> 16, x & 0xFFFF] if x.dtype == "int32" else [x]


def scan(
    step: Callable[[Carry, Any], tuple[Carry, Output]], carry: Carry, xs: Any
) -> tuple[Carry, Output]:
    """What `jax.lax.scan(step, carry, xs)` computes, in less time.

    Whatever follows from the keys in `xs` alone, such as noise and start states, is drawn for all
    steps before the loop. On an accelerator, a step's small outputs are written as one row. On a
    CPU, parts of the carry that never meet, such as two networks, can each have a core.
    """
    return arranged(step, carry, xs, _PACKED)


def arranged(step: Callable[[Any, Any], Any], carry: Any, xs: Any, packed: int) -> Any:
    """`scan`. An accelerator holds the carry's arrays of up to `packed` elements as one."""
    if jax.config.values["jax_disable_jit"] or not jax.tree.leaves(xs):
        return lax.scan(step, carry, xs)
    given, carry, xs = carry, strong(carry), jax.tree.map(jnp.asarray, xs)
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), xs)
    flow = Dataflow(step, carry, one)
    if flow.has_effects or not _keeps_its_form(carry, flow.result):
        return lax.scan(step, given, xs)  # which prints in order, promotes, or says what is wrong

    first, length = jax.tree.leaves(carry), len(jax.tree.leaves(xs)[0])
    count = len(first)
    held, ys = flow.inputs[:count], flow.outputs[count:]
    sliced = dict(zip(flow.inputs[count:], jax.tree.leaves(xs), strict=True))
    if ahead := _drawn_ahead(flow, held, list(sliced), max(flow.size(ys), _SMALL)):
        sliced |= zip(ahead, jax.vmap(lambda x: flow.run(ahead, x))(sliced), strict=True)

    def loop(places: Sequence[int], wanted: Sequence[Value]) -> dict[Value, Array]:
        """The last values of some of the carry's arrays, and some of the outputs."""
        moving = [i for i in places if flow.outputs[i] != held[i]]
        still = {held[i]: first[i] for i in range(count) if i not in moving}
        before, after = ([names[i] for i in moving] for names in (held, flow.outputs))
        start = [first[i] for i in moving]
        pack_carry, unpack_carry = packed_trees(start, packed)
        pack, unpack = packed_trees([flow.like(y) for y in wanted], _PACKED)

        def body(now: Any, x: dict[Value, Array]) -> tuple[Any, Any]:
            known = x | still | dict(zip(before, unpack_carry(now), strict=True))
            results = flow.run([*after, *wanted], known)
            return pack_carry(results[: len(after)]), pack(results[len(after) :])

        last, rows = lax.scan(body, pack_carry(start), sliced, length)
        results = [*unpack_carry(last), *unpack(rows)]
        return dict(zip([*before, *(~y for y in wanted)], results, strict=True))

    if lanes.has_spare() and (halves := _halves(flow, held)):
        ours, theirs = lanes.side_by_side(lambda: loop(*halves[0]), lambda: loop(*halves[1]))
        results = ours | theirs
    else:
        results = loop(range(count), ys)
    results = dict(zip(held, first, strict=True)) | results
    leaves = [results[name] for name in (*held, *(~y for y in ys))]
    return jax.tree.unflatten(jax.tree.structure(flow.result), leaves)


def gradient(loss: Callable[..., tuple[Array, Output]], params: Any, *args: Any) -> Any:
    """`jax.grad(loss, has_aux=True)(params, *args)`.

    On a CPU, parts of `params` that meet only in the loss's sum can each have a core. That serves
    updates which `scan` cannot part, as when one norm clips an actor's and a critic's gradients.
    """

    def whole(params: Any) -> Any:
        return jax.grad(loss, has_aux=True)(params, *args)

    if not lanes.has_spare():
        return whole(params)
    flow = Dataflow(whole, params)
    if flow.has_effects or not (halves := _halves(flow, flow.inputs)):
        return whole(params)
    given = dict(zip(flow.inputs, jax.tree.leaves(params), strict=True))

    def half(places: Sequence[int], others: Sequence[Value]) -> dict[Value, Array]:
        wanted = [*(flow.outputs[place] for place in places), *others]
        return dict(zip(wanted, flow.run(wanted, given), strict=True))

    ours, theirs = lanes.side_by_side(lambda: half(*halves[0]), lambda: half(*halves[1]))
    results = ours | theirs
    return jax.tree.unflatten(jax.tree.structure(flow.result), [results[x] for x in flow.outputs])


def _keeps_its_form(carry: Any, result: Any) -> bool:
    return isinstance(result, tuple) and len(result) == 2 and form(carry) == form(result[0])


def _drawn_ahead(flow: Dataflow, held: list[Value], xs: list[Value], limit: int) -> list[Value]:
    """What the loop reads that follows from its keys, but not from its carry.

    It takes at most `limit` bytes a step. What is larger is left to the loop, with all that is
    computed from it.
    """
    largest = limit
    while flow.size(ahead := _random_part(flow, held, xs, largest)) > limit:
        largest //= 4
    return ahead


def _random_part(flow: Dataflow, held: list[Value], xs: list[Value], limit: int) -> list[Value]:
    late, drawn = set(held), set(filter(flow.is_key, xs))
    kept: list[Operation] = []

    def sort(operations: list[Operation]) -> None:
        for operation in operations:
            is_random = not drawn.isdisjoint(operation.inputs)
            is_late = not late.isdisjoint(operation.inputs)
            is_late |= is_random and flow.size(operation.outputs) > limit
            if is_late and is_random and flow.reads(operation, drawn):
                sort(flow.opened(operation))
                continue
            kept.append(operation)
            if is_late or is_random:
                (late if is_late else drawn).update(operation.outputs)

    sort(flow.operations)
    flow.operations = kept
    inside = (x for x in flow.needed_for(flow.outputs) if not late.isdisjoint(x.outputs))
    read = itertools.chain(flow.outputs, *(operation.inputs for operation in inside))
    return [x for x in dict.fromkeys(read) if x in drawn and x not in xs]


def _halves(flow: Dataflow, held: list[Value]) -> list[tuple[list[int], list[Value]]] | None:
    """Two loops that between them do the work of one: each one's places in the carry, and outputs.

    Both may hold a small part, such as an optimiser's count of steps.
    """
    flow.open_calls(lambda call: len(call.outvars) > 2)  # such as one that maps over all weights
    sources = {name: frozenset([place]) for place, name in enumerate(held)}
    for _, inputs, outputs in flow.operations:
        found = frozenset[int]().union(*(sources.get(x, ()) for x in inputs))
        sources.update(dict.fromkeys(outputs, found))

    def closure(places: frozenset[int]) -> frozenset[int]:
        more = places.union(*(sources.get(flow.outputs[place], ()) for place in places))
        return places if more == places else closure(more)

    def size(places: frozenset[int]) -> int:
        return flow.size(held[place] for place in places)

    needs = {y: closure(sources.get(y, frozenset())) for y in flow.outputs[len(held) :]}
    parts = {closure(frozenset([place])) for place in range(len(held))} | set(needs.values())
    sides = [frozenset[int](), frozenset[int]()]
    for part in sorted(parts, key=lambda part: (-size(part), sorted(part))):
        near = [i for i in (0, 1) if 2 * size(part & sides[i]) > size(part)]
        sides[min(near or (0, 1), key=lambda i: size(sides[i]))] |= part
    if max(map(size, sides)) > 0.8 * flow.size(held):
        return None
    mine = [y for y in needs if needs[y] <= sides[0]]
    return [(sorted(sides[0]), mine), (sorted(sides[1]), [y for y in needs if y not in mine])]
