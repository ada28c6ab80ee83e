"""An algorithm's functions, mapped over members and devices.

Every array of a population's state has the leading axes [slots, data]. There is a slot for each
member, and a few spare ones, which repeat the last member, where members do not fill the mesh.
Options and seeds are small, so every device holds all of them: [members].
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from scanrl._config.schema import RunConfig
from scanrl._config.tunable import with_options
from scanrl._contract import DATA, MEMBER, Metrics, State, accumulate
from scanrl._env import Env, where
from scanrl._evaluation import evaluate
from scanrl._replay import BufferState

Options = dict[str, jax.Array]
_SPREAD = PartitionSpec(MEMBER, DATA)
_CPU_GROUP = 4  # members that a core trains in step; more would not fit in its cache


class Stream(IntEnum):
    """What a key derived from a member's seed is for."""

    AGENT = 0
    WORKER = 1
    TRAIN = 2
    EVALUATE = 3
    RESCORE = 4
    FIRST_OPTIONS = 5
    ROUND = 6


def key_for(seed: Any, stream: Any, number: Any = 0) -> jax.Array:
    key = jax.random.key(jnp.asarray(seed, jnp.uint32))
    return jax.random.fold_in(jax.random.fold_in(key, stream), number)


class Round(NamedTuple):
    """What a workflow's `iterate` returns."""

    state: State
    options: Options  # each [P]
    metrics: Metrics  # from `Population.train`
    scores: jax.Array  # [P], before anyone was replaced
    parent: jax.Array  # [P], the member's own index if it was kept


def is_finite(tree: Any) -> jax.Array:
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
    return jnp.array([jnp.isfinite(x).all() for x in floats], bool).all()


