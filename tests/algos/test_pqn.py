import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from offpolicy import KEY, Clock, compiled, on_two_devices, setting

import scanrl

pytestmark = pytest.mark.any_device
pqn = scanrl.load_algorithm("pqn")
Q, MASK = jnp.array([[2.0, 1.0, 0.0]]), jnp.array([[False, True, True]])


def options(encoder="mlp", **changes):
    model = pqn.ModelConfig(hidden_sizes=(8,), activation="tanh", encoder=encoder)
    return pqn.Config(**{"gamma": 0.9, "model_cfg": model, **changes})


def returns(reward, next_q, q_lambda, ends="", masks=None):
    """Of one environment. `ends` has a letter a step: t for terminated, c for cut."""
    ends = np.array(list(ends.ljust(len(reward))))[:, None]
    masks = masks and np.array(masks, bool)[:, None]
    reward, next_q = np.float32(reward)[:, None], np.float32(next_q)[:, None]
    step = scanrl.Transition(None, None, None, reward, ends == "t", ends == "c", None, masks)
    return pqn.lambda_returns(step, next_q, 0.9, q_lambda)[:, 0]


@pytest.mark.usefixtures("either_path")
def test_lambda_returns_by_hand():
    rewards, next_q = [1, 2, 3], [[10, 0], [0, 20], [30, 0]]
    assert returns(rewards, next_q, 0.0) == pytest.approx([10, 20, 30])
    assert returns(rewards, next_q, 1.0) == pytest.approx([27.1, 29, 30])
    assert returns(rewards, next_q, 0.5) == pytest.approx([16.525, 24.5, 30])


def test_a_cut_bootstraps_and_a_termination_does_not_and_neither_leaks():
    next_q = [[10, 0], [0, 20], [30, 0]]
    for later in (3, 1e6):
        assert returns([1, 2, later], next_q, 0.5, " c")[:2] == pytest.approx([14.5, 20])
        assert returns([1, 2, later], next_q, 0.5, " t")[:2] == pytest.approx([6.4, 2])


def test_every_maximum_inside_a_return_obeys_its_own_mask():
    next_q, masks = [[5, -10], [-20, 5], [7, 7]], [[0, 1], [1, 0], [0, 0]]
    assert returns([0, 0, 0], next_q, 0.0, masks=masks) == pytest.approx([-9, -18, 0])
    assert returns([0, 0, 0], next_q, 0.5, masks=masks) == pytest.approx([-8.55, -9, 0])


@settings(max_examples=25)
@given(st.integers(0, 2**32 - 1), st.integers(0, 10))
def test_a_lambda_return_is_the_weighted_mean_of_the_n_step_returns(seed, tenths):
    rng, q_lambda = np.random.default_rng(seed), tenths / 10
    reward, next_q = rng.normal(size=6), rng.normal(size=(6, 2))
    ends = "".join(rng.choice([" ", " ", " ", "t", "c"], 6))
    last = next((t for t in range(6) if ends[t] != " "), 5)

    def n_step(n):
        tail = 0 if ends[n] == "t" else next_q[n].max()
        return sum(0.9**t * reward[t] for t in range(n + 1)) + 0.9 ** (n + 1) * tail

    mean = sum((1 - q_lambda) * q_lambda**n * n_step(n) for n in range(last))
    expected = mean + q_lambda**last * n_step(last)
    assert returns(reward, next_q, q_lambda, ends)[0] == pytest.approx(expected, abs=1e-5)


def test_exploration_picks_only_legal_actions():
    actions = pqn.epsilon_greedy(Q.repeat(40_000, 0), MASK.repeat(40_000, 0), 0.1, KEY)
    shares = np.bincount(actions) / 40_000
    assert shares[0] == 0 and np.allclose(shares, [0, 0.95, 0.05], atol=0.004)


@functools.cache
def plain():
    policy = options(optim_cfg=pqn.OptimConfig(b2=0.9))
    cfg, env = setting(policy, Clock(discrete=True, speed=0.0), max_rollout_steps=5, lr=0.03)
    return cfg, env, *compiled(pqn, env)


def test_a_time_limit_is_no_end_and_no_illegal_action_is_taken():
    cfg, env, init, train = plain()
    state, metrics = train(cfg, init(cfg), 0, 1000)
    assert metrics["episode_return"].value == 5
    value = pqn.value(cfg, env, state.agent, jnp.ones((1, 1)), MASK, None)
    assert value[0] == pytest.approx(10, abs=0.1)


def test_the_rollouts_values_give_the_targets_of_a_fresh_pass_unless_they_are_stale(either_path):
    sizes = ["env.num_envs=4", "train.max_rollout_steps=32", "train.batch_size=128"]
    cfg, env = scanrl.build("pqn/cartpole", [*sizes, "env.max_episode_steps=14"])

    @jax.jit
    def losses():
        state, rollout, _ = pqn.collect(cfg, env, pqn.init(cfg, env, KEY, KEY), KEY, 0)
        stale = rollout._replace(q=rollout.q + 1)
        cases = (cfg, rollout), (cfg.replace(is_async=True), stale)
        found = [pqn.learn(cfg, env, state, x, KEY, 0)[1]["loss"].value for cfg, x in cases]
        return found, rollout.steps

    (reused, fresh), steps = losses()
    assert steps.terminated.any() and steps.truncated.any()
    np.testing.assert_allclose(reused, fresh, rtol=1e-4)


def test_layer_norm_bounds_q_however_large_the_observation():
    cfg, env = setting(pqn.Config(), Clock(discrete=True), max_rollout_steps=5)
    agent = jax.jit(lambda: pqn.init(cfg, env, KEY, KEY).agent)()
    q = jax.jit(functools.partial(pqn.q_values, cfg, env))(agent.params, jnp.array([[1e2], [1e6]]))
    np.testing.assert_allclose(q[0], q[1], atol=1e-3)
    erased = options().replace(model_cfg=pqn.ModelConfig(hidden_sizes=(8, 1)))
    assert list(pqn.problems(cfg.replace(policy=erased), None)) == ["policy.model_cfg.hidden_sizes"]


@pytest.mark.slow
def test_images_and_priorities_on_two_devices_after_3e9_steps():
    exploration = pqn.ExplorationConfig(final_epsilon=0, epsilon_timesteps=6 * 10**9)
    task, epochs = Clock(discrete=True, image=True), 3 * 10**9 // 40
    policy = options("cnn", exploration_config=exploration)
    cfg, env = setting(policy, task, 8, "prioritized", max_rollout_steps=5, max_epochs=2 * epochs)

    def device(number):
        key = jax.random.key(number)
        return pqn.train(cfg, env, pqn.init(cfg, env, KEY, key), key, epochs - 10, epochs)

    (agent, _), metrics = jax.device_get(on_two_devices(device))
    assert all((x[0] == x[1]).all() and np.isfinite(x).all() for x in jax.tree.leaves(agent))
    assert metrics["loss"].weight[0] == 40 and metrics["loss"].total[0] != metrics["loss"].total[1]
    assert (metrics["lr"][0], metrics["epsilon"][0]) == pytest.approx((0.005, 0.5))
