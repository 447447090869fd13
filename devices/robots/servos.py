"""The drive for a bus of servos of either maker. Actions are joint speeds, so rest means stand still."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import ceil, floor, inf
from typing import NamedTuple

from midstride.devices.device import DeviceFault
from midstride.devices.guard import Channel
from midstride.devices.reach import Range, refuse_unreachable
from midstride.devices.robots.bus import GAP, MAX_ID, Bus, Register, Reply, span
from midstride.devices.robots.drive import AGENT_GONE, ALONE, HALTED, KILLED, Lapsed, Silence, Steps
from midstride.devices.robots.family import CENTRE, RADIANS_PER_COUNT, Family, ServoModel, ServoReading
from midstride.devices.robots.overheating import HeatCutoff
from midstride.devices.robots.port import Port, wire_time
from midstride.devices.robots.reading_filter import JumpFilter, possible
from midstride.devices.robots.stall import StallLimit
from midstride.runtime.durations import MILLISECOND, NEVER, Nanos, nanos
from midstride.runtime.errors import BadInput

RANGE_MARGIN = 0.1
"""Goals stay within a joint's range. The guard trips this many radians outside it."""
_TRIES = 4
_WATCHDOG_UNIT_S, _TRIPPED = 0.02, 255
_HOTTEST_C = 80.0  # as they leave the factory, both makers' servos shut themselves down by then
_TEND_EVERY: Nanos = 250 * MILLISECOND


class Joint(NamedTuple):
    name: str
    servo: int
    range: Range | None
    """In radians from the servo's centre. None in velocity mode."""
    speed: float
    current: float | None
    load: float | None
    temperature: float
    step: float
    """The furthest that a goal is ever moved from the present position, in radians."""
    stall_current: float | None = None


@dataclass
class _Servo:
    joint: Joint
    jumps: JumpFilter
    model: ServoModel = field(init=False)
    reading: ServoReading = field(init=False)
    read_at: Nanos = -NEVER
    silence: Silence = field(default_factory=Silence)
    goal: float = 0.0
    base: float = 0.0
    """The goal at the last reading. Commands count from here, so that a loaded joint at rest does not sag away."""
    vouched: bool = True
    """False from a silence, in which it may have rebooted, until its settings are found unchanged."""
    powered: bool | None = None
    """Whether its torque is on. None if it has not said."""

    def __str__(self) -> str:
        return f"{self.joint.name} (id {self.joint.servo})"


def _count(radians: float) -> int:
    return round(radians / RADIANS_PER_COUNT) + CENTRE


