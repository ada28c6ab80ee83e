"""The few compiled programs of a run, and the arrays that pass between them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from scanrl._config.experiment import Experiment
from scanrl._core.contract import Metrics, State
from scanrl._core.keys import Stream, key_for
from scanrl._core.trees import where
from scanrl._core.tunable import options_of
from scanrl._run import devices
from scanrl._run.executor import Executor, Options
from scanrl._run.population import Population

_INT = jax.ShapeDtypeStruct((), jnp.int32)


class Best(NamedTuple):
    """Each member's best agent so far, by evaluation. All are [slots, data, ...]."""

    agent: Any
    options: Options
    score: jax.Array
    epoch: jax.Array


class Carry(NamedTuple):
    """Every array that a run needs to go on. A checkpoint stores these by their paths."""

    agent: Any
    worker: Any
    options: Options  # [members]
    best: Best
    metrics: Metrics  # since the last logged row


class Programs:
    """Traced when built, and compiled by `compile`. Those that return a Carry consume theirs."""

    def __init__(self, experiment: Experiment, executor: Executor) -> None:
        self._workflow: Any = experiment.workflow
        self._pbt, self._executor = experiment.pbt, executor
        members = experiment.members()
        self._seeds = np.array([seed for seed, _ in members], np.uint32)
        self._options = {
            name: np.array([swept.get(name, value) for _, swept in members], np.float32)
            for name, value in options_of(executor.cfg).items()
        }
        spread, everywhere = executor.spread, executor.everywhere
        self._layout = Carry(spread, spread, everywhere, spread, spread)  # type: ignore[arg-type]
        self._traced: dict[str, Any] = {}
        self._compiled: dict[str, Any] = {}

        first = self._trace("init", self._init, self._layout, self._options).out_info
        state = State(first.agent, first.worker)
        metrics = jax.eval_shape(
            lambda s, o: executor.advance(s, None, o, 0, 1)[1], state, first.options
        )
        self.shapes = Carry(*map(_placed, first._replace(metrics=metrics), self._layout))
        if self._workflow:
            self._trace("train", self._round, (self._layout, everywhere), self.shapes, _INT)
        else:
            self._trace("train", self._train, (self._layout, spread), self.shapes, *[_INT] * 3)
        self._trace("evaluate", self._evaluate, (self._layout, spread), self.shapes, _INT, _INT)

    def _trace(self, name: str, program: Callable[..., Any], out: Any, *args: Any) -> Any:
        def run(seeds: jax.Array, *args: Any) -> Any:
            return program(self._executor.with_seeds(seeds), *args)

        run.__name__ = name
        jitted = jax.jit(run, out_shardings=out, donate_argnums=() if name == "init" else 1)
        self._traced[name] = jitted.trace(self._seeds, *args)
        return self._traced[name]

    def compile(self) -> None:
        for name in list(self._traced):  # in turn: at once, they would peak at far more memory
            options = devices.compiler_options(once=name == "init")
            self._compiled[name] = self._traced.pop(name).lower().compile(options)

    def scratch_bytes(self) -> int:
        """The most that a program needs on one device, beyond its arguments."""
        analyses = [program.memory_analysis() for program in self._compiled.values()]
        return max((a.temp_size_in_bytes for a in analyses if a), default=0)

    def init(self) -> Carry:
        carry = self._compiled["init"](self._seeds, self._options)
        return carry._replace(metrics=jax.tree.map(_zeros, self.shapes.metrics))

    def train(
        self, carry: Carry, start: int, stop: int, ends_row: bool
    ) -> tuple[Carry, tuple[Metrics, jax.Array]]:
        """Also returns the row's metrics so far and whether each agent is finite: [slots, data]."""
        numbers = map(np.int32, (start, stop, ends_row))
        return self._compiled["train"](self._seeds, carry, *numbers)

    def round(self, carry: Carry, index: int) -> tuple[Carry, tuple[jax.Array, jax.Array]]:
        """One round of a workflow. Also returns each member's score and parent."""
        return self._compiled["train"](self._seeds, carry, np.int32(index))

    def evaluate(self, carry: Carry, stream: Stream, epoch: int) -> tuple[Carry, jax.Array]:
        """Also returns each member's mean return on each task, [slots, data, tasks]."""
        return self._compiled["evaluate"](self._seeds, carry, np.int32(stream), np.int32(epoch))

    def _init(self, executor: Executor, options: Options) -> Carry:
        if self._workflow:
            key = key_for(executor.seeds[0], Stream.FIRST_OPTIONS)
            options = options | self._workflow.first_options(self._pbt, key)
        agent, worker = executor.init(options)
        lowest = jnp.full(executor.size, -jnp.inf, jnp.float32)
        best = Best(agent, *_per_slot(executor, (options, lowest, jnp.zeros_like(lowest, int))))
        return Carry(agent, worker, options, best, {})

    def _train(self, executor: Executor, carry: Carry, start: Any, stop: Any, ends_row: Any) -> Any:
        state = State(carry.agent, carry.worker)
        state, metrics = executor.advance(state, carry.metrics, carry.options, start, stop)
        kept = jax.tree.map(lambda x: jnp.where(ends_row, 0.0, x), metrics)
        carry = carry._replace(agent=state.agent, worker=state.worker, metrics=kept)
        return carry, (metrics, executor.finite(state.agent, carry.options))

    def _round(self, executor: Executor, carry: Carry, index: jax.Array) -> Any:
        pbt: Any = self._pbt
        key = key_for(executor.seeds[0], Stream.ROUND, index)
        state = State(carry.agent, carry.worker)
        result = self._workflow.iterate(pbt, Population(executor), state, carry.options, key, index)
        carry = Carry(*result.state, result.options, carry.best, result.metrics)  # type: ignore
        scores = _per_slot(executor, result.scores[result.parent])
        epoch = (index + 1) * pbt.workflow_steps_per_iter
        return _keep_best(executor, carry, scores, epoch), (result.scores, result.parent)

    def _evaluate(self, executor: Executor, carry: Carry, stream: Any, epoch: Any) -> Any:
        returns = executor.evaluate(carry.agent, carry.options, stream, epoch)
        scores = jnp.where(stream == Stream.EVALUATE, returns.mean(axis=-1), jnp.nan)
        return _keep_best(executor, carry, scores, epoch), returns


def _keep_best(executor: Executor, carry: Carry, scores: jax.Array, epoch: Any) -> Carry:
    options = _per_slot(executor, carry.options)
    now = Best(carry.agent, options, scores, jnp.full(scores.shape, epoch, jnp.int32))
    return carry._replace(best=where(scores >= carry.best.score, now, carry.best))


def _per_slot(executor: Executor, tree: Any) -> Any:
    shape = (executor.slots, executor.mesh.devices.shape[1])
    return jax.tree.map(lambda x: jnp.broadcast_to(executor.padded(x)[:, None], shape), tree)


def _placed(tree: Any, sharding: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def _zeros(like: Any) -> jax.Array:
    zeros = np.zeros(like.shape, like.dtype)
    return jax.make_array_from_callback(like.shape, like.sharding, zeros.__getitem__)
