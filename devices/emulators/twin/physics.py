"""The twin's mechanics. The emulated servos give the currents, and MuJoCo gives back the joints' motion."""

from collections.abc import Mapping
from math import cos, pi, sin
from random import Random

from midstride.devices.emulators.config import TwinConfig
from midstride.devices.emulators.motor import ENCODER_CENTRE, ENCODER_COUNT_RAD, PositionController
from midstride.devices.emulators.twin.model import load_model, mujoco
from midstride.devices.emulators.twin.scene import CUBE_SIDE_M, Point, Scene
from midstride.devices.emulators.twin.variation import Variation, draw_variation
from midstride.runtime.durations import MILLISECOND, Nanos, nanos
from midstride.runtime.errors import BadInput

_IDS = (1, 2, 3, 4, 5, 6)
_LIFT, _ELBOW, _WRIST_FLEX, _WRIST_ROLL, _GRIPPER = range(1, 6)
_JAMMED_KG_M2 = 1e6
_FOLDING_STEP_RAD = 0.002
_SETTLING_S = 0.5
_BOUNCE_NS: Nanos = 100 * MILLISECOND
"""A finger that slides along the table leaves it for shorter times than this."""
_FIXED_CUBE = (0.24, 0.0)
_CUBE_AREA = ((0.18, 0.28), (-0.1, 0.1))
"""In x and y. The gripper reaches all of it from above."""
_CUBE_TRIES = 100
_NOWHERE = (0.0, 0.0, -10.0)