class Servos:
    """`mode` is "position" or "velocity"; `stop` is "hold" or "coast". Nothing is ever written to a servo's EEPROM."""

    def __init__(
        self,
        port: Port,
        family: Family,
        joints: Sequence[Joint],
        mode: str,
        stop: str,
        period_s: float,
        watchdog_s: float,
    ) -> None:
        self.port, self._family, self._bus = port, family, Bus(port, family.packets)
        self._servos = {joint.servo: _Servo(joint, JumpFilter(joint.speed)) for joint in joints}
        self._mode, self._goal, self._stop, self._period_s = mode, family.goals[mode], stop, period_s
        self._watchdog_units = ceil(round(watchdog_s / _WATCHDOG_UNIT_S, 6))
        self.watchdog_s = self._watchdog_units * _WATCHDOG_UNIT_S if family.watchdog else None
        self._health = span([family.torque, family.watchdog or family.speed_cap])
        self.inputs: list[Channel] = []
        self.outputs = [Channel(joint.name, "rad/s", -joint.speed, joint.speed) for joint in joints]
        self._engaged = self._sighted = False
        self._turn = 0
        self._alarm = ""
        self.stall_limits: list[StallLimit] = []
        self.unchecked_limits: list[str] = []
        self._cutoff = HeatCutoff({number: str(servo) for number, servo in self._servos.items()}, self._switch_off)
        self._tend_at: Nanos = -NEVER
        self._inherited = False
        """True until this drive is first armed or halted: a killed worker may have left the servos pushing."""
        self._stopped = True
        """False after a halt that some servo did not confirm."""

    @property
    def errors(self) -> Counter[str]:
        return Counter({f"{self._servos[servo]} {kind}": count for (servo, kind), count in self._bus.errors.items()})

    def connect(self) -> Steps:
        replies: dict[int, Reply] = {}
        for attempt in range(_TRIES + len(self._servos)):
            missing = [servo for servo in self._servos if servo not in replies]
            if not missing:
                break
            first = attempt % len(missing)  # in a chain, each must get to go first
            replies |= self._bus.read(self._family.identity, missing[first:] + missing[:first], 1)
            yield
        self._insist(replies, f"did not answer on {self.port.name} at {self.port.baud} baud")
        for number, servo in self._servos.items():
            try:
                model = self._family.model(replies[number].data)
                self._fit(servo.joint, model)
            except ValueError as error:
                raise DeviceFault(f"The servo {servo} {error}.") from None
            if self.inputs and model.number != servo.model.number:
                raise DeviceFault(
                    f"The servo {servo} is not the model that this run began with. Is this another robot?"
                )
            servo.model, servo.silence, servo.jumps = model, Silence(), JumpFilter(servo.joint.speed)
        self._inherited = not self.inputs
        self.inputs = [channel for servo in self._servos.values() for channel in _channels(servo.joint, servo.model)]
        names = [channel.name for channel in self.inputs]
        self.stall_limits = [
            StallLimit(names.index(f"{joint.name}.current"), names.index(f"{joint.name}.speed"), joint.stall_current)
            for joint in (servo.joint for servo in self._servos.values())
            if joint.stall_current
        ]

    def engage(self) -> Steps:
        family, servos = self._family, self._servos
        self._engaged = False
        self._set(family.speed_cap, {number: self._speed_cap(servo) for number, servo in servos.items()})
        yield
        # The rest is one piece, so that no joint has time to move between its reading and its torque.
        self._insist(self._bus.read(family.state, servos, _TRIES, self._accept), "stopped answering")
        for servo in servos.values():
            servo.goal = servo.base = servo.reading.position
            servo.vouched = True
            servo.powered = None
        self._cutoff.cancel()
        self._engaged = self._sighted = True
        self._set(self._goal, self._standstill(servos), clear_watchdog=True)
        if family.watchdog:
            self._set(family.watchdog, dict.fromkeys(servos, self._watchdog_units))
        self._set(family.torque, dict.fromkeys(servos, 1))
        for servo in servos.values():
            servo.powered = True

    def read(self) -> list[float] | None:
        if self._engaged:
            self._check_health()
        else:  # the same round trips, so that what `doctor` times holds for a run
            self._bus.read(self._health, list(self._servos)[:1], 1)
        self._alarm = ""
        order = sorted(self._servos, key=lambda number: not self._servos[number].vouched)
        replies = self._bus.read(self._family.state, order, 2, self._accept)
        if self._alarm:
            raise DeviceFault(self._alarm)
        now = self.port.now()
        for number, servo in self._servos.items():
            servo.vouched = number in replies and (servo.vouched or not self._engaged)
        if gone := [str(servo) for servo in self._servos.values() if servo.silence.too_long(now, servo.vouched)]:
            raise DeviceFault(f"No good reply from {', '.join(gone)}. Check the servos' power and cables.")
        self._sighted = all(servo.vouched for servo in self._servos.values())
        if not self._sighted:
            return None
        values: list[float] = []
        for servo in self._servos.values():
            servo.base = servo.goal
            values += servo.reading
        return values

    def command(self, values: list[float]) -> None:
        goals = {}
        for speed, (number, servo) in zip(values, self._servos.items(), strict=True):
            if servo.joint.range is None:
                goals[number] = int(speed / servo.model.speed_unit)
            elif self._sighted and self._fresh(servo):  # without a reading, nobody knows what a small step is
                (low, high), here, base = servo.joint.range, servo.reading.position, servo.base
                low, high = max(low, here - servo.joint.step), min(high, here + servo.joint.step)
                # A goal that is already outside these bounds may stay, or move toward them.
                servo.goal = min(max(base + speed * self._period_s, min(low, base)), max(high, base))
                goals[number] = _count(servo.goal)
        self._bus.write(self._goal, goals)

    def command_time(self) -> Nanos:
        size = self._bus.packets.overhead + 3 + len(self._servos) * (1 + self._goal.size)
        return wire_time(size, self.port.baud) + GAP

    def read_time(self) -> Nanos:
        overhead, count = self._bus.packets.overhead, len(self._servos)
        requests = 2 * (overhead + 2) + 1 + count
        replies = overhead + self._health.size + count * (overhead + self._family.state.size)
        return wire_time(requests + replies, self.port.baud)

    def halt(self) -> None:
        self._stopped = False
        try:
            self._stand_still()
            self._stopped = True
        finally:
            self._read_torques()

    def tend(self, now: Nanos) -> str | None:
        if now < self._tend_at:
            return None
        self._tend_at = now + _TEND_EVERY
        with suppress(DeviceFault):  # unplugged: the last temperatures stand
            self.port.open()
            if self._mode == "velocity" and not self._stopped:  # these reads feed the watchdog of a turning wheel
                self.halt()
        answering = self._read_torques()
        with suppress(DeviceFault):
            self._bus.read(self._family.state, answering, 2, self._accept, counted=False)
        return self._cutoff.update(now, self._hot())

    @property
    def needs_tending(self) -> bool:
        return bool(self._hot())

    def power(self) -> str:
        groups: dict[str, list[str]] = {"on": [], "off": [], "unknown": []}
        for servo in self._servos.values():
            groups[{True: "on", False: "off", None: "unknown"}[servo.powered]].append(str(servo))
        parts = [
            f"{state} at {'every servo' if len(names) == len(self._servos) else ', '.join(names)}"
            for state, names in groups.items()
            if names
        ]
        advice = ""
        if hot := self._hot():
            advice = f": one is at {max(hot.values()):g} °C, so support the arm and cut the power"
        elif groups["unknown"]:
            advice = ": a servo that does not answer may still be powered"
        elif groups["on"]:
            advice = ": support the arm before you cut the power"
        return f"Torque is {', and '.join(parts)}{advice}."

    def close(self) -> None:
        """The user was told that these servos would lose torque, and nobody will watch them from now on."""
        self._switch_off([number for number in self._cutoff.warned if number in self._hot()])
        self.port.close()

    def _hot(self) -> dict[int, float]:
        """The temperature of each servo that is above its limit, and whose torque may be on."""
        return {
            number: servo.reading.temperature
            for number, servo in self._servos.items()
            if servo.powered is not False and servo.reading.temperature > servo.joint.temperature
        }

    def _switch_off(self, numbers: Sequence[int]) -> list[int]:
        """Returns the servos that did not confirm."""
        try:
            unconfirmed = self._put(self._family.torque, dict.fromkeys(numbers, 0), clear_watchdog=False)
        except DeviceFault:
            unconfirmed = list(numbers)
        for number in numbers:
            self._servos[number].powered = None if number in unconfirmed else False
        return unconfirmed

    def _read_torques(self) -> list[int]:
        """Returns the servos that answered."""
        replies: dict[int, Reply] = {}
        # In a chain, each silent servo uses up a try, and those known to be silent must go last.
        order = sorted(self._servos, key=lambda number: self._servos[number].powered is None)
        with suppress(DeviceFault):
            replies = self._bus.read(self._family.torque, order, 3, counted=False)
        for number, servo in self._servos.items():
            servo.powered = bool(replies[number].data[0]) if number in replies else None
        return list(replies)

    def _stand_still(self) -> None:
        engaged, self._engaged = self._engaged, False
        inherited, self._inherited = self._inherited, False
        stale = []
        if self._stop == "coast":
            register, values = self._family.torque, dict.fromkeys(self._servos, 0)
        elif engaged or self._mode == "velocity":  # a wheel may still turn, since any packet feeds its watchdog
            # A goal switches some servos' torque on, so one that may have lost power and fallen gets no old position.
            stale = [n for n, servo in self._servos.items() if servo.joint.range and not self._fresh(servo)]
            register, values = self._goal, self._standstill(n for n in self._servos if n not in stale)
        elif inherited:  # the last goal is a small step away, but a blocked joint would push toward it for ever
            powered = [number for number in self._read_torques() if self._servos[number].powered]
            located = self._bus.read(self._family.state, powered, _TRIES, self._accept)
            register, values = self._goal, self._standstill(located)
        else:
            return
        unconfirmed = self._put(register, values, clear_watchdog=False)
        if self._family.watchdog:
            if unconfirmed:  # a tripped watchdog refuses the goal, but has stopped the servo
                replies = self._bus.read(self._family.watchdog, unconfirmed, len(unconfirmed))
                unconfirmed = [n for n in unconfirmed if n not in replies or replies[n].data[0] != _TRIPPED]
                values = {number: value for number, value in values.items() if number not in replies}
            # Left on, it would trip in the silence, and lock the goals against the user's other programs.
            self._bus.write(self._family.watchdog, {number: 0 for number in values if number not in unconfirmed})
        answered = self._bus.read(self._family.torque, stale, len(stale) + 1)  # these reached their goals long ago
        if unconfirmed := unconfirmed + [number for number in stale if number not in answered]:
            names = ", ".join(str(self._servos[number]) for number in unconfirmed)
            others = " The others have stopped." if len(unconfirmed) < len(self._servos) else ""
            raise DeviceFault(f"{names} did not confirm the stop.{others} Cut the power if anything still moves.")

    def search(self) -> str:
        given = self.port.baud
        if found := self._bus.scan(range(MAX_ID + 1)):
            if set(found) >= set(self._servos):
                return ""
            return (
                f"The bus has ids {', '.join(map(str, found))}. Correct the ids under [world.joints], or check the "
                "cable to the first missing servo. Two servos with one id garble each other."
            )
        try:
            for baud in self._family.bauds:
                self.port.set_baud(baud)
                if baud != given and self._bus.scan({1, *self._servos}):
                    return f"Servos answer at {baud} baud: set baud = {baud}."
        finally:
            self.port.set_baud(given)
        return f"No {self._family.name} servo answers at any baud rate. Check the servos' own power supply and cable."

    def guarantees(self) -> dict[str, str]:
        step = max(servo.joint.step for servo in self._servos.values())
        alone = f"NO WATCHDOG: the servos finish a step of at most {step:g} rad, then hold with torque on"
        if self.watchdog_s:
            alone = f"the bus watchdog stops the servos after {self.watchdog_s * 1000:.0f} ms, with torque on"
        stop = "hold their position, with torque on" if self._stop == "hold" else "lose torque, so an arm will fall"
        return {
            AGENT_GONE: "the servos stand still when the command expires",
            HALTED: f"the servos {stop}; any that does not confirm it is named",
            KILLED: f"the janitor process connects anew, and the servos {stop}",
            ALONE: alone,
        }

    def _fit(self, joint: Joint, model: ServoModel) -> None:
        if model.mode != self._mode:
            raise ValueError(f"is in mode {model.mode}, not {self._mode}. Change that with {self._family.tool}")
        if joint.range and not model.lowest <= _count(joint.range[0]) <= _count(joint.range[1]) <= model.highest:
            low, high = ((count - CENTRE) * RADIANS_PER_COUNT * 100 for count in (model.lowest, model.highest))
            raise ValueError(f"accepts only {ceil(low) / 100} to {floor(high) / 100} rad. Narrow its range to that")
        if not model.speed_unit <= joint.speed <= model.top_speed:
            raise ValueError(
                f"takes speeds of {model.speed_unit:.2g} to {model.top_speed:.3g} rad/s, not {joint.speed:g}. "
                "Give `speed` within that, in rad/s, not degrees a second or rpm"
            )

    def _fresh(self, servo: _Servo) -> bool:
        return servo.vouched and self.port.now() - servo.read_at < nanos(2 * self._period_s + 0.1)

    def _speed_cap(self, servo: _Servo) -> int:
        return int(servo.joint.speed / servo.model.speed_unit)

    def _standstill(self, numbers: Iterable[int]) -> dict[int, int]:
        if self._mode == "velocity":
            return dict.fromkeys(numbers, 0)
        servos = [self._servos[number] for number in numbers]
        return {s.joint.servo: min(max(_count(s.reading.position), s.model.lowest), s.model.highest) for s in servos}

    def _accept(self, reply: Reply) -> bool:
        servo, now = self._servos[reply.servo], self.port.now()
        reading = self._family.reading(servo.model, reply.data)
        if self._family.weak_checksum:
            if not possible(reading):
                self._bus.errors[reply.servo, "corrupt"] += 1
                return False
            if not servo.jumps.believe(now, reading, reply.status):
                if servo.jumps.believed:
                    self._bus.errors[reply.servo, "doubted"] += 1
                return False
        servo.reading, servo.read_at = reading, now
        if reply.status and (alarm := self._family.alarm(reply.status)):
            self._alarm = f"The servo {servo} reports {alarm}."
        return True

    def _check_health(self) -> None:
        """Ask one servo in turn, and any not heard lately, whether it is still as `engage` left it."""
        family, stale = self._family, self.port.now() - nanos(2 * self._period_s)
        self._turn = (self._turn + 1) % len(self._servos)
        for servo in self._servos.values():
            servo.vouched &= servo.read_at >= stale
        overdue = [number for number, servo in self._servos.items() if not servo.vouched]
        overdue.sort(key=lambda number: -self._servos[number].read_at)  # in a chain, the silent must go last
        replies = self._bus.read(self._health, overdue or [list(self._servos)[self._turn]], 1)
        for number, reply in replies.items():
            self._servos[number].vouched = not self._changed(reply)
        doubtful = [number for number in replies if not self._servos[number].vouched]
        changed = [reply for reply in self._bus.read(self._health, doubtful, _TRIES).values() if self._changed(reply)]
        tripped = [r for r in changed if family.watchdog and family.watchdog.within(self._health, r.data) == _TRIPPED]
        if lost := [self._servos[reply.servo] for reply in changed if reply not in tripped]:
            raise DeviceFault(
                f"{', '.join(map(str, lost))} rebooted or lost torque. Check for an overload, or a weak power supply."
            )
        if tripped:
            raise Lapsed

    def _changed(self, reply: Reply) -> bool:
        family = self._family
        expected = self._watchdog_units if family.watchdog else self._speed_cap(self._servos[reply.servo])
        witness = (family.watchdog or family.speed_cap).within(self._health, reply.data)
        return family.torque.within(self._health, reply.data) != 1 or witness != expected

    def _put(self, register: Register, values: Mapping[int, int], clear_watchdog: bool) -> list[int]:
        """Write, and read back. Returns the servos that never confirmed."""
        pending = dict(values)
        for attempt in range(_TRIES):
            if not pending:
                break
            if clear_watchdog and self._family.watchdog:
                self._bus.write(self._family.watchdog, dict.fromkeys(pending, 0))
            self._bus.write(register, pending)
            order = list(pending)[:: -1 if attempt % 2 else 1]
            for number, reply in self._bus.read(register, order, 2).items():
                if int.from_bytes(reply.data, "little") == pending[number]:
                    del pending[number]
        return list(pending)

    def _set(self, register: Register, values: Mapping[int, int], clear_watchdog: bool = False) -> None:
        failed = self._put(register, values, clear_watchdog)
        self._insist([number for number in values if number not in failed], f"did not take register {register.address}")

    def _insist(self, present: Iterable[int], problem: str) -> None:
        if missing := [str(servo) for number, servo in self._servos.items() if number not in present]:
            raise DeviceFault(f"{', '.join(missing)} {problem}.")


