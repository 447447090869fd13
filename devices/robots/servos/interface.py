"""The `RobotInterface` for a bus of servos of any family. Actions are joint speeds, so rest means stand still."""

from collections import Counter
from math import ceil

from midstride.devices.device import DeviceFault
from midstride.devices.guard.channels import Channel
from midstride.devices.guard.reach import Range
from midstride.devices.guard.stall import StallLimit
from midstride.devices.robots.interface import ReplyTimeout, Steps, StopGuarantees
from midstride.devices.robots.port import wire_time
from midstride.devices.robots.servos.bus import GAP_NS, MAX_ID, Reply
from midstride.devices.robots.servos.family import ServoModel, to_counts
from midstride.devices.robots.servos.group import TRIES, Servo, ServoGroup
from midstride.devices.robots.servos.health import HealthCheck
from midstride.devices.robots.servos.joint import check_fit, input_channels
from midstride.devices.robots.servos.reading_filter import JumpFilter
from midstride.devices.robots.servos.stopping import ServoStop
from midstride.runtime.durations import Nanos

_WATCHDOG_UNIT_S = 0.02


class ServoInterface:
    """`safe_state` is "hold" or "coast". Nothing is ever written to a servo's EEPROM."""

    def __init__(self, group: ServoGroup, safe_state: str, watchdog_s: float) -> None:
        self.port = group.port
        self._group = group
        self._family = group.family
        self._bus = group.bus
        self._servos = group.servos
        self._watchdog_units = ceil(round(watchdog_s / _WATCHDOG_UNIT_S, 6))
        self.watchdog_s = self._watchdog_units * _WATCHDOG_UNIT_S if group.family.watchdog else None
        self._health = HealthCheck(group, self._watchdog_units)
        self._stop = ServoStop(group, safe_state)
        self._joints = [servo.joint for servo in group.servos.values()]
        self.inputs: list[Channel] = []
        self.outputs = [Channel(joint.name, "rad/s", -joint.speed, joint.speed) for joint in self._joints]
        self.stall_limits: list[StallLimit] = []
        self.unchecked_limits: list[str] = []
        self._engaged = False
        self._all_read = False
        """Whether the last read gave the position of every servo."""
        self._inherited = False
        """True from the first connection until it is armed or halted: a killed worker may have left servos pushing."""

    @property
    def errors(self) -> Counter[str]:
        by_servo = self._bus.errors.items()
        return Counter({f"{self._servos[servo_id]} {kind}": count for (servo_id, kind), count in by_servo})

    def connect(self) -> Steps:
        replies: dict[int, Reply] = {}
        for attempt in range(TRIES + len(self._servos)):
            missing = [servo_id for servo_id in self._servos if servo_id not in replies]
            if not missing:
                break
            first = attempt % len(missing)  # in a chained read, each must get to go first
            replies |= self._bus.read(self._family.identity, missing[first:] + missing[:first], 1)
            yield
        self._group.require_all(replies, f"did not answer on {self.port.name} at {self.port.baud} baud")
        for servo_id, servo in self._servos.items():
            servo.model = self._identify(servo, replies[servo_id].data)
            servo.timeout = ReplyTimeout()
            servo.jumps = JumpFilter(servo.joint.speed)
        self._inherited = not self.inputs
        self.inputs = [
            channel for servo in self._servos.values() for channel in input_channels(servo.joint, servo.model)
        ]
        names = [channel.name for channel in self.inputs]
        self.stall_limits = [
            StallLimit(names.index(f"{joint.name}.current"), names.index(f"{joint.name}.speed"), joint.stall_current)
            for joint in self._joints
            if joint.stall_current
        ]

    def engage(self) -> Steps:
        group, family, servos = self._group, self._family, self._servos
        self._engaged = False
        group.write_or_fault(family.speed_cap, {servo_id: servo.speed_cap for servo_id, servo in servos.items()})
        yield
        # The rest is one piece, so that no joint has time to move between its reading and its torque.
        group.require_all(group.read_states(servos, TRIES), "stopped answering")
        for servo in servos.values():
            servo.goal_rad = servo.goal_at_reading_rad = servo.reading.position
            servo.verified = True
            servo.powered = None
        self._stop.heat_cutoff.cancel()
        self._engaged = True
        self._all_read = True
        group.write_or_fault(group.goal_register, group.standstill_goals(servos), clear_watchdog=True)
        if family.watchdog:
            group.write_or_fault(family.watchdog, dict.fromkeys(servos, self._watchdog_units))
        group.write_or_fault(family.torque, dict.fromkeys(servos, 1))
        for servo in servos.values():
            servo.powered = True

    def read(self) -> list[float] | None:
        servos = self._servos
        if self._engaged:
            self._health.run()
        else:  # the same round trips, so that what `doctor` times holds for a run
            self._bus.read(self._health.block, list(servos)[:1], 1)
        verified_first = sorted(servos, key=lambda servo_id: not servos[servo_id].verified)
        replies = self._group.read_states(verified_first, 2)
        if self._group.alarm:
            raise DeviceFault(self._group.alarm)
        now = self.port.now()
        for servo_id, servo in servos.items():
            servo.verified = servo_id in replies and (servo.verified or not self._engaged)
        gone = [servo_id for servo_id, servo in servos.items() if servo.timeout.expired(now, servo.verified)]
        if gone:
            raise DeviceFault(f"No good reply from {self._group.names(gone)}. Check the servos' power and cables.")
        self._all_read = all(servo.verified for servo in servos.values())
        if not self._all_read:
            return None
        values: list[float] = []
        for servo in servos.values():
            servo.goal_at_reading_rad = servo.goal_rad
            values += servo.reading
        return values

    def command(self, values: list[float]) -> None:
        goals = {}
        for speed, (servo_id, servo) in zip(values, self._servos.items(), strict=True):
            if servo.joint.range is None:
                goals[servo_id] = int(speed / servo.model.speed_unit)
            elif self._all_read and self._group.is_fresh(servo):  # without a reading, nobody knows what a small step is
                servo.goal_rad = self._next_goal_rad(servo, servo.joint.range, speed)
                goals[servo_id] = to_counts(servo.goal_rad)
        self._bus.write(self._group.goal_register, goals)

    def command_time(self) -> Nanos:
        size = self._bus.packets.overhead + 3 + len(self._servos) * (1 + self._group.goal_register.size)
        return wire_time(size, self.port.baud) + GAP_NS

    def read_time(self) -> Nanos:
        overhead = self._bus.packets.overhead
        count = len(self._servos)
        requests = 2 * (overhead + 2) + 1 + count
        replies = overhead + self._health.block.size + count * (overhead + self._family.state.size)
        return wire_time(requests + replies, self.port.baud)

    def halt(self) -> None:
        try:
            self._stop.halt(self._engaged, self._inherited)
        finally:
            self._engaged = False
            self._inherited = False

    def tend(self, now: Nanos) -> str | None:
        return self._stop.tend(now)

    @property
    def needs_tending(self) -> bool:
        return bool(self._stop.too_hot())

    def power(self) -> str:
        return self._stop.power()

    def close(self) -> None:
        self._stop.switch_off_warned()
        self.port.close()

    def search(self) -> str:
        found = self._bus.scan(range(MAX_ID + 1))
        if set(found) >= set(self._servos):
            return ""
        if found:
            return (
                f"The bus has ids {', '.join(map(str, found))}. Correct the ids under [world.joints], or check the "
                "cable to the first missing servo. Two servos with one id garble each other."
            )
        given = self.port.baud
        try:
            for baud in self._family.bauds:
                self.port.set_baud(baud)
                if baud != given and self._bus.scan({1, *self._servos}):
                    return f"Servos answer at {baud} baud: set baud = {baud}."
        finally:
            self.port.set_baud(given)
        return f"No {self._family.name} servo answers at any baud rate. Check the servos' own power supply and cable."

    def guarantees(self) -> StopGuarantees:
        if self.watchdog_s:
            host_lost = f"the bus watchdog stops the servos after {self.watchdog_s * 1000:.0f} ms, with torque on"
        else:
            step = max(joint.step for joint in self._joints)
            host_lost = f"NO WATCHDOG: the servos finish a step of at most {step:g} rad, then hold with torque on"
        holds = self._stop.safe_state == "hold"
        stop = "hold their position, with torque on" if holds else "lose torque, so an arm will fall"
        return StopGuarantees(
            agent_late="the servos stand still when the command expires",
            halted=f"the servos {stop}; any that does not confirm it is named",
            processes_killed=f"the janitor process connects anew, and the servos {stop}",
            host_lost=host_lost,
        )

    def _identify(self, servo: Servo, identity: bytes) -> ServoModel:
        """The model that an identity block describes. Raises DeviceFault if it does not suit the joint."""
        mode = self._group.mode
        try:
            model = self._family.model(identity)
            if model.mode != mode:
                raise ValueError(f"is in mode {model.mode}, not {mode}. Change that with {self._family.tool}")
            check_fit(servo.joint, model)
        except ValueError as error:
            raise DeviceFault(f"The servo {servo} {error}.") from None
        if self.inputs and model.number != servo.model.number:
            raise DeviceFault(f"The servo {servo} is not the model that this run began with. Is this another robot?")
        return model

    def _next_goal_rad(self, servo: Servo, joint_range: Range, speed: float) -> float:
        """One period further at this speed, within the joint's range and within a `step` of where it is."""
        start = servo.goal_at_reading_rad
        low = max(joint_range[0], servo.reading.position - servo.joint.step)
        high = min(joint_range[1], servo.reading.position + servo.joint.step)
        # A goal that is already outside these bounds may stay, or move toward them.
        return min(max(start + speed * self._group.period_s, min(low, start)), max(high, start))
