"""An algorithm that only counts: its weights are the number of epochs that it has learned from."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import scanrl
from scanrl import Mean, State, Total

ABOUT = scanrl.About(halves=True)


@dataclass
class Config(scanrl.BaseConfig):
    size: float = scanrl.option(1.0, "What an epoch adds to the weights.")


class Agent(NamedTuple):
    version: Any
    digest: Any  # of all that it has been given


class Worker(NamedTuple):
    envs: Any
    taken: Any  # [N] steps; collect's
    last: Any  # [N, ...] where the last rollout ended; learn's


def init(cfg, env, agent_key, worker_key):
    envs = env.reset(worker_key)
    worker = Worker(envs, jnp.zeros(env.num_envs), jnp.zeros_like(envs.obs))
    return State(Agent(jnp.float32(0), jnp.float32(0)), worker)


def collect(cfg, env, state, key, index):
    agent, worker = state

    def step(envs, key):
        return env.step(envs, jax.random.randint(key, (env.num_envs,), 0, 2), key)

    length = cfg.train.max_rollout_steps
    envs, steps = jax.lax.scan(step, worker.envs, jax.random.split(key, length))
    envs, metrics = env.episode_metrics(envs)
    rollout = steps.obs, envs.obs, jnp.full(env.num_envs, agent.version)
    metrics |= {"collected": index, "sent": Total(steps.obs[0].sum())}
    return State(agent, worker._replace(envs=envs, taken=worker.taken + length)), rollout, metrics


def learn(cfg, env, state, rollout, key, index):
    (agent, worker), (obs, last, version) = state, rollout
    metrics = {
        "acted_with": Mean(version.sum(), len(version)),
        "learned_with": agent.version,
        "taken": Total(worker.taken.sum()),
        "received": Total(obs[0].sum()),
        "gaps": Total((index > 0) * (obs[0] != worker.last).sum()),
    }
    digest = 0.9 * agent.digest + scanrl.device_mean(obs.mean() + jax.random.uniform(key))
    return State(
        Agent(agent.version + cfg.policy.size, digest), worker._replace(last=last)
    ), metrics


def epoch(cfg, env, state, key, index):
    collect_key, learn_key = jax.random.split(key)
    state, rollout, metrics = collect(cfg, env, state, collect_key, index)
    state, stats = learn(cfg, env, state, rollout, learn_key, index)
    return state, metrics | stats


def train(cfg, env, state, key, start, stop):
    return scanrl.run_epochs(partial(epoch, cfg, env), state, key, start, stop)


def act(cfg, env, agent, obs, mask, memory, key):
    return jnp.zeros(len(obs), jnp.int32), memory


def value(cfg, env, agent, obs, mask, memory):
    return jnp.zeros(len(obs))
