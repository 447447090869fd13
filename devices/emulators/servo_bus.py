"""Emulated servos of one family on a half-duplex bus."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from midstride.devices.emulators import packets
from midstride.devices.emulators.motor import STEP_NS, Motor, PositionController
from midstride.devices.emulators.packets import Instruction, InstructionParser, WireFormat
from midstride.devices.emulators.robot import LogEvent
from midstride.runtime.durations import MICROSECOND, MILLISECOND, SECOND, Nanos

_BOOT_NS: Nanos = 100 * MILLISECOND
_PACKET_GAP_NS: Nanos = 1500 * MICROSECOND
_TURNAROUND_NS: Nanos = 200 * MICROSECOND
_TURNAROUND_AFTER_TWO_NS: Nanos = 2500 * MICROSECOND


class ServoSetup(NamedTuple):
    """None means what is usual for the model."""

    mode: str = "position"
    volts: float | None = None
    gain: int | None = None
    """The register of the position controller's P."""


class EmulatedServo(Protocol):
    """One servo: a control table in `memory`, and the motor that obeys it."""

    wire: WireFormat
    chained: bool
    """In a sync read, each servo waits for the one before it."""
    return_delay_ns: Nanos
    controller: PositionController
    memory: bytearray
    status: int
    """The error byte of its replies."""

    def __init__(self, servo_id: int, log: LogEvent, setup: ServoSetup) -> None: ...

    def power_on(self) -> None:
        """Clear what a reboot clears."""
        ...

    def feed_watchdog(self, now: Nanos) -> None:
        """A packet passed on the bus, for any servo."""
        ...

    def step(self, now: Nanos, step_s: float) -> None:
        """Drive the motor for one step."""
        ...

    def ping(self) -> bytes: ...

    def read(self, address: int, size: int) -> bytes: ...

    def write(self, now: Nanos, address: int, data: bytes) -> int:
        """Returns the error byte of its reply."""
        ...


class Mechanism(Protocol):
    """What the servos' shafts are joined to."""

    step_ns: Nanos

    def step(self, now: Nanos) -> None:
        """Give each motor the position and speed that it has at `now`, after one more step at its present current."""
        ...


class SeparateShafts:
    """Each motor turns by itself, against a constant load."""

    step_ns = STEP_NS

    def __init__(self, motors: Iterable[Motor]) -> None:
        self._motors = list(motors)

    def step(self, now: Nanos) -> None:
        for motor in self._motors:
            motor.turn(STEP_NS / SECOND)


class _ServoAnswer(NamedTuple):
    servo_id: int
    error: int
    data: bytes


class EmulatedServoBus:
    """As on a real bus, a read that follows a write too closely gets no answer."""

    def __init__(
        self,
        now: Nanos,
        log: LogEvent,
        model: type[EmulatedServo],
        servos: Mapping[int, EmulatedServo],
        mechanism: Mechanism,
    ) -> None:
        self.servos = servos
        self.mechanism = mechanism
        self.motors = {servo_id: servo.controller.motor for servo_id, servo in self.servos.items()}
        self.silent: set[int] = set()
        self._now = now
        self._log = log
        self._model = model
        self._parser = InstructionParser(model.wire)
        self._awake_at_ns = dict.fromkeys(self.servos, now)
        self._deaf_until_ns = now
        self._last_byte_ns = now

    def opened(self, now: Nanos) -> None:
        """Servos have their own power, and do not notice."""

    def reboot(self, now: Nanos, motor_id: int | None) -> None:
        for servo_id in self.servos if motor_id is None else [motor_id]:
            self.servos[servo_id].power_on()
            self._awake_at_ns[servo_id] = now + _BOOT_NS
            self._log(now, "reboot", servo_id, None)

    def advance(self, now: Nanos) -> bytes:
        step_ns = self.mechanism.step_ns
        step_s = step_ns / SECOND
        while self._now + step_ns <= now:
            self._now += step_ns
            for servo in self.servos.values():
                servo.step(self._now, step_s)
            self.mechanism.step(self._now)
        return b""

    def receive(self, began: Nanos, now: Nanos, data: bytes) -> list[tuple[Nanos, bytes]]:
        if began - self._last_byte_ns > _PACKET_GAP_NS:
            self._parser.pending = b""  # a pause ends a broken packet
        self._last_byte_ns = now
        replies = []
        for instruction in self._parser.feed(data):
            too_soon = began < self._deaf_until_ns
            if instruction.code in (packets.WRITE, packets.SYNC_WRITE):
                self._deaf_until_ns = now + (_TURNAROUND_AFTER_TWO_NS if too_soon else _TURNAROUND_NS)
            elif too_soon:
                self._log(now, "collision", instruction.servo, None)
                continue
            for answer in self._execute(now, instruction):
                replies.append((self._model.return_delay_ns, self._model.wire.status(*answer)))
        return replies

    def _execute(self, now: Nanos, instruction: Instruction) -> list[_ServoAnswer]:
        awake = {
            servo_id: servo
            for servo_id, servo in self.servos.items()
            if servo_id not in self.silent and now >= self._awake_at_ns[servo_id]
        }
        for servo in awake.values():
            servo.feed_watchdog(now)
        target, code, parameters = instruction
        width = self._model.wire.width
        address = int.from_bytes(parameters[:width], "little")
        size = int.from_bytes(parameters[width : 2 * width], "little")
        listed = parameters[2 * width :]
        answers = []
        if code == packets.SYNC_WRITE:  # an id, then its data, for each servo
            for at in range(0, len(listed) - size, size + 1):
                if listed[at] in awake:
                    awake[listed[at]].write(now, address, listed[at + 1 : at + 1 + size])
        elif code == packets.SYNC_READ:
            for servo_id in listed:
                if servo_id in awake:
                    answers.append(_ServoAnswer(servo_id, awake[servo_id].status, awake[servo_id].read(address, size)))
                elif self._model.chained:
                    break
        elif code == packets.WRITE and target == packets.BROADCAST:
            for servo in awake.values():
                servo.write(now, address, parameters[width:])
        elif code == packets.WRITE and target in awake:
            answers.append(_ServoAnswer(target, awake[target].write(now, address, parameters[width:]), b""))
        elif code == packets.READ and target in awake:
            answers.append(_ServoAnswer(target, awake[target].status, awake[target].read(address, size)))
        elif code == packets.PING and target in awake:
            answers.append(_ServoAnswer(target, awake[target].status, awake[target].ping()))
        return answers
