"""Tracing a function once, running parts of it on their own, and estimating their work."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxpr_as_fun, jaxprs_in_params

from scanrl._speed.jax_internals import blamed_on, without_dead_code

Value = int  # the name of an input, a constant or a result


_IS_RETRACING = ContextVar("is_retracing", default=False)


@contextlib.contextmanager
def retracing() -> Iterator[None]:
    """Within this, a function's Python runs again, even behind `Once` or `jax.jit`."""
    jax.clear_caches()
    token = _IS_RETRACING.set(True)
    try:
        yield
    finally:
        _IS_RETRACING.reset(token)


def form(tree: Any) -> Any:
    """What a loop must keep the same: the structure, and each array's shape and dtype."""
    return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def strong(tree: Any) -> Any:
    """Arrays without weak types, which would differ between a new state and a restored one."""
    arrays = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda x: jnp.asarray(x, x.dtype) if jax.typeof(x).weak_type else x, arrays)


class Once:
    """Like its function, whose Python runs once for each set of shapes and dtypes.

    `jax.jit` alone would run it again inside every mesh, and for weakly typed arguments.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._traced: dict[Any, tuple[Any, Any]] = {}

    def shapes(self, *args: Any) -> Any:
        """The shapes of its results. Arguments may be shapes too."""
        return self._trace(args)[1]

    def __call__(self, *args: Any) -> Any:
        leaves = jax.tree.leaves(args)
        is_eager = jax.config.jax_disable_jit  # type: ignore[attr-defined]
        if is_eager or _IS_RETRACING.get() or any(map(varies, leaves)):
            return self._function(*args)
        program, shapes = self._trace(args)
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(program)(*leaves))

    def _trace(self, args: Any) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(jax.tree.map(_shape, args))
        key = (structure, *((x.shape, x.dtype) for x in leaves))
        if key not in self._traced:
            trace = jax.make_jaxpr(self._function, return_shape=True)
            self._traced[key] = trace(*jax.tree.unflatten(structure, leaves))
        return self._traced[key]


def _shape(x: Any) -> jax.ShapeDtypeStruct:
    like = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    return jax.ShapeDtypeStruct(like.shape, like.dtype, weak_type=like.weak_type)


def varies(x: Any) -> bool:
    """Under `shard_map(check_vma=True)`, a program must be traced with the axes in its types."""
    return bool(jax.typeof(x).manual_axis_type.varying)


class Operation(NamedTuple):
    equation: Any  # None only gives a value another name
    inputs: list[Value]
    outputs: list[Value]


def _is_call(operation: Operation) -> bool:
    return operation.equation is not None and operation.equation.primitive.name == "jit"


class Dataflow:
    """`function(*like)`, with its inputs and outputs flat."""

    def __init__(self, function: Callable[..., Any], *like: Any) -> None:
        program, self.result = jax.make_jaxpr(function, return_shape=True)(*like)
        self.has_effects = any("Axis" not in type(x).__name__ for x in program.effects)
        self._names = itertools.count()
        self.constants: dict[Value, Any] = {}
        self._types: dict[Value, Any] = {}
        self.inputs = [self._new(aval) for aval in program.in_avals]
        self.operations, self.outputs = self._read(program, self.inputs)
        self.operations = self.needed_for(self.outputs)

    def _new(self, aval: Any) -> Value:
        self._types[name := next(self._names)] = aval
        return name

    def _constant(self, aval: Any, value: Any) -> Value:
        self.constants[name := self._new(aval)] = value
        return name

    def _read(self, program: Any, inputs: Sequence[Value]) -> tuple[list[Operation], list[Value]]:
        jaxpr = program.jaxpr
        names = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, program.consts, strict=True):
            names[var] = self._constant(var.aval, value)

        def name(var: Any) -> Value:
            return self._constant(var.aval, var.val) if isinstance(var, Literal) else names[var]

        operations = []
        for equation in jaxpr.eqns:
            outputs = [self._new(var.aval) for var in equation.outvars]
            operations.append(Operation(equation, list(map(name, equation.invars)), outputs))
            names.update(zip(equation.outvars, outputs, strict=True))
        return operations, list(map(name, jaxpr.outvars))

    def reads(self, call: Operation, values: set[Value]) -> bool:
        """Whether an operation is a call of a jitted function that uses any of `values`."""
        if not _is_call(call):
            return False
        jaxpr = call.equation.params["jaxpr"].jaxpr
        given = {id(var) for var, x in zip(jaxpr.invars, call.inputs, strict=True) if x in values}
        return any(id(var) in given for equation in jaxpr.eqns for var in equation.invars)

    def opened(self, call: Operation) -> list[Operation]:
        """The operations inside a call of a jitted function."""
        operations, results = self._read(call.equation.params["jaxpr"], call.inputs)
        pairs = zip(results, call.outputs, strict=True)
        return [*operations, *(Operation(None, [inner], [outer]) for inner, outer in pairs)]

    def open_calls(self, is_wanted: Callable[[Any], bool]) -> None:
        """Replace each call of a jitted function whose equation is wanted by its operations."""

        def expanded(operation: Operation) -> list[Operation]:
            if not (_is_call(operation) and is_wanted(operation.equation)):
                return [operation]
            return [x for inner in self.opened(operation) for x in expanded(inner)]

        self.operations = [x for operation in self.operations for x in expanded(operation)]

    def drop_aliases(self) -> None:
        """Give each value one name again, after calls have been opened."""
        names: dict[Value, Value] = {}
        operations, self.operations = self.operations, []
        for equation, inputs, outputs in operations:
            inputs = [names.get(x, x) for x in inputs]
            if equation is None:
                names[outputs[0]] = inputs[0]
            else:
                self.operations.append(Operation(equation, inputs, outputs))
        self.outputs = [names.get(x, x) for x in self.outputs]

    def like(self, value: Value) -> Any:
        return self._types[value]

    def size(self, values: Iterable[Value]) -> int:
        """In bytes."""
        return sum(self._types[x].size * self._types[x].dtype.itemsize for x in values)

    def is_key(self, value: Value) -> bool:
        return jax.dtypes.issubdtype(self._types[value].dtype, jax.dtypes.prng_key)

    def needed_for(self, wanted: Iterable[Value], given: Iterable[Value] = ()) -> list[Operation]:
        """The operations that compute `wanted`, in order, when `given` are known."""
        needed, known, found = set(wanted), set(given), []
        for operation in reversed(self.operations):
            if any(x in needed and x not in known for x in operation.outputs):
                found.append(operation)
                needed.update(operation.inputs)
        return found[::-1]

    def run(
        self,
        wanted: Sequence[Value],
        given: dict[Value, Any],
        stand_in: Callable[[Any], Callable[..., Any] | None] = lambda equation: None,
    ) -> list[Any]:
        """Compute `wanted`. `stand_in` may give a function to call in an equation's place."""
        values = self.constants | given
        for equation, inputs, outputs in self.needed_for(wanted, given):
            results = [values[x] for x in inputs]
            if equation is not None:
                primitive = equation.primitive
                bind = stand_in(equation) or primitive.bind
                with blamed_on(equation.source_info.traceback), equation.ctx.manager:
                    results = bind(*results, **primitive.get_bind_params(equation.params))
                results = results if primitive.multiple_results else [results]
            values.update(zip(outputs, results, strict=True))
        return [values[x] for x in wanted]


