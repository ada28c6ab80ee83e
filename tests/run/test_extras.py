"""An evaluation's further columns: held-out tasks' returns, and numbers from `info`."""

import shutil

import labs
import pytest
from runs import arrays, edited, rows, scanrl_command, summary

import scanrl

# An episode is one step. It pays the action, which is whether the agent has passed 2.
PAID = labs.task("1.0 * action").replace("True, {}", "True, {'tip': 3.0 + action}")
FILES = {
    "mine.py": labs.algorithm(act="return jnp.full(len(obs), agent > 2, int), memory"),
    "job.py": PAID,
    "other/job.py": PAID.replace("1.0 * action", "-rates.RATE * action") + "import rates\n",
    "other/rates.py": "RATE = 50.0\n",
}
HELD_OUT = {"env.info.tip": "last", "eval_env": [{"name": "far", "task": "other/job.py:Job"}]}
NAMES = ("eval_return", "eval_return/far", "eval_info/tip")
LOW, HIGH = (0, 0, 3), (1, -50, 4)


def scores(record):
    return tuple(record[name] for name in NAMES)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.chdir(labs.lab(tmp_path / "lab", FILES))
    return tmp_path / "lab"


def test_they_are_logged_and_never_select_and_their_files_are_the_runs(lab, monkeypatch):
    given = [HELD_OUT, "sweep.pace=[0.5,2]", "train.eval_interval=1"]
    run = labs.train("c.yaml", *given)
    assert [scores(row) for row in rows(run)] == [LOW, LOW, LOW, HIGH]
    assert [scores(member) for member in summary(run)["members"]] == [LOW, HIGH]
    assert summary(run)["best"] == 1 and arrays(run, "best.epoch")["best.epoch"][1, 0] == 2

    (lab / "other" / "rates.py").write_text("RATE = 60.0\n")
    with pytest.raises(scanrl.InputError, match=r"\+RATE = 60"):
        labs.train("c.yaml", *given, "train.max_epochs=3", resume=True)
    moved = shutil.move(run, lab.parent / "run")
    monkeypatch.chdir(lab.parent)
    shutil.rmtree(lab)
    labs.train(moved / "config.yaml", "log.log_dir=.", "train.max_epochs=3", resume=True)
    assert scores(rows(moved)[-1]) == HIGH
    assert scanrl_command("eval", moved, "--episodes", 2).returncode == 0


@pytest.mark.parametrize("in_a_loop", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_round_logs_those_of_the_agent_that_it_scored(lab, in_a_loop):
    """The one that scores lower is then replaced, and must not be given its parent's."""
    score = "population.score(state, options, score_key, pbt.score_by, metrics)"
    looped = "jax.lax.map(lambda key: population.score(state, options, key), score_key[None])[0]"
    paces = ("return (jnp.exp(drawn)", "return jnp.array([1.0, 3.0])  # ")
    config = {
        "workflow_cls": edited(lab, "pbt", paces, *[(score, looped)] * in_a_loop, name="flow.py"),
        "pop_size": 2,
        "num_iters": 1,
        "workflow_steps_per_iter": 1,
        "warmup_steps": 0,
        "search_space.pace": {"low": 1, "high": 3},
        "env": {"backend": "gymnax", "task": "job.py:Job", "num_envs": 2, "max_episode_steps": 3},
        "target_workflow.policy.type": "mine.py",
        "target_workflow.train": {"max_rollout_steps": 1, "batch_size": 2, "eval_episodes": 2},
    }
    run = labs.train(config, HELD_OUT, "log.backend=none")
    assert [scores(row) for row in rows(run)] == [(0, None, None) if in_a_loop else LOW, HIGH]
    assert [scores(member) for member in summary(run)["members"]] == [HIGH, HIGH]
