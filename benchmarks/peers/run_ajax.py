"""Run one workload with Ajax, in its own environment, and print the measurements as JSON."""

import json
import sys
from typing import Any

import ajax
import jax
import numpy as np
from ajax.buffers.dataset import TransitionDataset
from ajax.evaluate import evaluate

from benchmarks.timing import report, time_function


def main(
    first_seed: int,
    seeds: int,
    steps: int,
    algorithm: str,
    config: dict[str, Any],
    learning_rate: float,
    layers: list[int | str],
    dataset: str | None = None,
) -> None:
    for network in ("",) if algorithm in ("DQN", "PQN") else ("actor_", "critic_"):
        config[f"{network}architecture"] = tuple(map(str, layers))
        config[f"{network}learning_rate"] = learning_rate
    agent = getattr(ajax, algorithm)(**config)
    env, env_params = agent.env_args.env, agent.env_args.env_params

    def train(seed: jax.Array) -> Any:
        """Without a logging config, it does not evaluate."""
        if dataset:
            data = dict(np.load(dataset))
            data["action"] /= env.action_space(env_params).high  # it takes them in [-1, 1]
            state, _ = agent.train_offline(TransitionDataset(**data), steps, [seed])
        else:
            state, _ = agent.train([seed], steps)
        return jax.tree.map(lambda x: x[0], state)

    def score(state: Any) -> jax.Array:
        given = (env, state.actor_state, 32, jax.random.PRNGKey(first_seed), env_params)
        return evaluate(*given, recurrent="memory" in config)[0]

    def done(states: Any) -> int:
        """It may take a rollout more than it is asked to."""
        return steps if dataset else states.collector_state.timestep[0]

    idle = config.get("learning_starts", 0)
    states, times = time_function(train, first_seed, seeds, lambda states: done(states) - idle)
    report(times, done(states), jax.jit(jax.vmap(score))(states).mean())


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
