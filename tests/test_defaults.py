"""Every shipped algorithm, and PBT, on every backend that it supports, with default keys."""

import math
import textwrap

import labs
import pytest
from runs import ROOT, rows, scanrl_command, summary
from suite_runs import chosen

from scanrl._tasks import suites
from scanrl._tasks.project.loading import shipped_algorithms

pytestmark = pytest.mark.slow
TASKS = ROOT / "tests" / "envs" / "known_tasks.py"
# For each backend, a task with discrete actions and one with continuous ones, if it has them.
BACKENDS = {
    "gymnax": (["env=gymnax/cartpole"], ["env=gymnax/pendulum"]),
    "gymnasium": (["env=gymnasium/cartpole"], ["env=gymnasium/cartpole", "env.task=Pendulum-v1"]),
    "custom": (chosen("custom", f"{TASKS}:Meter"), chosen("custom", f"{TASKS}:Valve")),
    "pgx": (["env=pgx/2048"], None),
    "jumanji": (["env=jumanji/snake"], None),
    "craftax": (["env=craftax/classic", "env.env_kwargs.map_size=[16,16]"], None),
    "brax": (None, ["env=brax/hopper", "env.task=fast", "env.env_kwargs={}"]),
    "playground": (None, chosen("playground", f"{TASKS.with_name('playground_tasks.py')}:Ball")),
}
ACTIONS = {"ppo": (0, 1), "ppo_rnn": (0, 1), "dqn": (0,), "pqn": (0,), "sac": (1,), "td3": (1,)}
ACTIONS |= {"pbt": (0, 1), "flashsac": (1,), "offline": (0, 1), "r2d2": (0,)}
ACTIONS |= {"iqn": (0,), "distill": (0, 1)}
GAMES = ROOT / "tests" / "game_tasks.py"
TEAMS = {
    "custom": chosen("custom", f"{GAMES}:Relay"),
    "jaxmarl": ["env=jaxmarl/simple_spread"],
    "jumanji": chosen("jumanji", "LevelBasedForaging-v0"),
}
SEVERAL = [("mappo", x) for x in TEAMS] + [("alphazero", "pgx")]
SEVERAL += [("ppo_selfplay", "pgx")]
SEVERAL += [("mappo_rnn", "custom")]


def test_every_backend_and_algorithm_is_listed():
    assert {*BACKENDS, *TEAMS} == set(suites.names())
    assert {*ACTIONS, *dict(SEVERAL)} == set(shipped_algorithms())


def assert_trained(run):
    assert summary(run)["status"] == "finished" and math.isfinite(rows(run)[-1]["eval_return"])


@pytest.mark.parametrize(
    ("algorithm", "backend"),
    [
        (x, name)
        for name, tasks in BACKENDS.items()
        for x in ACTIONS
        if any(tasks[i] for i in ACTIONS[x])
    ],
)
def test_every_algorithm_trains_on_every_backend_with_default_keys(algorithm, backend, tmp_path):
    """Only the task and the budget are given."""
    task = next(filter(None, (BACKENDS[backend][kind] for kind in ACTIONS[algorithm])))
    words = [*task, "env.max_episode_steps=6", f"log.log_dir={tmp_path}"]
    if algorithm == "pbt":
        run = labs.train("pbt/ppo_cartpole", *words, "num_iters=2", "workflow_steps_per_iter=1")
    elif algorithm == "distill":
        words += ["train.max_epochs=2"]
        teacher = labs.train(None, *words, algorithm="ppo")
        run = labs.train(None, *words, f"policy.teacher={teacher}", algorithm=algorithm)
    elif algorithm == "offline":
        source = labs.train(None, *words, "train.max_epochs=2", algorithm="ppo")
        done = scanrl_command("collect", source, "--steps", 300, "--out", tmp_path / "a.npz")
        assert done.returncode == 0, done.stderr
        words += [f"train.dataset={tmp_path / 'a.npz'}", "train.max_epochs=2"]
        run = labs.train(None, *words, algorithm=algorithm)
    else:
        run = labs.train(None, *words, "train.max_epochs=2", algorithm=algorithm)
    assert_trained(run)


@pytest.mark.parametrize(("algorithm", "backend"), SEVERAL)
@pytest.mark.parametrize("is_pbt", [False, True])
def test_teams_and_self_play_train_with_default_keys(algorithm, backend, is_pbt, tmp_path):
    words = [*TEAMS.get(backend, ["env=pgx/tic_tac_toe"]), f"log.log_dir={tmp_path}"]
    if is_pbt:
        config = f"""
        defaults: [/agent@target_workflow: {algorithm}]
        search_space: {{lr: {{low: 1e-4, high: 1e-2}}}}
        """
        (tmp_path / "pbt.yaml").write_text(textwrap.dedent(config))
        words += ["env.num_envs=16", "pop_size=4", "num_iters=2", "workflow_steps_per_iter=1"]
        assert_trained(labs.train(tmp_path / "pbt.yaml", *words))
    else:
        assert_trained(labs.train(None, *words, "train.max_epochs=2", algorithm=algorithm))


@pytest.mark.parametrize("algorithm", ["ppo", "ppo_rnn", "dqn", "pqn"])
def test_an_algorithm_trains_against_an_opponent_with_default_keys(algorithm, tmp_path):
    words = ["env=pgx/tic_tac_toe", "env.opponent=random", f"log.log_dir={tmp_path}"]
    assert_trained(labs.train(None, *words, "train.max_epochs=2", algorithm=algorithm))
