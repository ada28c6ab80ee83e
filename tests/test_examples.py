"""The examples run, and every algorithm trains and loads with dict observations."""

import difflib

import jax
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


@pytest.mark.parametrize(
    ("copy", "original"), [("gap_dqn", "dqn"), ("her_dqn", "dqn"), ("constrained_ppo", "ppo")]
)
def test_a_copy_differs_from_its_original_only_where_it_is_marked(copy, original):
    files = (runs.ROOT / "algos" / f"{original}.py", EXAMPLES / f"{copy}.py")
    old, new = (file.read_text().split('"""', 2)[2].splitlines() for file in files)
    for kind, start, _, *span in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        assert kind == "equal" or "# NEW" in "".join(new[slice(*span)]), old[start]


CONSTRAINED = EXAMPLES / "constrained_ppo.yaml"


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_constrained_ppo_finds_the_best_policy_within_the_limit(mode, tmp_path):
    """A limit of 4 gives the speeds 0.8 and 0.2, and λ = 1 / (2 · 0.8). One of 30 never binds."""
    words = ["sweep={cost_limit: [4, 30]}", f"policy.rollout_mode={mode}", *runs.QUIET]
    run = scanrl.train(CONSTRAINED, [*words, f"log.log_dir={tmp_path}"])
    bound, free = runs.rows(run)[-2:]
    assert bound["episode_info/cost"] == pytest.approx(4, abs=0.1)
    assert bound["eval_info/cost"] < 4.1 and bound["eval_return"] == pytest.approx(5, abs=0.15)
    assert bound["multiplier"] == pytest.approx(0.625, abs=0.08)
    speeds = scanrl.load_policy(run, 0)(np.array([[0, 0.4], [1, 0.5]]))
    np.testing.assert_allclose(speeds[:, 0], [0.8, 0.2], atol=0.05)
    assert (free["eval_return"], free["eval_info/cost"], free["multiplier"]) == (10, 25, 0)


def test_the_multiplier_follows_whole_episodes_costs_across_rollouts():
    algorithm = scanrl.load_algorithm(EXAMPLES / "constrained_ppo.py")
    cfg, _ = scanrl.build(CONSTRAINED, ["policy.multiplier_lr=0.5"])

    @jax.jit
    def after(ended, cost):
        agent = algorithm.Agent(None, None, None, None, multiplier=1.0)
        state = scanrl.State(agent, algorithm.Worker(None, None, jnp.array([8.0, 0.0])))
        steps = scanrl.Transition(None, None, None, None, ended & False, ended, None, None)
        agent, worker = algorithm.update_multiplier(cfg, state, steps, jnp.full((3, 2), cost))
        return jnp.append(worker.episode_cost, agent.multiplier)

    ended = np.array([[False, False], [True, False], [False, True]])
    assert after(ended, 1.0).tolist() == [1, 0, 1 + 0.5 * ((10 + 3) / 2 - 4)]
    assert after(ended & False, 1.0).tolist() == [11, 3, 1]
    assert after(ended, -1.0).tolist() == [-1, 0, 0]


def test_constrained_ppo_refuses_a_cost_that_is_not_logged():
    with pytest.raises(scanrl.InputError, match=r"policy.cost.*Add env.info.risk=sum"):
        scanrl.build(CONSTRAINED, ["policy.cost=risk"])
