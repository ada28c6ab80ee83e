"""An algorithm file, set up on a config's own task, for the checks of the contract."""

import sys
from typing import Any

import jax
import jax.numpy as jnp

from scanrl._config.experiment import Experiment
from scanrl._core.env.adapter import Outcome, StubTask
from scanrl._core.env.env import Env, vector_envs_of
from scanrl._core.env.vector import PythonVectorEnv, VectorEnv
from scanrl._runner.policy.envs import env_of
from scanrl._runner.policy.teacher import with_teacher
from scanrl._tasks.checked import CheckedVectorEnv
from scanrl._tools.check.subject import EPOCHS, Subject, WatchedEnv

_LONGEST_WARM_UP = 2**18  # steps


class ConfiguredSubject(Subject):
    """It has no table, and its task has a mask or lacks one as the config says."""

    has_probes = False

    def __init__(self, experiment: Experiment, env: Env) -> None:
        self._env = env
        kind = "discrete" if env.discrete else "continuous"
        super().__init__(experiment, kind, ", ".join(x.name for x in vector_envs_of(env)))
        steps = _LONGEST_WARM_UP // self.cfg.steps_per_epoch
        self.longest_warm_up = max(EPOCHS, min(self.cfg.epochs, steps))

    def env(self, table: Any, masked: bool = True) -> Env:
        return self._env

    def observed(self, table: Any, place: Any, masked: bool) -> tuple[Any, Any]:
        """Copies of one first observation and its mask: for a team, of each agent's in turn."""
        first, agents = self._env.reset(jax.random.key(0)), self._env.num_agents

        def copied(x: jax.Array) -> jax.Array:
            return (x[0] if agents else x[:1])[jnp.arange(self.copies) % max(agents, 1)]

        return jax.tree.map(copied, (first.obs, first.mask))


class _StandIn(StubTask):
    """Its rewards are noise, so that there is something to learn."""

    def step(self, state: Any, action: jax.Array, key: jax.Array) -> Outcome:
        return super().step(state, action, key)._replace(reward=jax.random.normal(key, self._lead))


def watched_env(experiment: Experiment) -> Env:
    env = WatchedEnv([_pure(vector) for vector in vector_envs_of(env_of(experiment))])
    return with_teacher(env, experiment.settings)


def _pure(vector: VectorEnv) -> VectorEnv:
    """The checks map, split and repeat states, which only a task in JAX allows."""
    if not isinstance(vector, PythonVectorEnv):
        return vector
    print(f"Python steps {vector.name}, so a stand-in with its spaces is used.", file=sys.stderr)
    task = _StandIn(vector.spaces, vector.task.max_episode_steps, vector.info)
    return CheckedVectorEnv(vector.name, task, vector.num_envs, info=vector.info)
