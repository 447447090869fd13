<!--
An SO-101 of boxes, on a table. The joints, masses and centres of mass are the maker's (TheRobotStudio/SO-ARM100).
Every body has the base's frame with all joints at 0: metres, x forward, z up. The shapes are our own.

Collision bits: 1 is the table and the obstacle, 2 the base, 4 the cube. The arm does not collide with itself, except
that the hand does with the base.
-->
<mujoco model="so101">
  <compiler angle="radian" inertiafromgeom="auto"/>
  <option timestep="0.0025" cone="elliptic" impratio="10">
    <flag midphase="disable"/>  <!-- its bounds would not follow the obstacle's size -->
  </option>
  <statistic extent="1" center="0.2 0 0.1"/>
  <visual>
    <quality offsamples="0" shadowsize="0" numslices="8" numstacks="4" numquads="1"/>
    <headlight ambient="0.35 0.35 0.35" diffuse="0.2 0.2 0.2" specular="0 0 0"/>
    <map znear="0.005" zfar="5"/>
  </visual>

  <default>
    <!-- Soft friction would let a joint creep. Soft contacts would let the jaws sink into a light cube. -->
    <joint solimpfriction="0.9999 0.9999 0.001" solreflimit="0.01 1" solimplimit="0.99 0.999 0.001"/>
    <geom type="box" contype="0" conaffinity="5" solref="0.008 1" solimp="0.99 0.999 0.001" friction="0.5 0.005 0.0001"
          rgba="0.95 0.78 0.15 1"/>
    <default class="servo"><geom rgba="0.12 0.12 0.13 1"/></default>
    <default class="hand">
      <geom conaffinity="7"/>
      <default class="finger"><geom condim="4" friction="0.8 0.005 0.0001"/></default>
    </default>
  </default>

  <worldbody>
    <light name="lamp" directional="true" dir="-0.3 0.2 -1" diffuse="0.55 0.55 0.55" specular="0 0 0" castshadow="false"/>
    <camera name="top" pos="0.50 0 0.36" xyaxes="0 1 0 -0.75 0 0.66" fovy="40"/>
    <geom name="table" type="plane" size="1.5 1.5 1" contype="1" conaffinity="0" rgba="0.72 0.70 0.66 1"/>
    <geom name="base" pos="0.015 0 0.031" size="0.045 0.04 0.031" contype="2" conaffinity="0"/>
    <body name="obstacle" mocap="true" pos="0 0 -10">
      <geom name="obstacle" size="0.5 0.5 0.5" contype="1" conaffinity="0" group="3"/>
    </body>

    <body name="shoulder">
      <joint name="shoulder_pan" pos="0.0388 0 0.0624" axis="0 0 -1" range="-1.92 1.92"/>
      <inertial pos="0.0696 0 0.0877" mass="0.100" diaginertia="6e-5 6e-5 3e-5"/>
      <geom pos="0.055 0 0.078" size="0.032 0.026 0.014" conaffinity="0"/>
      <geom class="servo" pos="0.0692 0 0.105" size="0.0124 0.018 0.0226" conaffinity="0"/>

      <body name="upper_arm">
        <joint name="shoulder_lift" pos="0.0692 -0.0183 0.1166" axis="0 1 0" range="-1.745 1.745"/>
        <inertial pos="0.0776 0 0.2064" mass="0.103" diaginertia="1.5e-4 1.4e-4 4e-5"/>
        <geom pos="0.0692 0 0.172" size="0.011 0.027 0.062"/>
        <geom class="servo" pos="0.085 0 0.2292" size="0.0226 0.018 0.0124"/>

        <body name="forearm">
          <joint name="elbow_flex" pos="0.0972 -0.0183 0.2292" axis="0 1 0" range="-1.69 1.69"/>
          <inertial pos="0.1953 0 0.2324" mass="0.104" diaginertia="3e-5 1.5e-4 1.5e-4"/>
          <site name="elbow" pos="0.0972 0 0.2292" group="3"/>
          <geom pos="0.148 0 0.231" size="0.056 0.026 0.011"/>
          <geom class="servo" pos="0.22 0 0.2344" size="0.0226 0.018 0.0124"/>

          <body name="wrist">
            <joint name="wrist_flex" pos="0.2321 -0.0183 0.2344" axis="0 1 0" range="-1.658 1.658"/>
            <inertial pos="0.2707 0.0098 0.2345" mass="0.079" diaginertia="2e-5 3e-5 3e-5"/>
            <geom pos="0.243 0 0.2344" size="0.016 0.027 0.011"/>
            <geom class="servo" pos="0.275 0.008 0.2344" size="0.017 0.0226 0.0124"/>

            <body name="hand" childclass="hand">
              <joint name="wrist_roll" pos="0.2932 0 0.2344" axis="-1 0 0" range="-2.744 2.841"/>
              <inertial pos="0.3184 0 0.2346" mass="0.087" diaginertia="3e-5 4e-5 3e-5"/>
              <site name="grasp_point" pos="0.3914 0 0.2265" group="3"/>
              <camera name="wrist" pos="0.325 0.058 0.2344" xyaxes="0 0 1 0.5 0.866 0" fovy="70"/>
              <geom pos="0.3166 0 0.242" size="0.0124 0.018 0.0226" rgba="0.12 0.12 0.13 1"/>
              <geom pos="0.313 0 0.222" size="0.019 0.022 0.012"/>
              <geom pos="0.348 0 0.2185" size="0.018 0.013 0.007"/>
              <geom name="fixed_finger" class="finger" pos="0.3815 0 0.2225" size="0.017 0.007 0.004"/>

              <body name="jaw">
                <joint name="gripper" pos="0.3166 0.0176 0.2555" axis="0 -0.9988 -0.0487" range="-0.175 1.745"/>
                <inertial pos="0.3467 -0.0016 0.2529" mass="0.012" diaginertia="2e-6 6e-6 6e-6"/>
                <geom pos="0.341 0 0.2535" size="0.029 0.012 0.005"/>
                <!-- Its tip meets the fixed finger when closed, and its face is parallel to it around the cube. -->
                <geom name="moving_finger" class="finger" pos="0.383 0 0.2472" euler="0 0.13 0" size="0.017 0.007 0.004"/>
              </body>
            </body>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
</mujoco>
