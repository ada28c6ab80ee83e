"""A policy as an ONNX file: its inputs and outputs, and a trial of it before it is written."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from scanrl._core.spaces import Form
from scanrl._tools.exporting.convert import Place, convert
from scanrl._tools.exporting.function import Greedy
from scanrl._tools.exporting.graph import Graph, held_as
from scanrl._tools.exporting.trial import try_out


def onnx_file(greedy: Greedy, agent: Any, source: str) -> tuple[bytes, dict[str, Any], list[str]]:
    """The file, its inputs' shapes by name, and its outputs' names. `source` has the `act`."""
    floats = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, np.float32), greedy.inputs["obs"])
    inputs = _named(greedy.inputs | {"obs": floats})
    function = partial(_in_arrays, greedy)
    traced, shapes = jax.make_jaxpr(partial(function, agent), return_shape=True)(*inputs.values())
    g = Graph(inputs)
    held = [g.cast(name, held_as(x.dtype)) for name, x in inputs.items()]
    results = zip(convert(g, traced, held, Place(source)), jax.tree.leaves(shapes), strict=True)
    action, parts, memory = shapes
    names = list(_named({"action": action}) | _named({"action": parts, "next_memory": memory}))
    model = g.model(dict(zip(names, results, strict=True)))
    onnx.checker.check_model(model, full_check=True)
    data = model.SerializeToString()
    try_out(data, greedy, function, agent)
    return data, inputs, names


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
            inside = jax.tree_util.keystr(path, simple=True, separator=".")
            name = f"{root}.{inside}" if path else root
            while name in named:  # a key with a dot in it can read like a path
                name += "_"
            named[name] = x
    return named
