"""The servos of one robot: what is known of each, and checked reads and writes of their registers."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import pi

from midstride.devices.device import DeviceFault
from midstride.devices.robots.interface import ReplyTimeout
from midstride.devices.robots.port import Port
from midstride.devices.robots.servos.bus import Bus, Register, Reply
from midstride.devices.robots.servos.family import ServoFamily, ServoModel, ServoReading, to_counts
from midstride.devices.robots.servos.goal import Goal
from midstride.devices.robots.servos.joint import Joint
from midstride.devices.robots.servos.reading_filter import JumpFilter, possible
from midstride.runtime.durations import NEVER, Nanos, nanos

TRIES = 4
WATCHDOG_TRIPPED = 255
"""What the watchdog register reads once it has stopped the servo."""


@dataclass
class Servo:
    joint: Joint
    jumps: JumpFilter
    model: ServoModel = field(init=False)
    reading: ServoReading = field(init=False)
    read_at_ns: Nanos = -NEVER
    timeout: ReplyTimeout = field(default_factory=ReplyTimeout)
    goal: Goal | None = None
    """In position mode, from when it is engaged until it is halted."""
    found_speed_cap: int | None = None
    """What to put back, while the register holds this driver's own cap."""
    verified: bool = True
    """False after a silence, in which it may have rebooted, until its settings are found unchanged."""
    powered: bool | None = None
    """Whether its torque is on. None if it has not said."""

    def __str__(self) -> str:
        return f"{self.joint.name} (id {self.joint.id})"

    @property
    def speed_cap(self) -> int:
        """The joint's speed limit, in the servo's own unit."""
        return int(self.joint.speed / self.model.speed_unit)

    def goal_counts(self, angle: float) -> int:
        """For the goal register, which takes only what is within the servo's own limits."""
        return min(max(self.joint.counts(angle), self.model.lowest), self.model.highest)

    def near(self, goal: float, reach: float) -> float:
        """The goal, brought within `reach` of the position last read."""
        return min(max(goal, self.reading.position - reach), self.reading.position + reach)


class ServoGroup:
    """`mode` is "position" or "velocity". Servos are named by their ids throughout."""

    def __init__(self, port: Port, family: ServoFamily, joints: Sequence[Joint], mode: str, period_s: float) -> None:
        self.port = port
        self.family = family
        self.mode = mode
        self.period_s = period_s
        self.bus = Bus(port, family.packets)
        self.goal_register = family.goals[mode]
        self.servos = {joint.id: Servo(joint, JumpFilter(joint.speed)) for joint in joints}
        self.alarm = ""
        """What a servo complained of in the last `read_states`, if any did."""

    def names(self, ids: Iterable[int]) -> str:
        return ", ".join(str(self.servos[servo_id]) for servo_id in ids)

    def require_all(self, present: Collection[int], problem: str) -> None:
        """Raises DeviceFault, saying that each servo not in `present` has this problem."""
        missing = [servo_id for servo_id in self.servos if servo_id not in present]
        if missing:
            raise DeviceFault(f"{self.names(missing)} {problem}.")

    def is_fresh(self, servo: Servo) -> bool:
        """Whether its last reading is recent enough to base a goal on."""
        return servo.verified and self.port.now() - servo.read_at_ns < nanos(2 * self.period_s + 0.1)

    def read_states(self, ids: Iterable[int], tries: int, counted: bool = True) -> dict[int, Reply]:
        """Update these servos' `reading`. Returns the replies that were believed."""
        self.alarm = ""
        return self.bus.read(self.family.state, ids, tries, self._accept_state, counted)

    def read_torques(self) -> list[int]:
        """Update every servo's `powered`. Returns those that answered."""
        replies: dict[int, Reply] = {}
        # In a chained read, each silent servo uses up a try, so those known to be silent must go last.
        order = sorted(self.servos, key=lambda servo_id: self.servos[servo_id].powered is None)
        with suppress(DeviceFault):
            replies = self.bus.read(self.family.torque, order, 3, counted=False)
        for servo_id, servo in self.servos.items():
            servo.powered = bool(replies[servo_id].data[0]) if servo_id in replies else None
        return list(replies)

    def read_values(self, register: Register, ids: Iterable[int]) -> dict[int, int]:
        """A register of each servo that answers. Where corrupt replies can pass, two reads must agree."""
        asked = list(ids)
        values: dict[int, int] = {}
        earlier: dict[int, int] = {}
        for _ in range(TRIES):
            replies = self.bus.read(register, [servo_id for servo_id in asked if servo_id not in values], 2)
            for servo_id, reply in replies.items():
                value = register.within(register, reply.data)
                if not self.family.weak_checksum or earlier.get(servo_id) == value:
                    values[servo_id] = value
                earlier[servo_id] = value
        return values

    def write_checked(self, register: Register, values: Mapping[int, int], clear_watchdog: bool = False) -> list[int]:
        """Write, and read back. Returns the servos that never confirmed."""
        pending = dict(values)
        for attempt in range(TRIES):
            if not pending:
                break
            if clear_watchdog and self.family.watchdog:
                self.bus.write(self.family.watchdog, dict.fromkeys(pending, 0))
            self.bus.write(register, pending)
            order = list(pending)
            if attempt % 2:  # in a chained read, a silent servo hides those after it
                order.reverse()
            for servo_id, reply in self.bus.read(register, order, 2).items():
                if int.from_bytes(reply.data, "little") == pending[servo_id]:
                    del pending[servo_id]
        return list(pending)

    def write_or_fault(self, register: Register, values: Mapping[int, int], clear_watchdog: bool = False) -> None:
        unconfirmed = self.write_checked(register, values, clear_watchdog)
        if unconfirmed:
            raise DeviceFault(f"{self.names(unconfirmed)} did not take register {register.address}.")

    def _accept_state(self, reply: Reply) -> bool:
        servo = self.servos[reply.servo]
        now = self.port.now()
        reading = self.family.reading(servo.model, reply.data)
        if self.family.weak_checksum:
            if not possible(reading):
                self.bus.errors[reply.servo, "corrupt"] += 1
                return False
            if not servo.jumps.believe(now, reading, reply.status):
                if servo.jumps.believed:
                    self.bus.errors[reply.servo, "doubted"] += 1
                return False
        if self.mode == "position" and self._past_seam(servo, reading.position):
            self.alarm = (
                f"The servo {servo} reads {to_counts(reading.position)}, and has passed the seam of its encoder, "
                f"between 4095 and 0. {servo.model.seam_advice} If its travel includes the seam, calibrate it again."
            )
        servo.reading = reading._replace(position=reading.position - servo.joint.zero)
        servo.read_at_ns = now
        status = reply.status & ~self.family.overload if servo.joint.grip else reply.status
        if status and (alarm := self.family.alarm(status)):
            self.alarm = f"The servo {servo} reports {alarm}."
        return True

    def _past_seam(self, servo: Servo, position: float) -> bool:
        """`position` is from the servo's centre. At the seam a reading either counts on, or wraps around."""
        wrapped = self.is_fresh(servo) and abs(position - servo.joint.zero - servo.reading.position) > 1.5 * pi
        return wrapped or not -pi <= position < pi
