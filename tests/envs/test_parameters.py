"""A parameter that is accepted changes the simulation, with all that is derived from it."""

import copy
from operator import attrgetter
from pathlib import Path

import jax
import mujoco
import numpy as np
import pytest
import runs
from suite_runs import build, chosen, ends, play, task_of

import scanrl

OWN = Path(__file__).with_name("parameter_tasks.py")
SLED = f"{OWN.with_name('playground_tasks.py')}:Sled"
DERIVED = ["body_subtreemass", "body_invweight0", "dof_invweight0", "dof_M0"]
DERIVED += ["tendon_invweight0", "actuator_acc0", "cam_poscom0", "tendon_length0"]


def test_cartpoles_derived_parameters_follow():
    def speeds(**params):
        return play(build("gymnax", "CartPole-v1", init_params=params), [1])[0].next_obs

    assert runs.same(speeds(length=2), speeds(length=2, polemass_length=0.2))
    assert not runs.same(speeds(length=2), speeds(length=2, polemass_length=0.05))


@pytest.mark.parametrize(
    "keys", [{"init_params": {"mass": 3}}, {"randomize": {"mass": {"low": 3, "high": 5}}}]
)
def test_what_a_tasks_constructor_works_out_follows(keys):
    steps, _ = play(build("custom", f"{OWN}:Crate", **keys), [0, 0])
    assert steps.obs.min() >= 3
    np.testing.assert_allclose(steps.reward, 10 * steps.obs[..., 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("suite", "task", "name"),
    [("custom", f"{OWN}:Crate", "colour"), ("gymnax", "Acrobot-v1", "link_length_2")],
)
def test_one_that_nothing_reads_is_refused_unless_it_is_as_it_was(suite, task, name):
    build(suite, task, init_params={name: 1})
    with pytest.raises(scanrl.InputError, match=f"init_params.{name}: neither reset nor step"):
        build(suite, task, init_params={name: 2})


@pytest.mark.parametrize(
    ("task", "values"),
    [
        ("CheetahRun", {"body_mass.torso": 12.0}),
        ("PointMass", {"body_mass.pointmass": 2.0}),
        (SLED, {"body_mass.hand": 3.0, "dof_armature.elbow": 0.2, "actuator_gear.servo": 2.0}),
        (SLED, {"body_inertia.hand": [0.02, 0.03, 0.04]}),
        (SLED, {"body_ipos.hand": [0.2, 0.1, 0], "body_iquat.hand": [1, 1, 0, 1]}),
        (SLED, {"body_pos.hand": [0.3, 0.1, 0], "body_quat.arm": [2, 1, 0, 0]}),
        (SLED, {"jnt_pos.wrist": [0.1, 0, 0.1], "jnt_axis.elbow": [1, 1, 0], "qpos0.elbow": 0.3}),
    ],
)
def test_playgrounds_derived_fields_are_mujocos(task, values):
    fixed = task_of(build("playground", task, init_params=values))
    theirs = copy.copy(fixed.env.mj_model)
    for field in {name.partition(".")[0] for name in values}:
        getattr(theirs, field)[:] = getattr(fixed.model, field)
    mujoco.mj_setConst(theirs, mujoco.MjData(theirs))
    usual = task_of(build("playground", task))
    traced = jax.jit(lambda x: usual.with_parameters(x | usual.derived(x)).model)
    for model, error in (fixed.model, 1e-5), (traced(jax.tree.map(np.float32, values)), 1e-3):
        for field in map(attrgetter, DERIVED):
            np.testing.assert_allclose(field(model), field(theirs), error, 1e-6, err_msg=str(field))


def test_a_geoms_bounds_follow_its_size():
    task = task_of(build("playground", "CheetahRun"))
    sizes = {"geom_size.bfoot": np.float32([0.1, 0.3, 0])}
    model, foot = (
        task.with_parameters(sizes | task.derived(sizes)).model,
        task.env.mj_model.geom("bfoot").id,
    )
    assert model.geom_rbound[foot] == pytest.approx(0.4)
    np.testing.assert_allclose(model.geom_aabb[foot].ravel(), [0, 0, 0, 0.1, 0.1, 0.4], 1e-6)
    np.testing.assert_allclose(model.geom_rbound[:foot], task.model.geom_rbound[:foot], 1e-6)


def test_a_whole_field_takes_along_what_its_rows_would():
    gains = [[7] + [0] * 9]
    model = task_of(build("playground", SLED, init_params={"actuator_gainprm": gains})).model
    np.testing.assert_allclose(model.actuator_biasprm[0, :3], [0, -7, -0.1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"init_params": {"body_mass.ball": 4}},
        {"randomize": {"body_mass.ball": {"low": 3, "high": 5}}},
    ],
)
def test_a_speed_sensor_reads_true_whatever_the_mass(keys):
    steps, _ = play(build("playground", SLED.replace("Sled", "Sensed"), **keys), [[0.0]] * 3)
    np.testing.assert_allclose(steps.next_obs["privileged_state"], steps.obs["state"], rtol=1e-5)


