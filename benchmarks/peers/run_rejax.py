"""Run one workload with Rejax, in its own environment, and print the measurements as JSON."""

import json
import sys
from typing import Any

import jax
import rejax

from benchmarks.timing import report, time_function


def create(algorithm: str, config: dict[str, Any]) -> Any:
    widths = config.pop("widths", None)
    # Like scanrl's side, it evaluates only at the end.
    algo = rejax.get_algo(algorithm).create(
        **config, eval_freq=config["total_timesteps"], skip_initial_evaluation=True
    )
    if widths:  # its DQN and TD3 have no option for them
        for name in ("actor", "critic") if algorithm == "td3" else ("agent",):
            network = getattr(algo, name).clone(hidden_layer_sizes=tuple(widths))
            algo = algo.replace(**{name: network})

    def evaluate(algo: Any, state: Any, key: jax.Array) -> Any:
        return rejax.evaluate.evaluate(algo.make_act(state), key, algo.env, algo.env_params, 32)

    return algo.replace(eval_callback=evaluate)


def main(first_seed: int, seeds: int, steps: int, algorithm: str, config: dict[str, Any]) -> None:
    algo = create(algorithm, config | {"total_timesteps": steps})
    unevaluated = algo.replace(eval_callback=lambda *_: ())
    states, times = time_function(
        lambda seed: unevaluated.train(jax.random.PRNGKey(seed))[0],
        first_seed,
        seeds,
        lambda states: states.global_step[0] - config.get("fill_buffer", 0),
    )
    _, returns = jax.jit(jax.vmap(lambda state: algo.eval_callback(algo, state, state.rng)))(states)
    report(times, states.global_step[0], returns.mean())


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