class Population:
    """All members of a run. A workflow such as PBT drives it from inside one compiled function.

    `state` is opaque here: pass it along. `options` maps each tunable option's name to [P] values.
    """

    def __init__(
        self, algorithm: Any, cfg: RunConfig, env: Env, mesh: Mesh, seeds: Sequence[int]
    ) -> None:
        self._algorithm, self._cfg, self._env, self._mesh = algorithm, cfg, env, mesh
        self._size = len(seeds)
        self._seeds: Any = np.array(seeds, np.uint32)
        self._per_device = math.ceil(self._size / mesh.shape[MEMBER])
        self._group = self._per_device
        if jax.default_backend() == "cpu":
            groups = math.ceil(self._per_device / _CPU_GROUP)
            self._group = math.ceil(self._per_device / groups)
            self._per_device = groups * self._group
        self._slots = self._per_device * mesh.shape[MEMBER]
        self._spread = NamedSharding(mesh, _SPREAD)
        self._everywhere = NamedSharding(mesh, PartitionSpec())

        def one_epoch(cfg: RunConfig, state: State, key: jax.Array, epoch: jax.Array) -> Any:
            state, metrics = algorithm.train(cfg, env, state, key, epoch, epoch + 1)
            return state, jax.tree.map(lambda x: jnp.asarray(x, jnp.float32), metrics)

        self._one_epoch = jax.jit(one_epoch)  # traced once, however often it is asked for

    def train(self, state: State, options: Options, start: Any, stop: Any) -> tuple[State, Metrics]:
        """Train every member for epochs `start` to `stop - 1`."""
        return self._advance(state, None, options, start, stop)

    def score(self, state: State, options: Options, key: jax.Array) -> jax.Array:
        """Each member's greedy return [P], all from the same starts; NaN if it has diverged."""
        returns = self._over(
            lambda cfg, _, agent, key: self._returns(cfg, agent, key), options, state.agent, key
        )
        return returns[: self._size, 0].mean(axis=-1)

    def copy(self, state: State, parent: jax.Array, buffers: bool = False) -> State:
        """Give member i the agent of member `parent[i]`, and with `buffers` its replay buffer."""

        def take(tree: Any) -> Any:
            taken = jax.tree.map(lambda x: x[self._padded(parent)], tree)
            return jax.lax.with_sharding_constraint(taken, self._spread)

        def is_buffer(node: Any) -> bool:
            return isinstance(node, BufferState)

        worker = state.worker
        if buffers:
            worker = jax.tree.map(
                lambda x: take(x) if is_buffer(x) else x, worker, is_leaf=is_buffer
            )
        return State(take(state.agent), worker)

    def restart_workers(
        self, state: State, options: Options, which: jax.Array, key: jax.Array
    ) -> State:
        """Give the members where `which` [P] is true new environments and empty buffers."""

        def restart(worker: Any) -> Any:
            fresh = self._init(options, jax.random.bits(key)).worker
            return where(self._padded(which), fresh, worker)

        return state._replace(worker=jax.lax.cond(which.any(), restart, lambda w: w, state.worker))

    def _with_seeds(self, seeds: jax.Array) -> "Population":
        """This population with traced seeds, so that a new seed reuses the compiled program."""
        traced = object.__new__(Population)
        vars(traced).update(vars(self), _seeds=seeds)
        return traced

    def _padded(self, per_member: jax.Array) -> jax.Array:
        return per_member[np.minimum(np.arange(self._slots), self._size - 1)]

    def _over(
        self, work: Callable[..., Any], options: Options, own: Any, *shared: Any, group: int = 0
    ) -> Any:
        """Call `work(cfg, seed, own, *shared)` for each slot, on each of its devices."""
        group = group or self._group

        def on_device(small: Any, own: Any, shared: Any) -> Any:
            def one(member: Any) -> Any:
                (options, seed), own = member
                return work(with_options(self._cfg, options), seed, own, *shared)

            slots = jax.lax.axis_index(MEMBER) * self._per_device + jnp.arange(self._per_device)
            members = (
                jax.tree.map(lambda x: x[jnp.minimum(slots, self._size - 1)], small),
                jax.tree.map(lambda x: x[:, 0], own),
            )
            if self._per_device == 1:
                return jax.tree.map(lambda x: x[None, None], one(_first(members)))
            if group == self._per_device:
                results = jax.vmap(one)(members)
            else:
                results = jax.lax.map(one, members, batch_size=group if group > 1 else None)
            return jax.tree.map(lambda x: x[:, None], results)

        # With check_vma, pmean of a gradient gives its sum, and several suites do not trace.
        specs = (PartitionSpec(), _SPREAD, PartitionSpec())
        mapped = jax.shard_map(
            on_device, mesh=self._mesh, in_specs=specs, out_specs=_SPREAD, check_vma=False
        )
        return mapped((options, jnp.asarray(self._seeds)), own, shared)

    def _init(self, options: Options, salt: Any = 0) -> State:
        def init(cfg: RunConfig, seed: jax.Array, _: None, salt: jax.Array) -> State:
            worker_key = key_for(seed, Stream.WORKER, jax.lax.axis_index(DATA))
            agent_key = key_for(seed, Stream.AGENT)
            state = self._algorithm.init(
                cfg, self._env, agent_key, jax.random.fold_in(worker_key, salt)
            )
            return State(*strong(state))

        # One at a time: a batched QR, as in an orthogonal initialiser, can deadlock on a CPU.
        return self._over(init, options, None, jnp.asarray(salt, jnp.uint32), group=1)

    def _advance(
        self, state: State, so_far: Metrics | None, options: Options, start: Any, stop: Any
    ) -> tuple[State, Metrics]:
        """Train, adding to the metrics `so_far` epoch by epoch.

        The order of those additions is then the same wherever a chunk ends, so logged values do
        not depend on the machine's speed or on an interrupt, down to the last bit.
        """

        def span(cfg: RunConfig, seed: jax.Array, own: Any, start: Any, stop: Any) -> Any:
            key = key_for(seed, Stream.TRAIN, jax.lax.axis_index(DATA))

            def body(epoch: jax.Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
                state, metrics = self._one_epoch(cfg, carry[0], key, epoch)
                return State(*state), accumulate(carry[1], metrics)

            state, metrics = own
            if metrics is None:
                shapes = self._one_epoch.eval_shape(cfg, state, key, start)[1]
                metrics = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
            return jax.lax.fori_loop(start, stop, body, (state, metrics))

        bounds = (jnp.asarray(start, jnp.int32), jnp.asarray(stop, jnp.int32))
        return self._over(span, options, (state, so_far), *bounds)

    def _finite(self, agent: Any, options: Options) -> jax.Array:
        return self._over(lambda cfg, seed, agent: is_finite(agent), options, agent)

    def _evaluate(self, agent: Any, options: Options, stream: Any, epoch: Any) -> jax.Array:
        """Greedy returns [slots, data, tasks], from starts that follow each member's own seed."""

        def play(cfg: RunConfig, seed: jax.Array, agent: Any, stream: Any, epoch: Any) -> jax.Array:
            return self._returns(cfg, agent, key_for(seed, stream, epoch))

        return self._over(play, options, agent, stream, epoch)

    def _returns(self, cfg: RunConfig, agent: Any, key: jax.Array) -> jax.Array:
        episodes = evaluate(self._algorithm, cfg, self._env, agent, key, cfg.train.eval_episodes)
        return jnp.where(is_finite(agent), episodes.returns.mean(axis=1), jnp.nan)


def _first(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)


def strong(tree: Any) -> Any:
    """Arrays without weak types, which would differ between a new state and a restored one."""
    arrays = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda x: jnp.asarray(x, x.dtype) if x.weak_type else x, arrays)
