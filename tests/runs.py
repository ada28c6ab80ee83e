"""Starting real runs from tests, and reading them back."""

import contextlib
import gc
import importlib.metadata
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
import yaml

import scanrl
from scanrl._runner.store import checkpoints
from scanrl._tools.analysis import figures, plot

ROOT = Path(__file__).parents[1]
ALGOS = ROOT / "algos"
QUIET = ["log.backend=none", "verbose=false"]
# Small runs, with the same shapes wherever possible, so that tests share compiled programs.
_SMALL = [
    "env.num_envs=4",
    "env.max_episode_steps=30",
    "policy.model_cfg.hidden_sizes=[16]",
    "train.max_rollout_steps=8",
    "train.batch_size=16",
    "train.max_epochs=12",
    "train.eval_episodes=4",
    "train.eval_interval=4",
    "train.save_interval=0",
]
_REPLAY = ["policy.learning_starts=64", "policy.updates_per_epoch=2", "buffer.capacity=200"]
# The tests' own configs, so that tuning a shipped one changes no test.
PPO, DQN, SAC = (str(ROOT / "tests" / "configs" / f"{name}.yaml") for name in ("ppo", "dqn", "sac"))
TINY = {"ppo": (PPO, _SMALL), "dqn": (DQN, _SMALL + _REPLAY), "sac": (SAC, _SMALL + _REPLAY)}
TINY["pqn"] = (PPO, [*_SMALL, "policy.type=pqn"])
TINY["r2d2"] = (
    DQN,
    [*_SMALL, *_REPLAY, "policy={type: r2d2, sequence_length: 4, n_step: 2}"],
)
IQN = str(ROOT / "tests" / "configs" / "iqn.yaml")
TINY["iqn"] = (IQN, [*_SMALL, *_REPLAY, "policy.model_cfg.head_sizes=[16]"])
TEACHER = ROOT / "tests" / "fixtures" / "format2_ppo"  # of CartPole
TINY["distill"] = (PPO, [*_SMALL, "policy.type=distill", f"policy.teacher={TEACHER}"])
TINY["td3"] = (SAC, [*_SMALL, *_REPLAY, "policy.type=td3"])
TINY["flashsac"] = (
    "flashsac/pendulum",
    [*_SMALL, *_REPLAY, "policy.model_cfg.critic_hidden_sizes=null"],
)
TINY["mappo"] = (PPO, [*_SMALL, "policy.type=mappo", "env=jaxmarl/simple_spread"])
TINY["mappo_rnn"] = (PPO, [*TINY["mappo"][1], "policy.type=mappo_rnn"])
TINY["alphazero"] = ("alphazero/tic_tac_toe", [*_SMALL, "policy.num_simulations=4"])
TINY["ppo_selfplay"] = ("ppo_selfplay/kuhn_poker", [*_SMALL, "policy.pool_interval=2"])
CONTINUOUS = ("sac", "td3", "flashsac")  # the algorithms that take no other actions
_WRITE_CURVES = plot.write_curves


def slow(*cases):
    """Cases of a parametrised test that only `-m slow` runs."""
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def train(folder, algorithm, *overrides, file=None, resume=False):
    """Train a tiny run in this process. `folder` becomes the run directory."""
    config, small = TINY[algorithm]
    words = [*small, *QUIET, f"log.log_dir={folder.parent}", f"log.name={folder.name}", *overrides]
    return scanrl.train(config, words, algorithm=file, resume=resume)


def curves(drawn=True):
    """Whether runs in this process draw `curves.png`, which takes longer than a tiny run."""

    def without_a_picture(run):
        with mock.patch.object(figures, "save"):
            _WRITE_CURVES(run)

    return mock.patch.object(plot, "write_curves", _WRITE_CURVES if drawn else without_a_picture)


@contextlib.contextmanager
def jax_option(name, value):
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


def command(folder, algorithm, *words):
    """The arguments of `scanrl` that train the same tiny run."""
    config, small = TINY[algorithm]
    place = [f"log.log_dir={folder.parent}", f"log.name={folder.name}"]
    return ["train", "--config", config, *small, *QUIET, *place, *words]


def start(*words, **options):
    """Start `python *words` as a process of its own."""
    env = os.environ | {"JAX_PLATFORMS": "cpu"} | options.pop("env", {})
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *map(str, words)], env=env, **pipes, **options)


def finish(process, timeout=300):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def cli(*words, **options):
    """Run `scanrl *words` to its end."""
    return finish(start("-m", "scanrl", *words, **options))


def scanrl_command(*words):
    """Run `scanrl *words` in this process, through the installed entry point."""
    (entry,) = importlib.metadata.entry_points(group="console_scripts", name="scanrl")
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["scanrl", *map(str, words)]),
        mock.patch.object(gc, "freeze"),  # this process goes on, and must collect its garbage
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            entry.load()()
        except SystemExit as end:
            return subprocess.CompletedProcess(words, end.code, out.getvalue(), err.getvalue())


def printed_config(config, *overrides):
    """The validated config, as `--print-config` gives it."""
    result = scanrl_command("train", "--config", config, *overrides, "--print-config")
    assert result.returncode == 0, result.stderr
    return yaml.safe_load(result.stdout)


def summary(run):
    return json.loads((run / "summary.json").read_text())


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return json.loads(text, parse_constant=refuse)


def rows(run, name="metrics.jsonl"):
    return [strict_json(line) for line in (run / name).read_text().splitlines()]


def timeless(run):
    return [{key: x for key, x in row.items() if key != "time"} for row in rows(run)]


def arrays(run, prefix=""):
    """The arrays of the newest checkpoint, by name."""
    import orbax.checkpoint as ocp

    newest, _ = next(checkpoints.whole_ones(run / "checkpoints"))
    reader = ocp.Checkpointer(ocp.PyTreeCheckpointHandler())
    names = [name for name in reader.metadata(newest).item_metadata.tree if name.startswith(prefix)]
    wanted = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in names}
    args = ocp.args.PyTreeRestore(dict.fromkeys(names, 0), wanted, partial_restore=True)
    assert names
    return reader.restore(newest, args=args)


def same(a, b):
    """Whether two pytrees are equal bit for bit."""
    return jax.tree.all(jax.tree.map(lambda x, y: np.array_equal(x, y, equal_nan=True), a, b))


def assert_close(a, b):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-4), a, b)


def edited(folder, algorithm, *swaps, name="mine.py"):
    """A copy of a shipped algorithm, or of a path, with each (old, new) text swapped."""
    file = algorithm if isinstance(algorithm, Path) else ROOT / "algos" / f"{algorithm}.py"
    source = file.read_text()
    for old, new in swaps:
        assert old in source, old
        source = source.replace(old, new, 1)
    (folder / name).write_text(source)
    return folder / name


def own(name, **params):
    """Overrides that choose a class of tests/tasks.py, with its own time limit."""
    task = f"env.task={ROOT / 'tests' / 'tasks.py'}:{name}"
    return [task, "env.max_episode_steps=null", f"env.init_params={json.dumps(params)}"]
