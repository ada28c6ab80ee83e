"""What an ONNX file says of itself."""

import json
import runpy

import numpy as np
import onnxruntime
import pytest
from runs import QUIET, ROOT, rows, scanrl_command, train

import scanrl


def described(run, folder):
    done = scanrl_command("export", run, "--out", folder / "policy.onnx")
    assert done.returncode == 0, done.stderr
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    return json.loads(session.get_modelmeta().custom_metadata_map["scanrl"])


def test_a_stored_run_describes_its_inputs(tmp_path):
    assert described(ROOT / "tests" / "fixtures" / "format2_ppo", tmp_path) == {
        "algorithm": "ppo",
        "task": "CartPole-v1",
        "inputs": {"obs": {"shape": ["batch", 4], "dtype": "float32"}},
        "outputs": {"action": {"shape": ["batch"], "dtype": "int32"}},
        "history": None,
        "action_bounds": None,
        "action_delay": {"low": 0, "high": 0},
        "action_repeat": 1,
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "period", "bound"),
    [
        (["env=gymnasium/cartpole", "env.task=InvertedPendulum-v5"], 0.04, 3),
        (["env=brax/hopper", "env.task=inverted_pendulum"], 0.02, 1),
    ],
)
def test_a_mujoco_task_gives_its_period_and_motors(task, period, bound, tmp_path):
    words = [*task, "env.action_repeat=2", "env.action_delay=1", "train.max_epochs=1"]
    about = described(train(tmp_path / "run", "ppo", *words), tmp_path)
    assert about["control_period"] == 2 * period and about["action_delay"] == {"low": 1, "high": 1}
    assert about["action_bounds"] == {"low": [-bound], "high": [bound]}
    (motor,) = about["actuators"]
    assert (motor["name"], motor["joint"], motor["gear"], motor["kp"]) == (
        "slide",
        "slider",
        100,
        0,
    )


@pytest.mark.slow
def test_plain_mujoco_follows_the_description_and_agrees_with_mjx(tmp_path):
    """The robot has hardly trained, so it stands, and both simulators pay it for that."""
    words = ["env.num_envs=4", "train.batch_size=64", "train.max_epochs=1", "eval_env=null"]
    words += ["env.randomize=null", "env.schedule=null", "env.obs_noise=0", "train.eval_episodes=4"]
    words += ["env.init_params={actuator_gainprm.hr_knee: 12.5}", f"log.log_dir={tmp_path}"]
    run = scanrl.train(ROOT / "examples" / "pup.yaml", [*words, *QUIET])
    about = described(run, tmp_path)
    assert (about["history"], about["control_period"]) == (3, 0.02)
    assert about["action_delay"] == {"low": 0, "high": 1}
    assert list(about["inputs"]) == ["obs.state", "memory"]
    assert [motor["kp"] for motor in about["actuators"]] == [12] * 7 + [12.5]
    assert about["actuators"][1] == {
        **{"name": "fl_knee", "joint": "fl_knee", "gear": 1, "gain": 12, "kp": 12, "kd": 0},
        **{"joint_damping": 0.4, "ctrl_range": None, "force_range": [-4, 4]},
    }
    script = runpy.run_path(str(ROOT / "examples" / "pup_mujoco.py"))
    in_mjx = rows(run)[-1]["eval_return"]
    assert np.mean(script["returns"](tmp_path / "policy.onnx", 4)) == pytest.approx(in_mjx, abs=1.5)
