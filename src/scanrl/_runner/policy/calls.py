"""Calling a policy's function from Python, where the call costs more than a small network does.

A `Caller` of `Programs(function)` computes `jax.jit(function)(weights, inputs)`.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.trees import is_key
from scanrl._speed import cpu
from scanrl._speed.jax_internals import inputs_read, outside_any_trace

Call = Callable[[Any], Any]
_JOINED = 4096  # bytes; NumPy's arrays up to this size are handed to JAX as one
_EXACT_SIZES = 3  # batch sizes that get a program of their own, before others are padded
_PIECE = 2048  # rows; a CPU takes a larger batch in pieces, which stay in its cache
_FETCHED = 2**20  # bytes; a larger batch stays on its accelerator, and so is not padded


class _Program(NamedTuple):
    function: Callable[..., Any]  # of the weights that it reads, the joined inputs and the others
    read: list[bool]  # for each weight
    joined: list[int]  # places among the inputs
    others: list[int]


class Programs:
    """The programs of `function(weights, inputs)`, which any number of agents share."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self._function = jax.jit(function)
        self._programs: dict[Any, _Program] = {}
        self.sizes: set[int] = set()  # of the batches that are not padded

    def get(self, weights: Any, inputs: Any) -> _Program:
        if (key := form_of((weights, inputs))) not in self._programs:
            self._programs[key] = self._make(weights, inputs)
        return self._programs[key]

    def _make(self, *given: Any) -> _Program:
        """JAX takes time for each argument, even an unused one, and most for one from NumPy."""
        weights, inputs = map(jax.tree.leaves, given)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), given)
        read = inputs_read(self._function.trace(*shapes).jaxpr.jaxpr)[: len(weights)]
        small = [
            i for i, x in enumerate(inputs) if type(x) is np.ndarray and 0 < x.nbytes <= _JOINED
        ]
        joined = small if len(small) > 1 else []
        others = [i for i in range(len(inputs)) if i not in joined]
        sizes = [inputs[i].nbytes for i in joined]

        def call(kept: list[Any], data: jax.Array | None, *rest: Any) -> Any:
            known, arrays = iter(kept), dict(zip(others, rest, strict=True))
            weight_shapes, input_shapes = map(jax.tree.leaves, shapes)
            parts = [] if data is None else jax.lax.split(data, sizes)
            for i, part in zip(joined, parts, strict=True):
                arrays[i] = part.view(input_shapes[i].dtype).reshape(input_shapes[i].shape)
            leaves = [
                next(known) if is_read else jnp.zeros(x.shape, x.dtype)
                for x, is_read in zip(weight_shapes, read, strict=True)
            ]
            leaves += [arrays[i] for i in sorted(arrays)]
            return self._function(*jax.tree.unflatten(jax.tree.structure(shapes), leaves))

        return _Program(jax.jit(call), read, joined, others)


class Caller:
    """Calls some programs with one agent's weights. Inputs are arrays, in dtypes that JAX has."""

    def __init__(self, programs: Programs, weights: Any) -> None:
        self._programs, self._weights = programs, weights
        self._is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(weights))
        self._calls: dict[Any, Call] = {}

    def call_for(self, inputs: Any) -> Call:
        """The function for inputs like these. It also converts lists, and NumPy's dtypes."""
        if (key := form_of(inputs)) not in self._calls:
            self._calls[key] = self._make(inputs)
        return self._calls[key]

    def _make(self, inputs: Any) -> Call:
        function, read, joined, others = self._programs.get(self._weights, inputs)
        weights = list(itertools.compress(jax.tree.leaves(self._weights), read))
        leaves = jax.tree.leaves(inputs)
        structure: Any = jax.tree.structure(inputs)
        dtypes = {i: x.dtype for i, x in enumerate(leaves) if type(x) is np.ndarray}

        def call(inputs: Any) -> Any:
            arrays = structure.flatten_up_to(inputs)
            for i, dtype in dtypes.items():  # copies, as the caller may write while JAX reads
                arrays[i] = np.array(arrays[i], dtype)
            if not joined:
                return function(weights, None, *arrays)
            data = np.frombuffer(b"".join([arrays[i].tobytes() for i in joined]), np.uint8)
            return function(weights, data, *[arrays[i] for i in others])

        return call

    def takes_whole(self, inputs: Any, count: int) -> bool:
        """Whether a batch of `count` rows gets a program of its own size."""
        leaves, sizes = jax.tree.leaves(inputs), self._programs.sizes
        if len(sizes) < _EXACT_SIZES and count <= _piece(count):
            sizes.add(count)
        is_even = all(x.shape[:1] == (count,) for x in leaves)
        if count in sizes or self._is_traced or not (is_even and _are_concrete(leaves)):
            return True
        fetched = sum(x.nbytes for x in leaves if isinstance(x, jax.Array))
        return fetched > _FETCHED and not cpu.use_cpu_path()

    def in_pieces(self, inputs: Any, count: int, together: int) -> Any:
        """The results of any other batch. A row's may depend on its group of so many `together`."""
        inputs, piece = jax.tree.map(np.asarray, inputs), _piece(count, together)
        with outside_any_trace():
            starts = range(0, count, piece)
            parts = [self._padded(inputs, x, min(x + piece, count), together) for x in starts]
            if not _are_concrete(jax.tree.leaves(parts[0])):
                return self.call_for(inputs)(inputs)
            return jax.device_put(jax.tree.map(lambda *xs: np.concatenate(xs)[:count], *parts))

    def for_no_rows(self, inputs: Any, together: int) -> Any:
        """The results of an empty batch, which networks cannot reshape."""
        some = jax.tree.map(lambda x: np.zeros((together, *x.shape[1:]), x.dtype), inputs)
        return jax.tree.map(lambda x: x[:0], self.call_for(some)(some))

    def _padded(self, inputs: Any, start: int, stop: int, together: int) -> Any:
        """The results of some rows, and of copies of the last that make up a power of two."""
        groups, rest = divmod(stop - start, together)
        size = together * _rounded_up(groups) + rest
        rows = np.minimum(np.arange(start, start + size), stop - 1)
        padded = jax.tree.map(lambda x: x.take(rows, axis=0), inputs)
        return self.call_for(padded)(padded)


def form_of(tree: Any) -> tuple[Any, ...]:
    """All about a tree but its values."""
    leaves, structure = jax.tree_util.tree_flatten(tree)
    forms = [(type(x), getattr(x, "shape", None), getattr(x, "dtype", None)) for x in leaves]
    return structure, *forms


def only_converts(given: Any, inputs: Any) -> bool:
    """Whether `call_for(inputs)` can also take `given`, from which `inputs` were read."""
    leaves = jax.tree.leaves(inputs)
    structure: Any = jax.tree.structure(inputs)
    try:
        pairs = zip(structure.flatten_up_to(given), leaves, strict=True)
        return all(x is y or (type(y) is np.ndarray and np.shape(x) == y.shape) for x, y in pairs)
    except ValueError:  # other containers, or parts of different sizes
        return False


def _piece(count: int, together: int = 1) -> int:
    """The most rows in one call: a power of two of groups, which needs no padding."""
    return together * _rounded_up(max(_PIECE // together, 1)) if cpu.use_cpu_path() else count


def _rounded_up(count: int) -> int:
    """To a power of two."""
    return count and 2 ** (count - 1).bit_length()


def _are_concrete(arrays: list[Any]) -> bool:
    """Whether NumPy can hold them."""
    return not any(isinstance(x, jax.core.Tracer) or is_key(x) for x in arrays)
