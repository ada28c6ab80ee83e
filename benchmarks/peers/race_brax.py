"""Train with Brax until its greedy policy reaches a score, and print the time as JSON."""

import contextlib
import importlib
import json
import sys
from typing import Any

import jax
from brax import envs
from brax.training import acting

from benchmarks.peers.run_brax import device_put_replicated
from benchmarks.stopwatch import CHECKS, EPISODES, Stopwatch


class Over(Exception):
    pass


def main(
    first_seed: int, score: float, limit_s: float, algorithm: str, task: str, config: dict[str, Any]
) -> None:
    vars(jax)["device_put_replicated"] = device_put_replicated
    watch, evaluate = Stopwatch(score, limit_s), acting.Evaluator.run_evaluation
    waiting: list[Any] = []

    def put_off(*args: Any, **kwargs: Any) -> Any:
        """Brax evaluates, and only then tells `progress` the step."""
        waiting[:] = [lambda: evaluate(*args, **kwargs)["eval/episode_reward"]]
        return {}

    def progress(steps: int, _: Any) -> None:
        if not steps:
            watch.start()
        elif not watch.goes_on(int(steps), waiting[0]):
            raise Over

    acting.Evaluator.run_evaluation = put_off
    with contextlib.suppress(Over):
        importlib.import_module(f"brax.training.agents.{algorithm}.train").train(
            envs.get_environment(task, backend="positional"),
            **config,
            seed=first_seed,
            num_evals=CHECKS + 1,
            num_eval_envs=EPISODES,
            deterministic_eval=True,
            progress_fn=progress,
        )
    watch.report()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
