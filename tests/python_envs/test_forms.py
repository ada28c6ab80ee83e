"""Gymnasium's environments in the forms that other kits accept."""

import gymnasium
import jax.export
import numpy as np
import pytest
from python_runs import built, played, remembering
from runs import rows, same, scanrl_command, train

import scanrl

GYM = "env.backend=gymnasium"


@pytest.mark.parametrize(
    "words",
    [
        remembering("Doors"),
        remembering("Doors", additive=True),
        [*remembering("Doors"), "env.wrappers=[gymnasium.wrappers:FlattenObservation]"],
        remembering("DoorsWithAnAttribute", is_method=True),
        remembering("DoorsWithAnAttribute", is_method=False),
    ],
)
def test_a_mask_is_found_wherever_it_is(words):
    _, steps = played(built(*words), 20, 3)
    assert (steps.mask.sum(axis=-1) == 1).all() and steps.reward.any()
    assert same(steps.mask[..., 3], steps.reward == 1)


def test_a_mask_in_the_observation_reaches_evaluation_and_exports(tmp_path):
    import onnxruntime

    words = [*remembering("Doors"), "train.max_epochs=1", "train.eval_episodes=30"]
    run = train(tmp_path / "run", "ppo", *words, "policy.model_cfg.actor_obs=[other]")
    assert rows(run)[-1]["eval_return"] == 1
    obs = {"action_mask": np.eye(6, dtype="f"), "other": np.ones((6, 1), "f")}
    for name in ("p.jax", "p.onnx"):
        assert scanrl_command("export", run, "--out", tmp_path / name).returncode == 0
    session = onnxruntime.InferenceSession(tmp_path / "p.onnx")
    for action in (
        scanrl.load_policy(run)(obs),
        jax.export.deserialize((tmp_path / "p.jax").read_bytes()).call(obs),
        session.run(None, {f"obs.{name}": x for name, x in obs.items()})[0],
    ):
        assert action.tolist() == list(range(6))


def test_text_in_a_space_of_any_class_is_left_unread():
    assert list(played(built(*remembering("Told")), 1)[1].obs) == ["lamp"]
    with pytest.raises(scanrl.InputError, match="has a Sentences, which has no fixed shape"):
        built(*remembering("Told", brief=[1, 2]))


def test_minigrid_runs_as_published():
    _, steps = played(built(GYM, "env.task=MiniGrid-DoorKey-5x5-v0"), 250)
    assert sorted(steps.obs) == ["direction", "image"] and steps.truncated[:, 0].argmax() == 249


def test_each_index_is_one_hot_in_its_own_range(tmp_path):
    _, steps = played(built(*remembering("Switches")), 1)
    assert steps.obs.shape[2:] == (55,) and np.flatnonzero(steps.obs[0, 0]).tolist() == [1, 2, 54]
    run = train(tmp_path / "run", "ppo", *remembering("Switches"), "train.max_epochs=1")
    assert rows(run)[-1]["stray_indices"] == 0
    assert scanrl_command("export", run, "--out", tmp_path / "p.onnx").returncode == 0


def test_a_list_is_a_tuple_where_one_is_asked_for():
    resize = "env.wrappers=[{type: gymnasium.wrappers:ResizeObservation, shape: [4, 4]}]"
    assert played(built(*remembering("Picture"), resize), 1)[1].obs.shape[2:] == (4, 4, 3)


def test_a_bare_assert_is_quoted():
    wrapper = remembering("Fussy")[1].partition("=")[2]
    with pytest.raises(scanrl.InputError, match=r"`assert isinstance\(size, tuple\)`"):
        built(*remembering("Picture"), f"env.wrappers=[{{type: {wrapper}, size: [1]}}]")


def test_clipped_actions_keep_their_bounds():
    env = built(*remembering("Tap"), "env.wrappers=[gymnasium.wrappers:ClipAction]")
    assert played(env, 1, [0.0])[1].reward[0, 0] == pytest.approx(0.5)


