"""Frames, several choices at once, and observations that only the critic sees."""

import json
import math
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from algo_tasks import mine
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import CONTINUOUS, PPO, TINY, assert_close, edited, same, slow

import scanrl

KEY = jax.random.key(0)
NATURE = ["policy.model_cfg.encoder=nature", "policy.model_cfg.hidden_sizes=[]"]


def build(name, *overrides, file=None):
    config, small = TINY["ppo" if name == "ppo_rnn" else name]
    algorithm = scanrl.load_algorithm(file or name)
    memory = ["policy.model_cfg.memory_size=4"] * (name == "ppo_rnn")
    words = [*small, *memory, *overrides]
    return algorithm, *scanrl.build(config, words, algorithm=algorithm.__file__)


def trained(algorithm, cfg, env):
    """The state, the metrics, and `act` and `value` of observations that begin an episode."""
    state = jax.jit(partial(algorithm.init, cfg, env))(KEY, KEY)
    state, metrics = jax.jit(lambda x: algorithm.train(cfg, env, x, KEY, 0, cfg.epochs))(state)

    @jax.jit
    def ask(obs, mask=None):
        memory = None
        if hasattr(algorithm, "initial_memory"):
            memory = jnp.stack([algorithm.initial_memory(cfg)] * len(jax.tree.leaves(obs)[0]))
        given = (cfg, env, state.agent, obs, mask, memory)
        return algorithm.act(*given, None)[0], algorithm.value(*given)

    return state, metrics, ask


def screen(**arguments):
    return [*mine("Screen", ends_at=1), f"env.env_kwargs={json.dumps(arguments)}"]


def test_every_layout_of_a_frame_is_read_as_mnihs_network_reads_it():
    pixels = np.random.default_rng(0).integers(0, 256, (2, 36, 44, 6), np.uint8)
    convolutions = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]

    @jax.jit
    def features(pixels):
        ours = scanrl.NatureCNN()
        params = ours.init(KEY, pixels)
        x, weights = pixels / 255, params["params"]
        for number, (filters, size, stride) in enumerate(convolutions):
            layer = nn.Conv(filters, (size, size), stride, "VALID")
            x = nn.relu(layer.apply({"params": weights[f"Conv_{number}"]}, x))
        plain = nn.relu(nn.Dense(512).apply({"params": weights["Dense_0"]}, x.reshape(2, -1)))
        stacked_colours = pixels.reshape(2, 36, 44, 2, 3).transpose(0, 3, 1, 2, 4)
        layouts = [pixels, pixels / 255, pixels.transpose(0, 3, 1, 2), stacked_colours]
        sequence = scanrl.NatureCNN(batch_axes=2).apply(params, pixels[None])[0]
        return plain, [sequence, *(ours.apply(params, x) for x in layouts)]

    plain, found = features(pixels)
    assert plain.std() > 0.01
    assert_close(found, [plain] * 5)


def test_a_frame_needs_no_channels_and_other_parts_pass_by():
    obs = {"frame": jnp.zeros((2, 84, 84), jnp.uint8), "speeds": jnp.zeros((2, 4, 100), int)}
    out, params = jax.eval_shape(scanrl.NatureCNN().init_with_output, KEY, obs)
    assert (out["frame"].shape, out["speeds"].shape) == ((2, 512), (2, 4, 100))
    assert params["params"]["Conv_0"]["kernel"].shape == (8, 8, 1, 32)
    assert params["params"]["Dense_0"]["kernel"].shape == (3136, 512)


@pytest.mark.parametrize("name", ["ppo", "ppo_rnn", "dqn", "pqn", "sac", "td3"])
def test_frames_are_convolved_and_stored_as_they_came(name):
    algorithm, cfg, env = build(name, *screen(continuous=name in CONTINUOUS), *NATURE)
    state = jax.eval_shape(partial(algorithm.init, cfg, env), KEY, KEY)
    rollout = jax.eval_shape(lambda x: algorithm.collect(cfg, env, x, KEY, 0)[1], state)
    frames = [x for x in jax.tree.leaves((state.worker, rollout)) if x.size >= 4 * 4 * 36 * 36]
    assert {x.dtype.name for x in frames} == {"uint8"}
    assert any(x.shape[-4:] == (8, 8, 4, 32) for x in jax.tree.leaves(state.agent))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "more"),
    [("ppo", []), ("ppo", ["policy.normalize_obs=true"]), ("ppo_rnn", []), ("dqn", [])],
)
def test_it_learns_from_pixels(name, more):
    words = [*screen(), *NATURE, "train.lr=3e-4", "train.max_epochs=12", *more]
    _, _, ask = trained(*build(name, *words))
    left = np.broadcast_to(np.uint8(255) * (np.arange(36) < 18), (4, 36, 36))
    assert ask(np.stack([left, 255 - left]))[0].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("shape", "words"),
    [([10, 10, 4], "at least 36×36.*Resize"), ([4, 128], "mlp"), ([40, 40, 40], "cannot tell")],
)
def test_what_is_not_clearly_a_frame_is_refused(shape, words):
    with pytest.raises(scanrl.InputError, match=f"model_cfg.encoder.*{words}"):
        build("ppo", *screen(shape=shape), *NATURE)


@pytest.mark.parametrize(("dtype", "top"), [("float32", 255), ("float32", 1), ("uint8", 255)])
def test_pixels_that_will_not_be_scaled_get_a_warning(dtype, top, caplog):
    build("ppo", *screen(dtype=dtype, top=top), *NATURE)
    assert ("only uint8" in caplog.text) == (dtype == "float32" and top == 255)


