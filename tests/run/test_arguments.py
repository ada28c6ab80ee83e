"""A new budget, or a new value in `env.init_params`, is given to the same compiled programs."""

from pathlib import Path

import jax
import pytest
import steady
from runs import QUIET, arrays, assert_close, edited, rows, slow, train

import scanrl
from scanrl._runner import reuse

pytestmark = pytest.mark.any_device
TASK = """
import math

import jax
import jax.numpy as jnp
from gymnasium import spaces

import scanrl


class Paid(scanrl.Task):
    action_space, max_episode_steps = spaces.Discrete(2), 3

    def __init__(self):
        self.params = {"pay": 2.0, "share": 0.1, "width": 2.0}
        self.bonus = 100 * self.params["pay"]

    def reset(self, key):
        return jnp.float32(self.params["pay"]), jnp.zeros(round(self.params["width"]))

    def step(self, state, action, key):
        shares = math.floor(0.3 / self.params["share"])
        sign = 1 if self.params["pay"] > 0 else -1
        obs = jnp.zeros(round(self.params["width"]))
        bonus = jax.lax.fori_loop(0, 2, lambda _, x: x + sign * self.bonus / 4, 0.0)
        bonus = jax.lax.cond(action == 0, lambda: bonus + sign * self.bonus / 4, lambda: bonus)
        rest = sign * self.bonus / 4
        bonus = jax.lax.while_loop(lambda x: x < 4 * rest, lambda x: x + rest, bonus)
        return state, obs, state + bonus + 1000 * (shares + len(obs)), False
"""


@pytest.fixture
def compiled(monkeypatch):
    """The text of every program that is compiled."""
    texts, usual = set(), jax.stages.Lowered.compile

    def compile(lowered, options):
        texts.add(lowered.as_text())
        return usual(lowered, options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile)
    monkeypatch.setattr(reuse, "is_wanted", lambda: False)
    return texts


def returns(run, *words):
    """Of training and of evaluation, on the task above."""
    (file := run.parent / "paid.py").write_text(TASK)
    task = ["env.backend=custom", f"env.task={file}:Paid"]
    scanrl.train(None, steady.words(run, *QUIET, *task, *words))
    return rows(run)[-1]["episode_return"], rows(run)[-1]["eval_return"]


@pytest.mark.parametrize("more", [(), ("env.action_repeat=3", "num_seeds=2")])
def test_a_new_parameter_compiles_nothing_and_all_that_follows_from_it_is_new(
    more, compiled, tmp_path
):
    assert returns(tmp_path / "a", "env.init_params.pay=2", *more) == (3 * 4202,) * 2
    first = set(compiled)
    assert returns(tmp_path / "b", "env.init_params.pay=-5", *more) == (3 * 4495,) * 2
    assert compiled == first


def test_a_parameter_may_fix_a_shape_and_keeps_pythons_precision(tmp_path):
    words = "env.init_params.width=5", "env.init_params.share=0.1"  # float32 would make 3 shares
    assert returns(tmp_path / "a", *words) == (3 * 7202,) * 2


@pytest.mark.parametrize("more", ["seed=0", *slow("policy.rollout_mode=async")])
def test_a_new_budget_and_gravity_compile_nothing(more, compiled, tmp_path):
    train(tmp_path / "a", "ppo", "train.max_epochs=4", "env.init_params.gravity=5", more)
    first = set(compiled)
    words = "train.max_epochs=200", "env.init_params.gravity=9.8", "train.lr=0.01", more
    last = rows(train(tmp_path / "b", "ppo", *words, "train.eval_interval=0"))[-1]
    assert compiled == first and last["lr"] == pytest.approx(0.01 / 200, rel=1e-3)


def test_parameters_train_as_they_do_as_constants(tmp_path, monkeypatch):
    words = "train.max_epochs=3", "env.init_params.masspole=0.5", "env.init_params.gravity=20"
    given = train(tmp_path / "given", "ppo", *words)
    monkeypatch.setattr("scanrl._tasks.constants._lifted", lambda vector: {})
    assert_close(arrays(given), arrays(train(tmp_path / "constant", "ppo", *words)))


def test_a_file_may_use_the_budget_as_a_python_number_or_change_it(tmp_path):
    halved = "cfg.replace(train=cfg.train.replace(max_epochs=cfg.epochs // 2))"
    value = f"len(range(cfg.epochs)) + 10 * cfg.progress(index) + 100 * {halved}.progress(index)"
    file = edited(tmp_path, Path(steady.__file__), ("index + cfg.policy.offset", value))
    for epochs, wanted in {2: 2 + 5 + 100, 4: 4 + 7.5 + 150}.items():
        words = steady.words(tmp_path / str(epochs), *QUIET, f"policy.type={file}", epochs=epochs)
        assert rows(scanrl.train(None, words))[-1]["loss"] == wanted
