"""`collect` and `learn` keep apart, and learn rightly from weights that have since changed."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from algo_tasks import mine
from runs import TINY, assert_close, own, same, slow

import scanrl

KEY = jax.random.key(0)


def build(name, *overrides):
    config, small = TINY["ppo" if name == "ppo_rnn" else name]
    algorithm = scanrl.load_algorithm(name)
    memory = ["policy.model_cfg.memory_size=4"] * (name == "ppo_rnn")
    cfg, env = scanrl.build(config, [*small, *memory, *overrides], algorithm=algorithm.__file__)
    return algorithm, cfg.replace(is_async=True), env


def leaning(agent, bias):
    """The agent whose policy has these logits, or this mean, whatever it sees."""
    params = jax.tree.map(lambda x: x, agent.params)
    head = params["head"] if "head" in params else params["actor"]["params"]["Dense_1"]
    head.update(kernel=0 * head["kernel"], bias=jnp.asarray(bias, jnp.float32))
    return agent._replace(params=params)


@pytest.mark.parametrize("name", ["ppo", "ppo_rnn", "dqn", "pqn", "sac", "td3"])
def test_no_array_is_changed_by_both_halves(name):
    more = ["policy.normalize_obs=true", "policy.normalize_reward=true"]
    algorithm, cfg, env = build(
        name, *more[: {"dqn": 0, "pqn": 0, "sac": 1, "td3": 1}.get(name, 2)]
    )

    def changed(before, after):
        pairs = zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True)
        return {jax.tree_util.keystr(path) for (path, old), new in pairs if old is not new}

    def halves(state):
        acted, rollout, _ = algorithm.collect(cfg, env, state, KEY, 5)
        no_envs = state._replace(worker=state.worker._replace(envs=None))
        learned, _ = algorithm.learn(cfg, env, no_envs, rollout, KEY, 5)
        by_acting, by_learning = changed(state, acted), changed(no_envs, learned)
        assert by_acting and all(
            x.startswith((".worker.envs", ".worker.memory")) for x in by_acting
        )
        assert by_learning and not by_acting & by_learning

    assert algorithm.ABOUT.halves
    jax.eval_shape(halves, jax.eval_shape(partial(algorithm.init, cfg, env), KEY, KEY))


@pytest.mark.parametrize("name", ["ppo", *slow("ppo_rnn")])
def test_the_value_learned_from_stale_rollouts_is_v_traces(name):
    """Two steps, each of which pays 1 for action 0. μ takes it 80% of the time, and π 20%.

    min(π, μ) is [0.2, 0.1, 0.1], which takes it half the time, so the values are 0.95 and 0.5.
    Unweighted samples would give 1.52 and 0.8; an unweighted trace 1.22 and 0.5.
    """
    sizes = ["env.num_envs=64", "train.batch_size=512", "train.max_epochs=150", "train.lr=0.02"]
    options = "policy={gamma: 0.9, gae_lambda: 1, update_epochs: 1}"
    algorithm, cfg, env = build(name, *mine("FirstPays", ends_at=2), *sizes, options)
    mu, pi = np.log([0.8, 0.1, 0.1]), np.log([0.2, 0.4, 0.4])

    def epoch(state, index):
        keys = jax.random.split(jax.random.fold_in(KEY, index))
        stale = state._replace(agent=leaning(state.agent, mu))
        acted, rollout, _ = algorithm.collect(cfg, env, stale, keys[0], index)
        state = acted._replace(agent=leaning(state.agent, pi))
        state, stats = algorithm.learn(cfg, env, state, rollout, keys[1], index)
        return state, stats["approx_kl"].value

    @jax.jit
    def learned():
        state, kl = jax.lax.scan(epoch, algorithm.init(cfg, env, KEY, KEY), jnp.arange(150))
        memory = algorithm.initial_memory(cfg)[None] if name == "ppo_rnn" else None
        first, second = jnp.array([[[0, 0.5]], [[1, 0.5]]])
        _, later = algorithm.act(cfg, env, state.agent, first, None, memory, None)
        value = partial(algorithm.value, cfg, env, state.agent)
        return jnp.concatenate([value(first, None, memory), value(second, None, later)]), kl

    values, kl = learned()
    np.testing.assert_allclose(values, [0.95, 0.5], atol=0.04)
    assert kl.max() < 1e-6  # the ratio starts at 1, so it is from the learner's policy and not μ


@pytest.mark.parametrize("name", ["ppo", *slow("ppo_rnn")])
def test_the_policy_gradient_from_a_stale_rollout_is_weighted(name):
    """Episodes of two steps, V = 0 and γ = λ = 1. The advantage is the sum of what follows.

    With m = min(π, μ), the mean gradient of logit 0 is Σ m(a) A(a) ([a = 0] - π(0)). That is 0.16
    on the last step, and 0.256 on the first, where A includes the 0.8 that μ goes on to earn. Their
    mean is 0.208. It would be 0.88 with no weights, and 0.172 if the advantage's trace were cut.
    """
    sizes = ["env.num_envs=1024", "train.batch_size=8192", "policy.optim_cfg.max_grad_norm=1e9"]
    options = "policy={normalize_advantage: false, entropy_coeff: 0, update_epochs: 1}"
    sizes += ["policy={gamma: 1, gae_lambda: 1}"]
    algorithm, cfg, env = build(name, *mine("FirstPays", ends_at=2), *sizes, options)

    @jax.jit
    def mean_gradient():
        agent, worker = algorithm.init(cfg, env, KEY, KEY)
        agent = agent._replace(params=jax.tree.map(jnp.zeros_like, agent.params))
        stale, fresh = (leaning(agent, np.log(x)) for x in ([0.8, 0.1, 0.1], [0.2, 0.4, 0.4]))
        rollout = algorithm.collect(cfg, env, scanrl.State(stale, worker), KEY, 0)[1]
        state, _ = algorithm.learn(cfg, env, scanrl.State(fresh, worker), rollout, KEY, 0)
        return state.agent.opt_state[1][0].mu  # after one step of Adam, a tenth of the gradient

    found = mean_gradient()
    head = found["head"] if name == "ppo" else found["actor"]["params"]["Dense_1"]
    np.testing.assert_allclose(-10 * head["bias"], [0.208, -0.104, -0.104], atol=0.005)


@pytest.mark.parametrize("name", ["ppo", *slow("ppo_rnn")])
def test_a_stale_rollout_is_replayed_with_the_learners_normaliser_and_memory(name):
    algorithm, cfg, env = build(name, *own("Masked"), "policy={normalize_obs: true, gamma: 0}")
    is_recurrent = name == "ppo_rnn"

    @jax.jit
    def scored():
        state = algorithm.init(cfg, env, KEY, KEY)
        state = algorithm.collect(cfg, env, state, KEY, 0)[0]  # to start within an episode
        rollout = algorithm.collect(cfg, env, state, KEY, 1)[1]
        steps, log_mu = rollout.steps, rollout.log_mu
        moments = state.agent.obs_moments.update(steps.obs)
        params = jax.tree.map(lambda x: 3 * x, state.agent.params)
        agent = state.agent._replace(params=params, obs_moments=moments)

        def by_hand(memory, step):
            obs = moments.normalise(step.obs)
            if is_recurrent:
                once = algorithm.one_step(obs)
                policy, _ = algorithm.actor(cfg, env, params, memory[:, 0], *once, step.mask)
            else:
                policy, _ = algorithm.forward(cfg, env, params, obs, step.mask)
            value = algorithm.value(cfg, env, agent, step.obs, step.mask, memory)
            _, memory = algorithm.act(cfg, env, agent, step.obs, step.mask, memory, None)
            memory = jax.tree.map(lambda x: x * ~step.truncated[:, None, None], memory)
            return memory, (policy.log_prob(step.action).ravel(), value)

        memory = state.worker.memory if is_recurrent else None
        log_prob, value = jax.lax.scan(by_hand, memory, steps)[1]
        batch = algorithm.make_batch(cfg, env, agent, *([rollout] if is_recurrent else rollout))
        weight = jnp.minimum(jnp.exp(log_prob - log_mu), 1)
        ours = (
            batch.log_prob,
            steps.reward.ravel() - batch.advantage.ravel(),
            batch.weight,
            batch.target - batch.error if is_recurrent else batch.value,
        )
        return jax.tree.map(jnp.ravel, (ours, (log_prob, value, weight, value)))

    ours, expected = scored()
    assert_close(ours, expected)
    assert ours[2].min() < 0.99


@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_exploration_follows_the_index_that_collect_is_given(name):
    schedule = "policy.exploration_config={epsilon_timesteps: 2048, final_epsilon: 0}"
    more = [schedule] if name == "dqn" else []
    sizes = ["env.num_envs=128", "buffer.capacity=2048", "policy.learning_starts=2048"]
    algorithm, cfg, env = build(name, *sizes, *more)
    state = jax.jit(partial(algorithm.init, cfg, env))(KEY, KEY)
    collect = jax.jit(lambda index: algorithm.collect(cfg, env, state, KEY, index)[1])
    early, late = collect(1), collect(2)
    if name == "sac":
        uniform = scipy.stats.uniform(-1, 2).cdf
        chances = [scipy.stats.kstest(x.action.ravel(), uniform).pvalue for x in (early, late)]
        assert chances[1] < 0.001 < chances[0]
    else:
        greedy = jax.vmap(
            lambda obs: algorithm.act(cfg, env, state.agent, obs, None, None, None)[0]
        )
        assert same(greedy(late.obs), late.action)
        assert (greedy(early.obs) != early.action).mean() == pytest.approx(0.14, abs=0.04)