def _channels(joint: Joint, model: ServoModel) -> list[Channel]:
    """In the order of a Reading."""
    effort, unit, most = ("current", "A", joint.current) if model.amperes else ("load", "", joint.load)
    if most is None:
        how = "in amperes" if model.amperes else "from 0 to 1, as this model reports no current"
        raise BadInput(
            f"Hardware moves only with limits set. For {joint.name}, set `{effort}` in [world.limits], {how}."
        )
    if joint.stall_current and not model.amperes:
        raise BadInput(f"{joint.name} reports no current, so `stall_current` cannot protect it. Remove that limit.")
    for key, limit, top, limit_unit in [
        ("current", joint.current if model.amperes else None, model.top_current, "A"),
        ("stall_current", joint.stall_current, model.top_current, "A"),
        ("temperature", joint.temperature, _HOTTEST_C, "degC"),
    ]:
        if limit:
            refuse_unreachable(f"{joint.name}'s {key}", (-limit, limit), (0, top), limit_unit)
    low, high = joint.range or (-inf, inf)
    fastest = 1.5 * joint.speed + 0.3  # commands keep to the limit; a servo overshoots it, and measures speed coarsely
    return [
        Channel(f"{joint.name}.position", "rad", low - RANGE_MARGIN, high + RANGE_MARGIN),
        Channel(f"{joint.name}.speed", "rad/s", -fastest, fastest),
        Channel(f"{joint.name}.{effort}", unit, -most, most),
        Channel(f"{joint.name}.temperature", "degC", high=joint.temperature),
        Channel(f"{joint.name}.voltage", "V"),
    ]
