"""The `RobotInterface` for a bus of servos of any family. Actions are joint speeds, so rest means stand still."""

from collections import Counter
from math import ceil

from midstride.devices.device import DeviceFault
from midstride.devices.guard.blocked import BlockWatch, JointState, StandstillWatch
from midstride.devices.guard.channels import Channel
from midstride.devices.guard.stall import StallLimit
from midstride.devices.robots.interface import ReplyTimeout, Steps, StopGuarantees
from midstride.devices.robots.port import wire_time
from midstride.devices.robots.servos.bus import GAP_NS, MAX_ID, Reply
from midstride.devices.robots.servos.family import ServoModel
from midstride.devices.robots.servos.goal import Goal, step_limit
from midstride.devices.robots.servos.group import TRIES, Servo, ServoGroup
from midstride.devices.robots.servos.health import HealthCheck
from midstride.devices.robots.servos.joint import check_fit, input_channels
from midstride.devices.robots.servos.reading_filter import JumpFilter
from midstride.devices.robots.servos.stopping import ServoStop
from midstride.runtime.durations import NEVER, Nanos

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
        self._watch: BlockWatch = StandstillWatch()
        self._joints = [servo.joint for servo in group.servos.values()]
        self.inputs: list[Channel] = []
        self.outputs = [Channel(joint.name, "rad/s", -joint.speed, joint.speed) for joint in self._joints]
        self.stall_limits: list[StallLimit] = []
        self.unchecked_limits: list[str] = []
        self._engaged = False
        self._was_limp = False
        """Whether some servo had no torque until it was last engaged."""
        self._all_read = False
        """Whether the last read gave the position of every servo."""
        self._inherited = False
        """True from the first connection until it is armed or halted: a killed worker may have left servos pushing."""

    @property
    def errors(self) -> Counter[str]:
        by_servo = self._bus.errors.items()
        return Counter({f"{self._servos[servo_id]} {kind}": count for (servo_id, kind), count in by_servo})

    @property
    def finds_blocks(self) -> bool:
        """Whether a blocked joint is found by its position, with no limit on its stall current."""
        return self._group.mode == "position"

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
            servo.read_at_ns = -NEVER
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
        self._stop.note_speed_caps()
        yield
        group.write_or_fault(family.speed_cap, {servo_id: servo.speed_cap for servo_id, servo in servos.items()})
        yield
        carrying = self._carrying_goals()
        # The rest is one piece, so that no joint has time to move between its reading and its torque.
        group.require_all(group.read_states(servos, TRIES), "stopped answering")
        goals = {servo_id: self._first_goal(servo, carrying.get(servo_id)) for servo_id, servo in servos.items()}
        for servo in servos.values():
            servo.verified = True
            servo.powered = None
        limp = [servo_id not in carrying for servo_id in servos]
        self._was_limp = any(limp)
        if states := self._joint_states():
            self._watch.begin(self.port.now(), states, limp)
        self._stop.heat_cutoff.cancel()
        self._engaged = True
        self._all_read = True
        group.write_or_fault(group.goal_register, goals, clear_watchdog=True)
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
            if servo.goal:
                servo.goal.note_reading(servo.read_at_ns, servo.reading.position)
            values += servo.reading
        if states := self._joint_states():
            self._watch.check(now, states)
        return values

    def command(self, values: list[float]) -> None:
        goals = {}
        for speed, (servo_id, servo) in zip(values, self._servos.items(), strict=True):
            if servo.joint.range is None:
                goals[servo_id] = int(speed / servo.model.speed_unit)
            elif servo.goal and self._all_read and self._group.is_fresh(servo):  # or nobody knows what a small step is
                goals[servo_id] = servo.goal_counts(servo.goal.move(self.port.now(), speed))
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
            self._stop.halt(self._engaged, self._inherited, dict(zip(self._servos, self._watch.strains, strict=False)))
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
            step = max(step_limit(servo.joint, servo.model, self._group.period_s) for servo in self._servos.values())
            host_lost = f"NO WATCHDOG: the servos finish a step of at most {step:.2g} rad, then hold with torque on"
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
                raise ValueError(f"is in {model.mode} mode, not {mode} mode. Change that with {self._family.tool}")
            self._check_fit(servo, model)
        except ValueError as error:
            raise DeviceFault(f"The servo {servo} {error}.") from None
        if self.inputs and model.number != servo.model.number:
            raise DeviceFault(f"The servo {servo} is not the model that this run began with. Is this another robot?")
        return model

    def _check_fit(self, servo: Servo, model: ServoModel) -> None:
        """Raises ValueError, with a clause about the servo."""
        check_fit(servo.joint, model)

    def _carrying_goals(self) -> dict[int, float]:
        """The goal of each position servo that has torque. Its distance from the joint is what holds the load."""
        group = self._group
        if group.mode != "position":
            return {}
        torques = group.read_values(self._family.torque, self._servos)
        powered = [servo_id for servo_id, torque in torques.items() if torque]
        counts = group.read_values(group.goal_register, powered)
        answered = [servo_id for servo_id, torque in torques.items() if servo_id in counts or not torque]
        group.require_all(answered, "stopped answering")
        goals = {}
        for servo_id in powered:
            servo = self._servos[servo_id]
            if servo.goal:  # its watchdog has tripped, and let go of the goal
                goals[servo_id] = servo.goal.holding(self.port.now(), strain=0.0)
            else:
                goals[servo_id] = servo.joint.angle(counts[servo_id])
        return goals

    def _first_goal(self, servo: Servo, carrying: float | None) -> int:
        """Begin the servo's `goal`, and return what to write so that it stands still."""
        if servo.joint.range is None:
            return 0
        joint, model, period_s = servo.joint, servo.model, self._group.period_s
        position = servo.reading.position
        reach = max(step_limit(joint, model, period_s), model.heaviest_lead)
        counts = servo.goal_counts(position if carrying is None else servo.near(carrying, reach))
        lag_s = self._family.lag_s(model, max(servo.reading.voltage, 1.0))
        servo.goal = Goal(joint, model, period_s, lag_s, self.port.now(), joint.angle(counts), position)
        return counts

    def _joint_states(self) -> list[JointState]:
        """Empty unless the servos are engaged in position mode."""
        return [servo.goal.state(str(servo)) for servo in self._servos.values() if servo.goal]
