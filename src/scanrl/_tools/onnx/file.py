"""A policy as an ONNX file, which is run beside the policy before it is written."""

import itertools
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime

from scanrl._core.algorithm.moments import Moments
from scanrl._core.env.spaces import Form, Leaf
from scanrl._core.trees import dotted
from scanrl._runner.policy.policy import Greedy
from scanrl._tools.description import arrays_in_words
from scanrl._tools.onnx.convert import Place, convert
from scanrl._tools.onnx.graph import Graph, held_as

_BATCHES = (1, 48)
_TOLERANCE = 1e-4  # of an output's largest value
_NUDGES, _NUDGE = 16, 1e-5


def onnx_file(
    greedy: Greedy, agent: Any, source: str, about: dict[str, Any]
) -> tuple[bytes, dict[str, Any], list[str]]:
    """The file, its inputs' shapes by name, and its outputs' names.

    `source` has the `act`. `about` goes into the file's metadata, as JSON under `scanrl`.
    """
    floats = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, np.float32), greedy.inputs["obs"])
    inputs = _named(greedy.inputs | {"obs": floats})
    function = partial(_in_arrays, greedy)
    traced, shapes = jax.make_jaxpr(partial(function, agent), return_shape=True)(*inputs.values())
    g = Graph(inputs)
    held = [g.cast(name, held_as(x.dtype)) for name, x in inputs.items()]
    results = zip(convert(g, traced, held, Place(source)), jax.tree.leaves(shapes), strict=True)
    action, parts, memory = shapes
    outputs = _named({"action": action}) | _named({"action": parts, "next_memory": memory})
    model = g.model(dict(zip(outputs, results, strict=True)))
    about = about | {"inputs": arrays_in_words(inputs), "outputs": arrays_in_words(outputs)}
    onnx.helper.set_model_props(model, {"scanrl": json.dumps(about)})
    onnx.checker.check_model(model, full_check=True)
    data = model.SerializeToString()
    try_out(data, greedy, function, agent)
    return data, inputs, list(outputs)


def _in_arrays(greedy: Greedy, agent: Any, *arrays: jax.Array) -> tuple[Any, Any, Any]:
    """The whole action as one array; its parts, if the task has several; and the next memory."""
    likes, structure = jax.tree.flatten(tuple(greedy.inputs.values()))
    typed = [x.astype(like.dtype) for x, like in zip(arrays, likes, strict=True)]
    action, memory = greedy(agent, *jax.tree.unflatten(structure, typed))
    form = greedy.spaces.action_form
    if form is None or form[0] == "array":
        return action, None, memory
    parts = [x.reshape(x.shape[0], -1) for x in _in_order(form, action)]
    return jnp.concatenate(parts, axis=1), action, memory


def _in_order(form: Form, action: Any) -> list[jax.Array]:
    kind, inside = form
    if kind == "array":
        return [action]
    children = inside if kind == "dict" else enumerate(inside)
    return [x for key, child in children for x in _in_order(child, action[key])]


def _named(trees: dict[str, Any]) -> dict[str, Any]:
    """Each array by its path, as in `obs.position`."""
    named = {}
    for root, tree in trees.items():
        for path, x in jax.tree.leaves_with_path(tree):
            name = dotted(path, root)
            while name in named:  # a key with a dot in it can read like a path
                name += "_"
            named[name] = x
    return named


class Disagrees(Exception):
    """Its text says where the file and the policy differ."""


def try_out(data: bytes, greedy: Greedy, function: Callable, agent: Any) -> None:
    """Compare the file with `function(agent, *inputs)`, over three steps if it has a memory."""
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
    names, compiled = [x.name for x in session.get_inputs()], jax.jit(function)
    rng, likes = np.random.default_rng(0), jax.tree.leaves(greedy.inputs.get("memory"))

    def expected(agent: Any, inputs: list[np.ndarray]) -> list[np.ndarray]:
        with jax.default_matmul_precision("highest"):  # a GPU's default is coarser than float32
            return [np.asarray(x) for x in jax.tree.leaves(compiled(agent, *inputs))]

    for count in _BATCHES:
        memory = [np.zeros((count, *x.shape[1:]), x.dtype) for x in likes]
        for _ in range(3 if likes else 1):
            inputs = [*_samples(greedy, agent, count, rng), *memory]
            found = session.run(None, dict(zip(names, inputs, strict=True)))
            wanted = [expected(agent, inputs)]
            # Rounding may tip a near tie. Then so does a slight change of the weights.
            while (place := _first_outside(found, wanted)) is not None:
                if len(wanted) > _NUDGES:
                    name = session.get_outputs()[place].name
                    raise Disagrees(f"its '{name}' is not the policy's, for a batch of {count}")
                wanted.append(expected(jax.tree.map(lambda x: _nudged(x, rng), agent), inputs))
            memory = wanted[0][len(found) - len(likes) :]


def _first_outside(found: list[np.ndarray], wanted: list[list[np.ndarray]]) -> int | None:
    """Which output is not within the range of its wanted values, if any."""
    for place, (x, *others) in enumerate(zip(found, *wanted, strict=True)):
        if x.shape != others[0].shape:
            return place
        values = np.array(others, float)
        largest = np.abs(values[np.isfinite(values)]).max(initial=0.1)
        slack = _TOLERANCE * largest if x.dtype.kind == "f" else 0
        is_within = (values.min(0) - slack <= x) & (x <= values.max(0) + slack)
        if not np.where(np.isnan(values[0]), np.isnan(x), is_within).all():
            return place
    return None


def _nudged(x: Any, rng: np.random.Generator) -> Any:
    if x.dtype != np.float32:
        return x
    return np.asarray(np.asarray(x) * rng.normal(1, _NUDGE, x.shape), np.float32)


def _samples(greedy: Greedy, agent: Any, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Observations and masks. Every other row is like those that the normaliser has seen."""
    parts = jax.tree.leaves(agent, is_leaf=lambda x: isinstance(x, Moments))
    seen = {
        path: (np.asarray(mean), np.sqrt(var))
        for moments in reversed([x for x in parts if isinstance(x, Moments)])
        for (path, mean), var in zip(
            jax.tree.leaves_with_path(moments.mean), jax.tree.leaves(moments.var), strict=True
        )
    }
    leaves = jax.tree.leaves_with_path(greedy.observation)
    obs = [_sample(leaf, seen.get(path), count, rng).astype(np.float32) for path, leaf in leaves]
    masks = jax.tree.leaves(greedy.inputs.get("mask"))
    return [*obs, *(rng.random((count, x.shape[1])) < 0.7 for x in masks)]


def _sample(leaf: Leaf, seen: Any, count: int, rng: np.random.Generator) -> np.ndarray:
    shape = (count, *leaf.shape)
    if leaf.categories:
        return rng.integers(*leaf.index_bounds(), shape)
    if leaf.binary or leaf.dtype in ("bool", "uint8"):
        return rng.integers(256 if leaf.dtype == "uint8" and not leaf.binary else 2, size=shape)
    scales = itertools.cycle((1, 1, 1, 0.1, 1, 10))
    x = np.array([rng.normal(0, next(scales), leaf.shape) for _ in range(count)])
    if seen and seen[0].shape == leaf.shape:
        x[::2] = seen[0] + seen[1] * x[::2]
    if "int" in leaf.dtype:
        return np.clip(x.round(), np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max)
    return x
