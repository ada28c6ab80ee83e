"""MuJoCo Playground's tasks, against Playground's own `step`."""

import importlib
import shutil
import struct
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import runs
from PIL import Image, ImageSequence
from suite_runs import assert_resumes, build, chosen, ends, play, task_of

import scanrl

ADAPTER = importlib.import_module("scanrl.envs.playground")
OWN = Path(__file__).with_name("playground_tasks.py")
BALL = f"{OWN}:Ball"


@pytest.fixture
def menagerie(tmp_path, monkeypatch):
    """Where Playground looks for its robots. Nothing is there."""
    from mujoco_playground._src import mjx_env

    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", type(mjx_env.ROOT_PATH)(tmp_path / "robots"))
    monkeypatch.setattr(mjx_env, "_clone_with_progress", mock.Mock(side_effect=AssertionError))
    return tmp_path / "robots"


def test_every_task_is_listed():
    from mujoco_playground import dm_control_suite, locomotion, manipulation

    assert {*ADAPTER._CONTROL.split()} == {*dm_control_suite.ALL_ENVS}
    assert {*ADAPTER._ROBOTS.split()} == {*locomotion.ALL_ENVS, *manipulation.ALL_ENVS}


@pytest.mark.slow
def test_steps_are_playgrounds_own():
    from mujoco_playground import registry

    task = task_of(build("playground", "CartpoleSwingup", env_kwargs={"ctrl_dt": 0.02}))
    suite = registry.load("CartpoleSwingup", config_overrides={"impl": "jax", "ctrl_dt": 0.02})
    key, step, own_step = jax.random.key(1), jax.jit(task.step), jax.jit(suite.step)
    timestep, state = jax.jit(task.reset)(key), jax.jit(suite.reset)(key)
    for action in jnp.array([[1.0], [-0.3]]):
        timestep, reward, terminated, truncated, info = step(timestep.state, action, key)
        state = own_step(state, action)
        ours = timestep.obs, reward, {name: info[name] for name in state.metrics}
        runs.assert_close(ours, (state.obs, state.reward, state.metrics))
        assert not terminated and not truncated
    assert task.max_episode_steps == 1000 and not task.warnings


@pytest.mark.slow
def test_a_robot_keeps_its_dict_observation(menagerie):
    """Go1's meshes are only for show, so a tetrahedron can stand for each."""
    corners = np.vstack([np.zeros(3), np.eye(3)]) / 10
    faces = [corners[list(x)].ravel() for x in ((0, 2, 1), (0, 1, 3), (0, 3, 2), (1, 2, 3))]
    mesh = struct.pack("<80xI", 4) + b"".join(struct.pack("<12x9f2x", *x) for x in faces)
    (folder := menagerie / "unitree_go1" / "assets").mkdir(parents=True)
    for part in ("trunk", "hip", "thigh_mirror", "calf", "thigh"):
        (folder / f"{part}.stl").write_bytes(mesh)
    task = task_of(build("playground", "Go1JoystickFlatTerrain", randomizer="suite"))
    drawn, spaces = (
        jax.jit(jax.vmap(task.randomizer))(jax.random.split(jax.random.key(0))),
        task.spaces,
    )
    assert {x.split()[1] for x in drawn} >= {"qpos0", "body_ipos", "body_mass", "geom_friction"}
    assert all((x[0] != x[1]).any() for x in drawn.values())
    shapes = {name: leaf.shape for name, leaf in spaces.observation.items()}
    assert (shapes, spaces.num_actions) == ({"state": (48,), "privileged_state": (123,)}, 12)


def test_a_robot_is_not_downloaded_unasked(menagerie):
    with pytest.raises(
        scanrl.InputError, match=r"has not been downloaded.*ensure_menagerie_exists"
    ):
        build("playground", "Go1Getup")


def test_a_users_class_falls_as_it_should_and_gives_its_metrics():
    env = build("playground", BALL, info={"reward/speed": "max"})
    steps, metrics = play(env, [[1.0]] * 5)
    assert ends(steps) == "...C." and steps.obs.keys() == {"state", "privileged_state"}
    speeds = -0.781 * np.array([1, 2, 3, 4, 1])
    np.testing.assert_allclose(steps.next_obs["state"][:, 0, 0], speeds, rtol=1e-5)
    assert metrics["episode_info/reward/speed"] == pytest.approx(4 * 0.781)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"max_episode_steps": 5}, "....C"),
        ({"env_kwargs": {"ends": {"floor": -0.2}, "episode_length": 2}}, ".T.T."),
        ({"env_kwargs": {"explodes": True}}, "CCCCC"),
    ],
)
def test_ends_are_true_unless_time_is_up_or_the_physics_is_nan(keys, expected):
    assert ends(play(build("playground", BALL, **keys), [[0.0]] * 5)[0]) == expected


