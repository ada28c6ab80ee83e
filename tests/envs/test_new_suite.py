"""A suite is one file in envs/, and the harness knows none by name."""

import importlib
import re
import sys

import pytest
import runs
from PIL import Image

SUITE = """
import jax.numpy as jnp

from scanrl.suite import Adapter, Leaf, Outcome, Scene, Spaces, TimeStep


class Stairs(Adapter):
    spaces, max_episode_steps = Spaces(Leaf((), "int32", categories=4), 2), 10

    def reset(self, key):
        return TimeStep(0, 0, None)

    def step(self, state, action, key):
        return Outcome(TimeStep(state + 1, state + 1, None), 2.0, state == 2)


def tasks():
    return ["stairs"]


def make(config, user_class):
    return Stairs()


def view(config):
    def draw(canvas, timestep, task):
        canvas.frame((-1, -1), (4, 4), 50)
        canvas.disc((int(timestep.state), int(timestep.state)), 0.5, "blue")

    return Scene(draw, 100)
"""


@pytest.fixture
def house(tmp_path, monkeypatch):
    folder, package = tmp_path / "envs", importlib.import_module("scanrl.envs")
    folder.mkdir()
    (folder / "house.py").write_text(SUITE)
    (folder / "ruin.py").write_text("import a_library_that_is_missing\n")
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
    yield
    sys.modules.pop("scanrl.envs.house", None)


def test_a_new_file_trains_lists_and_renders(house, tmp_path):
    run = runs.train(tmp_path / "run", "ppo", "env.backend=House", "env.task=stairs")
    assert runs.summary(run)["members"][0]["eval_return"] == 6
    listed = runs.scanrl_command("list")
    assert "house tasks:\n  stairs\n" in listed.stdout and "probes" not in listed.stdout
    assert "a_library_that_is_missing" in listed.stdout
    assert runs.scanrl_command("render", run, "--out", tmp_path / "a.gif").returncode == 0
    with Image.open(tmp_path / "a.gif") as gif:
        assert gif.n_frames == 4


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("env.backend=hose", "env.backend: 'hose' is not a suite. Did you mean 'house'"),
        ("env.backend=probes", "'probes' is not a suite"),
        ("env.backend=../algos/ppo", "is not a suite"),
        ("env.backend=ruin", "envs/ruin.py cannot be loaded.*a_library_that_is_missing"),
        ("env.task=stairs", "Set env.backend=house"),
        ("env.backend=house env.task=stars", "Did you mean 'stairs'"),
        ("env.backend=house env.task=mine.py:Mine", "takes no class of your own"),
        ("env.backend=brax env.task=swimmer", "does not run in brax"),
    ],
)
def test_a_wrong_name_is_refused(house, words, message):
    result = runs.scanrl_command("train", "--config", runs.PPO, *words.split(), "--print-config")
    assert result.returncode == 2 and re.search(message, result.stderr), result.stderr


def test_a_misspelt_task_is_reported_with_its_line_beside_other_mistakes(tmp_path):
    config = tmp_path / "a.yaml"
    config.write_text(
        "defaults: [/agent: ppo]\nenv:\n  backend: GYMNAX\n  task: CartPol-v1\n"
        "train: {max_epochs: 1, lr: fast}\n"
    )
    said = runs.scanrl_command("train", "--config", config).stderr
    assert re.search(r"a.yaml:4.*Did you mean 'CartPole-v1'", said) and "train.lr" in said


def test_the_harness_names_no_suite():
    files = (runs.ROOT / "src").rglob("*.py")
    assert [f.name for f in files if re.search("(?i)gymnax|brax|pgx", f.read_text())] == []


def test_listing_and_validating_start_no_backend_and_import_no_imaging():
    script = f"""
import sys, jax._src.xla_bridge as bridge, runs, scanrl
listed = runs.scanrl_command("list").stdout
runs.printed_config({runs.PPO!r})
assert not bridge.backends_are_initialized()
assert "PIL" not in sys.modules
scanrl.build({runs.PPO!r})
assert runs.scanrl_command("list").stdout == listed  # now from gymnax's own registry
"""
    result = runs.finish(runs.start("-c", script, cwd=runs.ROOT / "tests"))
    assert result.returncode == 0, result.stderr
