"""The `RobotInterface` of an SO-101: its servos, with kinematics, a workspace, and a way from rest to rest."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from midstride.devices.guard.blocked import DeflectionWatch, JointBlocked
from midstride.devices.guard.channels import Channel, InputLimits
from midstride.devices.guard.workspace import MARGIN_M
from midstride.devices.robots.interface import Steps, StopGuarantees
from midstride.devices.robots.servos.family import ServoModel
from midstride.devices.robots.servos.feetech import RATED_VOLTS
from midstride.devices.robots.servos.group import Servo, ServoGroup
from midstride.devices.robots.servos.interface import ServoInterface
from midstride.devices.robots.so101 import kinematics
from midstride.devices.robots.so101.calibration import Ranges, has_follower_settings
from midstride.devices.robots.so101.kinematics import BENDING, JAW
from midstride.devices.robots.so101.motion import Motion
from midstride.runtime.arrays import Array

_SLOW_RAD_S = 0.6
_NM_PER_VOLT = 1.21 / 2.68  # an STS3215's torque constant over its resistance, by Rhoban's measurements
_LEAST_TORQUE = 0.3  # of full torque. On 5 V, the shoulder needs that to lift the arm
_SETTLE_S = 0.3
_INPUTS = [Channel("grasp.x", "m"), Channel("grasp.y", "m"), Channel("grasp.z", "m"), Channel("pitch", "rad")]


class So101Interface(ServoInterface):
    """With a `grasp_speed`, in m/s, the outputs are the grasp point's velocity and the jaw's. Otherwise joint speeds.

    `calibration` has the range, in counts, that each servo must be found to have.
    """

    def __init__(
        self, group: ServoGroup, safe_state: str, calibration: Ranges, motion: Motion, grasp_speed: float | None
    ) -> None:
        super().__init__(group, safe_state, watchdog_s=0.0)
        self._calibration = calibration
        self._motion = motion
        self._moves_grasp_point = grasp_speed is not None
        if grasp_speed is not None:
            self.outputs = [*(Channel(axis, "m/s", -grasp_speed, grasp_speed) for axis in "xyz"), self.outputs[JAW]]
        self._watch = DeflectionWatch(self._gravity_leads)
        self._radians_per_nm = [0.0] * len(self._servos)
        self._in_workspace = False
        """From when it has risen until it is halted or parks."""

    @property
    def may_be_leader(self) -> bool:
        return not has_follower_settings([servo.model for servo in self._servos.values()])

    @property
    def holding(self) -> bool:
        return any(servo.powered for servo in self._servos.values())

    def connect(self) -> Steps:
        yield from super().connect()
        self.inputs = [*self.inputs, *_INPUTS]

    def read(self) -> list[float] | None:
        values = super().read()
        if values is None:
            return None
        pose = self._measured_pose()
        parts = kinematics.parts(pose)
        if self._in_workspace:
            self._motion.workspace.check(parts)
        if not self._engaged:  # under load the supply dips
            self._radians_per_nm = [_compliance(servo) for servo in self._servos.values()]
        return [*values, *parts[0].centre, sum(pose[BENDING])]

    def command(self, values: list[float]) -> None:
        if not self._engaged:
            return
        pose = self._destination()
        if self._moves_grasp_point:
            speeds = self._motion.for_grasp_velocity(pose, values[:3])
            speeds[JAW] = values[3]
        else:
            speeds = np.array(values)
        self._move(pose, self._motion.within_workspace(pose, speeds))

    def rise(self) -> Steps:
        """An arm that was holding within its workspace goes on from there."""
        inside = self._motion.workspace.clearance(kinematics.parts(self._measured_pose())) > -MARGIN_M / 2
        if self._was_limp or not inside:
            yield from self._travel(self._motion.way_to_start(self._destination()))
        self._in_workspace = True

    def park(self) -> Steps:
        self._in_workspace = False
        if not self._motion.can_fold:
            return
        if not self._motion.near_rest(self._destination()):
            yield from self._travel(self._motion.way_to_start(self._destination()))
        try:
            yield from self._travel([self._motion.rest(self._destination())])
        except JointBlocked:  # near rest, that is the table or the arm's own stops
            if not self._motion.near_rest(np.array(self._measured_pose())):
                raise
        self._stop.release()
        self._engaged = False
        self.halt()

    def halt(self) -> None:
        self._in_workspace = False
        super().halt()

    def power(self) -> str:
        if self.holding and self._motion.can_fold:
            return f"{super().power()} To fold it and release it, run `midstride park` on its experiment file."
        return super().power()

    def _check_fit(self, servo: Servo, model: ServoModel) -> None:
        low, high = self._calibration[servo.joint.name]
        if (model.lowest, model.highest) != (low, high):
            raise ValueError(
                f"is calibrated from {model.lowest} to {model.highest}, and this experiment from {low} to {high}. "
                "Is this the leader, or another arm? If it was calibrated again, run `midstride init so101` in a new "
                "folder, and take [world.joints] from there"
            )
        if model.torque_limit < _LEAST_TORQUE and not servo.joint.grip:
            raise ValueError(
                f"is limited to {model.torque_limit:.0%} of its torque, too little for this arm. Switch the power off "
                f"and on. If the limit stays, raise its Max_Torque_Limit with {self._family.tool}"
            )
        super()._check_fit(servo, model)

    def guarantees(self) -> StopGuarantees:
        guarantees = super().guarantees()
        if not self._motion.can_fold:
            return guarantees
        parks = "But a run that reaches its length folds the arm slowly, and takes the torque off"
        return guarantees._replace(halted=f"{guarantees.halted}. {parks}")

    def _travel(self, way: Sequence[Array]) -> Steps:
        """Slowly, in a straight line to each pose in turn. The joints' limits hold, but not the workspace."""
        period_s = self._group.period_s
        limits = InputLimits(self.inputs)
        slow = min(_SLOW_RAD_S, *(joint.speed for joint in self._joints[:JAW]))

        def step(target: Array | None, periods_left: int) -> Steps:
            while (values := self.read()) is None:
                yield
            limits.check(values)
            pose = self._destination()
            speeds = np.zeros(len(pose)) if target is None else (target - pose) / (periods_left * period_s)
            speeds[JAW] = 0.0
            self._move(pose, speeds / max(abs(speeds).max() / slow, 1.0))
            yield

        for target in way:
            periods = ceil(abs(target - self._destination())[:JAW].max() / (0.9 * slow * period_s))
            for periods_left in range(periods, 0, -1):
                yield from step(target, periods_left)
        for _ in range(ceil(_SETTLE_S / period_s)):
            yield from step(None, 0)

    def _move(self, pose: Array, speeds: Array) -> None:
        """Each goal also moves by the change in what gravity takes, so that one joint's move does not sink another."""
        period_s = self._group.period_s
        after = pose + speeds * period_s
        change = np.subtract(self._gravity_leads(after.tolist()), self._gravity_leads(pose.tolist()))
        super().command((speeds + change / period_s).tolist())

    def _gravity_leads(self, pose: Sequence[float]) -> list[float]:
        torques = kinematics.gravity_torques(pose)
        return [-torque * compliance for torque, compliance in zip(torques, self._radians_per_nm, strict=True)]

    def _measured_pose(self) -> list[float]:
        return [servo.reading.position for servo in self._servos.values()]

    def _destination(self) -> Array:
        """Where the arm will come to rest if no command follows the last reading."""
        servos = self._servos.values()
        return np.array([servo.goal.destination if servo.goal else servo.reading.position for servo in servos])


def _compliance(servo: Servo) -> float:
    """In radians for each Nm."""
    return 1 / (servo.model.gain * _NM_PER_VOLT * min(servo.reading.voltage, RATED_VOLTS))
