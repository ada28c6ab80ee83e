"""Drive the robot of pup.xml in plain MuJoCo from an exported policy, without scanrl or JAX.

python examples/pup_mujoco.py student.onnx [EPISODES]
"""

import json
import sys
from pathlib import Path

import mujoco
import numpy as np
import onnxruntime

REACH = 0.6  # radians that an action of 1 moves a joint's target, as in pup.py
STEPS = 250


def axes(data: mujoco.MjData) -> np.ndarray:
    """The world's x, y and z, as rows, in the torso's frame."""
    matrix = np.empty(9)
    mujoco.mju_quat2Mat(matrix, data.qpos[3:7])
    return matrix.reshape(3, 3)


def sense(data: mujoco.MjData) -> np.ndarray:
    """The observation `state` of pup.py, as a batch of one."""
    heading, _, up = axes(data)
    sensed = [up, heading[:2], data.qpos[7:], 0.1 * data.qvel[3:], data.ctrl]
    return np.concatenate(sensed, dtype=np.float32)[None]


def play(policy: onnxruntime.InferenceSession, model: mujoco.MjModel, seed: int) -> float:
    """One episode's return, by the reward of pup.py."""
    about = json.loads(policy.get_modelmeta().custom_metadata_map["scanrl"])
    motors = [model.actuator(motor["name"]).id for motor in about["actuators"]]
    substeps = round(about["control_period"] / model.opt.timestep)
    memory = np.zeros((1, *about["inputs"]["memory"]["shape"][1:]), np.float32)

    data, total = mujoco.MjData(model), 0.0
    data.qpos[7:] += np.random.default_rng(seed).uniform(-0.1, 0.1, model.nu)
    for _ in range(STEPS):
        action, memory = policy.run(None, {"obs.state": sense(data), "memory": memory})
        before = data.ctrl.copy()
        data.ctrl[motors] = REACH * action[0]
        mujoco.mj_step(model, data, substeps)

        forward, sideways, _ = data.qvel[:3]
        jerk = ((data.ctrl - before) ** 2).mean()
        total += 0.2 + min(forward, 1.0) - 0.5 * abs(sideways) - 0.2 * jerk
        if data.qpos[2] < 0.12 or axes(data)[2, 2] < 0.7:
            break
    return total


def returns(file: str, episodes: int) -> list[float]:
    policy = onnxruntime.InferenceSession(file)
    model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name("pup.xml")))
    return [play(policy, model, seed) for seed in range(episodes)]


if __name__ == "__main__":
    found = returns(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 100)
    print(f"Mean return {np.mean(found):.1f} over {len(found)} episodes")
