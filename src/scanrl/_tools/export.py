"""`scanrl export`: the greedy policy as one `jax.export` file."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from scanrl._core.errors import ScanrlError, describe
from scanrl._core.evaluation import first_memory
from scanrl._store.policy import SavedRun
from scanrl._tools.formats import emit, printable, write_file
from scanrl._tools.saved import add_policy_arguments, open_run, sound_member

PLATFORMS = ("cpu", "cuda", "tpu")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_policy_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the file to write")


def run(args: argparse.Namespace) -> int:
    saved, out = open_run(args), args.out.expanduser()
    index = saved.index(args.member)
    cfg, agent = sound_member(saved, index, args.checkpoint)
    first = first_memory(saved.algorithm, cfg, 1)
    inputs = _inputs(saved, first)
    policy = _policy(saved, cfg, agent, first, list(inputs))
    try:
        exported = jax.export.export(jax.jit(policy), platforms=PLATFORMS)(*inputs.values())
        data = exported.serialize()
    except Exception as error:
        path = Path(saved.algorithm.__file__)
        raise ScanrlError(
            f"{path}: act() cannot be exported. {describe(error, path)}\n"
            "The batch size is symbolic here: use x.shape[0], not len(x), and do not branch on it."
        ) from error
    write_file(out, bytes(data))
    call = f"jax.export.deserialize(data).call({', '.join(inputs)})"
    result = "action" if first is None else "action, memory"
    print(f"Member {index}. Use: {result} = {call}", file=sys.stderr)
    for name, shapes in inputs.items():
        text = jax.tree.map(lambda x: f"{x.dtype}[{', '.join(map(str, x.shape))}]", shapes)
        print(f"  {name}: {text}", file=sys.stderr)
    emit(printable(str(out)))
    return 0


def _inputs(saved: SavedRun, first: Any) -> dict[str, Any]:
    """The shapes of the file's arguments, by name and in order."""
    (batch,) = jax.export.symbolic_shape("batch")

    def batched(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((batch, *shape), dtype)

    inputs = {"obs": jax.tree.map(lambda x: batched(x.shape, x.dtype), saved.spaces.observation)}
    if saved.spaces.masked:
        inputs["mask"] = batched((saved.spaces.num_actions,), bool)
    if first is not None:
        inputs["memory"] = _arrays(jax.tree.map(lambda x: batched(x.shape[1:], x.dtype), first))
    return inputs


def _policy(saved: SavedRun, cfg: Any, agent: Any, first: Any, names: list[str]) -> Callable:
    def policy(*arguments: Any) -> Any:
        given = dict(zip(names, arguments, strict=True))
        # The file's memory is the difference from the first one, so that it starts as zeros.
        memory = jax.tree.unflatten(jax.tree.structure(first), jax.tree.leaves(given.get("memory")))
        memory = _shifted(jnp.add, memory, first)
        obs, mask = saved.spaces.encode(given["obs"]), given.get("mask")
        action, memory = saved.algorithm.act(cfg, saved.env, agent, obs, mask, memory, None)
        action = saved.spaces.scale(action)
        return action if first is None else (action, _arrays(_shifted(jnp.subtract, memory, first)))

    return policy


def _shifted(shift: Callable, memory: Any, by: Any) -> Any:
    return jax.tree.map(lambda x, y: x ^ y if y.dtype == bool else shift(x, y), memory, by)


def _arrays(memory: Any) -> Any:
    """One array or a tuple of them: an algorithm's own classes are unknown to the file's reader."""
    leaves = jax.tree.leaves(memory)
    return leaves[0] if len(leaves) == 1 else tuple(leaves)
