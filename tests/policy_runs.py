"""Tiny runs that the tests of eval, render, export and the examples share, each trained once."""

import os
import shutil
import sys

import filelock
import numpy as np
import runs

import scanrl

EXAMPLES = runs.ROOT / "examples"

# A nested dict holds numbers off centre and an index. The action bounds are lopsided.
DIAL = """
import jax
import jax.numpy as jnp
from gymnax.environments import environment, spaces

class Dial(environment.Environment):
    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=3)

    def reset_env(self, key, params):
        x = 2 + jax.random.normal(key, (2,))
        return {"x": x, "more": {"side": jnp.int32(x[0] > 2)}}, x

    def step_env(self, key, state, action, params):
        return *self.reset_env(key, params), action[0], False, {}

    def action_space(self, params):
        return spaces.Box(jnp.array([2.0, -30.0]), jnp.array([3.0, -10.0]), (2,))

    def observation_space(self, params):
        more = spaces.Dict({"side": spaces.Discrete(2)})
        return spaces.Dict({"x": spaces.Box(-9, 9, (2,)), "more": more})

class Panel(Dial):  # a picture, a secret, and masked choices whose names are not in order
    def reset_env(self, key, params):
        x = jax.random.normal(key, (4, 5, 2))
        return {"grid": x, "secret": x.sum()}, x

    def step_env(self, key, state, action, params):
        return *self.reset_env(key, params), 1.0 * action["row"], False, {}

    def action_mask(self, state, params):
        return state[0, :, 0] > -1

    def action_space(self, params):
        return spaces.Dict({"row": spaces.Discrete(3), "column": spaces.Discrete(2)})

    def observation_space(self, params):
        return spaces.Dict({"grid": spaces.Box(-9, 9, (4, 5, 2)), "secret": spaces.Box(-9, 9, ())})
"""
_SMALL = [
    "env.num_envs=4",
    "policy.model_cfg.hidden_sizes=[16]",
    "train.max_rollout_steps=8",
    "train.batch_size=16",
    "train.max_epochs=12",
    "train.eval_episodes=4",
]
_REPLAY = [*_SMALL, "policy.learning_starts=64", "policy.updates_per_epoch=2"]
_DIAL = ["env.task={dial}:Dial"]
_NORMALISED = ["policy.normalize_obs=true", "policy.normalize_reward=true"]
_PANEL = ["env.task={dial}:Panel", "policy.model_cfg.actor_obs=[grid]", *_NORMALISED]
_SCREEN = [f"env.task={runs.ROOT / 'tests' / 'algo_tasks.py'}:Screen", "train.max_epochs=1"]
_FRAMES = [
    "env.env_kwargs.continuous=true",
    "policy.model_cfg.encoder=nature",
    "buffer.capacity=99",
]
RECIPES = {  # config, algorithm, overrides
    "memory": ("ppo_rnn/memory_chain", None, ["train.total_timesteps=15_000"]),
    "knapsack_ppo": (EXAMPLES / "knapsack.yaml", None, _SMALL),
    "knapsack_rnn": (EXAMPLES / "knapsack.yaml", "ppo_rnn", _SMALL),
    "knapsack_gap": (EXAMPLES / "gap_dqn.yaml", None, [*_REPLAY, "num_seeds=1"]),
    "knapsack_dqn": (EXAMPLES / "gap_dqn.yaml", "dqn", [*_REPLAY, "num_seeds=1", "sweep=null"]),
    "dial_sac": (runs.SAC, None, [*_REPLAY, *_DIAL]),
    "knapsack_pqn": (runs.PPO, "pqn", [*_SMALL, f"env.task={EXAMPLES}/knapsack.py:Knapsack"]),
    "dial_td3": (runs.SAC, "td3", [*_REPLAY, *_DIAL, "policy.model_cfg.layer_norm=true"]),
    "dial_rnn": (
        "ppo_rnn/memory_chain",
        None,
        [*_SMALL, *_DIAL, *_NORMALISED, "cluster.train_worker_num=2"],
    ),
    "panel_ppo": (runs.PPO, None, [*_SMALL, *_PANEL, "policy.model_cfg.encoder=cnn"]),
    "panel_rnn": ("ppo_rnn/memory_chain", None, [*_SMALL, *_PANEL]),
    "screen_sac": (runs.SAC, None, [*_REPLAY, *_SCREEN, *_FRAMES]),
}
MIX = """
defaults: [/agent: ppo]
num_seeds: 2
env:
  - {name: short, backend: gymnax, task: CartPole-v1, num_envs: 2, max_episode_steps: 5}
  - {name: long, backend: gymnax, task: CartPole-v1, num_envs: 2, max_episode_steps: 60}
"""


def trained(log_dir, name):
    """The run is shared with the other test processes too, so it must not be changed."""
    folder = (log_dir.parents[1] if "PYTEST_XDIST_WORKER" in os.environ else log_dir) / "policies"
    with filelock.FileLock(folder / f"{name}.lock"):
        return folder / name if (folder / name).exists() else _train(folder, name)


def _train(folder, name):
    inputs = folder / f"{name}-inputs"
    inputs.mkdir()
    (inputs / "dial.py").write_text(DIAL)
    (inputs / "mix.yaml").write_text(MIX)
    recipes = RECIPES | {"mix": (inputs / "mix.yaml", None, _SMALL[1:])}
    config, algorithm, overrides = recipes[name]
    overrides = [word.format(dial=inputs / "dial.py") for word in overrides]
    place = [f"log.log_dir={folder}", f"log.name={name}"]
    return scanrl.train(config, [*overrides, *runs.QUIET, *place], algorithm=algorithm)


def inputs(name, count):
    rng = np.random.default_rng(0)
    if name.startswith("screen"):
        return [rng.integers(256, size=(count, 4, 36, 36), dtype=np.uint8)]
    if name.startswith("panel"):
        return [{"grid": rng.normal(size=(count, 4, 5, 2))}, rng.random((count, 5)) < 0.7]
    if name.startswith("dial"):
        side = rng.integers(2, size=count)
        return [{"x": rng.normal(2, 1, (count, 2)), "more": {"side": side}}]
    obs = {"items": rng.random((count, 8, 2)), "room": rng.random(count)}
    return [obs, rng.permuted(np.tile(np.arange(8) < 3, (count, 1)), axis=1)]


def edited_run(run, folder, name, result):
    """A copy in which the function `name` returns `result`, an expression of what it did."""
    run = shutil.copytree(run, folder)
    with (run / "algorithm.py").open("a") as file:
        file.write(f"_was = {name}\ndef {name}(*args):\n did = _was(*args)\n return {result}\n")
    return run


def tool(*words):
    """Run `scanrl *words` in this process. A failure is raised, as from Python."""
    done = runs.scanrl_command(*words)
    print(done.stdout, end="")
    print(done.stderr, end="", file=sys.stderr)
    if done.returncode:
        raise (scanrl.InputError if done.returncode == 2 else scanrl.ScanrlError)(done.stderr)


def evaluated(capsys, run, *words):
    capsys.readouterr()
    tool("eval", run, "--json", *words)
    return runs.strict_json(capsys.readouterr().out)
