"""PPO's mathematics against known answers. Its learned values are probed in tools/test_check.py."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rlax
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import PPO, TINY, own, same

import scanrl

ppo = scanrl.load_algorithm("ppo")
KEY = jax.random.key(0)
seeds = st.integers(0, 2**32 - 1)


def build(*overrides):
    cfg, env = scanrl.build(PPO, [*TINY["ppo"][1], *overrides])
    return cfg, env, jax.jit(partial(ppo.init, cfg, env))(KEY, KEY)


def run(cfg, env, state, start, stop):
    return jax.jit(lambda *args: ppo.train(cfg, env, *args))(state, KEY, start, stop)


def steps_of(reward, terminated=False, truncated=False):
    flags = (jnp.broadcast_to(jnp.array(x), np.shape(reward)) for x in (terminated, truncated))
    return scanrl.Transition(None, None, None, jnp.array(reward), *flags, None, None)


@settings(max_examples=25)
@given(seeds, st.floats(0, 1), st.floats(0, 1))
def test_gae_agrees_with_rlax(seed, gamma, lam):
    rng = np.random.default_rng(seed)
    reward, values, ended = rng.normal(size=12), rng.normal(size=13), rng.random(12) < 0.2
    ours = ppo.gae(steps_of(reward, ended), values[:-1], values[1:], gamma, jnp.full(12, lam))
    theirs = rlax.truncated_generalized_advantage_estimation(reward, gamma * ~ended, lam, values)
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@settings(max_examples=25)
@given(seeds)
def test_weighted_gae_is_rlax_vtrace(seed):
    rng = np.random.default_rng(seed)
    reward, values, ratio = rng.normal(size=12), rng.normal(size=13), rng.lognormal(size=12)
    weight = np.minimum(ratio, 1)
    ours = ppo.gae(steps_of(reward), values[:-1], values[1:], 0.9, 0.8 * weight)
    theirs = rlax.vtrace(values[:-1], values[1:], reward, np.full(12, 0.9), ratio, 0.8)
    np.testing.assert_allclose(weight * ours, theirs, atol=1e-5)


def test_a_time_limit_is_not_the_end_of_the_world():
    cut, ten, trace = [False] * 4 + [True], jnp.full(5, 10.0), jnp.ones(5)
    assert np.allclose(ppo.gae(steps_of([1.0] * 5, truncated=cut), ten, ten, 0.9, trace), 0)
    assert ppo.gae(steps_of([1.0] * 5, terminated=cut), ten, ten, 0.9, trace)[4] == -9


@pytest.mark.parametrize("kind", ["terminated", "truncated"])
def test_advantages_do_not_leak_across_a_cut(kind):
    def before_cut(later):
        steps = steps_of([1.0, 1.0, later, later], **{kind: [False, True, False, False]})
        return ppo.gae(steps, jnp.ones(4), jnp.ones(4), 0.9, jnp.full(4, 0.95))[:2]

    assert same(before_cut(0.0), before_cut(100.0))


def test_the_bootstrap_uses_the_last_observation_normalised():
    cfg, env, (agent, worker) = build(*own("Clock", offset=50), "policy.normalize_obs=true")
    agent = agent._replace(obs_moments=agent.obs_moments.update(jnp.array([[48, 49], [56, 52]])))
    _, (steps, log_pi, log_mu) = ppo.collect(cfg, env, agent, worker.envs, KEY, 0)
    target = ppo.make_batch(cfg, agent, steps, log_pi, log_mu).target.reshape(8, 4)
    last = steps.obs[4].at[:, 0].add(1)
    expected = 1 + 0.99 * ppo.value(cfg, env, agent, last, None, None)
    np.testing.assert_allclose(target[4], expected, atol=1e-5)


def test_the_objective_is_clipped_only_where_that_is_pessimistic():
    ratio, advantage = jnp.array([2, 2, 0.5, 0.5]), jnp.array([1.0, -1, 1, -1])
    assert np.allclose(ppo.clipped_objective(ratio, advantage, 0.2), [1.2, -2, 0.5, -0.8])


@pytest.mark.parametrize(("mask", "expected"), [([0, 1, 1], 0.6931), ([0, 0, 0], 1.0986)])
def test_masked_entropy_and_its_gradient_are_finite(mask, expected):
    entropy = jax.value_and_grad(lambda x: ppo.categorical(x, jnp.array(mask, bool)).entropy())
    value, gradient = entropy(jnp.zeros(3))
    assert value == pytest.approx(expected, abs=1e-4) and np.isfinite(gradient).all()


def test_the_gaussian_has_the_textbook_density_and_entropy():
    policy = ppo.Gaussian(jnp.zeros((1, 2)), jnp.log(jnp.array([1.0, 2.0])))
    assert policy.log_prob(jnp.array([[0.0, 2.0]])) == pytest.approx(-3.03102, abs=1e-4)
    assert policy.entropy() == pytest.approx(3.53102, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "expected"), [("EpsilonGreedy", [0, 0.95, 0.05]), ("EpsilonSoft", [0, 0.708, 0.292])]
)
def test_exploration_keeps_to_legal_actions(kind, expected):
    mask = jnp.array([[False, True, True]])
    mu = ppo.behaviour(kind, ppo.categorical(jnp.array([[2.0, 1, 0]]), mask), mask, 0.1)
    np.testing.assert_allclose(jnp.exp(mu.log_probs[0]), expected, atol=1e-3)
    counts = np.bincount(mu.sample(jax.random.gumbel(KEY, (20_000, 3))))
    assert counts[0] == 0 and np.allclose(counts / 20_000, expected, atol=0.01)


def test_samples_are_weighted_by_the_truncated_ratio():
    cfg, env, (agent, worker) = build()
    _, (steps, log_pi, _) = ppo.collect(cfg, env, agent, worker.envs, KEY, 0)
    log_mu = log_pi + jnp.log(jnp.array([0.5, 1, 2, 4]))
    assert np.allclose(
        ppo.make_batch(cfg, agent, steps, log_pi, log_mu).weight[:4], [1, 1, 0.5, 0.25]
    )


def test_an_action_that_the_old_policy_ruled_out_gives_a_finite_gradient():
    cfg, env, (agent, _) = build()
    zeros, action = jnp.zeros(2), jnp.array([0, 1])
    batch = ppo.Batch(jnp.ones((2, 4)), None, action, zeros - 200, zeros, action - 0.5, zeros)
    grads, stats = jax.grad(partial(ppo.actor_loss, cfg, env), has_aux=True)(
        agent.actor.params, batch
    )
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((grads, stats)))


def test_epsilon_soft_without_exploration_is_plain_ppo():
    off = "policy.exploration_config={type: EpsilonSoft, initial_epsilon: 0, final_epsilon: 0}"
    plain, soft = (run(*build(*extra), 0, 3)[0].agent.actor.params for extra in ([], [off]))
    jax.tree.map(partial(np.testing.assert_allclose, atol=1e-5), plain, soft)


@pytest.mark.parametrize("kind", ["StochasticSampling", "EpsilonGreedy", "EpsilonSoft"])
def test_training_takes_no_illegal_action_and_survives_having_none(kind):
    state, metrics = run(*build(*own("Masked"), f"policy.exploration_config.type={kind}"), 0, 5)
    assert metrics["episode_return"].value == 5
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((state.agent, metrics)))


@pytest.mark.parametrize("num_envs", [2, 10])
def test_epsilon_follows_environment_steps(num_envs):
    schedule = "{type: EpsilonGreedy, epsilon_timesteps: 1000, final_epsilon: 0.01}"
    sizes = [f"env.num_envs={num_envs}", "train.max_rollout_steps=10", "train.batch_size=10"]
    cfg, _ = scanrl.build(PPO, [f"policy.exploration_config={schedule}", *sizes])
    assert ppo.epsilon_at(cfg, jnp.int32(50 // num_envs)) == pytest.approx(0.505)


def test_the_learning_rate_is_right_past_two_billion_steps():
    cfg, env, state = build("train.max_epochs=null", "train.total_timesteps=3e9", "train.lr=1e-3")
    epoch = 2_700_000_000 // 32
    assert cfg.train.total_timesteps == 3_000_000_000
    assert run(cfg, env, state, epoch, epoch + 1)[1]["lr"] == pytest.approx(1e-4, rel=1e-3)


def test_a_value_is_in_the_environments_reward_when_rewards_are_scaled():
    options = ["policy.normalize_reward=true", "policy.gamma=0.9", "train.lr=1e-2"]
    cfg, env, state = build(*own("Clock", pay=100, ends_at=2), *options, "train.max_epochs=150")
    agent = run(cfg, env, state, 0, 150)[0].agent
    values = ppo.value(cfg, env, agent, jnp.array([[0, 0.5], [1, 0.5]]), None, None)
    np.testing.assert_allclose(values, [190, 100], rtol=0.03)


def test_constant_returns_do_not_blow_rewards_up():
    moments = scanrl.Moments.like(jnp.ones(8)).update(jnp.ones(8))
    assert ppo.reward_scale(ppo.Agent(None, None, None, moments)) == pytest.approx(0.1)


def test_a_batch_of_configs_maps_without_the_runner():
    cfg, env, state = build()
    still = cfg.replace(train=cfg.train.replace(lr=0.0))
    both = jax.tree.map(lambda *xs: jnp.array(xs), still, cfg)
    params = jax.jit(jax.vmap(lambda c: ppo.train(c, env, state, KEY, 0, 1)[0].agent.actor.params))(
        both
    )
    first, second = (jax.tree.map(lambda x, i=i: x[i], params) for i in range(2))
    assert same(first, state.agent.actor.params) and not same(second, first)
