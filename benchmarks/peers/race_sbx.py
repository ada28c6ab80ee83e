"""Train with SB3 or SBX until its greedy policy reaches a score, and print the time as JSON."""

import importlib
import json
import sys
from typing import Any

import jax
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.stopwatch import CHECKS, EPISODES, Stopwatch


class Check(BaseCallback):
    """Evaluates before a rollout, and so straight after the updates."""

    def __init__(self, watch: Stopwatch, env: Any, budget: int) -> None:
        super().__init__()
        self._watch, self._env, self._budget = watch, env, budget
        self._checks, self._goes_on = 0, True

    def _evaluate(self) -> Any:
        if normaliser := self.model.get_vec_normalize_env():
            self._env.obs_rms = normaliser.obs_rms
        return evaluate_policy(self.model, self._env, EPISODES)[0]

    def _check(self) -> None:
        steps = self.model.num_timesteps
        if self._goes_on and steps * CHECKS // self._budget > self._checks:
            self._checks = steps * CHECKS // self._budget
            jax.block_until_ready(jax.live_arrays())
            self._goes_on = self._watch.goes_on(steps, self._evaluate)

    _on_rollout_start = _on_training_end = _check

    def _on_training_start(self) -> None:
        self._watch.start()

    def _on_step(self) -> bool:
        return self._goes_on


def main(
    first_seed: int,
    score: float,
    limit_s: float,
    kit: str,
    algorithm: str,
    steps: int,
    config: dict[str, Any],
    num_envs: int = 1,
    normalize: bool = False,
    annealed: tuple[str, ...] = (),
) -> None:
    task, watch = config.pop("env"), Stopwatch(score, limit_s)
    env: Any = make_vec_env(task, num_envs, first_seed)
    judge: Any = make_vec_env(task, EPISODES, first_seed + 10_000)
    if normalize:
        env = VecNormalize(env, gamma=config["gamma"])
        judge = VecNormalize(judge, training=False, norm_reward=False)
    config |= {key: LinearSchedule(config[key], 0, 1) for key in annealed}
    learner = getattr(importlib.import_module(kit), algorithm)
    learner("MlpPolicy", env, seed=first_seed, **config).learn(steps, Check(watch, judge, steps))
    watch.report()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