@pytest.mark.slow
def test_physics_can_be_set_and_drawn_for_each_episode():
    fixed = {"gravity": [0, 0, -1], "actuator_gear.push": 8}
    drawn = {"body_mass.ball": {"low": 1, "high": 5}}
    env = build("playground", BALL, init_params=fixed, randomize=drawn, max_episode_steps=2)
    steps, _ = play(env, [[1.0]] * 4)
    mass = np.array(steps.obs["privileged_state"])
    assert len(np.unique(mass)) == 4 and (mass[::2] == mass[1::2]).all()
    change = steps.next_obs["state"] - steps.obs["state"]
    np.testing.assert_allclose(change, 0.1 * (8 / mass - 1), rtol=1e-4)


@pytest.mark.slow
def test_a_users_randomiser_draws_for_each_episode_and_is_stored(tmp_path):
    shutil.copy(OWN, mine := tmp_path / "draws.py")
    keys = {"randomizer": f"{mine}:heavier", "schedule": {"gravity": {0: [0, 0, 0], 2: [0, 0, -1]}}}
    steps, _ = play(build("playground", f"{OWN}:Sensed", max_episode_steps=2, **keys), [[1.0]] * 4)
    change = np.asarray(steps.next_obs["state"] - steps.obs["state"])[..., 0]
    mass = 4 / (10 * change + [[0], [1], [1], [1]])
    np.testing.assert_allclose(mass[::2], mass[1::2], rtol=1e-4)
    assert 3 <= mass.min() < mass.max() <= 5 and len(np.unique(mass.round(3))) == 4
    np.testing.assert_allclose(steps.next_obs["privileged_state"], steps.obs["state"], rtol=1e-5)

    run = runs.train(
        tmp_path / "run", "ppo", *chosen("playground", BALL, **keys), "train.max_epochs=1"
    )
    mine.unlink()
    assert runs.scanrl_command("eval", run, "--episodes", 2).returncode == 0
    assert "impl: jax" in (run / "config.yaml").read_text()


def test_preserved_info_outlasts_an_episode_and_other_info_does_not():
    steps, _ = play(build("playground", f"{OWN}:Climbing", max_episode_steps=2), [[0.0]] * 4)
    assert steps.reward[:, 0].tolist() == [11, 22, 31, 42]


@pytest.mark.slow
def test_a_subclass_of_a_shipped_task_is_simulated_by_jax():
    from mujoco_playground._src.dm_control_suite import cartpole

    kwargs = {"sparse": True, "episode_length": 7}
    assert task_of(build("playground", f"{OWN}:Passing", env_kwargs=kwargs)).max_episode_steps == 7
    assert cartpole.Balance.__init__.__defaults__[0].episode_length == 1000
    assert task_of(build("playground", f"{OWN}:Fixed")).env.mjx_model.impl.value == "jax"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env_kwargs": {"ctrl_dtt": 1}}, "Did you mean 'ctrl_dt'"),
        ({"env_kwargs": {"ctrl_dt": "fast"}}, "a value like 0.01"),
        ({"env_kwargs": {"ctrl_dt": 0.001}}, "at most its ctrl_dt"),
        ({"env_kwargs": {"episode_length": 0}}, "episode_length is 0"),
        ({"env_kwargs": {"impl": "cpp"}}, "Use jax or warp"),
        ({"randomizer": "suite"}, "Playground has none for this task"),
        ({"randomizer": "mine"}, "expected suite, for the task's own, or file.py:function"),
        ({"randomizer": f"{OWN}:heavy"}, "Did you mean 'heavier'"),
        ({"randomizer": f"{OWN}:forgetful"}, "and its in_axes"),
        ({"randomize": {"body_subtreemass.*": {"low": 1, "high": 2}}}, "no such parameter"),
        ({"env_kwargs": {"vision": True}}, "cameras are not supported"),
        ({"env_kwargs": {"action_repeat": 2}}, "Use env.action_repeat"),
        ({"init_params": {"body_mass.pole": 1}}, "Did you mean 'body_mass.pole_1'"),
        ({"init_params": {"gravity": 5}}, "a value like"),
    ],
)
def test_what_cannot_run_is_refused(keys, message):
    with pytest.raises(scanrl.InputError, match=message):
        build("playground", "CartpoleBalance", **keys)


@pytest.mark.slow
def test_a_run_on_two_devices_resumes_and_is_drawn_without_opengl(tmp_path):
    run = assert_resumes(tmp_path, "playground", BALL, devices=2)
    with mock.patch("mujoco.Renderer", side_effect=RuntimeError, create=True):
        result = runs.scanrl_command("render", run, "--out", tmp_path / "a.gif")
    assert result.returncode == 0, result.stderr
    with Image.open(tmp_path / "a.gif") as gif:
        frames = [np.array(x.convert("RGB"), int) for x in ImageSequence.Iterator(gif)]
    first, second = (np.argwhere(x[..., 0] > x[..., 1] + 50).mean(axis=0) for x in frames[:2])
    np.testing.assert_allclose(first, (120, 160), atol=1)  # the red ball, which then falls
    assert second[0] > first[0] + 20 and len(frames) == 6
