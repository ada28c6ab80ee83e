from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
from suite_runs import chosen

import scanrl

rnn = scanrl.load_algorithm("mappo_rnn")
TASK = f"{Path(__file__).parents[1] / 'team_tasks.py'}:Crew"


@pytest.mark.parametrize(
    ("memory", "share"),
    [
        ("gru", "false"),
        pytest.param("mingru", "true", marks=pytest.mark.slow),
        pytest.param("transformer", "false", marks=pytest.mark.slow),
    ],
)
def test_a_rollout_is_scored_and_replayed_with_each_agents_own_memory(memory, share):
    """Episodes are cut after 3 steps and rollouts after 4, so the second starts mid-episode."""
    words = [*chosen("custom", TASK, max_episode_steps=3), "env.num_envs=2", "policy.gae_lambda=0"]
    words += [f"policy.model_cfg={{memory: {memory}, memory_size: 8}}"]
    words += [f"policy.share_weights={share}", "train={max_rollout_steps: 4, batch_size: 8}"]
    config, small = runs.TINY["mappo"]
    cfg, env = scanrl.build(config, [*small, "policy.type=mappo_rnn", *words])

    @jax.jit
    def second_rollout(key):
        def collect(state, key):
            return rnn.collect(cfg, env, state, key, 0)[:2]

        state = rnn.init(cfg, env, key, key)
        agent, first = state.agent, rnn.as_rows(state.worker.memory)
        state, both = jax.lax.scan(collect, state, jax.random.split(key))
        rollout = jax.tree.map(lambda x: x[1], both)
        batch = rnn.make_batch(cfg, agent, rollout)

        def by_hand(memory, step):
            step = rnn.as_rows(step)
            _, memory = rnn.act(cfg, env, agent, step.obs, None, memory, None)
            value = rnn.value(cfg, env, agent, step.next_obs, None, memory)
            target = step.reward + cfg.policy.gamma * value
            return jnp.where(step.truncated[:, None, None], first, memory), target

        memory, targets = jax.lax.scan(by_hand, first, rnn.as_rows(both.steps))
        _, stats = rnn.loss(agent.params, cfg, env, rollout.memory, batch)
        ours = batch.target.reshape(4, -1), rnn.as_rows(state.worker.memory), stats["value_loss"]
        expected = targets[4:], memory, 0.5 * (batch.advantage**2).mean()
        return ours, expected, stats["approx_kl"], rollout.steps.truncated

    ours, expected, divergence, truncated = second_rollout(jax.random.key(0))
    assert truncated[:, 0, 0].tolist() == [False, True, False, False] and divergence < 1e-7
    for got, wanted in zip(ours, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
