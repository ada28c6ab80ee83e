"""Run PBT of PPO with EvoRL, in its own environment, and print the measurements as JSON."""

import json
import sys
import time
from typing import Any

import jax
import numpy as np
from omegaconf import OmegaConf

_shard_map = jax.shard_map


def shard_map(*args: Any, check_rep: bool = True, **kwargs: Any) -> Any:
    """EvoRL passes `check_rep`, which JAX has renamed."""
    return _shard_map(*args, **{"check_vma": check_rep, **kwargs})


def main(first_seed: int, config: dict[str, Any]) -> None:
    jax.shard_map = shard_map  # type: ignore[assignment]
    from evorl.algorithms.meta.pbt import PBTWorkflow

    workflow = PBTWorkflow.build_from_config(OmegaConf.create(config))
    began = time.perf_counter()
    state = workflow.init(jax.random.PRNGKey(first_seed))
    # Two rounds that are thrown away, as it may compile again for the state that a round returns.
    jax.block_until_ready(workflow.step(workflow.step(state)[1]))
    warm_at = time.perf_counter()
    for _ in range(config["num_iters"]):
        metrics, state = workflow.step(state)
    jax.block_until_ready(state)
    train_s = time.perf_counter() - warm_at
    result = {
        "compile_s": warm_at - began - 2 * train_s / config["num_iters"],
        "train_s": train_s,
        "steps": round(float(state.metrics.sampled_timesteps_m) * 1e6),
        "return": float(np.mean(metrics.pop_episode_returns)),
        "versions": {"jax": jax.__version__},
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
