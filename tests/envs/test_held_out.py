"""`eval_env`, and `scanrl eval` on changed tasks."""

import re

import pytest
import runs
import yaml
from PIL import Image
from playing import FILE, chosen

import scanrl

INFO = {"success": "last", "paid/now": "sum"}
VARIED = chosen("Meter", info=INFO, randomize={"pay": {"low": 2, "high": 3}}, action_repeat=2)
HELD_OUT = (
    "eval_env=[{name: rich, init_params: {pay: 10}}, "
    "{name: long, randomize: {}, max_episode_steps: 20001, "
    "init_params: {ends_at: 30000}, info: {}}]"
)


@pytest.fixture(scope="module")
def run(log_dir):
    return runs.train(log_dir / "held_out", "ppo", *VARIED, HELD_OUT)


def evaluated(run, *words):
    done = runs.scanrl_command("eval", run, "--json", "--episodes", 4, *words)
    assert done.returncode == 0, done.stderr
    return runs.strict_json(done.stdout)


def test_held_out_tasks_and_info_are_logged_and_never_scored(run):
    row = runs.rows(run)[-1]
    assert (row["eval_return/rich"], row["eval_return/long"]) == (50, 20001)
    assert (row["eval_info/success/rich"], row["eval_info/paid/now/rich"]) == (1, 50)
    assert (row["eval_info/success"], row["episode_info/success"]) == (0, 0)
    assert 10 < row["eval_return"] < 15 and row["episode_length"] == 3
    assert row["eval_info/paid/now"] == pytest.approx(row["eval_return"])
    assert row["episode_info/paid/now"] == pytest.approx(row["episode_return"])
    assert runs.summary(run)["members"][0]["eval_return"] == row["eval_return"]


@pytest.mark.slow
def test_they_change_neither_the_weights_nor_the_other_scores(run, tmp_path):
    plain = runs.train(tmp_path / "plain", "ppo", *VARIED)
    assert runs.same(runs.arrays(plain), runs.arrays(run))
    for ours, theirs in zip(runs.timeless(plain), runs.timeless(run), strict=True):
        assert ours.items() <= theirs.items()


@pytest.mark.slow
def test_a_resume_keeps_drawn_parameters_and_half_played_info(run, tmp_path):
    words = [*VARIED, HELD_OUT, "policy.optim_cfg.anneal_lr=false"]
    whole = runs.train(tmp_path / "whole", "ppo", *words)
    runs.train(tmp_path / "halves", "ppo", *words, "train.max_epochs=4")
    halves = runs.train(tmp_path / "halves", "ppo", *words, resume=True)
    assert runs.timeless(halves) == runs.timeless(whole)


def test_eval_takes_changed_keys_and_reports_info_and_held_out_tasks(run):
    result = evaluated(run, "env.init_params.pay=7", "env.max_episode_steps=3")
    assert result["returns"] == [21] * 4  # the parameter is no longer drawn
    assert result["info"]["paid/now"] == {"mean": 21, "interval": [21, 21]}
    assert result["held_out"]["rich"]["mean"] == 50
    assert result["held_out"]["rich"]["info"]["success"]["mean"] == 1


def test_eval_draws_parameters_for_each_episode(run):
    assert len(set(evaluated(run, "eval_env=null")["returns"])) == 4


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.lr=1", "train.lr: cannot be changed"),
        ("env.num_envs=2", "Use --episodes"),
        ("env.init_parms.pay=2", "Did you mean 'init_params'"),
        ("env.init_params.py=2", "Did you mean 'pay'"),
        (f"env.task={FILE}:Wide", "spaces differ in num_actions: 2 and 3"),
        ("env=gymnax/cartpole", "spaces differ in observation"),
        ("pay", "expected key=value"),
    ],
)
def test_eval_refuses_other_keys_and_other_spaces(run, word, message):
    done = runs.scanrl_command("eval", run, word)
    assert done.returncode == 2 and re.search(message, done.stderr), done.stderr


def test_a_task_is_drawn_from_its_own_state_and_its_drawn_parameters(run, tmp_path):
    done = runs.scanrl_command("render", run, "--out", tmp_path / "a.gif")
    assert done.returncode == 0, done.stderr
    with Image.open(tmp_path / "a.gif") as gif:
        gif.seek(3)
        assert 100 <= gif.convert("RGB").getpixel((4, 4))[0] <= 150  # 10 * 5 steps * pay


TRAINED = [
    "env.name=home",
    "env.action_repeat=2",
    "env.init_params={tau: 0.01, gravity: 9}",
    "env.randomize={gravity: {low: 5, high: 15}, length: {low: 1, high: 2}}",
]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            "eval_env.init_params.gravity=20",
            {
                "init_params": {"tau": 0.01, "gravity": 20},
                "randomize": {"length": {"low": 1, "high": 2}},
                "name": None,
            },
        ),
        (
            "eval_env.randomize.gravity.high=30",
            {"randomize": {"gravity": {"low": 5, "high": 30}, "length": {"low": 1, "high": 2}}},
        ),
        ("eval_env.randomize={}", {"randomize": {}, "action_repeat": 2}),
        ("eval_env.backend=gymnasium", {"randomize": {}, "init_params": {}, "action_repeat": 2}),
        ("eval_env=gymnax/acrobot", {"task": "Acrobot-v1", "action_repeat": 2}),
        ("env.name=null eval_env.max_episode_steps=9", {"name": "held_out"}),
    ],
)
def test_an_entry_takes_from_env_what_it_leaves_out(words, expected, tmp_path):
    config = runs.printed_config(runs.PPO, *TRAINED, *words.split())
    assert {key: config["eval_env"][0][key] for key in expected} == expected
    (tmp_path / "again.yaml").write_text(yaml.safe_dump(config))
    assert runs.printed_config(tmp_path / "again.yaml") == config


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("eval_env.name=Meter", "eval_env.name: 'Meter' is taken"),
        ("eval_env=[{name: a}, {name: a}]", "eval_env.1.name: 'a' is taken"),
        (f"eval_env.task={FILE}:Wide", "eval_env: one policy cannot serve both 'Meter' and 'Wide'"),
        (f"eval_env.task={FILE}:Bare", r"(?s)eval_env.task .*Unless eval_env.info is \{\}"),
        ("eval_env.tsk=1", "eval_env.tsk: unknown key"),
        ("eval_env.num_workers=1", "eval_env.num_workers: custom steps"),
    ],
)
def test_a_held_out_task_that_cannot_be_used_is_refused(word, message, tmp_path):
    with pytest.raises(scanrl.InputError, match=message):
        runs.train(tmp_path / "run", "ppo", *chosen("Meter", info={"time": "sum"}), word)
    assert not (tmp_path / "run").exists()
