"""Every shipped algorithm, and PBT, on every backend that it supports, with default keys."""

import math

import labs
import pytest
from runs import ROOT, rows, summary
from suite_runs import chosen

from scanrl._env import suites
from scanrl._project.loading import shipped_algorithms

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
ACTIONS["pbt"] = ACTIONS["ppo"]


def test_every_backend_and_algorithm_is_listed():
    assert set(BACKENDS) == set(suites.names()) and set(ACTIONS) == set(shipped_algorithms())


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
    else:
        run = labs.train(None, *words, "train.max_epochs=2", algorithm=algorithm)
    assert summary(run)["status"] == "finished" and math.isfinite(rows(run)[-1]["eval_return"])
