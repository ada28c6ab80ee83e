<mujoco model="pup">
  <!-- Only the feet collide, and the solver takes few iterations, so that MJX is quick. -->
  <option timestep="0.005" iterations="1" ls_iterations="5">
    <flag eulerdamp="disable"/>
  </option>
  <default>
    <geom contype="0" conaffinity="0" rgba="0.9 0.6 0 1"/>
    <joint axis="0 1 0" damping="0.4" armature="0.01"/>
    <position kp="12" forcerange="-4 4"/>
    <default class="limb"><geom type="capsule" size="0.014" mass="0.1"/></default>
    <default class="foot">
      <geom size="0.02" pos="0.07 0 -0.1" mass="0.02" contype="1" rgba="0.2 0.2 0.2 1"/>
    </default>
  </default>
  <worldbody>
    <light pos="0 0 3" directional="true"/>
    <geom name="floor" type="plane" size="0 0 1" conaffinity="1" priority="1" friction="0.9" rgba="0.8 0.8 0.8 1"/>
    <body name="torso" pos="0 0 0.22">
      <freejoint name="root"/>
      <camera name="side" mode="trackcom" pos="0 -1 0.2" xyaxes="1 0 0 0 0.25 1"/>
      <camera name="behind" mode="trackcom" pos="-1 0 0.4" xyaxes="0 -1 0 0.45 0 1"/>
      <geom type="box" size="0.18 0.07 0.03" mass="2.5" rgba="0 0.45 0.7 1"/>
      <body name="fl_thigh" pos="0.15 0.09 0">
        <joint name="fl_hip"/>
        <geom class="limb" fromto="0 0 0 -0.07 0 -0.1"/>
        <body name="fl_shin" pos="-0.07 0 -0.1">
          <joint name="fl_knee"/>
          <geom class="limb" fromto="0 0 0 0.07 0 -0.1"/>
          <geom name="fl_foot" class="foot"/>
        </body>
      </body>
      <body name="fr_thigh" pos="0.15 -0.09 0">
        <joint name="fr_hip"/>
        <geom class="limb" fromto="0 0 0 -0.07 0 -0.1"/>
        <body name="fr_shin" pos="-0.07 0 -0.1">
          <joint name="fr_knee"/>
          <geom class="limb" fromto="0 0 0 0.07 0 -0.1"/>
          <geom name="fr_foot" class="foot"/>
        </body>
      </body>
      <body name="hl_thigh" pos="-0.15 0.09 0">
        <joint name="hl_hip"/>
        <geom class="limb" fromto="0 0 0 -0.07 0 -0.1"/>
        <body name="hl_shin" pos="-0.07 0 -0.1">
          <joint name="hl_knee"/>
          <geom class="limb" fromto="0 0 0 0.07 0 -0.1"/>
          <geom name="hl_foot" class="foot"/>
        </body>
      </body>
      <body name="hr_thigh" pos="-0.15 -0.09 0">
        <joint name="hr_hip"/>
        <geom class="limb" fromto="0 0 0 -0.07 0 -0.1"/>
        <body name="hr_shin" pos="-0.07 0 -0.1">
          <joint name="hr_knee"/>
          <geom class="limb" fromto="0 0 0 0.07 0 -0.1"/>
          <geom name="hr_foot" class="foot"/>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position name="fl_hip" joint="fl_hip"/>
    <position name="fl_knee" joint="fl_knee"/>
    <position name="fr_hip" joint="fr_hip"/>
    <position name="fr_knee" joint="fr_knee"/>
    <position name="hl_hip" joint="hl_hip"/>
    <position name="hl_knee" joint="hl_knee"/>
    <position name="hr_hip" joint="hr_hip"/>
    <position name="hr_knee" joint="hr_knee"/>
  </actuator>
</mujoco>
