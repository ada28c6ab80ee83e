"""Users' projects, written for a test. Their algorithm learns nothing, so that runs are cheap."""

import json

from runs import scanrl_command

import scanrl

ALGORITHM = """
from dataclasses import dataclass

import jax.numpy as jnp

import scanrl
# imports

@dataclass
class Config(scanrl.BaseConfig):
    pace: float = 1.0
    # options

def init(cfg, env, agent_key, worker_key):
    return scanrl.State(jnp.zeros(()), env.reset(worker_key))

def train(cfg, env, state, key, start, stop):
    def epoch(state, key, index):
        envs, _ = env.step(state.worker, jnp.zeros(env.num_envs, int), key)
        envs, metrics = env.episode_metrics(envs)
        return scanrl.State(state.agent + cfg.policy.pace, envs), metrics

    return scanrl.run_epochs(epoch, state, key, start, stop)

def act(cfg, env, agent, obs, mask, memory, key):
    # act
    return jnp.zeros(obs.shape[0], int), memory

def value(cfg, env, agent, obs, mask, memory):
    # value
    return jnp.zeros(len(obs)) + agent

if __name__ == "__main__":
    scanrl.main(__file__)
"""

_TASK = """
from pathlib import Path

import jax.numpy as jnp
from gymnax.environments import environment, spaces

HERE = Path(__file__).parent
{top}

class Job(environment.Environment):
    def __init__(self, sheet=None):
        super().__init__()
        {start}

    def reset_env(self, key, params):
        return jnp.zeros(1), environment.EnvState(time=0)

    def step_env(self, key, state, action, params):
        {step}
        return jnp.zeros(1), state, {wage}, True, {{}}

    def action_space(self, params):
        return spaces.Discrete(2)
"""
CONFIG = """
policy: {type: mine.py}
env: {backend: gymnax, task: "job.py:Job", num_envs: 2, max_episode_steps: 3}
train: {max_rollout_steps: 1, batch_size: 2, max_epochs: 2, eval_episodes: 2, eval_interval: 0}
log: {backend: none, name: run}
verbose: false
"""


def task(wage="2.0", top="", start="", step=""):
    """A file with the class `Job`, whose episodes are one step that pays `wage`."""
    return _TASK.format(wage=wage, top=top, start=start, step=step)


def algorithm(**lines):
    """The algorithm, with a line in place of each named comment."""
    source = ALGORITHM
    for name, line in lines.items():
        assert f"# {name}\n" in source
        source = source.replace(f"# {name}\n", f"{line}\n")
    return source


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def lab(folder, files=None):
    return write(folder, {"c.yaml": CONFIG, "mine.py": ALGORITHM, "job.py": task()} | (files or {}))


def train(config, *overrides, **options):
    return scanrl.train(config, overrides, **options)


def evaluated(run):
    done = scanrl_command("eval", run, "--json", "--episodes", 2)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["mean"]


def files_in(folder):
    return {
        p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()
    }