class TwinPhysics:
    """A `Mechanism` for the servo bus, and a `Twin`. The arm starts folded and limp."""

    def __init__(self, config: TwinConfig, controllers: Mapping[int, PositionController], now: Nanos) -> None:
        self._config = config
        self._now = now
        self.model = model = load_model(with_cube=config.cube != "none")
        self.data = mujoco.MjData(model)
        self.step_ns = nanos(model.opt.timestep)
        self._controllers = [controllers[servo_id] for servo_id in _IDS]
        self._motors = [controller.motor for controller in self._controllers]
        self._zeros_rad = [self._calibrate(joint, *config.calibration[_IDS[joint]][1:]) for joint in range(len(_IDS))]
        """Where each servo is when the model's joint is at 0."""
        self._angles = self.data.qpos[: len(_IDS)]
        self._speeds = self.data.qvel[: len(_IDS)]
        self._torques = self.data.qfrc_applied[: len(_IDS)]
        self._links = model.jnt_bodyid[: len(_IDS)]
        self._masses = model.body_mass[self._links]
        self._geom_names = [model.geom(geom).name for geom in range(model.ngeom)]
        self._arm_geoms = {geom for geom in range(model.ngeom) if model.geom_bodyid[geom] in self._links}
        self._jammed = [False] * len(_IDS)
        self._contact_count = 0
        self._on_table = True
        self._left_table_ns = now
        self._table_touches = 0
        self._vary(Variation())
        self._fold()

    def step(self, now: Nanos) -> None:
        self._now = now
        motors = self._motors
        jammed = [motor.jammed for motor in motors]
        if jammed != self._jammed:
            self._jam(jammed)
        self._torques[:] = [motor.current * motor.model.nm_per_a + motor.push for motor in motors]
        mujoco.mj_step(self.model, self.data)
        self._move_shafts()
        if self.data.ncon != self._contact_count:  # looking through the contacts costs more than the step
            self._contact_count = self.data.ncon
            on_table = "table" in self._touches()
            if on_table and not self._on_table and now - self._left_table_ns > _BOUNCE_NS:
                self._table_touches += 1
            if self._on_table and not on_table:
                self._left_table_ns = now
            self._on_table = on_table

    def scene(self) -> Scene:
        data = self.data
        mujoco.mj_kinematics(self.model, data)  # a step leaves the sites where they were before it
        touches = self._touches()
        cube_pose = data.qpos[len(_IDS) :].tolist()
        return Scene(
            time_ns=self._now,
            angles=tuple(self._angles.tolist()),
            grasp_point=tuple(data.site("grasp_point").xpos.tolist()),
            elbow=tuple(data.site("elbow").xpos.tolist()),
            cube=tuple(cube_pose[:3]) if cube_pose else None,
            cube_quaternion=tuple(cube_pose[3:]) if cube_pose else None,
            cube_held={"fixed_finger", "moving_finger"} <= touches.get("cube", set()),
            touching=tuple(sorted(touches)),
            table_touches=self._table_touches,
            brightness=self.variation.brightness,
            light_direction=self.variation.light_direction,
        )

    def new_episode(self, seed: int) -> None:
        rng = Random(seed)
        if self._config.vary:
            self._vary(draw_variation(rng))
        if self._config.cube != "none":
            self._put_cube_back(rng)

    def place_cube(self, centre: Point, yaw: float = 0.0) -> None:
        if self._config.cube == "none":
            raise BadInput('The twin has no cube. Set cube = "fixed" or "random" in [world.emulator].')
        self.data.qpos[len(_IDS) :] = (*centre, cos(yaw / 2), 0.0, 0.0, sin(yaw / 2))
        self.data.qvel[len(_IDS) :] = 0.0
        mujoco.mj_forward(self.model, self.data)

    def place_obstacle(self, centre: Point | None, half_size: Point = (0.02, 0.02, 0.02)) -> None:
        self.model.geom("obstacle").size = half_size
        self.data.mocap_pos[0] = centre or _NOWHERE

    def _calibrate(self, joint: int, range_min: int, range_max: int) -> float:
        """Put the joint's stops where the calibration found them. Returns the servo's angle at the model's 0."""
        low, high = ((count - ENCODER_CENTRE) * ENCODER_COUNT_RAD for count in (range_min, range_max))
        closed: float = self.model.jnt_range[_GRIPPER, 0]
        zero = float(low - closed) if joint == _GRIPPER else (low + high) / 2
        if joint != _WRIST_ROLL:  # LeRobot gives that one a full turn, without measuring
            self.model.jnt_range[joint] = (low - zero, high - zero)
        return zero

    def _fold(self) -> None:
        """Against the shoulder's and the elbow's stops, with the wrist bent until the fingers lie on the table."""
        model, data, ranges = self.model, self.data, self.model.jnt_range
        self._angles[[_LIFT, _ELBOW, _GRIPPER]] = ranges[_LIFT, 0], ranges[_ELBOW, 1], ranges[_GRIPPER, 0]
        if self._config.cube != "none":
            self.place_cube((*_FIXED_CUBE, 1.0))  # out of the arm's way
        while not self._touches() and self._angles[_WRIST_FLEX] < ranges[_WRIST_FLEX, 1]:
            self._angles[_WRIST_FLEX] += _FOLDING_STEP_RAD
            mujoco.mj_forward(model, data)
        if self._config.cube != "none":
            self._put_cube_back(Random(0))
        mujoco.mj_step(model, data, round(_SETTLING_S / model.opt.timestep))
        self._move_shafts()
        for controller in self._controllers:
            controller.reference = controller.motor.position

    def _put_cube_back(self, rng: Random) -> None:
        """Never into the arm. If that is in the fixed place, the cube goes elsewhere."""
        for attempt in range(_CUBE_TRIES):
            if self._config.cube == "fixed" and not attempt:
                self.place_cube((*_FIXED_CUBE, CUBE_SIDE_M / 2))
            else:
                x, y = (rng.uniform(*bounds) for bounds in _CUBE_AREA)
                self.place_cube((x, y, CUBE_SIDE_M / 2), rng.uniform(-pi / 4, pi / 4))
            if "cube" not in self._touches():
                return

    def _vary(self, variation: Variation) -> None:
        self.variation = variation
        model = self.model
        for joint, controller in enumerate(self._controllers):
            motor = controller.motor.model
            model.dof_frictionloss[joint] = motor.friction_nm * variation.friction[joint]
            model.dof_damping[joint] = motor.damping_nm_s * variation.friction[joint]
            model.dof_armature[joint] = motor.inertia_kg_m2
            controller.gain_factor = variation.gain[joint]
            controller.delay_goals(round(variation.delay_s / model.opt.timestep))
        model.body_mass[self._links] = self._masses * variation.mass
        mujoco.mj_setConst(model, mujoco.MjData(model))  # it overwrites the state that it is given
        self._jammed = [False] * len(_IDS)  # so that the next step jams them again

    def _jam(self, jammed: list[bool]) -> None:
        self._jammed = jammed
        for joint, motor in enumerate(self._motors):
            self.model.dof_armature[joint] = _JAMMED_KG_M2 if motor.jammed else motor.model.inertia_kg_m2
            if motor.jammed:
                self._speeds[joint] = 0.0

    def _move_shafts(self) -> None:
        joints = zip(self._motors, self._zeros_rad, self._angles.tolist(), self._speeds.tolist(), strict=True)
        for motor, zero, angle, speed in joints:
            motor.position = zero + angle
            motor.speed = speed

    def _touches(self) -> dict[str, set[str]]:
        """The names of the arm's parts, by the name of what they touch."""
        touches: dict[str, set[str]] = {}
        for first, second in self.data.contact.geom.tolist():
            part, other = (first, second) if first in self._arm_geoms else (second, first)
            if part in self._arm_geoms:
                touches.setdefault(self._geom_names[other], set()).add(self._geom_names[part])
        return touches
