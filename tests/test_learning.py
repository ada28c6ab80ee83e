"""Shipped configs learn. Scores over many seeds are in benchmarks/."""

import pytest
from runs import QUIET, own, rows, summary

import scanrl

pytestmark = pytest.mark.usefixtures("optimised")
SPLIT = "cluster.train_worker_num=2"


@pytest.mark.parametrize(
    ("config", "overrides", "goal"),
    [
        ("ppo/cartpole", [SPLIT], 400),
        pytest.param("ppo/pendulum", [], -300, marks=pytest.mark.slow),
        pytest.param("dqn/cartpole", [SPLIT], 300, marks=pytest.mark.slow),
        pytest.param("sac/pendulum", [SPLIT, "env.num_envs=2"], -300, marks=pytest.mark.slow),
    ],
)
def test_it_learns(config, overrides, goal, tmp_path):
    run = scanrl.train(
        config, [*overrides, "train.eval_interval=0", *QUIET, f"log.log_dir={tmp_path}"]
    )
    assert summary(run)["members"][0]["eval_return"] > goal


@pytest.mark.slow
def test_pbt_turns_mostly_useless_learning_rates_into_useful_ones(tmp_path):
    """Guessing scores 1.7 of 5 here. On CartPole, an untrained policy can be perfect by luck."""
    search = "search_space.lr={low: 1e-14, high: 1e-2, log: true}"
    rounds = ["pop_size=8", "num_iters=12", "workflow_steps_per_iter=5", "warmup_steps=0"]
    small = ["target_workflow.policy.model_cfg.hidden_sizes=[32]", "cluster.num_devices=2"]
    words = [search, *rounds, *small, *own("Thirds"), *QUIET, f"log.log_dir={tmp_path}"]
    run = scanrl.train("pbt/ppo_cartpole", words)
    assert sum(row["hyper/lr"] > 1e-4 for row in rows(run)[:8]) < 4
    assert sum(member["hyper"]["lr"] > 1e-4 for member in summary(run)["members"]) >= 7
    assert summary(run)["best_eval_return"] > 4
