"""Users' subclasses of MuJoCo Playground's environments."""

import jax
import jax.numpy as jnp
import mujoco
from ml_collections import config_dict
from mujoco import mjx
from mujoco_playground import MjxEnv, State
from mujoco_playground._src.dm_control_suite import cartpole

XML = """
<mujoco>
  <option timestep="0.1"/>
  <worldbody>
    <body name="ball">
      <joint name="lift" type="slide" axis="0 0 1"/>
      <geom size="0.1" mass="2" rgba="1 0 0 1" contype="0"/>
    </body>
    <camera pos="0 -1 0" zaxis="0 -1 0"/>
  </worldbody>
  <actuator><motor name="push" joint="lift" gear="4"/></actuator>
</mujoco>
"""


def default_config():
    ends = config_dict.create(floor=-100.0)
    steps = {"ctrl_dt": 0.1, "sim_dt": 0.1, "episode_length": 4}
    return config_dict.create(**steps, impl="warp", naconmax=1, ends=ends)


class Ball(MjxEnv):
    """Its speed changes by 0.1 × (4 × action / 2 - 9.81) a step. It ends below the floor."""

    xml_path, action_size = "", 1
    mj_model = property(lambda self: self._mj_model)
    mjx_model = property(lambda self: self._mjx_model)

    def __init__(self, config, config_overrides=None, explodes=False):
        super().__init__(config, config_overrides)
        self._mj_model, self.explodes = mujoco.MjModel.from_xml_string(XML), explodes
        self._mjx_model = mjx.put_model(self._mj_model, impl=config.impl)

    def _state(self, data, done):
        obs = {"state": data.qvel, "privileged_state": self.mjx_model.body_mass[1:]}
        return State(data, obs, jnp.float32(1), done, {"reward/speed": -data.qvel[0]}, {})

    def reset(self, rng):
        return self._state(mjx.make_data(self.mj_model, impl="jax"), jnp.float32(0))

    def step(self, state, action):
        data = mjx.step(self.mjx_model, state.data.replace(ctrl=action))
        if self.explodes:
            data = data.replace(qpos=data.qpos * jnp.nan)
        return self._state(data, jnp.float32(~(data.qpos[0] > self._config.ends.floor)))


class Fixed(cartpole.Balance):
    def __init__(self):
        super().__init__(swing_up=True, sparse=False)


class Passing(cartpole.Balance):
    def __init__(self, **kwargs):
        super().__init__(swing_up=True, **kwargs)


ROBOT = """
<mujoco>
  <worldbody>
    <geom name="floor" type="plane" size="5 5 1" friction="0.8"/>
    <body name="post" pos="3 0 1"><geom name="post" size="0.1" contype="0" conaffinity="0"/></body>
    <body name="sled" pos="0 0 0.1">
      <freejoint name="root"/>
      <geom name="runner" size="0.1" contype="0" conaffinity="0"/>
      <body name="arm" pos="0 0 0.5">
        <joint name="elbow" axis="0 1 0"/>
        <geom name="arm" size="0.05" pos="0.1 0 0.1" friction="0.5"/>
        <body name="hand" pos="0.2 0 0.2">
          <joint name="wrist" type="ball"/>
          <geom type="box" size="0.05 0.02 0.03" pos="0.1 0 0" contype="0" conaffinity="0"/>
        </body>
      </body>
    </body>
    <camera pos="0 -1 0" mode="targetbody" target="sled"/>
  </worldbody>
  <contact><pair geom1="runner" geom2="floor" friction="0.3 0.3"/></contact>
  <tendon><fixed name="cord"><joint joint="elbow" coef="2"/></fixed></tendon>
  <actuator><position name="servo" joint="elbow" kp="3" kv="0.1"/></actuator>
</mujoco>
"""


class Sled(Ball):
    """Has an explicit contact, a servo, and every kind of joint."""

    def __init__(self, config, config_overrides=None):
        MjxEnv.__init__(self, config, config_overrides)
        self._mj_model, self.explodes = mujoco.MjModel.from_xml_string(ROBOT), False
        self._mjx_model = mjx.put_model(self._mj_model, impl=config.impl)


class Sensed(Ball):
    """Also shows the speed of its centre of mass, as a sensor read it before the step."""

    def __init__(self, config, config_overrides=None):
        MjxEnv.__init__(self, config, config_overrides)
        xml = XML.replace("<actuator>", '<sensor><subtreelinvel body="ball"/></sensor><actuator>')
        self._mj_model, self.explodes = mujoco.MjModel.from_xml_string(xml), False
        self._mjx_model = mjx.put_model(self._mj_model, impl=config.impl)

    def _state(self, data, done):
        state = super()._state(data, done)
        return state.replace(obs=state.obs | {"privileged_state": data.sensordata[2:]})


class Climbing(Ball):
    """Counts its steps across episodes, by Playground's convention, and is paid the count."""

    def reset(self, rng):
        return super().reset(rng).replace(info={"AutoResetWrapper_preserve_info": 0, "own": 0})

    def step(self, state, action):
        info = {name: x + 1 for name, x in state.info.items()}
        reward = 10.0 * info["AutoResetWrapper_preserve_info"] + info["own"]
        return super().step(state, action).replace(info=info, reward=reward)


def heavier(model, rng):
    """Has the signature of Playground's randomisers."""
    draw = jax.vmap(lambda key: model.body_mass.at[1].set(jax.random.uniform(key, (), float, 3, 5)))
    axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": draw(rng)}), axes


def forgetful(model, rng):
    return heavier(model, rng)[0]


BOUNCING = """
<mujoco>
  <option timestep="0.01"/>
  <worldbody>
    <geom name="floor" type="plane" size="5 5 1"/>
    <body name="bar" pos="0 0 0.06">
      <freejoint/>
      <geom type="capsule" size="0.05" fromto="-0.2 0 0 0.2 0 0" mass="2" rgba="1 0 0 1"/>
    </body>
    <camera name="near" pos="0 -1 0.1" zaxis="0 -1 0"/>
    <camera name="far" pos="0 -4 0.1" zaxis="0 -1 0"/>
  </worldbody>
</mujoco>
"""


class Bar(Ball):
    """Is pushed along the floor, which it touches at both ends. It stops at random."""

    def __init__(self, config, config_overrides=None):
        MjxEnv.__init__(self, config, config_overrides)
        self._mj_model = mujoco.MjModel.from_xml_string(BOUNCING)
        self._mjx_model = mjx.put_model(self._mj_model, impl=config.impl)

    def reset(self, rng):
        data = mjx.make_data(self.mj_model, impl=self._config.impl, naconmax=self._config.naconmax)
        data = data.replace(qvel=data.qvel.at[0].set(jax.random.uniform(rng)))
        left = jax.random.randint(rng, (), 2, 7)
        return State(data, self._see(data), 0.0, 0.0, {}, {"left": left})

    def _see(self, data):
        return jnp.concatenate([data.qpos[:3], data.qvel[:3], self.mjx_model.body_mass[1:]])

    def step(self, state, action):
        data = state.data.replace(qfrc_applied=state.data.qfrc_applied.at[0].set(30 * action[0]))
        data, left = mjx.step(self.mjx_model, data), state.info["left"] - 1
        return State(data, self._see(data), data.qvel[0], 1.0 * (left == 0), {}, {"left": left})
