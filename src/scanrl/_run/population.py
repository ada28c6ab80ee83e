"""What a workflow such as PBT can do with the members of a run."""

from typing import Any, NamedTuple

import jax
from jax.extend.core import get_opaque_trace_state

from scanrl._core.contract import Metrics, State
from scanrl._core.replay import BufferState
from scanrl._core.settings import RunConfig
from scanrl._run import host_memory
from scanrl._run.executor import Executor, Options

LONGEST_SCORED = 100_000  # steps of an episode; a round cannot be interrupted, so it must end


class Round(NamedTuple):
    """What a workflow's `iterate` returns."""

    state: State
    options: Options  # each [P]
    metrics: Metrics  # from `Population.train`
    scores: jax.Array  # [P], before anyone was replaced
    parent: jax.Array  # [P], the member's own index if it was kept


class Population:
    """All members of a run. A workflow such as PBT drives it from inside one compiled function.

    `state` is opaque here: pass it along. `options` maps each tunable option's name to [P] values.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._extras: dict[str, jax.Array] = {}
        self._trace = get_opaque_trace_state()

    def train(self, state: State, options: Options, start: Any, stop: Any) -> tuple[State, Metrics]:
        """Train every member for epochs `start` to `stop - 1`."""
        return self._executor.advance(state, None, options, start, stop)

    def score(self, state: State, options: Options, key: jax.Array) -> jax.Array:
        """Each member's greedy return [P], all from the same starts; NaN if it has diverged."""

        def returns(cfg: RunConfig, _: jax.Array, agent: Any, key: jax.Array) -> Any:
            outcome = self._executor.play(cfg, agent, key, None, LONGEST_SCORED)[1]
            return outcome.returns, outcome.extras

        scores, extras = self._executor.over(returns, options, state.agent, key)
        if not self._extras and get_opaque_trace_state() == self._trace:  # not inside a loop
            self._extras = jax.tree.map(lambda x: x[: self._executor.size, 0], extras)
        return scores[: self._executor.size, 0].mean(axis=-1)

    def copy(self, state: State, parent: jax.Array, buffers: bool = False) -> State:
        """Give member i the agent of member `parent[i]`, and with `buffers` its replay buffer."""

        def take(tree: Any) -> Any:
            return host_memory.take(tree, self._executor.padded(parent), self._executor.spread)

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
            fresh = self._executor.init(options, jax.random.bits(key)).worker
            flag = self._executor.padded(which)
            return host_memory.where(flag, fresh, worker, self._executor.spread)

        return state._replace(worker=jax.lax.cond(which.any(), restart, lambda w: w, state.worker))


def extras_of(population: Population) -> dict[str, jax.Array]:
    """The further columns [P] of the round's first `score`."""
    return population._extras
