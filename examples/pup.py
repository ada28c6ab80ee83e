"""A small four-legged robot, from pup.xml, that is paid for walking straight ahead.

scanrl train --config examples/pup.yaml
"""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
from jax import Array
from jax.scipy.spatial.transform import Rotation
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground import MjxEnv, State
from mujoco_playground import step as simulate

REACH = 0.6  # radians that an action of 1 moves a joint's target
SPEED = 1.0  # metres a second, above which it earns no more


def default_config() -> config_dict.ConfigDict:
    return config_dict.create(ctrl_dt=0.02, sim_dt=0.005, episode_length=250, impl="jax")


class Pup(MjxEnv):
    xml_path = str(Path(__file__).with_name("pup.xml"))
    action_size = 8
    mj_model = property(lambda self: self._mj_model)
    mjx_model = property(lambda self: self._mjx_model)  # scanrl puts each episode's physics here

    def __init__(self, config: config_dict.ConfigDict) -> None:
        super().__init__(config)
        self._mj_model = mujoco.MjModel.from_xml_path(self.xml_path)
        self._mj_model.opt.timestep = self.sim_dt
        self._mjx_model = mjx.put_model(self._mj_model, impl=config.impl)

    def reset(self, rng: Array) -> State:
        data = mjx.make_data(self.mj_model, impl=self._config.impl)
        bend = jax.random.uniform(rng, (self.action_size,), minval=-0.1, maxval=0.1)
        data = data.replace(qpos=data.qpos.at[7:].add(bend))
        zero = jnp.float32(0)
        metrics = dict.fromkeys(self.measure(data, data), zero)
        return State(data, self.observe(data), zero, zero, metrics, {})

    def step(self, state: State, action: Array) -> State:
        data = simulate(self.mjx_model, state.data, REACH * action, self.n_substeps)
        metrics = self.measure(state.data, data)
        reward = sum(x for name, x in metrics.items() if name.startswith("reward/"))
        has_fallen = (data.qpos[2] < 0.12) | (axes(data)[2, 2] < 0.7)
        return State(data, self.observe(data), reward, 1.0 * has_fallen, metrics, {})

    def measure(self, before: Any, data: Any) -> dict[str, Array]:
        """A step's speed, and the terms of its reward."""
        forward, sideways, _ = data.qvel[:3]
        return {
            "speed": forward,
            "reward/upright": jnp.float32(0.2),
            "reward/forward": jnp.minimum(forward, SPEED),
            "reward/sideways": -0.5 * jnp.abs(sideways),
            "reward/jerk": -0.2 * ((data.ctrl - before.ctrl) ** 2).mean(),
        }

    def observe(self, data: Any) -> dict[str, Array]:
        """What its own sensors would read, and what only the simulator knows."""
        heading, _, up = axes(data)
        sensed = [up, heading[:2], data.qpos[7:], 0.1 * data.qvel[3:], data.ctrl]
        hidden = [data.qvel[:3], data.qpos[2:3], self.mjx_model.body_mass[1:2]]
        return {"state": jnp.concatenate(sensed), "privileged": jnp.concatenate(hidden)}


def axes(data: Any) -> Array:
    """The world's x, y and z, as rows, in the torso's frame."""
    return Rotation.from_quat(jnp.roll(data.qpos[3:7], -1)).as_matrix()
