"""`env.history`, `env.obs_noise` and `env.action_delay`."""

import jax
import numpy as np
import onnxruntime
import pytest
import runs
import suite_runs
from playing import build, chosen, play
from policy_runs import tool
from python_runs import built, gym, played, remembering

import scanrl

ACTIONS = [[0.1], [0.2], [0.3], [0.4], [0.5], [0.6], [0.7], [0.8]]


@pytest.mark.parametrize("suite", ["custom", "gymnasium"])
def test_a_history_is_oldest_first_and_starts_again_with_each_episode(suite, either_path):
    if suite == "custom":
        steps = play(build("Meter", history=3, max_episode_steps=3), 5)[0]
    else:
        steps = played(built(*gym("Clock", 3), "env.history=3"), 5)[1]
    assert steps.obs[:, 0, :, 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [0, 0, 0], [0, 0, 1]]
    assert steps.next_obs[2, 0, :, 0].tolist() == [1, 2, 3]


def test_a_step_that_is_cut_out_adds_nothing_to_the_history():
    steps = play(build("Meter", history=2, obs_noise=0.1, init_params={"breaks_at": 2}), 2)[0]
    assert steps.truncated[1].all() and runs.same(steps.next_obs[1], steps.obs[1])


def test_noise_is_drawn_once_for_each_observation_of_the_named_floats():
    env = build("Echo", "env.num_envs=256", obs_noise={"level": [0.5, 2]}, history=2)
    steps, _ = suite_runs.play(env, ACTIONS)
    level = np.asarray(steps.obs["level"])
    np.testing.assert_allclose(level[:, :, -1].std(axis=(0, 1)), [0.5, 2], rtol=0.05)
    assert len(np.unique(level[:, :, -1, 0])) > 0.99 * 8 * 256
    assert runs.same(level[1:4], steps.next_obs["level"][:3])
    assert runs.same(level[1:4, :, 0], level[:3, :, 1]) and (steps.obs["time"] % 1 == 0).all()
    everywhere = suite_runs.play(build("Echo", obs_noise=1), ACTIONS)[0].obs
    assert (everywhere["time"] % 1).all() and everywhere["count"][:4, 0].tolist() == [0, 1, 2, 3]


def test_an_action_takes_effect_later_and_never_in_the_next_episode(either_path):
    steps, _ = suite_runs.play(build("Echo", action_delay=2), ACTIONS)
    np.testing.assert_allclose(steps.reward[:, 0], [0, 0, 0.1, 0.2, 0, 0, 0.5, 0.6], atol=1e-6)
    np.testing.assert_allclose(steps.action[:, 0], ACTIONS)


def test_each_episode_draws_its_delay():
    env = build("Echo", "env.num_envs=64", action_delay={"low": 1, "high": 3})
    delays = (np.asarray(suite_runs.play(env, ACTIONS)[0].reward).reshape(2, 4, 64) == 0).sum(
        axis=1
    )
    assert set(delays.ravel()) == {1, 2, 3} and (delays[0] != delays[1]).any()


def test_a_python_environment_is_delayed_too():
    def swing(delay):
        words = ["env.backend=gymnasium", "env.task=CartPole-v1", f"env.action_delay={delay}"]
        steps = played(built(*words), 3, 1)[1]
        return np.sign((steps.next_obs - steps.obs)[:, 0, 1]).tolist()

    assert (swing(0), swing(2)) == ([1, 1, 1], [-1, -1, 1])


@pytest.mark.slow
def test_an_environment_that_remembers_is_still_evaluated_in_turn(tmp_path):
    words = [*remembering("Week"), "env.history=2", "env.action_delay=1", "env.obs_noise=0.1"]
    run = runs.train(tmp_path / "run", "ppo", *words, "train.max_epochs=1", "train.eval_episodes=7")
    assert runs.rows(run)[-1]["eval_return"] == pytest.approx(3)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("Echo", {"obs_noise": {"levle": 1}}, "obs_noise.levle: .* Did you mean 'level'"),
        ("Echo", {"obs_noise": {"count": 1}}, "only floats take noise"),
        ("Echo", {"obs_noise": {"level": [1, 2, 3]}}, "it has 3 numbers"),
        ("Meter", {"obs_noise": {"time": 1}}, "not a dict"),
        ("Meter", {"obs_noise": -1}, "env.obs_noise: expected"),
        ("Meter", {"history": 0}, "env.history: expected"),
        ("Meter", {"action_delay": {"low": 2, "high": 1}}, "Swap them"),
        ("Closing", {"action_delay": 1}, "may have become illegal"),
    ],
)
def test_what_would_be_misread_is_refused(name, keys, message):
    with pytest.raises(scanrl.InputError, match=message):
        build(name, **keys)


@pytest.mark.parametrize("algorithm", ["ppo", *runs.slow("ppo_rnn")])
def test_a_loaded_and_an_exported_policy_keep_their_own_history(algorithm, tmp_path):
    words = [*chosen("Echo", history=3), f"policy.type={algorithm}", "train.lr=3e-3"]
    run = runs.train(tmp_path / "run", "ppo", *words, "train.max_epochs=4")
    policy, memory, actions = scanrl.load_policy(run), None, []
    episode = [
        {"time": np.float32([[t]]), "level": np.zeros((1, 2), "f4"), "count": np.int32([t])}
        for t in range(4)
    ]
    for obs in episode:
        assert np.isfinite(policy.value(obs, memory=memory)).all()
        action, memory = policy.step(obs, memory=memory)
        actions.append(action)
    assert np.sum(actions) == pytest.approx(runs.rows(run)[-1]["eval_return"], abs=1e-5)
    assert abs(policy.step(episode[-1])[0] - actions[-1]) > 1e-3
    with pytest.raises(scanrl.InputError, match="keeps a history"):
        policy(episode[0])
    with pytest.raises(scanrl.InputError, match="differ in history"):
        tool("eval", run, "env.history=2")

    tool("export", run, "--out", tmp_path / "a.onnx")
    tool("export", run, "--out", tmp_path / "a.jax")
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    exported = jax.export.deserialize((tmp_path / "a.jax").read_bytes())
    kept = {x.name: np.zeros((1, *x.shape[1:]), "f4") for x in session.get_inputs()[3:]}
    memory = kept.get("memory", tuple(kept.values()))
    for obs, wanted in zip(episode, actions, strict=True):
        given = {f"obs.{name}": x.astype("f4") for name, x in obs.items()}
        action, *rest = session.run(None, given | kept)
        kept = dict(zip(kept, rest, strict=True))
        same, memory = exported.call(obs, memory)
        runs.assert_close((action, same), (wanted, wanted))


@pytest.mark.parametrize("algorithm", ["ppo", "ppo_rnn", "sac", "td3"])
def test_a_critic_has_a_size_of_its_own(algorithm):
    def widths(*words):
        sizes = "policy.model_cfg.hidden_sizes=[11]"
        cfg, env = scanrl.build(None, ["env=gymnax/pendulum", sizes, *words], algorithm=algorithm)
        module, key = scanrl.load_algorithm(algorithm), jax.random.key(0)
        agent = jax.eval_shape(lambda: module.init(cfg, env, key, key).agent)
        found = {False: set(), True: set()}
        for path, x in jax.tree.leaves_with_path(agent):
            name = jax.tree_util.keystr(path)
            found["critic" in name or name.startswith(".target")] |= {*x.shape} & {11, 13, 17}
        return found[False], found[True]

    assert widths() == ({11}, {11})
    assert widths("policy.model_cfg.critic_hidden_sizes=[13,17]") == ({11}, {13, 17})
