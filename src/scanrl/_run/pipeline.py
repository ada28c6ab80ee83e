"""Asynchronous rollouts: two programs, one collecting the next rollout while the other learns.

In epoch e the learner takes rollout e, and the actors collect rollout e + 1 with the weights that
the epoch began with. Each then hands over what it made, so nothing depends on which is faster.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._core.contract import DATA, Metrics, State, accumulate, device_index
from scanrl._core.env import copies_of
from scanrl._core.halves import Arrays, Halves, Parcel, filled, named, picked
from scanrl._core.keys import Stream, key_for
from scanrl._core.settings import RunConfig
from scanrl._run.dealing import Deal, Packed, pack, unpack
from scanrl._run.executor import Executor, Options, Outcome
from scanrl._run.programs import INT, Carry, Programs, placed

_COPIES = 4  # of what is in flight: being learned from, collected, handed over and unpacked


class Flight(NamedTuple):
    """What is under way between two epochs."""

    weights: Arrays  # those that collect the next epoch's rollout; unset before the first epoch
    parcel: Parcel  # that rollout, once it is collected
    is_collected: jax.Array  # [1]; false at the end of the budget, which it would exceed


class Pipeline(Programs):
    """`Programs` for an executor with `actors`, on whose devices the environments live."""

    def _describe(self) -> Carry:
        learners, actors = self._executor, self._actors
        self._halves = Halves(learners.algorithm, learners.env)
        with jax.disable_jit(False):
            self._study()
        flight = Flight(self._to_actors.sending, learners.spread, learners.everywhere)  # type: ignore[arg-type]
        layout = self._layout._replace(flight=flight)
        first = self._start("init", self._first_learner, layout, self._options)
        acting = self._start("open", self._first_actor, actors.spread, self._options, on=actors)
        first = jax.tree.map(lambda place, part: placed(part, place), layout, first)
        return self._joined(first, first.worker | placed(acting, actors.spread))

    @property
    def _actors(self) -> Executor:
        assert self._executor.actors
        return self._executor.actors

    def _study(self) -> None:
        """Find each side's shapes, and which arrays belong to it."""
        learners, actors, halves = self._executor, self._actors, self._halves
        is_redealt = learners.mesh.shape[DATA] != actors.mesh.shape[DATA]

        def state_on(executor: Executor) -> State:
            whole = jax.eval_shape(executor.init, self._options)
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), whole)

        def traced(executor: Executor, work: Any, like: State, *more: Any) -> Any:
            found = []

            def trace(cfg: RunConfig, seed: jax.Array, _: None) -> None:
                found.append(work(cfg, _zeros(like), _key(seed), *more))

            jax.eval_shape(lambda options: executor.over(trace, options, None), self._options)
            return found[0]

        self._state = state_on(learners)  # one member's, on one device
        self._acting_state = state_on(actors) if is_redealt else self._state
        collect = traced(actors, halves.use, self._acting_state)
        taken = traced(learners, halves.use, self._state) if is_redealt else collect
        _, rollout, metrics = taken.result
        learn = traced(learners, halves.use, self._state, rollout)
        self._roles = roles = halves.roles(self._state, collect, learn)
        traced(learners, halves.refuse_more, self._state, taken, learn)
        self._learned = [name for name in named(self._state) if name not in roles.acting]
        self._parcel = Parcel(rollout, metrics, picked(named(self._state), roles.sent))
        self._weights = picked(named(self._acting_state), roles.weights)
        self._metrics = metrics | learn.result[1]
        envs = sum(copies.num_envs for copies in copies_of(learners.env))
        self._to_learners = Deal(actors, learners, envs)
        self._to_actors = Deal(learners, actors, envs)

    def _start_training(self) -> None:
        learners, actors, carry = self._executor, self._actors, self.shapes
        (own, acting), spread, sent = self._parts(carry), learners.spread, self._to_actors.sending
        given = picked(own, self._roles.weights), carry.flight
        weights, _, parcel = self._start("pack", self._pack, (sent, sent, spread), *given)
        parcel, options = placed(parcel, spread), carry.options
        learning = (own, carry.metrics), parcel, options, INT
        self._start("train", self._learn, (spread, sent), *learning, consumes=True)
        acts = acting, placed(weights, actors.spread), placed(options, actors.everywhere), INT
        out = actors.spread, self._to_learners.sending
        self._start("collect", self._collect, out, *acts, on=actors, consumes=True)
        flight = jax.tree.map(lambda x: x.sharding, carry.flight)
        last = carry.agent, carry.metrics, options, placed(weights, sent), parcel, INT, INT
        self._start("close", self._close, (flight, spread, spread), *last)

    def scratch_bytes(self, on_host: bool = False) -> int:
        flight = jax.tree.leaves(self.shapes.flight)
        each = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in flight)
        return super().scratch_bytes(on_host) + (0 if on_host else _COPIES * each)

    def init(self) -> Carry:
        first = self.compiled("init")(self._seeds, self._options)
        return self._joined(first, first.worker | self.compiled("open")(self._seeds, self._options))

    def train(
        self, carry: Carry, start: int, stop: int, ends_row: bool
    ) -> tuple[Carry, tuple[Metrics, jax.Array]]:
        (own, acting), metrics, options = self._parts(carry), carry.metrics, carry.options
        acting_options = jax.device_put(options, self._actors.everywhere)
        is_collected = np.asarray(carry.flight.is_collected)[0]
        # To explain a NaN, a chunk is run again, so it must not begin with a rollout from before.
        last = stop if self._is_debugging else self._executor.cfg.epochs

        def run(name: str, *args: Any) -> Any:
            return self.compiled(name)(self._seeds, *args)

        def collect(weights: Packed, epoch: int) -> tuple[Arrays, Packed]:
            weights = self._to_actors.move(weights)
            later, made = run("collect", acting, weights, acting_options, np.int32(epoch))
            return later, self._to_learners.move(made)

        newest, older, parcel = run("pack", picked(own, self._roles.weights), carry.flight)
        if start < stop and not is_collected:
            acting, parcel = collect(older if start else newest, start)
        for epoch in range(start, stop):
            older, taken, is_collected = newest, parcel, epoch + 1 < last
            # Learning is queued first, as Python's environments hold this thread while they step.
            (own, metrics), newest = run("train", (own, metrics), taken, options, np.int32(epoch))
            if is_collected:
                acting, parcel = collect(older, epoch + 1)
            jax.block_until_ready((older, taken))  # or rollouts would pile up in the queue
        jax.block_until_ready(parcel)  # so that a failure in collecting belongs to this chunk
        carry, flags = self._joined(carry, own | acting), map(np.int32, (is_collected, ends_row))
        flight, kept, outcome = run("close", carry.agent, metrics, options, older, parcel, *flags)
        return carry._replace(metrics=kept, flight=flight), outcome

    def evaluate(
        self, carry: Carry, plays: Any, stream: Stream, epoch: int, until: int
    ) -> tuple[Carry, Any, Outcome]:
        own, plays, outcome = super().evaluate(self._evaluated(carry), plays, stream, epoch, until)
        return own._replace(worker=carry.worker, flight=carry.flight), plays, outcome

    def _evaluated(self, carry: Carry) -> Carry:
        return carry._replace(worker=None, flight=None)

    def _parts(self, carry: Carry) -> tuple[Arrays, Arrays]:
        """The learners' arrays, and the actors'."""
        arrays = named(State(carry.agent, carry.worker))
        return picked(arrays, self._learned), picked(arrays, self._roles.acting)

    def _joined(self, carry: Carry, arrays: Arrays) -> Carry:
        agent, worker = filled(self._state, arrays)
        return carry._replace(agent=agent, worker=worker)

    def _first_learner(self, executor: Executor, options: Options) -> Carry:
        """A carry whose `worker` has all of the learners' arrays, by name."""
        carry = self._init(executor, options)
        metrics, parcel = _zeros((self._metrics, self._parcel), executor)
        flight = Flight(_zeros(self._weights, self._actors), parcel, jnp.zeros(1, bool))
        own = self._parts(carry)[0]
        return carry._replace(agent=None, worker=own, metrics=metrics, flight=flight)

    def _first_actor(self, executor: Executor, options: Options) -> Arrays:
        return picked(named(executor.init(options)), self._roles.acting)

    def _pack(self, _: Executor, weights: Arrays, flight: Flight) -> tuple[Packed, ...]:
        """What a chunk begins with: the newest weights, those before them, and the rollout."""
        newest = self._to_actors.weights(weights, self._weights)
        return pack(newest), pack(flight.weights), pack(flight.parcel)

    def _collect(
        self, executor: Executor, acting: Arrays, weights: Packed, options: Options, epoch: Any
    ) -> tuple[Arrays, Packed]:
        def collect(cfg: RunConfig, seed: jax.Array, arrays: Arrays, epoch: jax.Array) -> Any:
            state = filled(self._acting_state, arrays)
            state, rollout, metrics = self._halves.collect(cfg, state, _key(seed), epoch)
            own = partial(picked, named(state))
            return own(self._roles.acting), Parcel(rollout, metrics, own(self._roles.sent))

        arrays = acting | unpack(weights, self._weights)
        acting, parcel = executor.over(collect, options, arrays, epoch)
        return acting, pack(self._to_learners.parcel(parcel, self._parcel))

    def _learn(
        self, executor: Executor, own: Any, parcel: Packed, options: Options, epoch: Any
    ) -> tuple[Any, Packed]:
        def learn(cfg: RunConfig, seed: jax.Array, given: Any, epoch: jax.Array) -> Any:
            (arrays, so_far), parcel = given
            state = filled(self._state, arrays | parcel.arrays)
            state, stats = self._halves.learn(cfg, state, _key(seed), epoch, parcel.rollout)
            return picked(named(state), self._learned), accumulate(so_far, parcel.metrics | stats)

        own = executor.over(learn, options, (own, unpack(parcel, self._parcel)), epoch)
        weights = picked(own[0], self._roles.weights)
        return own, pack(self._to_actors.weights(weights, self._weights))

    def _close(
        self, executor: Executor, agent: Any, metrics: Metrics, options: Options, *rest: Any
    ) -> Any:
        weights, parcel, is_collected, ends_row = rest
        under_way = unpack(weights, self._weights), unpack(parcel, self._parcel)
        kept = jax.tree.map(lambda x: jnp.where(ends_row, 0.0, x), metrics)
        outcome = metrics, executor.finite(agent, options)
        return Flight(*under_way, is_collected[None] > 0), kept, outcome


def _key(seed: jax.Array) -> jax.Array:
    return key_for(seed, Stream.TRAIN, device_index())


def _zeros(like: Any, over: Executor | None = None) -> Any:
    axes = (over.slots, over.mesh.shape[DATA]) if over else ()
    return jax.tree.map(lambda x: jnp.zeros((*axes, *x.shape), x.dtype), like)
