"""The types and small helpers that an algorithm file shares with the harness."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from scanrl._speed import cpu
from scanrl._speed.lanes import axis_size

DATA = "data"  # the mesh axis along which one member is split; a public name
MEMBER = "member"
Obs: TypeAlias = Any  # an array [N, ...], or dicts and tuples of them
Mask: TypeAlias = jax.Array | None  # [N, actions], true where legal; None if all always are
Params: TypeAlias = Any  # a network's weights: nested dicts of arrays
Key: TypeAlias = jax.Array  # one random key
Scalar: TypeAlias = jax.Array | float  # a number, which may be traced
_ONE_EPOCH: ContextVar[tuple[object, object]] = ContextVar("one epoch", default=(None, None))
_Agent = TypeVar("_Agent")
_Worker = TypeVar("_Worker")


@dataclass(frozen=True, kw_only=True)
class About:
    """What an algorithm can handle, so that anything else is refused before training."""

    actions: tuple[Literal["discrete", "continuous", "multi_discrete"], ...] = (
        "discrete",
        "continuous",
    )
    # With a Dataset it learns from `cfg.dataset` alone, and a step of its budget is an update.
    buffer: Literal["RolloutBuffer", "ReplayBuffer", "Dataset"] = "RolloutBuffer"
    # One agent; a `team` that acts at once; or both players of a game, by `self_play`.
    agents: Literal["one", "team", "self_play"] = "one"
    # In self-play, whether its moves depend on `env.simulate`, which knows the game's whole state.
    # If so, games with chance or hidden information are refused.
    looks_ahead: bool = True
    units: tuple[Literal["transition", "episode"], ...] = ("transition",)  # of buffer.storage
    side_by_side: bool = False  # whether it calls `side_by_side`, and so can use a spare core
    halves: bool = False  # whether an epoch is `collect` and then `learn`, which can run at once
    # The agent's fields that hold an optimiser's state other than optax's, which `train.init_from`
    # starts afresh. None: those with a name like `opt_state` or `actor_optimizer`.
    optimisers: tuple[str, ...] | None = None
    default_config: str | None = None  # run when there is no --config
    # `key=value`s that suit the probes of `scanrl check`, or a function from `cfg.policy` to them
    check_overrides: tuple[str, ...] | Callable[[Any], tuple[str, ...]] | None = None


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What the optional function `needs(cfg)` tells the harness about a config."""

    width: float = math.inf  # of the widest layer; above some size, a CPU gets a thread pool
    images: str | None = None  # the key of an option that needs an image to observe
    sequence: int = 1  # consecutive steps that a minibatch keeps together
    actor_obs: tuple[str, ...] | None = None  # the keys of a dict observation that `act` reads
    critic_obs: tuple[str, ...] | None = None  # and those that its critic reads; None is all
    history_as_channels: bool = False  # whether it gives `env.history` to `as_grids`, `NatureCNN`


class State(NamedTuple, Generic[_Agent, _Worker]):
    agent: _Agent  # what was learned: the same on all of a member's devices, and copied by PBT
    worker: _Worker  # what was experienced: split over devices, and left alone by PBT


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


def device_index() -> jax.Array | int:
    """Which of those this is."""
    return jax.lax.axis_index(DATA) if device_count() > 1 else 0


def device_mean(tree: Any) -> Any:
    """The mean over the devices that share this member: the identity outside a mesh."""
    if device_count() == 1:
        return tree
    if cpu.is_worth_joining(jax.tree.leaves(tree)):
        flat, unravel = ravel_pytree(tree)  # cores wait for each other once for every array
        return unravel(jax.lax.pmean(flat, DATA))
    return jax.lax.pmean(tree, DATA)


def device_gather(tree: Any, axis: int = 0) -> Any:
    """Join the arrays of this member's devices along `axis`: the identity outside a mesh."""
    return jax.lax.all_gather(tree, DATA, axis=axis, tiled=True) if device_count() > 1 else tree


def accumulate(so_far: Metrics, new: Metrics) -> Metrics:
    """The metrics of two spans, one after the other, as those of one."""
    return {
        name: jax.tree.map(jnp.add, so_far[name], x) if isinstance(x, Mean | Total) else x
        for name, x in new.items()
    }


def train_one_epoch(train: Callable[[Any, Any], Any], index: jax.Array) -> Any:
    """`train(index, index + 1)`, in which `run_epochs` needs no loop for those very bounds."""
    token = _ONE_EPOCH.set(bounds := (index, index + 1))
    try:
        return train(*bounds)
    finally:
        _ONE_EPOCH.reset(token)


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

    def one(state: State, index: jax.Array) -> tuple[State, Metrics]:
        state, metrics = epoch(state, jax.random.fold_in(key, index), index)
        return state, jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), metrics)

    if all(ours is given for ours, given in zip(_ONE_EPOCH.get(), (start, stop), strict=True)):
        return one(state, start)
    traced = jax.jit(one)  # so that finding the metrics' names and building the loop share a trace

    def body(index: jax.Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
        state, metrics = traced(carry[0], jnp.asarray(index, jnp.int32))
        return state, accumulate(carry[1], metrics)

    zeros = jax.tree.map(jnp.zeros_like, traced.eval_shape(state, jnp.int32(0))[1])
    if not (isinstance(start, int) and isinstance(stop, int)):  # with those, it has a derivative
        start, stop = jnp.asarray(start, jnp.int32), jnp.asarray(stop, jnp.int32)
    return jax.lax.fori_loop(start, stop, body, (state, zeros))
