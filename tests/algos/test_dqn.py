import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from offpolicy import (
    KEY,
    Clock,
    compiled,
    copied,
    copies,
    on_two_devices,
    population_program,
    same,
    setting,
)

import scanrl

pytestmark = pytest.mark.any_device
dqn = scanrl.load_algorithm("dqn")
Q, MASK = jnp.array([[2.0, 1.0, 0.0]]), jnp.array([[False, True, True]])
NOTHING = jnp.zeros((1, 3), bool)


def options(encoder="mlp", **changes):
    model = dqn.ModelConfig(hidden_sizes=(8,), activation="tanh", encoder=encoder)
    return dqn.Config(**{"gamma": 0.9, "learning_starts": 0, "model_cfg": model, **changes})


@functools.cache
def plain():
    """One program for several tests: 4 environments, 25 epochs of warm-up, a still clock."""
    exploration = dqn.ExplorationConfig(final_epsilon=0.01, epsilon_timesteps=1000)
    policy = options(learning_starts=100, target_period=42, exploration_config=exploration)
    cfg, env = setting(policy, Clock(discrete=True, speed=0.0))
    return cfg, env, *compiled(dqn, env)


def test_exploration_picks_only_legal_actions():
    actions = dqn.epsilon_greedy(Q.repeat(40_000, 0), MASK.repeat(40_000, 0), 0.1, KEY)
    shares = np.bincount(actions) / 40_000
    assert shares[0] == 0 and np.allclose(shares, [0, 0.95, 0.05], atol=0.004)


@pytest.mark.parametrize("extreme", [0.0, 1 - 2**-24])
def test_extreme_draws_are_legal_too(extreme, monkeypatch):
    monkeypatch.setattr(jax.random, "uniform", lambda key, shape: jnp.full(shape, extreme))
    assert dqn.epsilon_greedy(Q, jnp.array([[False, True, False]]), 1.0, KEY) == 1


def test_the_target_obeys_the_next_mask():
    q = jnp.array([[5.0, -10.0]])
    assert dqn.td_target(0.0, 0.9, q, q, jnp.array([[False, True]])) == pytest.approx(-9)


def test_double_q_values_the_choosers_legal_action():
    assert dqn.td_target(1.0, 0.5, jnp.array([[9.0, 4.0, 8.0]]), Q, MASK) == 3


def test_the_dueling_mean_is_over_legal_actions():
    assert dqn.dueling(jnp.array([[3.0]]), Q, MASK)[0, 1:].tolist() == [3.5, 2.5]


def test_no_legal_action_gives_no_nan():
    def target(advantage):
        q = dqn.dueling(jnp.ones((1, 1)), advantage, NOTHING)
        return dqn.td_target(2.0, 0.9, q, q, NOTHING).sum()

    value, grad = jax.jit(jax.value_and_grad(target))(Q)
    assert value == 2 and (grad == 0).all()
    assert 0 <= dqn.epsilon_greedy(Q, NOTHING, 1.0, KEY) < 3


def test_64_environments_miss_no_sync():
    cfg, _ = setting(options(target_period=500), Clock(discrete=True))

    def step(agent, number):
        agent = dqn.sync_target(cfg, agent._replace(params=number), 64)
        return agent, agent.target_params == number

    _, synced = jax.lax.scan(step, dqn.Agent(0.0, 0.0, None, 0), 1.0 + np.arange(1000))
    assert synced.sum() == 128


def test_polyak_makes_every_sync_that_is_due():
    cfg, _ = setting(options(target_period=2, tau=0.5), Clock(discrete=True))
    agent = dqn.sync_target(cfg, dqn.Agent(1.0, 0.0, None, 0), 7)
    assert (agent.target_params, agent.since_sync) == (0.875, 1)


