"""The types and small helpers that an algorithm file shares with the harness."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from scanrl._cpu.lanes import axis_size

DATA = "data"  # the mesh axis along which one member is split
MEMBER = "member"


@dataclass(frozen=True, kw_only=True)
class About:
    """What an algorithm can handle, so that anything else is refused before training."""

    actions: tuple[Literal["discrete", "continuous"], ...] = ("discrete", "continuous")
    buffer: Literal["RolloutBuffer", "ReplayBuffer"] = "RolloutBuffer"
    units: tuple[Literal["transition", "episode"], ...] = ("transition",)  # of buffer.storage
    side_by_side: bool = False  # whether it calls `side_by_side`, and so can use a spare core
    default_config: str | None = None  # run when there is no --config
    check_overrides: tuple[str, ...] | None = None  # `key=value`s that suit `scanrl check`'s probes


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What the optional function `needs(cfg)` says about a config, to help lay it on devices."""

    width: float = math.inf  # of the widest layer; above some size, a CPU gets a thread pool
    sequence: int = 1  # consecutive steps that a minibatch keeps together


class State(NamedTuple):
    agent: Any  # what was learned: the same on all of a member's devices, and copied by PBT
    worker: Any  # what was experienced: split over devices, and left alone by PBT


class Mean(NamedTuple):
    """A metric to average over epochs and devices. With a weight of 0 it is logged as null."""

    total: Any
    weight: Any = 1.0  # how many values `total` sums

    @property
    def value(self) -> Any:
        return self.total / self.weight


class Total(NamedTuple):
    """A metric to sum over epochs and devices."""

    value: Any


Metrics = dict[str, Any]  # any scalar that is not a Mean or a Total keeps its last value


def device_count() -> int:
    """How many devices share this member: 1 outside a mesh."""
    return axis_size(DATA)


def device_mean(tree: Any) -> Any:
    """The mean over the devices that share this member: the identity outside a mesh."""
    return jax.lax.pmean(tree, DATA) if device_count() > 1 else tree


def device_gather(tree: Any, axis: int = 0) -> Any:
    """Join the arrays of this member's devices along `axis`: the identity outside a mesh."""
    return jax.lax.all_gather(tree, DATA, axis=axis, tiled=True) if device_count() > 1 else tree


def accumulate(so_far: Metrics, new: Metrics) -> Metrics:
    """The metrics of two spans, one after the other, as those of one."""
    return {
        name: jax.tree.map(jnp.add, so_far[name], x) if isinstance(x, Mean | Total) else x
        for name, x in new.items()
    }


def run_epochs(
    epoch: Callable[[State, jax.Array, jax.Array], tuple[State, Metrics]],
    state: State,
    key: jax.Array,
    start: Any,
    stop: Any,
) -> tuple[State, Metrics]:
    """Run `epoch(state, key, index)` for each index from `start` to `stop - 1`, as one loop.

    An epoch's key depends on its index alone, so splitting a span changes nothing.
    """

    @jax.jit  # so that finding the metrics' names and building the loop share one trace
    def one(state: State, index: jax.Array) -> tuple[State, Metrics]:
        state, metrics = epoch(state, jax.random.fold_in(key, index), index)
        return state, jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), metrics)

    def body(index: jax.Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
        state, metrics = one(carry[0], index)
        return state, accumulate(carry[1], metrics)

    start, stop = jnp.asarray(start, jnp.int32), jnp.asarray(stop, jnp.int32)
    zeros = jax.tree.map(jnp.zeros_like, one.eval_shape(state, start)[1])
    return jax.lax.fori_loop(start, stop, body, (state, zeros))
