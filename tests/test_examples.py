"""The examples run, and every algorithm trains and loads with dict observations."""

import jax.numpy as jnp
import numpy as np
import pytest
import runs
from policy_runs import EXAMPLES, trained

import scanrl

ITEMS = {"items": np.random.default_rng(0).random((8, 8, 2)), "room": np.ones(8)}


@pytest.mark.parametrize("name", ["ppo", "dqn", "rnn", "gap"])
def test_the_knapsack_is_packed_with_legal_items(log_dir, name):
    run = trained(log_dir, f"knapsack_{name}")
    assert runs.summary(run)["status"] == "finished"
    assert 1 <= runs.rows(run)[-1]["episode_length"] <= 8
    action, _ = scanrl.load_policy(run).step(ITEMS, np.eye(8, dtype=bool))
    assert action.tolist() == list(range(8))


@pytest.mark.parametrize("name", ["sac", "rnn"])
def test_continuous_actions_follow_each_part_of_a_dict(log_dir, name):
    policy = scanrl.load_policy(trained(log_dir, f"dial_{name}"))
    obs = {"x": np.array([[1, 1], [1, 1], [2, 3]]), "more": {"side": np.array([0, 1, 0])}}
    action = np.asarray(policy.step(obs)[0])
    assert ((action >= [2, -30]) & (action <= [3, -10])).all()
    assert len(np.unique(action, axis=0)) == 3


def test_the_new_option_changes_dqn_unless_it_is_zero(log_dir):
    plain = scanrl.load_policy(trained(log_dir, "knapsack_dqn")).value(ITEMS)
    run = trained(log_dir, "knapsack_gap")
    zero, half = (scanrl.load_policy(run, member).value(ITEMS) for member in (0, 1))
    np.testing.assert_allclose(zero, plain, atol=1e-5)
    assert np.abs(half - plain).max() > 1e-3


def test_the_shortfall_is_from_the_best_legal_action():
    gap_dqn = scanrl.load_algorithm(EXAMPLES / "gap_dqn.py")
    q, mask = jnp.array([[1.0, 4.0, 9.0]] * 2), jnp.array([[True, True, False]] * 2)
    assert gap_dqn.shortfall(q, jnp.array([0, 1]), mask).tolist() == [3, 0]
