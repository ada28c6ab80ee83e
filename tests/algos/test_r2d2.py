import functools

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import rlax
from offpolicy import KEY, Clock, compiled, copies, on_two_devices, population_program, setting
from runs import QUIET, ROOT, TINY, arrays, assert_close, rows, same, scanrl_command, train

import scanrl
from scanrl._core.replay import frames

pytestmark = pytest.mark.any_device
r2d2 = scanrl.load_algorithm("r2d2")
MEMORIES = ["gru", "mingru", "transformer"]


def options(memory="gru", **changes):
    window = {"memory_window": 3, "memory_layers": 2} if memory == "transformer" else {}
    model = r2d2.ModelConfig(hidden_sizes=(8,), memory=memory, memory_size=4, **window)
    usual = {"gamma": 0.9, "learning_starts": 0, "sequence_length": 3, "n_step": 2}
    usual |= {} if memory == "transformer" else {"burn_in": 2}
    return r2d2.Config(**{**usual, "model_cfg": model, **changes})


class LongClock(Clock):
    max_episode_steps = 9


def test_rescaling_is_rlaxs_and_has_an_inverse():
    cfg, _ = setting(options(), Clock(discrete=True))
    x = jnp.array([-1e4, -3, -1e-4, 0, 1e-6, 0.5, 1e6])
    y = r2d2.rescaled(cfg, x)
    np.testing.assert_allclose(y, rlax.signed_hyperbolic(x), rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(r2d2.unscaled(cfg, y), x, rtol=1e-5)


@pytest.mark.parametrize(("n", "rescale"), [(1, False), (3, True)])
def test_the_errors_are_rlaxs(n, rescale):
    """Sequences that go on, terminate, and are cut by a time limit or by the newest step."""
    cfg, _ = setting(options(sequence_length=5, n_step=n, rescale=rescale), Clock(discrete=True))
    random, count = np.random.default_rng(0), 5 + n - 1
    lengths, has_terminated = np.array([count, 4, 4, 1]), np.array([False, True, False, False])
    valid = np.arange(count)[:, None] < lengths
    terminated = (np.arange(count)[:, None] == lengths - 1) & has_terminated
    q, target_q = random.normal(0, 3, (2, count + 1, 4, 3)).astype(np.float32)
    action, reward = random.integers(0, 3, (count + 1, 4)), random.normal(size=(count, 4)) * valid
    batch = r2d2.Batch(None, None, action[:-1], reward, terminated, valid, None)
    ours = jax.jit(lambda x: r2d2.td_target(cfg, x, target_q, q))(batch) - r2d2.pick(q, action)[:5]

    pair = rlax.SIGNED_HYPERBOLIC_PAIR if rescale else rlax.IDENTITY_PAIR
    judge = jax.jit(functools.partial(rlax.transformed_n_step_q_learning, n=n, tx_pair=pair))
    for i, k in enumerate(lengths):
        now, after = slice(0, k), slice(1, k + 1)
        discount = 0.9 * ~terminated[now, i]
        chosen = q[after, i].argmax(axis=1)
        theirs = judge(
            q[now, i], action[now, i], target_q[after, i], chosen, reward[now, i], discount
        )
        np.testing.assert_allclose(ours[:k, i], theirs[:5], atol=2e-3)


def test_the_target_obeys_the_next_mask():
    cfg, _ = setting(options(n_step=1, rescale=False), Clock(discrete=True))
    q, mask = jnp.tile(jnp.array([5.0, -10.0]), (2, 1, 1)), jnp.array([[[1, 1]], [[0, 1]]], bool)
    yes = jnp.ones((1, 1), bool)
    batch = r2d2.Batch(None, mask, None, jnp.zeros((1, 1)), ~yes, yes, None)
    assert r2d2.td_target(cfg, batch, q, q).item() == pytest.approx(-9)


def test_exploration_picks_only_legal_actions():
    q, mask = jnp.tile(jnp.array([2.0, 1, 0]), (40_000, 1)), jnp.arange(3) > jnp.zeros((40_000, 1))
    shares = np.bincount(r2d2.epsilon_greedy(q, mask, 0.1, KEY)) / 40_000
    assert shares[0] == 0 and np.allclose(shares, [0, 0.95, 0.05], atol=0.004)


def test_a_priority_mixes_the_largest_and_the_mean_of_the_valid_errors():
    error, valid = jnp.array([[1.0], [-3.0], [50.0]]), jnp.array([[True], [True], [False]])
    assert r2d2.priority(error, valid, 0.9).item() == pytest.approx(0.9 * 3 + 0.1 * 2)


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_replayed_sequence_has_the_values_that_acted(memory):
    """From every slot of a ring that has wrapped, in episodes of 9 steps and rollouts of 7."""
    cfg, env = setting(
        options(memory), LongClock(discrete=True), 2, capacity=41, max_rollout_steps=7
    )
    replay, burn_in = r2d2.replay_buffer(cfg, env), r2d2.burn_in_steps(cfg, env)

    @jax.jit
    def both():
        def store(state, index):
            state, steps, _ = r2d2.collect(cfg, env, state, KEY, index)
            worker = state.worker._replace(buffer=replay.add(state.worker.buffer, steps))
            return scanrl.State(state.agent, worker), None

        (agent, worker), _ = jax.lax.scan(store, r2d2.init(cfg, env, KEY, KEY), jnp.arange(4))
        window = replay.window(worker.buffer, jnp.arange(41), 4, before=burn_in)
        steps, valid = jax.tree.map(lambda x: x.swapaxes(0, 1), window)
        batch = r2d2.make_batch(steps, valid, None, burn_in)
        start = r2d2.burnt_in(cfg, env, agent.params, steps, valid)
        q, _ = r2d2.q_values(cfg, env, agent.params, start, batch.obs, batch.mask)

        def act(memory, time):
            _, obs, mask = jax.tree.map(lambda x: x[None], LongClock(True).at(time))
            return r2d2.one_step(cfg, env, agent.params, memory, obs, mask)[::-1]

        acted = jax.lax.scan(act, r2d2.initial_memory(cfg)[None], jnp.arange(10))[1][:, 0]
        return q, batch.valid, steps.time[burn_in:], acted

    q, valid, time, acted = jax.device_get(both())
    np.testing.assert_allclose(q[:-1][valid], acted[time[valid]], atol=1e-5)
    np.testing.assert_allclose(q[1:][valid], acted[time[valid] + 1], atol=1e-5)  # also at the cut
    # Only the oldest steps, which lack part of their burn-in, begin no sequence.
    assert set(time[0, valid[0]]) == set(range(9)) and 0 < (~valid[0]).sum() <= 2 * burn_in


@pytest.mark.parametrize(("length", "burn_in"), [(3, 20), (1, 2)])
def test_every_step_is_learned_from_about_as_often(length, burn_in):
    """A step that an update learns from gets a new priority."""
    policy = options(sequence_length=length, burn_in=burn_in)
    task = LongClock(discrete=True)
    cfg, env = setting(policy, task, 1, "prioritized", 64, max_rollout_steps=27, batch_size=1)

    @jax.jit
    def shares():
        state, steps, _ = r2d2.collect(cfg, env, r2d2.init(cfg, env, KEY, KEY), KEY, 0)
        buffer = r2d2.replay_buffer(cfg, env).add(state.worker.buffer, steps)
        state = scanrl.State(state.agent, state.worker._replace(buffer=buffer))

        def changed(key):
            after = r2d2.update(cfg, env, state, key, 0.0)[0].worker.buffer
            return (after.sampler.tree != buffer.sampler.tree)[64:]

        return jax.lax.map(changed, jax.random.split(KEY, 1000)).mean(axis=0)

    share = np.asarray(shares())
    by_time = share[:27].reshape(3, 9).sum(axis=0) * 9 / length
    assert share[:27].all() and not share[27:].any()
    assert by_time.min() > 0.55 and by_time.max() < 1.5


def test_a_time_limit_is_no_end_and_no_action_is_illegal():
    """A still clock, whose memory has no steps to count: the value is 10."""
    policy = options("transformer", target_period=20, n_step=3)
    policy = policy.replace(model_cfg=policy.model_cfg.replace(memory_layers=1, memory_window=2))
    cfg, env = setting(policy, Clock(discrete=True, speed=0.0), batch_size=8)
    init, run = compiled(r2d2, env)
    state, metrics = run(cfg, init(cfg), 0, 600)
    envs, memory = state.worker.envs, state.worker.memory
    assert metrics["episode_return"].value == 5
    value = r2d2.value(cfg, env, state.agent, envs.obs, envs.mask, memory)
    np.testing.assert_allclose(value, 10, atol=0.3)


@pytest.mark.slow
def test_two_devices_keep_one_agent_after_3e9_steps():
    policy = options("mingru", huber=True, double_q=False, dueling=False, burn_in=0)
    cfg, env = setting(policy, Clock(discrete=True, image=True), sampler="prioritized")

    def device(number):
        state = r2d2.init(cfg, env, KEY, jax.random.key(number))
        return r2d2.train(cfg, env, state, jax.random.key(number), 750_000_000, 750_000_004)

    state, metrics = on_two_devices(device)
    assert same(*(jax.tree.map(lambda x, i=i: x[i], state.agent) for i in range(2)))
    assert np.isfinite(metrics["loss"].value).all() and np.allclose(metrics["epsilon"], 0.05)


@pytest.mark.slow
def test_a_population_never_copies_its_buffers():
    cfg, env = setting(options(), Clock(discrete=True), sampler="prioritized")
    assert not copies(population_program(r2d2, cfg, env), 1009, 2048)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["buffer.capacity=1000", "env.num_envs=32"], "Raise it to 1280 or more"),
        (["buffer.sampler.type=uniform", "policy.priority_eta=0.5"], "needs buffer.sampler.type"),
        (["policy.model_cfg.memory=transformer", "policy.burn_in=3"], "all that it attends to"),
    ],
)
def test_settings_that_cannot_work_are_refused(words, message):
    with pytest.raises(scanrl.InputError, match=message):
        scanrl.build("r2d2/memory_chain", words)


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    config, small = TINY["r2d2"]
    words = [*small, *QUIET, f"log.log_dir={tmp_path}", "log.name=broken"]
    scanrl.train(config, words, callback=lambda rows: rows[0]["epoch"] < 5)
    resumed = train(tmp_path / "broken", "r2d2", resume=True)
    assert same(arrays(resumed), arrays(train(tmp_path / "whole", "r2d2")))


