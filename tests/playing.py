"""Building and stepping the classes of known_tasks.py."""

import json

import jax
import jax.numpy as jnp
import runs

import scanrl

FILE = runs.ROOT / "tests" / "envs" / "known_tasks.py"


def chosen(name, **keys):
    """Overrides that choose a class, with its own time limit."""
    backend = "gymnax" if name.startswith("Gymnax") else "custom"
    keys = {"backend": backend, "task": f"{FILE}:{name}", "max_episode_steps": None} | keys
    return [f"env.{key}={json.dumps(value)}" for key, value in keys.items()]


def build(name, *words, **keys):
    return scanrl.build(runs.PPO, ["env.num_envs=4", *chosen(name, **keys), *words])[1]


def play(env, steps, action=0):
    """The transitions, what `env.info` gave after each, and the metrics at the end."""
    action = jnp.broadcast_to(jnp.array(action), (env.num_envs, *jnp.shape(jnp.array(action))))

    def step(envs, key):
        envs, transition = env.step(envs, action, key)
        return envs, (transition, env.info(envs))

    def run(keys):
        envs, made = jax.lax.scan(step, env.reset(keys[0]), keys[1:])
        envs, metrics = env.episode_metrics(envs)
        return *made, metrics, env.episode_metrics(envs)[1]

    *made, metrics, again = jax.jit(run)(jax.random.split(jax.random.key(0), steps + 1))
    assert not any(jax.tree.leaves(again))  # each episode is logged once
    return *made, {name: float(x.value) for name, x in metrics.items()}
