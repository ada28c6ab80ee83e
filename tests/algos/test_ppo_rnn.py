import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import runs
from policy_runs import evaluated, tool, trained

import scanrl

CONFIG = "ppo_rnn/memory_chain"
rnn = scanrl.load_algorithm("ppo_rnn")
MEMORIES = {
    "gru": "policy.model_cfg.memory=gru",
    "mingru": "policy.model_cfg={memory: mingru, memory_layers: 2}",
    "transformer": "policy.model_cfg={memory: transformer, memory_layers: 2, memory_window: 4}",
}


def chain():
    """MemoryChain's six observations for each cue, [6, 2, 3]. The cue shows in the first two."""
    obs = np.zeros((6, 2, 3), np.float32)
    obs[:, :, 0] = np.array([1, 1, 0.8, 0.6, 0.4, 0.2])[:, None]
    obs[:2, :, 2] = [-1, 1]
    return obs


@pytest.mark.slow
def test_it_solves_a_memory_task_that_plain_ppo_cannot(log_dir, tmp_path, capsys):
    run = trained(log_dir, "memory")
    assert evaluated(capsys, run)["mean"] == 1

    same = ["env=gymnax/memory_chain", "env.num_envs=32", "policy.model_cfg.hidden_sizes=[32]"]
    budget = ["train.total_timesteps=15_000", "train.max_rollout_steps=16", "train.lr=3e-3"]
    place = [f"log.log_dir={tmp_path}", "train.eval_episodes=1000"]
    plain = runs.summary(scanrl.train(runs.PPO, [*same, *budget, *place, *runs.QUIET]))
    assert plain["steps"] == runs.summary(run)["steps"]
    assert abs(plain["members"][0]["eval_return"]) < 0.15  # chance is 0, give or take 0.03


def test_a_loaded_policy_carries_the_cue(log_dir):
    policy, memory = scanrl.load_policy(trained(log_dir, "memory")), None
    for obs in chain():
        before, (action, memory) = memory, policy.step(obs, memory=memory)
    assert action.tolist() == [0, 1]
    np.testing.assert_allclose(policy.value(obs, memory=before), 1, atol=0.15)
    assert len(set(policy.step(obs)[0].tolist())) == 1  # with no memory, the two look alike
    with pytest.raises(scanrl.InputError, match="recurrent"):
        policy(obs)
    with pytest.raises(scanrl.InputError, match="memory has shapes"):
        policy.step(obs[0], memory=memory)
    with pytest.raises(scanrl.InputError, match="give it as memory="):
        policy.step(obs, memory)


def test_an_exported_policy_carries_the_cue(log_dir, tmp_path):
    tool("export", trained(log_dir, "memory"), "--out", tmp_path / "policy.jax")
    policy = jax.export.deserialize((tmp_path / "policy.jax").read_bytes())
    memory = np.zeros((2, 2, 32), np.float32)
    for obs in chain():
        action, memory = policy.call(obs, memory)
    assert action.tolist() == [0, 1]


