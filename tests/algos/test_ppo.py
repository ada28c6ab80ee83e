"""PPO's mathematics against known answers. Its learned values are probed in tools/test_check.py."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import rlax
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import PPO, ROOT, TINY, edited, own, same

import scanrl

pytestmark = pytest.mark.any_device
ppo = scanrl.load_algorithm("ppo")
KEY = jax.random.key(0)
seeds = st.integers(0, 2**32 - 1)


def build(*overrides, algorithm=ppo):
    cfg, env = scanrl.build(PPO, [*TINY["ppo"][1], *overrides], algorithm=algorithm.__file__)
    return cfg, env, jax.jit(partial(algorithm.init, cfg, env))(KEY, KEY)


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
    ours = ppo.gae(steps_of(reward), values[:-1], values[1:], 0.9, 0.8 * np.roll(weight, -1))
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
    rollout = ppo.collect(cfg, env, scanrl.State(agent, worker), KEY, 0)[1]
    target = ppo.make_batch(cfg, env, agent, *rollout).target.reshape(8, 4)
    last = rollout[0].obs[4].at[:, 0].add(1)
    expected = 1 + 0.99 * ppo.value(cfg, env, agent, last, None, None)
    np.testing.assert_allclose(target[4], expected, atol=1e-5)


def test_a_shared_encoders_values_from_acting_give_the_same_batch(either_path):
    screen = f"env.task={ROOT / 'tests' / 'algo_tasks.py'}:Screen"
    cfg, env, state = build(screen, "env.max_episode_steps=3", "policy.model_cfg.encoder=nature")

    @jax.jit
    def batches(state):
        rollout = ppo.collect(cfg, env, state, KEY, 0)[1]
        assert rollout.value is not None
        again = rollout._replace(value=None)
        return [ppo.make_batch(cfg, env, state.agent, *x) for x in (rollout, again)]

    kept, computed = batches(state)
    np.testing.assert_allclose(kept.target, computed.target, atol=1e-5)
    np.testing.assert_allclose(kept.value, computed.value, atol=1e-5)


def test_the_objective_is_clipped_only_where_that_is_pessimistic():
    ratio, advantage = jnp.array([2, 2, 0.5, 0.5]), jnp.array([1.0, -1, 1, -1])
    assert np.allclose(ppo.clipped_objective(ratio, advantage, 0.2), [1.2, -2, 0.5, -0.8])


@pytest.mark.parametrize(("mask", "expected"), [([0, 1, 1], 0.6931), ([0, 0, 0], 1.0986)])
def test_masked_entropy_and_its_gradient_are_finite(mask, expected):
    def entropy(logits):
        return scanrl.Categorical.masked(logits, jnp.array(mask, bool)).entropy()

    value, gradient = jax.value_and_grad(entropy)(jnp.zeros(3))
    assert value == pytest.approx(expected, abs=1e-4) and np.isfinite(gradient).all()


def test_the_gaussian_has_the_textbook_density_and_entropy():
    policy = scanrl.Gaussian(jnp.zeros((1, 2)), jnp.log(jnp.array([1.0, 2.0])))
    assert policy.log_prob(jnp.array([[0.0, 2.0]])) == pytest.approx(-3.03102, abs=1e-4)
    assert policy.entropy() == pytest.approx(3.53102, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "expected"), [("EpsilonGreedy", [0, 0.95, 0.05]), ("EpsilonSoft", [0, 0.708, 0.292])]
)
def test_exploration_keeps_to_legal_actions(kind, expected):
    fixed = f"{{type: {kind}, initial_epsilon: 0.1, final_epsilon: 0.1}}"
    cfg, _ = scanrl.build(PPO, [f"policy.exploration_config={fixed}"])
    mask = jnp.tile(jnp.array([False, True, True]), (20_000, 1))
    mu = ppo.behaviour(cfg, scanrl.Categorical.masked(jnp.array([2.0, 1, 0]), mask), mask, 0)
    np.testing.assert_allclose(
        jnp.exp(mu.log_prob(jnp.arange(20_000) % 3))[:3], expected, atol=1e-3
    )
    counts = np.bincount(mu.sample(KEY))
    assert counts[0] == 0 and np.allclose(counts / 20_000, expected, atol=0.01)


@pytest.mark.parametrize(("limit", "scales"), [(1.0, (0.2, 0.1)), (8.0, (1, 0.8)), (20.0, (1, 1))])
def test_the_actors_and_the_critics_gradients_are_clipped_apart(limit, scales):
    unit = np.full((2, 2), 0.5, np.float32)
    actor = {"actor": {"kernel": 3 * unit}, "log_std": np.float32([-4])}  # of norm 5
    critic = {"critic": {"kernel": 6 * unit}, "critic_head": {"bias": np.float32([8])}}  # and 10
    expected = jax.tree.map(lambda x: scales[0] * x, actor)
    expected |= jax.tree.map(lambda x: scales[1] * x, critic)
    cfg, _ = scanrl.build(PPO, [f"policy.optim_cfg={{max_grad_norm: {limit}, b1: 0}}"])
    optimiser, grads = ppo.optimiser(cfg, 1.0), actor | critic
    found = optax.tree.get(optimiser.update(grads, optimiser.init(grads))[1], "mu")
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4), found, expected)


def test_samples_are_weighted_by_the_truncated_ratio():
    """The first policy is all but uniform over two actions, so π / μ is 0.5 / 0.9 or 0.5 / 0.1."""
    fixed = "{type: EpsilonGreedy, initial_epsilon: 0.2, final_epsilon: 0.2}"
    cfg, env, state = build(f"policy.exploration_config={fixed}")
    rollout = ppo.collect(cfg, env, state, KEY, 0)[1]
    batch = ppo.make_batch(cfg, env, state.agent, *rollout)
    is_greedy = ppo.act(cfg, env, state.agent, batch.obs, None, None, None)[0] == batch.action
    assert 0 < is_greedy.sum() < 32
    np.testing.assert_allclose(batch.weight, np.where(is_greedy, 0.5 / 0.9, 1), atol=0.01)


def test_the_discounted_return_runs_across_rollouts_and_stops_at_ends():
    cfg, _, (agent, worker) = build("policy.gamma=0.5")
    state = scanrl.State(agent, worker._replace(discounted_return=jnp.array([8.0, 0.0])))
    ends = [[False, False], [True, False], [False, True]]
    agent, worker = ppo.track_returns(cfg, state, steps_of(np.ones((3, 2)), truncated=ends))
    returns = np.array([5, 3.5, 1, 1, 1.5, 1.75])
    assert worker.discounted_return.tolist() == [1, 0]
    assert agent.return_moments[:2] == pytest.approx((returns.mean(), returns.var()))


@pytest.mark.parametrize("task", ["Clock", "Lopsided"])
def test_the_loss_is_rlax_clipped_surrogate_with_a_value_loss_and_an_entropy_bonus(task):
    cfg, env, state = build(*own(task))
    batch = ppo.make_batch(cfg, env, state.agent, *ppo.collect(cfg, env, state, KEY, 0)[1])
    shift = np.linspace(-0.5, 0.5, 32)  # so that some ratios are clipped
    policy, value = ppo.forward(cfg, env, state.agent.params, batch.obs, batch.mask)
    advantage = (batch.advantage - batch.advantage.mean()) / batch.advantage.std()
    expected = rlax.clipped_surrogate_pg_loss(jnp.exp(shift), advantage, 0.2)
    expected += rlax.l2_loss(value, batch.target).mean() - 0.01 * policy.entropy().mean()
    found, _ = ppo.loss(
        state.agent.params, cfg, env, batch._replace(log_prob=batch.log_prob - shift)
    )
    assert found == pytest.approx(float(expected), rel=1e-4)


def test_a_shared_trunk_is_one_edit_and_learns_from_both_losses(tmp_path):
    swap = (
        'critic = Trunk(model, history, name="critic")(obs, model.critic_obs, critic_sizes(model))',
        "critic = actor",
    )
    shared = scanrl.load_algorithm(edited(tmp_path, "ppo", swap))
    cfg, env, state = build(algorithm=shared)
    batch = shared.make_batch(cfg, env, state.agent, *shared.collect(cfg, env, state, KEY, 0)[1])

    def trunk_gradient(batch):
        return jax.grad(lambda x: shared.loss(x, cfg, env, batch)[0])(state.agent.params)["actor"]

    assert "critic" not in state.agent.params
    for name in ("target", "advantage"):
        other = batch._replace(**{name: -getattr(batch, name)})
        assert not same(trunk_gradient(batch), trunk_gradient(other))


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_another_optimiser_is_one_edit_and_sees_the_real_weights(algorithm, tmp_path):
    """Muon's first step on a matrix has singular values near 1, where Adam's is a sign matrix."""
    swap = (", adam)\n", ", optax.contrib.muon(lr))\n")
    file = edited(tmp_path, algorithm, swap)
    mine, (config, small) = scanrl.load_algorithm(file), TINY[algorithm]
    cfg, _ = scanrl.build(config, small, algorithm=file)
    grads = dict.fromkeys(["actor", "critic"], jax.random.normal(KEY, (16, 8)))
    optimiser = mine.optimiser(cfg, 1.0)
    change = optimiser.update(grads, optimiser.init(grads), grads)[0]["actor"]
    assert np.linalg.svd(change, compute_uv=False).max() < 1.5


def test_one_sample_cannot_be_normalised():
    with pytest.raises(scanrl.InputError, match=r"train.batch_size.*normalize_advantage"):
        scanrl.build(PPO, ["train.batch_size=1"])
    cfg, _ = scanrl.build(PPO, ["train.batch_size=1", "policy.normalize_advantage=false"])
    assert cfg.train.batch_size == 1


def test_an_action_that_the_old_policy_ruled_out_gives_a_finite_gradient():
    cfg, env, (agent, _) = build()
    zeros, action = jnp.zeros(2), jnp.array([0, 1])
    batch = ppo.Batch(
        jnp.ones((2, 4)), None, action, zeros - 200, zeros, action - 0.5, zeros, zeros
    )
    grads, stats = jax.grad(ppo.loss, has_aux=True)(agent.params, cfg, env, batch)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((grads, stats)))


def test_epsilon_soft_without_exploration_is_plain_ppo():
    off = "policy.exploration_config={type: EpsilonSoft, initial_epsilon: 0, final_epsilon: 0}"
    plain, soft = (run(*build(*extra), 0, 3)[0].agent.params for extra in ([], [off]))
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
    params = jax.jit(jax.vmap(lambda c: ppo.train(c, env, state, KEY, 0, 1)[0].agent.params))(both)
    first, second = (jax.tree.map(lambda x, i=i: x[i], params) for i in range(2))
    assert same(first, state.agent.params) and not same(second, first)


def test_continuous_actions_start_with_the_noise_that_is_asked_for():
    narrow = "policy.model_cfg.initial_log_std=-2"
    cfg, env = scanrl.build(PPO, [*TINY["ppo"][1], "env=gymnax/pendulum", narrow])

    @jax.jit
    def actions():
        agent = ppo.init(cfg, env, KEY, KEY).agent
        return ppo.act(cfg, env, agent, jnp.zeros((4000, 3)), None, None, KEY)[0]

    assert actions().std() == pytest.approx(np.exp(-2), rel=0.05)
    with pytest.raises(scanrl.InputError, match=r"initial_log_std.*continuous"):
        scanrl.build(PPO, [narrow])
