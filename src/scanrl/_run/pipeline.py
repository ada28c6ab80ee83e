"""Asynchronous rollouts: two programs, one collecting the next rollout while the other learns.

In epoch e the learner takes rollout e, and the actors collect rollout e + 1 with the weights that
the epoch began with. Each then hands over what it made, so nothing depends on which is faster.
"""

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
from scanrl._run import dealing
from scanrl._run.executor import Executor, Options, Outcome
from scanrl._run.programs import INT, Carry, Programs, placed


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
        layout = self._layout._replace(flight=learners.spread)
        first = self._start("init", self._first_learner, layout, self._options)
        acting, weights = self._start(
            "open", self._first_actor, actors.spread, self._options, on=actors
        )
        first = Carry(*map(placed, first, layout))
        flag = jax.ShapeDtypeStruct((1,), bool, sharding=learners.everywhere)
        flight = Flight(placed(weights, actors.spread), first.flight, flag)
        return self._joined(first, first.worker | placed(acting, actors.spread), flight)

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
        self._to_learners = dealing.Deal(actors, learners, envs)
        self._to_actors = dealing.Deal(learners, actors, envs)

    def _start_training(self) -> None:
        learners, actors, carry = self._executor, self._actors, self.shapes
        own, acting = self._parts(carry)
        weights, parcel, _ = carry.flight
        options, sent = placed(carry.options, actors.everywhere), self._to_actors.sending
        given = (own, carry.metrics), parcel, carry.options, INT
        self._start("train", self._learn, (learners.spread, sent), *given, consumes=True)
        out = actors.spread, self._to_learners.sending
        given = acting, weights, options, INT
        self._start("collect", self._collect, out, *given, on=actors, consumes=True)
        self._start("publish", self._publish, sent, picked(own, self._roles.weights))
        self._start(
            "close", self._close, learners.spread, carry.agent, carry.metrics, carry.options, INT
        )

    def init(self) -> Carry:
        first = self.compiled("init")(self._seeds, self._options)
        acting, weights = self.compiled("open")(self._seeds, self._options)
        flight = Flight(weights, first.flight, self._flag(False))
        return self._joined(first, first.worker | acting, flight)

    def train(
        self, carry: Carry, start: int, stop: int, ends_row: bool
    ) -> tuple[Carry, tuple[Metrics, jax.Array]]:
        seeds, metrics = self._seeds, carry.metrics
        (own, acting), (weights, parcel, flag) = self._parts(carry), carry.flight
        options = jax.device_put(carry.options, self._actors.everywhere)
        # To explain a NaN, a chunk is run again, so it must not begin with a rollout from before.
        last = stop if self._is_debugging else self._executor.cfg.epochs

        def collect(epoch: int) -> tuple[Arrays, Parcel]:
            later, made = self.compiled("collect")(seeds, acting, weights, options, np.int32(epoch))
            return later, self._to_learners.move(made)

        newest = self.compiled("publish")(seeds, picked(own, self._roles.weights))
        newest = self._to_actors.move(newest)
        if start < stop and not np.asarray(flag)[0]:
            weights = weights if start else newest
            acting, parcel = collect(start)
        for epoch in range(start, stop):
            weights, taken = newest, parcel
            # Learning is queued first, as Python's environments hold this thread while they step.
            (own, metrics), newest = self.compiled("train")(
                seeds, (own, metrics), taken, carry.options, np.int32(epoch)
            )
            if epoch + 1 < last:
                acting, parcel = collect(epoch + 1)
            newest = self._to_actors.move(newest)
            _wait(weights, taken)  # or rollouts would pile up in the queue
        flag = self._flag(stop < last) if start < stop else flag
        carry = self._joined(carry, own | acting, Flight(weights, parcel, flag))
        kept, outcome = self.compiled("close")(
            seeds, carry.agent, metrics, carry.options, np.int32(ends_row)
        )
        _wait(parcel)  # so that a failure in collecting belongs to this chunk
        return carry._replace(metrics=kept), outcome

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

    def _joined(self, carry: Carry, arrays: Arrays, flight: Flight) -> Carry:
        agent, worker = filled(self._state, arrays)
        return carry._replace(agent=agent, worker=worker, flight=flight)

    def _flag(self, value: bool) -> jax.Array:
        everywhere, flag = self._executor.everywhere, np.array([value])
        return jax.make_array_from_callback((1,), everywhere, flag.__getitem__)

    def _first_learner(self, executor: Executor, options: Options) -> Carry:
        """A carry whose `worker` has the learners' arrays, and whose `flight` an empty parcel."""
        carry = self._init(executor, options)
        metrics, parcel = _zeros((self._metrics, self._parcel), executor)
        own = self._parts(carry)[0]
        return carry._replace(agent=None, worker=own, metrics=metrics, flight=parcel)

    def _first_actor(self, executor: Executor, options: Options) -> tuple[Arrays, Arrays]:
        acting = picked(named(executor.init(options)), self._roles.acting)
        return acting, _zeros(self._weights, executor)

    def _collect(
        self, executor: Executor, acting: Arrays, weights: Arrays, options: Options, epoch: Any
    ) -> tuple[Arrays, Parcel]:
        def collect(cfg: RunConfig, seed: jax.Array, arrays: Arrays, epoch: jax.Array) -> Any:
            state = filled(self._acting_state, arrays)
            state, rollout, metrics = self._halves.collect(cfg, state, _key(seed), epoch)
            own = partial(picked, named(state))
            return own(self._roles.acting), Parcel(rollout, metrics, own(self._roles.sent))

        acting, parcel = executor.over(collect, options, acting | weights, epoch)
        return acting, self._to_learners.parcel(parcel, self._parcel)

    def _learn(
        self, executor: Executor, own: Any, parcel: Parcel, options: Options, epoch: Any
    ) -> tuple[Any, Arrays]:
        def learn(cfg: RunConfig, seed: jax.Array, given: Any, epoch: jax.Array) -> Any:
            (arrays, so_far), parcel = given
            state = filled(self._state, arrays | parcel.arrays)
            state, stats = self._halves.learn(cfg, state, _key(seed), epoch, parcel.rollout)
            return picked(named(state), self._learned), accumulate(so_far, parcel.metrics | stats)

        own = executor.over(learn, options, (own, parcel), epoch)
        return own, self._publish(executor, picked(own[0], self._roles.weights))

    def _publish(self, _: Executor, weights: Arrays) -> Arrays:
        """A copy, which outlives the arrays that learning consumes."""
        return self._to_actors.weights(weights, self._weights)

    def _close(
        self, executor: Executor, agent: Any, metrics: Metrics, options: Options, ends_row: Any
    ) -> Any:
        kept = jax.tree.map(lambda x: jnp.where(ends_row, 0.0, x), metrics)
        return kept, (metrics, executor.finite(agent, options))


def _key(seed: jax.Array) -> jax.Array:
    return key_for(seed, Stream.TRAIN, device_index())


def _zeros(like: Any, over: Executor | None = None) -> Any:
    axes = (over.slots, over.mesh.shape[DATA]) if over else ()
    return jax.tree.map(lambda x: jnp.zeros((*axes, *x.shape), x.dtype), like)


def _wait(*trees: Any) -> None:
    """For one array of each, as a program's results all come at once."""
    jax.block_until_ready([jax.tree.leaves(tree)[:1] for tree in trees])