def scan_sizes(equation: Any) -> tuple[int, int] | None:
    """A scan's numbers of constants and of carries, if its inputs are plainly its body's.

    They are told by their ranks, as JAX's versions record them differently.
    """
    body = equation.params["jaxpr"].jaxpr
    if (len(equation.invars), len(equation.outvars)) != (len(body.invars), len(body.outvars)):
        return None

    def unstacked(outer: Any, inner: Any) -> int:
        return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

    carried = unstacked(equation.outvars, body.outvars)
    return unstacked(equation.invars, body.invars) - carried, carried


def uses(jaxpr: Any) -> tuple[set[int], dict[int, int]]:
    """The inputs that a program computes with, and for each output that is just an input, which.

    An input that only passes through its loops and calls is not computed with.
    """
    live = without_dead_code(jaxpr)
    places = {id(var): place for place, var in enumerate(live.invars)}
    kept = {i: places[id(var)] for i, var in enumerate(live.outvars) if id(var) in places}
    return {places[name] for name in _operands(live) if name in places}, kept


def _operands(jaxpr: Any) -> set[int]:
    found: set[int] = set()
    for equation in jaxpr.eqns:
        given, params = equation.invars, equation.params
        match equation.primitive.name:
            case "jit" | "scan":
                inner, last = [params["jaxpr"].jaxpr], len(given)
            case "cond":
                inner, last = [branch.jaxpr for branch in params["branches"]], len(given)
            case "while":  # it returns its carry if it makes no pass
                inner, last = [params["body_jaxpr"].jaxpr], len(given) - len(equation.outvars)
            case _:
                inner, last = [], 0
        first = len(given) - len(inner[0].invars) if inner else 0  # they take the last inputs
        read = set().union(*(_operands(x) | set(map(id, x.outvars)) for x in inner))
        for place, var in enumerate(given):
            if not first <= place < last or any(id(x.invars[place - first]) in read for x in inner):
                found.add(id(var))
    return found


class Work(NamedTuple):
    written: int = 0  # operations as they are traced, which is what compiling costs
    run: int = 0  # operations as they are run: those in a loop count once for each trip
    elements: int = 0  # that the operations which are run put out
    waits: int = 0  # branches, and loops of unknown length, which count as one trip
    mixes: int = 0  # operations run whose results draw on several places, which limits fusion


_MIXING = (
    *("concatenate", "stack", "pad", "rev", "gather", "scatter", "dynamic_", "sort", "top_k"),
    *("dot_general", "conv_general", "reduce", "arg", "cum", "fft"),
)


def work_of(equations: Iterable[Any]) -> Work:
    """Of some equations of a jaxpr, with all that they call."""
    return Work(*map(sum, zip(Work(), *map(_work_of_one, equations), strict=True)))


def _work_of_one(equation: Any) -> Work:
    name = equation.primitive.name
    inner = [x for jaxpr in jaxprs_in_params(equation.params) for x in jaxpr.eqns]
    if not inner or name.startswith("scatter"):  # whose inner program is how values combine
        elements = sum(math.prod(getattr(x.aval, "shape", ())) for x in equation.outvars)
        return Work(1, 1, elements, mixes=name.startswith(_MIXING))
    written, run, elements, waits, mixes = work_of(inner)
    trips = equation.params["length"] if name == "scan" else 1
    is_wait = name == "while" or (name == "cond" and not equation.params.get("branches_platforms"))
    return Work(written, trips * run, trips * elements, trips * waits + is_wait, trips * mixes)
