"""A geared DC motor, and the position controller that a servo puts around one."""

from dataclasses import dataclass
from math import copysign, tau

from midstride.runtime.durations import MILLISECOND, SECOND, Nanos

STEP_NS: Nanos = MILLISECOND
_STEP_S = STEP_NS / SECOND
ROOM_TEMPERATURE_C = 25.0
ENCODER_COUNT_RAD = tau / 4096
ENCODER_CENTRE = 2048
_DUTY_PER_RAD = 8


@dataclass
class Motor:
    """In SI units and °C. The torques (`friction`, `load` and `push`) are shares of the stall torque."""

    top_speed: float
    stall_current: float
    time_constant_s: float
    friction: float
    load: float = 0.0
    position: float = 0.0
    speed: float = 0.0
    current: float = 0.0
    temperature: float = ROOM_TEMPERATURE_C
    push: float = 0.0
    jammed: bool = False

    def step(self, duty: float | None) -> None:
        """Advance by STEP_NS. With a duty of None the windings are open, and the motor coasts."""
        torque = 0.0 if duty is None else duty - self.speed / self.top_speed
        self.current = torque * self.stall_current
        heating = 4 * torque * torque
        cooling = (self.temperature - ROOM_TEMPERATURE_C) / 60
        self.temperature += (heating - cooling) * _STEP_S / 5
        gain = self.top_speed * _STEP_S / self.time_constant_s
        frictionless = self.speed + (torque + self.push - self.load) * gain
        self.speed = 0.0 if self.jammed else copysign(max(abs(frictionless) - self.friction * gain, 0.0), frictionless)
        self.position += self.speed * _STEP_S


class PositionController:
    """A proportional controller that follows a reference, which moves toward the goal at the speed cap."""

    def __init__(self) -> None:
        self.motor = Motor(top_speed=4.7, stall_current=2.5, time_constant_s=0.02, friction=0.04, load=0.03)
        self.reference = 0.0

    def step(self, torque: bool, goal: float, speed_cap: float, wheel: bool = False) -> None:
        """`goal` is in radians, or in rad/s for a wheel. A `speed_cap` of 0 means none."""
        motor = self.motor
        if not torque:
            self.reference = motor.position
            motor.step(None)
            return
        if wheel:
            without_windup = min(max(self.reference, motor.position - 0.1), motor.position + 0.1)
            self.reference = without_windup + goal * STEP_NS / SECOND
        else:
            reach = (speed_cap or motor.top_speed) * STEP_NS / SECOND
            self.reference += min(max(goal - self.reference, -reach), reach)
        motor.step(min(max(_DUTY_PER_RAD * (self.reference - motor.position), -1.0), 1.0))

    @property
    def encoder(self) -> int:
        """The position in counts."""
        return round(self.motor.position / ENCODER_COUNT_RAD) + ENCODER_CENTRE