@pytest.mark.parametrize("num_envs", [1, 10, 250])
def test_epsilon_counts_environment_steps(num_envs):
    cfg = plain()[0].replace(steps_per_epoch=num_envs)
    assert dqn.epsilon_at(cfg, jnp.int32(500 // num_envs)) == pytest.approx(0.505)


def test_warm_up_learns_nothing_and_logs_no_loss():
    cfg, _, init, train = plain()
    state, metrics = train(cfg, init(cfg), 0, 24)
    assert same(state.agent, init(cfg).agent) and state.worker.buffer.size == 96
    assert metrics["loss"].weight == 0
    state, metrics = train(cfg, state, 24, 125)
    assert metrics["loss"].weight == 101 and metrics["epsilon"] == pytest.approx(0.505)
    assert state.agent.since_sync == 404 % 42
    assert same(state, train(cfg, init(cfg), 0, 125)[0])


def test_a_time_limit_is_no_end_and_no_action_is_illegal():
    cfg, env, init, train = plain()
    state, metrics = train(cfg, init(cfg), 0, 1500)
    obs, masks = jnp.ones((300, 1)), jnp.tile(~jnp.eye(3, dtype=bool), (100, 1))
    assert metrics["episode_return"].value == 5
    np.testing.assert_allclose(dqn.value(cfg, env, state.agent, obs, masks, None), 10, atol=0.1)
    act = jax.jit(lambda cfg, key: dqn.act(cfg, env, state.agent, obs, masks, None, key)[0])
    exploration = cfg.policy.exploration_config.replace(final_epsilon=0.5)
    eager = cfg.replace(policy=cfg.policy.replace(exploration_config=exploration))
    for key, choices in [(None, 3), (KEY, 6)]:
        actions = act(eager, key).tolist()
        pairs = {(row % 3, action) for row, action in enumerate(actions)}
        assert len(pairs) == choices and all(illegal != action for illegal, action in pairs)


@pytest.mark.parametrize("double_q", [False, True])
def test_the_loss_bootstraps_from_the_last_observation(double_q):
    policy = options(double_q=double_q, huber=double_q)
    cfg, env = setting(policy, Clock(discrete=True), sampler="batch", max_rollout_steps=5)
    init, train = compiled(dqn, env)
    state = init(cfg)
    online, target = state.agent.params, jax.tree.map(lambda x: -2 * x[::-1], state.agent.params)
    state = state._replace(agent=state.agent._replace(target_params=target))
    state, metrics = train(cfg, copied(state), 0, 1)

    time, rows = np.repeat(np.arange(5), 4), np.arange(20)
    q_at = jax.jit(lambda params, time: dqn.q_values(cfg, env, params, 1.0 + time[:, None], None))
    chooser = np.array(q_at(online if double_q else target, time + 1))
    chooser[rows, (time + 1) % 3] = -np.inf
    wanted = 1 + 0.9 * np.array(q_at(target, time + 1))[rows, chooser.argmax(axis=1)]
    error = abs(np.array(q_at(online, time))[rows, state.worker.buffer.items.action[:20]] - wanted)
    losses = np.where(double_q & (error > 1), error - 0.5, error**2 / 2)
    assert metrics["loss"].value == pytest.approx(losses.mean(), rel=1e-4)


def test_every_option_at_once_on_two_devices_after_3e9_steps():
    policy = options(
        "cnn", n_step=3, dueling=True, double_q=True, huber=True, tau=0.5, updates_per_epoch=3,
        optim_cfg=dqn.OptimConfig(anneal_lr=True, max_grad_norm=None),
        exploration_config=dqn.ExplorationConfig(epsilon_timesteps=6 * 10**9),
    )  # fmt: skip
    task, epochs = Clock(discrete=True, image=True), 3 * 10**9 // 8
    cfg, env = setting(policy, task, 8, "prioritized", max_epochs=2 * epochs)

    def device(number):
        key = jax.random.key(number)
        return dqn.train(cfg, env, dqn.init(cfg, env, KEY, key), key, epochs - 10, epochs)

    (agent, worker), metrics = jax.device_get(on_two_devices(device))
    assert all((x[0] == x[1]).all() and np.isfinite(x).all() for x in jax.tree.leaves(agent))
    assert agent.since_sync[0] == 80 and metrics["loss"].weight[0] == 30
    assert (metrics["epsilon"][0], metrics["lr"][0]) == pytest.approx((0.525, 0.005))
    stored = worker.buffer.items
    assert stored.obs["image"].dtype == np.uint8 and stored.action.shape == (2, 504)
    assert (stored.action[0] != stored.action[1]).any()
    assert len(np.unique(worker.buffer.sampler.tree[0, 512:])) > 5  # priorities were set


def test_successive_updates_draw_different_batches():
    cfg, env, init, train = plain()
    state = train(cfg, init(cfg), 0, 24)[0]
    cfg = cfg.replace(train=cfg.train.replace(lr=0.0))

    def loss(count):
        more = cfg.replace(policy=cfg.policy.replace(updates_per_epoch=count))
        return dqn.train(more, env, state, KEY, 30, 31)[1]["loss"].value

    assert loss(1) != pytest.approx(loss(2))


def test_a_population_never_copies_its_buffers():
    cfg, env = setting(options(n_step=2), Clock(discrete=True), sampler="prioritized")
    assert not copies(population_program(dqn, cfg, env), 1009, 2048)


def test_a_state_can_be_donated_and_is_updated_in_place():
    cfg, env, _, train = plain()
    state = dqn.init(cfg, env, KEY, KEY)
    assert not copies(train.lower(cfg, state, 0, 1).compile(), 1009)
    assert train(cfg, state, 0, 1)[0].worker.buffer.size == 4
