"""Run one workload with Rejax, in its own environment, and print the measurements as JSON."""

import json
import sys
import time
from typing import Any

import jax
import numpy as np
import rejax


def create(algorithm: str, config: dict[str, Any]) -> Any:
    widths = config.pop("q_network_widths", None)
    # Like scanrl's side, it evaluates only at the end.
    algo = rejax.get_algo(algorithm).create(
        **config, eval_freq=config["total_timesteps"], skip_initial_evaluation=True
    )
    if widths:  # its DQN has no option for them
        algo = algo.replace(agent=algo.agent.clone(hidden_layer_sizes=tuple(widths)))

    def evaluate(algo: Any, state: Any, key: jax.Array) -> Any:
        return rejax.evaluate.evaluate(algo.make_act(state), key, algo.env, algo.env_params, 32)

    return algo.replace(eval_callback=evaluate)


def main(algorithm: str, seeds: int, first_seed: int, config: dict[str, Any]) -> None:
    algo = create(algorithm, config)
    keys = jax.random.split(jax.random.PRNGKey(first_seed), seeds)
    if seeds == 1:
        train, keys = jax.jit(algo.train), keys[0]
    elif jax.device_count() == 1:
        train = jax.jit(jax.vmap(algo.train))
    else:
        mesh, spread = jax.sharding.Mesh(jax.devices(), ("seeds",)), jax.P("seeds")
        specs: Any = {"mesh": mesh, "in_specs": spread, "out_specs": spread, "check_vma": False}
        train = jax.jit(jax.shard_map(jax.vmap(algo.train), **specs))
    began = time.perf_counter()
    compiled = train.lower(keys).compile()
    compiled_at = time.perf_counter()
    state, (_, returns) = jax.block_until_ready(compiled(keys))
    result = {
        "compile_s": compiled_at - began,
        "train_s": time.perf_counter() - compiled_at,
        "steps": int(np.sum(state.global_step)),
        "return": float(np.mean(returns)),
        "versions": {"jax": jax.__version__},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
