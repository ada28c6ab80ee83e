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

from scanrl._config.experiment import Experiment
from scanrl._core.algorithm.contract import DATA, Metrics, State, accumulate
from scanrl._core.algorithm.population import Options
from scanrl._core.env.env import spaces_of, vector_envs_of
from scanrl._core.options.settings import RunConfig
from scanrl._core.training.member import cleared, training_key
from scanrl._core.trees import by_name
from scanrl._runner.async_rollouts.actor_learner import (
    ActorLearner,
    Arrays,
    Handoff,
    filled,
    picked,
)
from scanrl._runner.async_rollouts.reshard import Reshard
from scanrl._runner.executor import Executor
from scanrl._runner.programs import INT, Carry, Programs, placed

_COPIES = 3  # of what is in flight: being learned from, being collected, and handed over


class InFlight(NamedTuple):
    """What is under way between two epochs. Checkpoints store these fields by name."""

    weights: Arrays  # those that collect the next epoch's rollout; unset before the first epoch
    parcel: Handoff  # that rollout, once it is collected
    is_collected: jax.Array  # [1]; false at the end of the budget, which it would exceed


class Pipeline(Programs):
    """`Programs` for an executor with `actors`, on whose devices the environments live."""

    def __init__(self, experiment: Experiment, executor: Executor) -> None:
        self._is_new = spaces_of(executor.env).revision >= 2  # an older run goes on as it began
        super().__init__(experiment, executor)

    def _describe(self) -> Carry:
        learners, actors = self._executor, self._actors
        self._actor_learner = ActorLearner(learners.algorithm, learners.env, learners.member.env_of)
        with jax.disable_jit(False):
            self._study()
        flight = InFlight(self._to_actors.sending, learners.spread, learners.everywhere)  # type: ignore[arg-type]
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
        learners, actors, both = self._executor, self._actors, self._actor_learner
        is_redealt = learners.mesh.shape[DATA] != actors.mesh.shape[DATA]

        def state_on(executor: Executor) -> State:
            whole = jax.eval_shape(executor.init, self._options)
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), whole)

        def traced(executor: Executor, work: Any, like: State, *more: Any) -> Any:
            found = []

            def trace(cfg: RunConfig, seed: jax.Array, _: None) -> None:
                found.append(work(cfg, _zeros(like), training_key(seed), *more))

            jax.eval_shape(lambda options: executor.over(trace, options, None), self._options)
            return found[0]

        self._state = state_on(learners)  # one member's, on one device
        self._acting_state = state_on(actors) if is_redealt else self._state
        collect = traced(actors, both.use, self._acting_state)
        taken = traced(learners, both.use, self._state) if is_redealt else collect
        _, rollout, metrics = taken.result
        learn = traced(learners, both.use, self._state, rollout)
        self._roles = roles = both.roles(self._state, collect, learn)
        if self._is_new:
            traced(learners, both.refuse_more, self._state)
        self._learned = [name for name in by_name(self._state) if name not in roles.acting]
        self._handoff = Handoff(rollout, metrics, picked(by_name(self._state), roles.sent))
        self._weights = picked(by_name(self._acting_state), roles.weights)
        self._metrics = metrics | learn.result[1]
        envs = sum(vector.num_envs for vector in vector_envs_of(learners.env))
        self._to_learners = Reshard(actors, learners, envs)
        self._to_actors = Reshard(learners, actors, envs)

    def _start_training(self) -> None:
        learners, actors, carry = self._executor, self._actors, self.shapes
        (own, acting), spread, sent = self._parts(carry), learners.spread, self._to_actors.sending
        given = picked(own, self._roles.weights), carry.flight
        weights, _, handoff = self._start(
            "begin_chunk", self._begin_chunk, (sent, sent, spread), *given
        )
        handoff, options = placed(handoff, spread), carry.options
        learning = (own, carry.metrics), handoff, options, INT
        self._start("train", self._learn, (spread, sent), *learning, consumes=True)
        acts = acting, placed(weights, actors.spread), placed(options, actors.everywhere), INT
        out = actors.spread, self._to_learners.sending
        self._start("collect", self._collect, out, *acts, on=actors, consumes=True)
        flight = jax.tree.map(lambda x: x.sharding, carry.flight)
        last = carry.agent, carry.metrics, options, placed(weights, sent), handoff, INT, INT
        self._start("close", self._close, (flight, spread, spread), *last)

    def scratch_bytes(self, on_host: bool = False) -> int:
        flight = jax.tree.leaves(self.shapes.flight)
        each = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in flight)
        return super().scratch_bytes(on_host) + (0 if on_host else _COPIES * each)

    def init(self) -> Carry:
        first = self.call("init", self._options)
        return self._joined(first, first.worker | self.call("open", self._options))

    def train(
        self, carry: Carry, start: int, stop: int, ends_row: bool
    ) -> tuple[Carry, tuple[Metrics, jax.Array]]:
        (own, acting), metrics, options = self._parts(carry), carry.metrics, carry.options
        acting_options = jax.device_put(options, self._actors.everywhere)
        is_collected = np.asarray(carry.flight.is_collected)[0]
        # To explain a NaN, a chunk is run again, so it must not begin with a rollout from before.
        last = stop if self._is_debugging else self._executor.cfg.epochs

        def collect(weights: Arrays, epoch: int) -> tuple[Arrays, Handoff]:
            weights = self._to_actors.move(weights)
            later, made = self.call("collect", acting, weights, acting_options, np.int32(epoch))
            return later, self._to_learners.move(made)

        newest, older, handoff = self.call(
            "begin_chunk", picked(own, self._roles.weights), carry.flight
        )
        if start < stop and not is_collected:
            acting, handoff = collect(older if start else newest, start)
        for epoch in range(start, stop):
            older, taken, is_collected = newest, handoff, epoch + 1 < last
            # Learning is queued first, as Python's environments hold this thread while they step.
            (own, metrics), newest = self.call(
                "train", (own, metrics), taken, options, np.int32(epoch)
            )
            if is_collected:
                acting, handoff = collect(older, epoch + 1)
            jax.block_until_ready((older, taken))  # or rollouts would pile up in the queue
        jax.block_until_ready(handoff)  # so that a failure in collecting belongs to this chunk
        carry, flags = self._joined(carry, own | acting), map(np.int32, (is_collected, ends_row))
        flight, kept, outcome = self.call(
            "close", carry.agent, metrics, options, older, handoff, *flags
        )
        return carry._replace(metrics=kept, flight=flight), outcome

    def _parts(self, carry: Carry) -> tuple[Arrays, Arrays]:
        """The learners' arrays, and the actors'."""
        arrays = by_name(State(carry.agent, carry.worker))
        return picked(arrays, self._learned), picked(arrays, self._roles.acting)

    def _joined(self, carry: Carry, arrays: Arrays) -> Carry:
        agent, worker = filled(self._state, arrays)
        return carry._replace(agent=agent, worker=worker)

    def _first_learner(self, executor: Executor, options: Options) -> Carry:
        """A carry whose `worker` has all of the learners' arrays, by name."""
        carry = self._init(executor, options)
        metrics, handoff = _zeros((self._metrics, self._handoff), executor)
        flight = InFlight(_zeros(self._weights, self._actors), handoff, jnp.zeros(1, bool))
        own = self._parts(carry)[0]
        return carry._replace(agent=None, worker=own, metrics=metrics, flight=flight)

    def _first_actor(self, executor: Executor, options: Options) -> Arrays:
        return picked(by_name(executor.init(options)), self._roles.acting)

    def _begin_chunk(self, _: Executor, weights: Arrays, flight: InFlight) -> tuple[Any, ...]:
        """Copies of the newest weights, those before them, and the rollout."""
        newest = self._to_actors.weights(weights, self._weights)
        return jax.tree.map(jnp.copy, (newest, flight.weights, flight.parcel))

    def _collect(
        self, executor: Executor, acting: Arrays, weights: Arrays, options: Options, epoch: Any
    ) -> tuple[Arrays, Handoff]:
        def collect(cfg: RunConfig, seed: jax.Array, arrays: Arrays, epoch: jax.Array) -> Any:
            state = filled(self._acting_state, arrays)
            state, rollout, metrics = self._actor_learner.collect(
                cfg, state, training_key(seed), epoch
            )
            own = partial(picked, by_name(state))
            return own(self._roles.acting), Handoff(rollout, metrics, own(self._roles.sent))

        acting, handoff = executor.over(collect, options, acting | weights, epoch)
        return acting, self._to_learners.handoff(handoff, self._handoff)

    def _learn(
        self, executor: Executor, own: Any, handoff: Handoff, options: Options, epoch: Any
    ) -> tuple[Any, Arrays]:
        def learn(cfg: RunConfig, seed: jax.Array, given: Any, epoch: jax.Array) -> Any:
            (arrays, so_far), handoff = given
            state = filled(self._state, arrays | handoff.arrays)
            state, stats = self._actor_learner.learn(
                cfg, state, training_key(seed), epoch, handoff.rollout
            )
            return picked(by_name(state), self._learned), accumulate(
                so_far, handoff.metrics | stats
            )

        own = executor.over(learn, options, (own, handoff), epoch)
        weights = picked(own[0], self._roles.weights)
        return own, self._to_actors.weights(weights, self._weights)

    def _close(
        self, executor: Executor, agent: Any, metrics: Metrics, options: Options, *rest: Any
    ) -> Any:
        weights, handoff, is_collected, ends_row = rest
        outcome = metrics, executor.finite(agent, options)
        return (
            InFlight(weights, handoff, is_collected[None] > 0),
            cleared(metrics, ends_row),
            outcome,
        )


def _zeros(like: Any, over: Executor | None = None) -> Any:
    axes = (over.slots, over.mesh.shape[DATA]) if over else ()
    return jax.tree.map(lambda x: jnp.zeros((*axes, *x.shape), x.dtype), like)
