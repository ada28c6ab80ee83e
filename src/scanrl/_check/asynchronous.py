"""An algorithm file as async rollouts run it, in the form that the checks know."""

from types import SimpleNamespace
from typing import Any

import jax

from scanrl._core.contract import Metrics, State, run_epochs
from scanrl._core.env import Env
from scanrl._core.halves import Halves, named


def lagging(algorithm: Any) -> Any:
    """The file, with a `train` that acts with the agent of one epoch before, kept in the worker."""

    def init(cfg: Any, env: Env, agent_key: jax.Array, worker_key: jax.Array) -> State:
        agent, worker = algorithm.init(cfg, env, agent_key, worker_key)
        return State(agent, (worker, agent))

    def train(cfg: Any, env: Env, state: State, key: jax.Array, start: Any, stop: Any) -> Any:
        halves = Halves(algorithm, env)

        def epoch(state: State, key: jax.Array, index: jax.Array) -> tuple[State, Metrics]:
            agent, (worker, older) = state
            weights = named(State(older, None))
            state, metrics = halves.in_turn(cfg, State(agent, worker), weights, key, index)
            return State(state.agent, (state.worker, agent)), metrics

        return run_epochs(epoch, state, key, start, stop)

    return SimpleNamespace(**vars(algorithm) | {"init": init, "train": train})