@settings(max_examples=10, deadline=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(0, 2**32 - 1))
def test_several_choices_are_independent_and_each_keeps_to_its_mask(choices, seed):
    rng = np.random.default_rng(seed)
    logits, mask = rng.normal(size=sum(choices)), rng.random(sum(choices)) < 0.6
    cuts = np.cumsum(choices)[:-1]
    parts = zip(np.split(logits, cuts), np.split(mask, cuts), strict=True)
    each = [scipy.special.softmax(np.where(m, x, -1e30)) for x, m in parts]  # all illegal: uniform
    action = np.array([p.argmax() for p in each])

    @jax.jit
    def ours(logits):
        policy = scanrl.Categorical.masked(logits, mask, tuple(choices))
        return policy.mode(), policy.log_prob(action), policy.entropy()

    entropy = sum(scipy.special.entr(p).sum() for p in each)
    assert_close(ours(logits), (action, sum(math.log(p.max()) for p in each), entropy))


def test_several_choices_are_drawn_apart_and_within_range():
    mask = jnp.array([1, 1, 1, 1, 0, 1, 0, 0], bool)  # the last choice has no legal action
    policy = scanrl.Categorical.masked(jnp.zeros((4000, 8)), mask, (3, 3, 2))
    drawn, counts = np.unique(jax.jit(policy.sample)(KEY), axis=0, return_counts=True)
    assert drawn.tolist() == [[a, b, 0] for a in range(3) for b in (0, 2)]
    np.testing.assert_allclose(counts / 4000, 1 / 6, atol=0.025)


@pytest.mark.parametrize("name", ["ppo", *slow("ppo_rnn")])
def test_each_choice_learns_its_best_legal_action(name):
    words = [*mine("Locks", ends_at=1), "train.lr=0.02", "train.max_epochs=40"]
    _, metrics, ask = trained(*build(name, *words))
    action, value = ask(jnp.array([[0, 0.5]]), jnp.arange(9)[None] != 8)
    assert action.tolist() == [[2, 1, 2]] and value[0] == pytest.approx(5, abs=0.3)
    assert metrics["episode_return"].value > 4  # one illegal action would cost 0.8 of it


@pytest.mark.parametrize(
    ("name", "swap", "more", "words"),
    [
        ("dqn", None, [], r"env.task.*\[3, 2, 4\].*Use PPO or PPO_RNN"),
        ("sac", None, [], "several discrete choices"),
        ("ppo", ('"multi_discrete", ', ""), [], 'add "multi_discrete"'),
        ("ppo", None, ["policy.exploration_config.type=EpsilonSoft"], "type.*one a step"),
    ],
)
def test_several_choices_are_refused_where_they_cannot_work(name, swap, more, words, tmp_path):
    file = swap and edited(tmp_path, name, swap)
    with pytest.raises(scanrl.InputError, match=words):
        build(name, *mine("Locks"), *more, file=file)


@pytest.mark.parametrize("name", ["ppo", *slow("ppo_rnn", "sac")])
def test_the_critic_learns_from_a_key_that_the_actor_does_not_see(name):
    words = [*mine("Secret", ends_at=1), "train.lr=0.02", "train.max_epochs=100"]
    words += ["policy.normalize_obs=true", "policy.model_cfg.actor_obs=[public]"]
    algorithm, cfg, env = build(name, *words)
    action, value = trained(algorithm, cfg, env)[2](
        {"public": jnp.ones((3, 2)), "secret": jnp.array([-0.7, 0.7, jnp.nan])}
    )
    np.testing.assert_allclose(value[:2], [-0.7, 0.7], atol=0.12)
    assert np.isfinite(action).all() and same(action[0], action[1]) and same(action[0], action[2])
    assert algorithm.needs(cfg).actor_obs == ("public",)


@pytest.mark.parametrize("name", ["ppo", "ppo_rnn", "sac", "td3"])
def test_each_network_reads_its_own_keys_alone(name):
    keys = "policy.model_cfg={actor_obs: [secret], critic_obs: [public]}"
    algorithm, cfg, env = build(name, *mine("Secret"), keys)
    agent = jax.eval_shape(partial(algorithm.init, cfg, env), KEY, KEY).agent
    widths = {
        ("critic" in where, x.shape[-2])
        for path, x in jax.tree.leaves_with_path(agent)
        if (where := jax.tree_util.keystr(path)).endswith("['Dense_0']['kernel']")
        and "target" not in where
    }
    assert widths == {(False, 1), (True, 3 if name in CONTINUOUS else 2)}  # Q sees the action too


@pytest.mark.parametrize("name", ["dqn", "sac", "td3"])
def test_layer_norm_bounds_the_value_and_leaves_an_actor_alone(name):
    algorithm, cfg, env = build(name, "policy.model_cfg.layer_norm=true")

    @jax.jit
    def values():
        agent, worker = algorithm.init(cfg, env, KEY, KEY)
        obs = worker.envs.obs[:1] * jnp.array([[1e5], [1e7]])
        actor = jax.tree.leaves_with_path(getattr(agent, "actor", ()))
        assert not any("LayerNorm" in jax.tree_util.keystr(path) for path, _ in actor)
        return algorithm.value(cfg, env, agent, obs, None, None)

    near, far = values().tolist()
    assert near == pytest.approx(far, abs=1e-3) and near != 0


@pytest.mark.parametrize(
    ("words", "why"),
    [
        ([*mine("Secret"), "policy.model_cfg.actor_obs=[state]"], "no 'state'.*public, secret"),
        ([*mine("Secret"), "policy.model_cfg.critic_obs=[]"], "critic_obs.*empty"),
        (["policy.model_cfg.critic_obs=[state]"], "critic_obs.*not a dict"),
    ],
)
def test_keys_that_the_observation_lacks_are_refused(words, why):
    with pytest.raises(scanrl.InputError, match=why):
        scanrl.build(PPO, words)
