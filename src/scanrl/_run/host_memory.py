"""The programs' side of replay in host memory: where their arrays lie, and how many may."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import psutil
from jax.sharding import NamedSharding, PartitionSpec

from scanrl._core import offload, trees
from scanrl._core.contract import MEMBER
from scanrl._core.settings import BufferConfig

KIND = "pinned_host"
LIMIT = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"  # which XLA reads as it starts
USUAL_LIMIT = 64


def lift_limit(config: BufferConfig) -> None:
    """Call this before JAX starts, so that a GPU may use all of the host's memory."""
    if config.storage.device == "cpu":
        os.environ.setdefault(LIMIT, str(max(USUAL_LIMIT, psutil.virtual_memory().total >> 30)))


def limit() -> int:
    """In bytes, for each GPU."""
    text = os.environ.get(LIMIT, "")
    return (int(text) if text.isdecimal() else USUAL_LIMIT) << 30


def sharding_for(x: Any, sharding: Any) -> Any:
    """`sharding`, but in host memory if that is where the array or shape `x` is."""
    return _in_host(sharding) if offload.is_on_host(x) else sharding


def results_of(program: Callable[..., Any], out: Any, *args: Any) -> Any:
    """The shapes of a program's results, sharded as `out`, in the memories it leaves them in."""
    with jax.disable_jit(False):
        traced = jax.jit(program).trace(*args)
    spaces = (x.memory_space for x in traced.jaxpr.out_avals)

    def place(x: Any, sharding: NamedSharding) -> Any:
        sharding = _in_host(sharding) if next(spaces) == offload.Space.Host else sharding
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(place, traced.out_info, jax.tree.broadcast(out, traced.out_info))


def take(tree: Any, source: jax.Array, spread: NamedSharding) -> Any:
    """Give slot i of each array [slots, data, ...] what slot `source[i]` has."""

    def from_anywhere(source: jax.Array, piece: jax.Array) -> jax.Array:
        return jax.lax.all_gather(piece, MEMBER, tiled=True)[source]

    def rows(x: jax.Array) -> jax.Array:
        if offload.is_on_host(x):
            return _in_pieces(from_anywhere, spread, source, x)
        return jax.lax.with_sharding_constraint(x[source], spread)

    return jax.tree.map(rows, tree)


def where(flag: jax.Array, yes: Any, no: Any, spread: NamedSharding) -> Any:
    """Choose between two trees of arrays [slots, data, ...], slot by slot."""

    def choose(yes: jax.Array, no: jax.Array) -> jax.Array:
        if offload.is_on_host(no):
            return _in_pieces(trees.where, spread, ~flag, no, yes)
        return trees.where(flag, yes, no)

    return jax.tree.map(choose, yes, no)


def _in_pieces(function: Any, spread: NamedSharding, per_slot: jax.Array, *arrays: Any) -> Any:
    """Each device slices its own part. Left to XLA, that would be gathered on the host first."""

    def own(per_slot: jax.Array, arrays: Any) -> jax.Array:
        return offload.in_pieces(partial(function, per_slot), *arrays, axis=2)

    specs = (PartitionSpec(MEMBER), spread.spec)
    mapped = jax.shard_map(
        own, mesh=spread.mesh, in_specs=specs, out_specs=spread.spec, check_vma=False
    )
    return mapped(per_slot, arrays)


def _in_host(sharding: NamedSharding) -> NamedSharding:
    if sharding.mesh.devices.flat[0].addressable_memories() or jax.process_count() > 1:
        return sharding.with_memory_kind(KIND)
    # A card that is only compiled for has no memories, and its shardings would forget the kind.
    return NamedSharding(sharding.mesh.abstract_mesh, sharding.spec, memory_kind=KIND)
