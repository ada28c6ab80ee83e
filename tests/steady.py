"""An algorithm that learns nothing and logs known numbers, for testing what a run records."""

import math
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp

import scanrl

STEPS = 6  # in an epoch: two environments, three steps each


@dataclass
class Config(scanrl.BaseConfig):
    offset: float = 0.0
    ceiling: float = math.inf
    metric: str = "loss"


def init(cfg, env, agent_key, worker_key):
    return scanrl.State(jnp.zeros(()), env.reset(worker_key))


def train(cfg, env, state, key, start, stop):
    def step(envs, key):
        return env.step(envs, jnp.zeros(env.num_envs, int), key)[0], None

    def epoch(state, key, index):
        envs, _ = jax.lax.scan(step, state.worker, jax.random.split(key, 3))
        envs, metrics = env.episode_metrics(envs)
        metrics[cfg.policy.metric] = jnp.minimum(index + cfg.policy.offset, cfg.policy.ceiling)
        metrics["gap"] = jnp.log(cfg.policy.offset)  # missing where the offset is 0
        return scanrl.State(state.agent + 0 * cfg.policy.offset**2, envs), metrics

    return scanrl.run_epochs(epoch, state, key, start, stop)


def act(cfg, env, agent, obs, mask, memory, key):
    return jnp.zeros(len(obs), int), memory


def value(cfg, env, agent, obs, mask, memory):
    return jnp.zeros(len(obs))


def words(run, *overrides, task="Clock", epochs=2):
    """The overrides that train this file in the directory `run`, on a class of tasks.py."""
    return [
        f"policy.type={__file__}",
        "env.backend=gymnax",
        f"env.task={Path(__file__).with_name('tasks.py')}:{task}",
        "env.num_envs=2",
        "train.max_rollout_steps=3",
        "train.batch_size=6",
        f"train.max_epochs={epochs}",
        "train.eval_episodes=4",
        "train.eval_interval=0",
        "train.save_interval=2",
        f"log.log_dir={run.parent}",
        f"log.name={run.name}",
        "verbose=false",
        *overrides,
    ]