@pytest.mark.parametrize("kind", ["gru", *runs.slow("transformer")])
def test_a_rollout_is_scored_and_replayed_with_each_episodes_own_memory(kind):
    """Episodes are cut after 3 steps and rollouts after 4, so the second starts mid-episode."""
    sizes = ["env.num_envs=2", "train.max_rollout_steps=4", "train.batch_size=8"]
    rest = ["env.max_episode_steps=3", "policy.gae_lambda=0", MEMORIES[kind]]
    cfg, env = scanrl.build(CONFIG, [*sizes, *rest])

    @jax.jit
    def second_rollout(key):
        state = rnn.init(cfg, env, key, key)
        agent, first = state.agent, state.worker.memory
        rollouts = []
        for number in range(2):
            state, rollout, _ = rnn.collect(cfg, env, state, jax.random.fold_in(key, number), 0)
            rollouts.append(rollout.steps)
        (steps, start, log_prob, *_), worker = rollout, state.worker
        batch = rnn.make_batch(cfg, env, agent, rollout)

        def by_hand(memory, step):
            _, memory = rnn.act(cfg, env, agent, step.obs, None, memory, None)
            target = cfg.policy.gamma * rnn.value(cfg, env, agent, step.next_obs, None, memory)
            return jnp.where(step.truncated[:, None, None], first, memory), target

        both = jax.tree.map(lambda *xs: jnp.concatenate(xs), *rollouts)
        memory, targets = jax.lax.scan(by_hand, first, both)
        policy, _ = rnn.actor(cfg, env, agent.params, start[:, 0], batch.obs, batch.done, None)
        ours = (batch.target, worker.memory, log_prob)
        return ours, (targets[4:], memory, policy.log_prob(batch.action)), steps.truncated

    ours, expected, truncated = second_rollout(jax.random.key(0))
    assert truncated[:, 0].tolist() == [False, True, False, False]
    for got, wanted in zip(ours, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mingru", "transformer"])
def test_the_other_memories_carry_the_cue_when_loaded_and_exported(kind, tmp_path, capsys):
    """The transformer's window is too short for one layer: the cue must pass through both."""
    place = [f"log.log_dir={tmp_path}", *runs.QUIET]
    run = scanrl.train(CONFIG, [MEMORIES[kind], "train.total_timesteps=15_000", *place])
    assert evaluated(capsys, run)["mean"] == 1
    tool("export", run, "--out", tmp_path / "policy.jax")
    tool("export", run, "--out", tmp_path / "policy.onnx")
    policy = scanrl.load_policy(run)
    exported = jax.export.deserialize((tmp_path / "policy.jax").read_bytes())
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")

    memory = None
    in_jax = in_onnx = np.zeros((2, *session.get_inputs()[-1].shape[1:]), np.float32)
    for obs in chain():
        action, memory = policy.step(obs, memory=memory)
        by_jax, in_jax = exported.call(obs, in_jax)
        by_onnx, in_onnx = session.run(None, {"obs": obs, "memory": in_onnx})
        np.testing.assert_allclose([in_jax, in_onnx], [memory, memory], atol=1e-4)
    assert action.tolist() == by_jax.tolist() == by_onnx.tolist() == [0, 1]


@pytest.mark.slow
def test_a_gru_that_the_last_release_trained_can_be_fine_tuned(tmp_path):
    stored = runs.ROOT / "tests" / "fixtures" / "format2_gru"
    words = [
        "policy.model_cfg={hidden_sizes: [8], memory_size: 4}",
        "train={max_epochs: 1, lr: 1e-12}",
        f"train.init_from.run={stored}",
        f"log.log_dir={tmp_path}",
    ]

    def values(run):
        policy, memory = scanrl.load_policy(run), None
        for obs in chain():
            yield policy.value(obs, memory=memory)
            memory = policy.step(obs, memory=memory)[1]

    run = scanrl.train(CONFIG, [*words, *runs.QUIET])
    np.testing.assert_allclose(list(values(run)), list(values(stored)), atol=1e-6)


def test_a_window_is_refused_where_it_would_be_ignored():
    with pytest.raises(scanrl.InputError, match=r"memory_window.* unless memory .* transformer"):
        scanrl.build(CONFIG, ["policy.model_cfg.memory_window=8"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("returned", "cause"),
    [
        (
            "jnp.stack([actor_memory, critic_memory], axis=1)",
            "outputs do depend on the step before",
        ),
        ("memory", "memory is dropped"),
    ],
)
def test_check_says_that_memory_is_dropped_only_if_it_is(returned, cause, tmp_path):
    file = runs.edited(
        tmp_path,
        "ppo_rnn",
        ("action[0], jnp.stack([actor_memory, critic_memory], axis=1)", f"action[0], {returned}"),
        ('("discrete", "multi_discrete", "continuous")', '("continuous",)'),
    )
    words = ["policy.rollout_mode=sync", "train.max_epochs=1", "--only", "memory"]
    done = runs.scanrl_command("check", file, *words)
    assert done.returncode == 1 and cause in done.stdout
    assert ("dropped" in done.stdout) == (returned == "memory")


def test_devices_that_share_a_member_agree(log_dir):
    for name, array in runs.arrays(trained(log_dir, "dial_rnn"), "agent").items():
        assert array.shape[1] == 1 or runs.same(array[:, 0], array[:, 1]), name


def test_a_batch_must_be_whole_sequences_on_every_device(tmp_path):
    with pytest.raises(scanrl.InputError, match=r"whole number of sequences of 16 .* Use 16"):
        scanrl.build(CONFIG, ["train.batch_size=8"])
    split = ["train.batch_size=16", "cluster.train_worker_num=2", f"log.log_dir={tmp_path}"]
    with pytest.raises(scanrl.InputError, match=r"train.batch_size.* multiple of 32"):
        scanrl.train(CONFIG, split)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("length", [1, 5])
def test_the_gru_has_the_parameters_values_and_derivatives_of_flaxs(length):
    key, rng = jax.random.key(0), np.random.default_rng(0)
    memory, x = rng.normal(size=(3, 4)).astype("f"), rng.normal(size=(length, 3, 2)).astype("f")
    done = rng.random((length, 3)) < 0.4
    params = jax.jit(scanrl.GRU(4).init)(key, memory, x, done)
    runs.assert_close(params, jax.jit(nn.GRUCell(4).init)(key, memory, x[0]))
    params = jax.tree.map(lambda w: rng.normal(size=w.shape).astype("f"), params)

    def flaxs(params, memory, x, done):
        def step(memory, now):
            memory, _ = nn.GRUCell(4).apply(params, memory, now[0])
            return jnp.where(now[1][:, None], 0, memory), memory

        return jax.lax.scan(step, memory, (x, done))[1]

    def results(apply):
        def total(inputs):
            return jnp.sin(apply(*inputs, done)).sum()

        inputs = params, memory, x
        first = jax.grad(total)
        second = jax.grad(lambda inputs: first(inputs)[1].sum())  # as a meta-gradient takes
        return apply(*inputs, done), first(inputs), second(inputs)

    with jax.default_matmul_precision("highest"):
        ours, theirs = jax.jit(lambda: (results(scanrl.GRU(4).apply), results(flaxs)))()
    for got, wanted in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)