def test_an_explicit_contact_gets_its_geoms_friction_and_a_servo_its_gain():
    values = {"geom_friction.runner": 0.1, "actuator_gainprm.servo": 7}
    model = task_of(build("playground", SLED, init_params=values)).model
    np.testing.assert_allclose(model.pair_friction[0, :2], 0.1)
    np.testing.assert_allclose(model.actuator_biasprm[0, :3], [0, -7, -0.1])
    assert model.actuator_gainprm[0, 0] == 7


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"init_params": {"geom_friction.arm": 0.2}}, "Set geom_friction.floor"),
        ({"randomize": {"geom_friction.arm": {"low": 0.1, "high": 0.7}}}, "geom_friction.floor"),
        ({"init_params": {"geom_friction.post": 0.2}}, "touches nothing"),
        ({"init_params": {"body_mass.post": 9}}, "moves just the same"),
    ],
)
def test_a_playground_parameter_that_would_change_nothing_is_refused(keys, message):
    with pytest.raises(scanrl.InputError, match=message):
        build("playground", SLED, **keys)


@pytest.mark.slow
def test_mujocos_names_and_braxs_own_set_the_same_physics():
    usual = task_of(build("brax", "hopper")).env.sys
    theirs = {name: 2 * getattr(usual, name) for name in ("body_mass", "dof_damping")}
    theirs |= {"actuator_gear": usual.actuator_gear / 2, "opt.gravity": usual.gravity / 2}
    given = {name: x.tolist() for name, x in theirs.items()}
    changed = task_of(build("brax", "hopper", init_params=given)).env.sys
    own = ("link.inertia.mass", 2), ("dof.damping", 2), ("actuator.gear", 0.5), ("gravity", 0.5)
    for name, factor in own:
        assert runs.same(attrgetter(name)(changed), factor * attrgetter(name)(usual))
    assert (changed.link.invweight < usual.link.invweight).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"randomize": {"link.inertia.mass": {"low": [1] * 4, "high": [9] * 4}}}, "backend"),
        ({"init_params": {"dof_frictionloss": [0, 0, 0, 1, 1, 1]}}, "changed nothing"),
    ],
)
def test_stepping_finds_a_brax_parameter_that_changes_nothing(keys, message):
    with pytest.raises(scanrl.InputError, match=message):
        build("brax", "hopper", env_kwargs={"backend": "positional"}, **keys)


@pytest.mark.slow
def test_it_names_the_one_that_does():
    with pytest.raises(scanrl.InputError, match=r"jnt_stiffness: it changed .* Use dof.stiffness"):
        build("brax", "inverted_pendulum", init_params={"jnt_stiffness": [5, 5]})


def test_braxs_time_out_marks_a_cut():
    assert ends(play(build("brax", f"{OWN}:Shift"), [[0.0]] * 4)[0]) == ".C.C"


@pytest.mark.slow
@pytest.mark.parametrize("task", ["inverted_pendulum", f"{OWN}:Pole"])
def test_but_its_pendulum_really_falls(task):
    steps, _ = play(build("brax", task, env_kwargs={"backend": "spring"}), [[1.0]] * 20)
    assert steps.terminated.any() and not steps.truncated.any()


def test_a_mask_in_the_observation_is_obeyed(tmp_path):
    words = [*chosen("custom", f"{OWN}:Doors"), "train.max_epochs=1", "train.eval_episodes=30"]
    run = runs.train(tmp_path / "run", "ppo", *words)
    assert runs.rows(run)[-1]["eval_return"] == pytest.approx(1)
    obs = {"action_mask": np.eye(6), "other": np.ones((6, 1))}
    assert scanrl.load_policy(run)(obs).tolist() == list(range(6))
