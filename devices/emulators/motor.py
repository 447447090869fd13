"""A geared DC motor, and the position controller that a servo puts around one."""

from collections import deque
from dataclasses import dataclass
from math import copysign, tau
from typing import NamedTuple

from midstride.runtime.durations import MILLISECOND, Nanos

STEP_NS: Nanos = MILLISECOND
ROOM_TEMPERATURE_C = 25.0
ENCODER_COUNT_RAD = tau / 4096
ENCODER_CENTRE = 2048
_COOLING_S = 300.0
_WHEEL_WINDUP_RAD = 0.1


class MotorModel(NamedTuple):
    """At the output shaft, in SI units."""

    nm_per_a: float
    volts_per_rad_s: float
    ohms: float
    friction_nm: float
    damping_nm_s: float
    inertia_kg_m2: float
    degrees_per_w: float
    """How far above the room it settles. No maker publishes this, so it is a guess."""


@dataclass(slots=True)
class Motor:
    """In SI units and °C. `drive` is its electrical half. `turn` is its mechanical half, unless a simulator is that."""

    model: MotorModel
    volts: float
    position: float = 0.0
    speed: float = 0.0
    current: float = 0.0
    temperature: float = ROOM_TEMPERATURE_C
    powered: bool = False
    load: float = 0.0
    """A torque that acts while it is powered. A limp joint rests on something."""
    push: float = 0.0
    """A torque from outside."""
    jammed: bool = False

    @property
    def stall_torque(self) -> float:
        return self.model.nm_per_a * self.volts / self.model.ohms

    def drive(self, duty: float | None, step_s: float) -> None:
        """With a duty of None the windings are open, and the motor coasts."""
        model = self.model
        self.powered = duty is not None
        self.current = 0.0 if duty is None else (duty * self.volts - self.speed * model.volts_per_rad_s) / model.ohms
        settles_at = ROOM_TEMPERATURE_C + self.current * self.current * model.ohms * model.degrees_per_w
        self.temperature += (settles_at - self.temperature) * step_s / _COOLING_S

    def turn(self, step_s: float) -> None:
        model = self.model
        torque = self.current * model.nm_per_a + self.push - self.speed * model.damping_nm_s
        if self.powered:
            torque += self.load
        per_nm = step_s / model.inertia_kg_m2
        frictionless = self.speed + torque * per_nm
        speed = copysign(max(abs(frictionless) - model.friction_nm * per_nm, 0.0), frictionless)
        self.speed = 0.0 if self.jammed else speed
        self.position += self.speed * step_s


class PositionController:
    """A proportional controller that follows a reference, which moves toward the goal at the speed cap."""

    def __init__(self, motor: Motor, top_speed: float) -> None:
        """`top_speed` is the reference's when there is no cap, in rad/s."""
        self.motor = motor
        self.reference = 0.0
        self.duty = 0.0
        """As last applied."""
        self.gain_factor = 1.0
        """How far this servo's gain is from the nominal one."""
        self._top_speed = top_speed
        self._goals: deque[float] = deque(maxlen=1)

    def delay_goals(self, steps: int) -> None:
        self._goals = deque(self._goals, maxlen=steps + 1)

    def release(self, step_s: float) -> None:
        """One step without torque."""
        self.reference = self.motor.position
        self.duty = 0.0
        self._goals.clear()
        self.motor.drive(None, step_s)

    def approach(self, goal: float, speed_cap: float, step_s: float) -> None:
        """Move the reference toward a goal. A `speed_cap` of 0 means none."""
        self._goals.append(goal)
        reach = (speed_cap or self._top_speed) * step_s
        self.reference += min(max(self._goals[0] - self.reference, -reach), reach)

    def spin(self, speed: float, step_s: float) -> None:
        """Move the reference of a wheel."""
        position = self.motor.position
        without_windup = min(max(self.reference, position - _WHEEL_WINDUP_RAD), position + _WHEEL_WINDUP_RAD)
        self.reference = without_windup + speed * step_s

    def follow(self, duty_per_rad: float, highest_duty: float, step_s: float) -> float:
        """Drive the motor toward the reference. Returns the size of the duty that it wanted, before the limit."""
        wanted = duty_per_rad * self.gain_factor * (self.reference - self.motor.position)
        self.duty = min(max(wanted, -highest_duty), highest_duty)
        self.motor.drive(self.duty, step_s)
        return abs(wanted)

    @property
    def encoder(self) -> int:
        """The position in counts."""
        return round(self.motor.position / ENCODER_COUNT_RAD) + ENCODER_CENTRE