@pytest.mark.slow
def test_the_memory_chain_is_solved(tmp_path, optimised):
    words = [*QUIET, "train.total_timesteps=8000", f"log.log_dir={tmp_path}"]
    run = scanrl.train("r2d2/memory_chain", words)
    assert rows(run)[-1]["eval_return"] == 1


@pytest.mark.slow
def test_frames_in_host_memory_on_two_devices_train_as_whole_steps_do(tmp_path, monkeypatch):
    """The buffer does not fill, as a compact one would then hold fewer steps."""
    monkeypatch.setenv("SCANRL_CPU_TUNING", "0")
    words = [f"env.task={ROOT / 'tests' / 'run' / 'frames.py'}:Small", "env.max_episode_steps=7"]
    words += ["cluster.train_worker_num=2", "buffer.storage.type=unified", "train.max_epochs=2"]
    words += ["buffer.sampler.type=prioritized", "policy.model_cfg.memory=mingru"]
    compact = train(tmp_path / "compact", "r2d2", *words, "buffer.storage.device=cpu")
    assert "worker.buffer.items.frames.obs" in arrays(compact)
    monkeypatch.setattr(frames, "LEAST_NUMBERS", 2**30)
    whole = train(tmp_path / "whole", "r2d2", *words)
    assert rows(compact)[-1]["loss"] == pytest.approx(rows(whole)[-1]["loss"], rel=1e-4)


@pytest.mark.slow
def test_an_exported_policy_acts_as_the_loaded_one(tmp_path):
    model = "policy.model_cfg={memory: transformer, memory_size: 8, memory_window: 3}"
    run = train(tmp_path / "run", "r2d2", model, "train.max_epochs=3")
    for name in ("policy.onnx", "policy.jax"):
        done = scanrl_command("export", run, "--out", tmp_path / name)
        assert done.returncode == 0, done.stderr
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    file = jax.export.deserialize(bytearray((tmp_path / "policy.jax").read_bytes()))
    policy, memory = scanrl.load_policy(run), np.zeros((9, *file.in_avals[-1].shape[1:]), "f")
    for obs in np.random.default_rng(0).normal(size=(4, 9, 4)).astype("f"):
        wanted = policy.step(obs, memory=memory)
        assert_close(tuple(session.run(None, {"obs": obs, "memory": memory})), wanted)
        assert_close(tuple(file.call(obs, memory)), wanted)
        memory = np.asarray(wanted[1])
