"""IQN's mathematics, against rlax and against answers worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import QUIET, TINY, rows, train

import scanrl

iqn = scanrl.load_algorithm("iqn")
KEY = jax.random.key(0)
EVERYTHING = [
    "policy={munchausen: true, noisy: true, dueling: true, n_step: 3}",
    "buffer.sampler.type=prioritized",
]
LOTTERY = """
import gymnasium, jax, jax.numpy as jnp, scanrl

class Lottery(scanrl.Task):
    '''Action 0 pays 10 one time in four, and action 1 always pays 2.'''

    action_space = gymnasium.spaces.Discrete(2)
    max_episode_steps = 2

    def reset(self, key):
        return 0, jnp.ones(1)

    def step(self, state, action, key):
        prize = 10.0 * (jax.random.uniform(key) < 0.25)
        return 0, jnp.ones(1), jnp.where(action == 0, prize, 2.0), True
"""


@settings(max_examples=10)
@given(st.integers(0, 2**16), st.sampled_from([0.0, 1.0, 2.5]))
def test_the_loss_and_its_gradient_are_rlaxs(seed, kappa):
    rng = np.random.default_rng(seed)
    z, next_z = 3 * rng.normal(size=(2, 5, 7, 3)).astype("f4")  # [K, B, A]
    fractions, (reward, discount) = rng.random(5, "f4"), rng.random((2, 7), "f4")
    action = rng.integers(3, size=7)

    def ours(z):
        target = reward + discount * iqn.best_value(next_z, None)
        return iqn.quantile_loss(iqn.pick(z, action), fractions, target, kappa)

    def theirs(z):
        batched = jax.vmap(rlax.quantile_q_learning, (1, None, 0, 0, 0, 1, 1, None))
        return batched(z, fractions, action, reward, discount, next_z, next_z, kappa)

    np.testing.assert_allclose(ours(z), theirs(z), rtol=1e-5)
    slopes = (jax.grad(lambda z, f=f: f(z).sum())(z) for f in (ours, theirs))
    np.testing.assert_allclose(*slopes, atol=1e-6)


def test_each_fraction_lies_in_its_own_part():
    drawn = np.asarray(jax.vmap(iqn.draw_fractions, (None, 0), 1)(4, jax.random.split(KEY, 1000)))
    assert (np.floor(4 * drawn) == np.arange(4)[:, None]).all()
    np.testing.assert_allclose(drawn.mean(axis=1), [0.125, 0.375, 0.625, 0.875], atol=0.01)
    assert iqn.middles(2).tolist() == [0.25, 0.75]


@pytest.mark.parametrize("illegal", [-1e6, 0.0, 1e6])
def test_a_masked_action_has_no_part_in_the_munchausen_terms(illegal):
    """The legal actions' means differ by temperature · log 3, so π is 1/4 and 3/4."""
    gap, mask = 0.5 * np.log(3), jnp.array([[True, False, True]])
    z = jnp.array([[[0.0, illegal, gap - 2]], [[2.0, illegal, gap + 4]]])
    entropy = -(0.25 * np.log(0.25) + 0.75 * np.log(0.75))
    wanted = [0.75 * (gap - 2) + 0.5 * entropy, 0.5 + 0.75 * (gap + 4) + 0.5 * entropy]
    np.testing.assert_allclose(iqn.soft_value(z, mask, 0.5)[:, 0], wanted, rtol=1e-5)
    assert not iqn.soft_value(z, mask & False, 0.5).any()

    def bonus(action, clip):
        options = iqn.Config(munchausen=True, temperature=0.5, munchausen_clip=clip)
        return iqn.munchausen_bonus(options, z.mean(axis=0), mask, jnp.array([action])).item()

    assert bonus(2, 1.0) == pytest.approx(0.9 * 0.5 * np.log(0.75), rel=1e-5)
    assert bonus(0, 1.0) == pytest.approx(0.9 * 0.5 * np.log(0.25), rel=1e-5)
    assert bonus(0, 0.2) == pytest.approx(0.9 * -0.2)


def test_noise_is_factorised_and_only_on_the_head():
    config, small = TINY["iqn"]
    cfg, env = scanrl.build(config, [*small, "policy.noisy=true"])
    params = iqn.init(cfg, env, KEY, KEY).agent.params
    noise = jax.tree.map(jnp.subtract, iqn.noisy_weights(params, KEY), params["mean"])
    assert {name for name, x in noise.items() if x["kernel"].any()} == {"head_0", "head_out"}
    assert np.linalg.matrix_rank(noise["head_0"]["kernel"], tol=1e-5) == 1
    assert params["deviation"]["head_0"]["bias"][0] == 0.5 / 4  # it has 16 inputs


def learn_lottery(folder, *overrides):
    """The policy, and five quantiles [A, 5] of each action's return."""
    (folder / "lottery.py").write_text(LOTTERY)
    words = [
        *("env.backend=custom", f"env.task={folder / 'lottery.py'}:Lottery", "env.num_envs=16"),
        "policy={kappa: 0, optim_cfg: {anneal_lr: true}, exploration_config: {final_epsilon: 1}}",
        "train={total_timesteps: 100000, lr: 3e-3}",
        *overrides,
    ]
    config = {"defaults": [{"/agent": "iqn"}]}
    policy = scanrl.load_policy(scanrl.train(config, [*words, *QUIET, f"log.log_dir={folder}"]))
    fractions = jnp.array([0.1, 0.4, 0.65, 0.85, 0.95])
    given = policy.agent.params["mean"], jnp.ones((1, 1)), None, fractions
    return policy, iqn.quantiles(*scanrl.build(config, words), *given)[:, 0].T


@pytest.mark.slow
def test_it_learns_the_quantiles_of_a_reward_with_two_values(tmp_path, optimised):
    policy, z = learn_lottery(tmp_path)
    np.testing.assert_allclose(z, [[0, 0, 0, 10, 10], [2] * 5], atol=0.2)
    assert policy([1.0]) == 0 and policy.value([1.0]) == pytest.approx(2.5, abs=0.2)


@pytest.mark.slow
def test_munchausen_targets_widen_the_gap_between_actions(tmp_path, optimised):
    """The worse action loses α times the gap, so a gap of 0.5 settles at 0.5 / (1 - α)."""
    words = "policy={munchausen: true, munchausen_scale: 0.6, munchausen_clip: 10}"
    _, z = learn_lottery(tmp_path, words)
    np.testing.assert_allclose(z[1], 2.5 - 1.25, atol=0.2)


@pytest.mark.slow
def test_with_every_option_it_resumes_exactly(tmp_path):
    words = [*EVERYTHING, "policy.optim_cfg.anneal_lr=false"]
    whole = train(tmp_path / "whole", "iqn", *words)
    train(tmp_path / "parts", "iqn", *words, "train.max_epochs=4")
    parts = train(tmp_path / "parts", "iqn", *words, resume=True)
    assert rows(parts)[-1]["loss"] == rows(whole)[-1]["loss"] > 0
