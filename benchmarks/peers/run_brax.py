"""Run one of Brax's trainers, in its own environment, and print the measurements as JSON."""

import importlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from brax import envs
from brax.training import acting

from benchmarks.timing import report, with_compile_time

PARTS = 4  # of the training, timed apart. The first two may compile.


def device_put_replicated(tree: Any, devices: Any) -> Any:
    """Brax calls this, which JAX has removed."""
    mesh = jax.sharding.Mesh(np.array(devices), ("i",))
    spread = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("i"))
    return jax.tree.map(lambda x: jax.device_put(np.stack([x] * len(devices)), spread), tree)


def main(
    first_seed: int,
    algorithm: str,
    task: str,
    network: dict[str, Any],
    config: dict[str, Any],
    suite: str = "brax",
    steps: int | None = None,
    after_part: Callable[[int], None] = lambda number: None,
) -> None:
    vars(jax)["device_put_replicated"] = device_put_replicated
    evaluate, ends, reports = acting.Evaluator.run_evaluation, list[float](), []

    def evaluate_at_the_end(*args: Any, **kwargs: Any) -> Any:
        """Brax asks before the first part and after each. scanrl's side evaluates only once."""
        after_part(len(ends))
        ends.append(time.perf_counter())
        return evaluate(*args, **kwargs) if len(ends) > PARTS else {}

    acting.Evaluator.run_evaluation = evaluate_at_the_end
    package = f"brax.training.agents.{algorithm}"
    networks = getattr(importlib.import_module(f"{package}.networks"), f"make_{algorithm}_networks")
    if suite == "playground":
        # JAX 0.11.2's own partitioner crashes on MJX's states, so several devices need the old one.
        jax.config.update("jax_use_shardy_partitioner", jax.device_count() == 1)
        playground = importlib.import_module("mujoco_playground")
        env = playground.registry.load(task, config_overrides={"impl": "jax"})
        config = config | {"wrap_env_fn": playground.wrapper.wrap_for_brax_training}
    else:
        env = envs.get_environment(task, backend="positional")
    if steps:
        config = config | {"num_timesteps": steps}
    began = time.perf_counter()
    importlib.import_module(f"{package}.train").train(
        env,
        **config,
        network_factory=partial(
            networks, **network | {"activation": getattr(nn, network["activation"])}
        ),
        seed=first_seed,
        episode_length=1000,
        num_evals=PARTS + 1,
        deterministic_eval=True,
        progress_fn=lambda *progress: reports.append(progress),
    )
    done, metrics = reports[-1]
    marks = [(int(done) * part / PARTS, ends[part]) for part in range(2, PARTS + 1)]
    report(with_compile_time(marks, began), done, metrics["eval/episode_reward"])


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
