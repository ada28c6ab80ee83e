"""Run PBT of PPO with EvoRL, in its own environment, and print the measurements as JSON."""

import json
import sys
import time
from typing import Any

import jax
import numpy as np
from omegaconf import OmegaConf

from benchmarks.timing import report, with_compile_time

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
    marks = []
    for _ in range(config["num_iters"]):
        metrics, state = jax.block_until_ready(workflow.step(state))
        marks.append((round(float(state.metrics.sampled_timesteps_m) * 1e6), time.perf_counter()))
    times = with_compile_time(marks, began)
    report(times, marks[-1][0] / config["pop_size"], np.mean(metrics.pop_episode_returns))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