@pytest.mark.parametrize("task", [remembering("Marathon"), [GYM, "env.task=Pendulum-v1"]])
def test_a_wrapper_is_told_the_time_limit(task):
    wrapper = "{type: gymnasium.wrappers:TimeAwareObservation, normalize_time: true}"
    env = built(*task, "env.max_episode_steps=4", f"env.wrappers=[{wrapper}]")
    _, steps = played(env, 4, 0 if env.discrete else [0.0])
    assert steps.next_obs[:, 0, -1].tolist() == [0.25, 0.5, 0.75, 1] and steps.truncated[3].all()


@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_a_loaded_policy_keeps_within_its_box(dtype, tmp_path):
    words = ["train.lr=0.1", "train.max_epochs=30", "train.eval_interval=0"]
    run = train(tmp_path / "run", "ppo", *remembering("Tap", dtype=dtype), *words)
    action = scanrl.load_policy(run)([0.5])
    assert action > 0.0999 and gymnasium.spaces.Box(0, 0.1, (1,), dtype).contains(action)


@pytest.mark.parametrize(
    ("name", "weight"), [("side=2", 160), ("density=3", 30), ("gravity=1.5", 3)]
)
def test_what_a_constructor_works_out_follows_a_parameter(name, weight):
    _, steps = played(built(*remembering("Crate"), f"env.init_params.{name}"), 1)
    assert (steps.reward == weight).all()


def test_it_follows_a_drawn_one_too():
    words = "env.randomize={gravity: {low: 1, high: 5}}", "env.init_params.side=2"
    _, steps = played(built(*remembering("Crate"), *words), 10)
    assert len(np.unique(steps.obs)) == 20
    np.testing.assert_allclose(steps.reward, 16 * steps.obs[..., 0], rtol=1e-6)


@pytest.mark.parametrize(
    "words",
    [
        ["env.task=Pong-v4"],
        ["env.task=ALE/Pong-v5", "env.env_kwargs={frameskip: [2, 5], obs_type: ram}"],
        ["env.task=ALE/Pong-v5", "env.env_kwargs.max_num_frames_per_episode=0"],
        ["env.task=ALE/Pong-v5", "env.env_kwargs.max_num_frames_per_episode=null"],
    ],
)
def test_atari_runs_as_ale_documents_it(words):
    _, steps = played(built(GYM, "env.num_envs=1", *words), 3)
    assert not (steps.terminated | steps.truncated).any()


@pytest.mark.parametrize("game", ["Breakout", "MsPacman", "Seaquest"])
def test_an_atari_episode_is_ales_own_with_no_reload(game):
    import ale_py

    from scanrl.envs._atari import load_once

    gymnasium.register_envs(ale_py)
    ours, theirs = (gymnasium.make(f"ALE/{game}-v5").unwrapped for _ in range(2))
    load_once(ours)
    ours._game = "no such ROM"
    for seed in (1, 2**31 - 5, 1):
        assert same(ours.reset(seed=seed)[0], theirs.reset(seed=seed)[0])
        for action in np.random.default_rng(0).integers(4, size=300):
            assert same(ours.step(action)[:4], theirs.step(action)[:4])


@pytest.mark.parametrize(
    ("package", "message"), [("gym", "old `gym` package"), ("pettingzoo", "PettingZoo game")]
)
@pytest.mark.parametrize("is_installed", [False, True])
def test_another_librarys_environment_is_named(package, message, is_installed, tmp_path):
    base = f"class Env:\n    __module__ = '{package}.core'\n"
    source = base if is_installed else f"from {package} import Env\n"
    (tmp_path / "game.py").write_text(f"{source}class Game(Env): ...\n")
    for task in (f"{tmp_path}/game.py:Game", f"{package}.classic:game_v3"):
        with pytest.raises(scanrl.InputError, match=f"{message}.*gymnasium"):
            built(GYM, f"env.task={task}")
