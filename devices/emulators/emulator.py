"""An emulated robot at the end of a serial line: bytes take time and may be damaged, and faults can be injected."""

from collections import deque
from collections.abc import Sequence
from pkgutil import resolve_name
from random import Random
from typing import NamedTuple

from midstride.devices.emulators.arduino import EmulatedArduino
from midstride.devices.emulators.motor import ROOM_TEMPERATURE_C
from midstride.devices.emulators.robot import EmulatedRobot, LogEvent
from midstride.devices.emulators.servo_bus import EmulatedServoBus
from midstride.devices.robots.port import wire_time
from midstride.devices.robots.servos.families import FAMILIES
from midstride.runtime.durations import NEVER, Nanos, nanos

_PUSH = 1.5  # times the stall torque
_OVERHEATED_C = 85.0


class EmulatorFault(NamedTuple):
    kind: str
    """unplug, reboot, silence, jam, push or overheat."""
    at_s: float = 0.0
    lasts_s: float = float("inf")
    id: int | None = None
    """A servo. None means all of them."""


class EmulatorConfig(NamedTuple):
    kind: str
    """"arduino", or a servo family."""
    baud: int
    ids: Sequence[int] = (1,)
    mode: str = "position"
    boot_s: float = 0.3
    lose: float = 0.0
    """The share of replies that never arrive."""
    corrupt: float = 0.0
    """The share with one to three bytes changed."""
    slip: float = 0.0
    """The share with a byte inserted or deleted."""
    seed: int = 0
    faults: Sequence[EmulatorFault] = ()
    """Timed from when the robot is first armed."""


class _FaultEdge(NamedTuple):
    time_ns: Nanos
    begins: bool
    fault: EmulatorFault


class Emulator:
    """It has no clock of its own: every call says what time it is."""

    def __init__(self, config: EmulatorConfig, now: Nanos, log: LogEvent) -> None:
        self._config = config
        self._log = log
        self._rng = Random(config.seed)
        self._faults_once_armed = config.faults
        self.robot = self._make_robot(now)
        self.plugged = True
        self._outgoing: deque[tuple[Nanos, bytes]] = deque()
        """Replies, each with the time at which its last byte arrives."""
        self._receiving_until_ns = now
        self._sending_until_ns = now
        self._schedule: list[_FaultEdge] = []

    def inject(self, now: Nanos, fault: EmulatorFault) -> None:
        begins_ns = now + nanos(fault.at_s)
        self._schedule.append(_FaultEdge(begins_ns, True, fault))
        self._schedule.append(_FaultEdge(begins_ns + nanos(fault.lasts_s), False, fault))
        self._schedule.sort(key=lambda edge: edge.time_ns)

    def opened(self, now: Nanos) -> None:
        """The host opened the port."""
        self._advance(now)
        self._outgoing.clear()
        self.robot.opened(now)

    def receive(self, now: Nanos, data: bytes, baud: int) -> None:
        """The host wrote these bytes, with its port set to `baud`."""
        began_ns = max(now, self._receiving_until_ns)
        ended_ns = began_ns + wire_time(len(data), baud)
        self._receiving_until_ns = ended_ns
        self._advance(ended_ns)
        if baud != self._config.baud:
            data = self._rng.randbytes(len(data))
        for pause_ns, reply in self.robot.receive(began_ns, ended_ns, data):
            self._send(max(ended_ns, self._sending_until_ns) + pause_ns, self._damage(reply))

    def transmit(self, now: Nanos) -> bytes:
        """Run until `now`. Returns the bytes that have reached the host."""
        self._advance(now)
        data = b""
        while self.due <= now:
            data += self._outgoing.popleft()[1]
        return data if self.plugged else b""

    @property
    def due(self) -> Nanos:
        """When the next reply will have arrived."""
        return self._outgoing[0][0] if self._outgoing else NEVER

    def _make_robot(self, now: Nanos) -> EmulatedRobot:
        config = self._config
        if config.kind in FAMILIES:
            model = resolve_name(FAMILIES[config.kind].emulator)
            return EmulatedServoBus(now, self._on_event, model, config.ids, config.mode)
        return EmulatedArduino(now, self._on_event, self._rng, nanos(config.boot_s))

    def _on_event(self, now: Nanos, event: str, motor_id: int, value: object) -> None:
        self._log(now, event, motor_id, value)
        if event == "torque":
            for fault in self._faults_once_armed:
                self.inject(now, fault)
            self._faults_once_armed = ()

    def _send(self, begins_ns: Nanos, data: bytes) -> None:
        if data:
            self._sending_until_ns = begins_ns + wire_time(len(data), self._config.baud)
            self._outgoing.append((self._sending_until_ns, data))

    def _damage(self, reply: bytes) -> bytes:
        rng, config = self._rng, self._config
        draw = rng.random()
        if draw < config.lose:
            return b""
        damaged = bytearray(reply)
        if draw < config.lose + config.corrupt:
            for at in rng.sample(range(len(reply)), rng.randint(1, 3)):
                damaged[at] ^= rng.randrange(1, 256)
        elif draw < config.lose + config.corrupt + config.slip:
            at = rng.randrange(len(reply))
            with_insertion = rng.randbytes(1) + reply[at : at + 1]
            damaged[at : at + 1] = rng.choice([b"", with_insertion])
        return bytes(damaged)

    def _advance(self, now: Nanos) -> None:
        while self._schedule and self._schedule[0].time_ns <= now:
            edge = self._schedule.pop(0)
            self.robot.advance(edge.time_ns)
            self._apply(*edge)
        if garbage := self.robot.advance(now):
            self._outgoing.append((now, garbage))

    def _apply(self, now: Nanos, begins: bool, fault: EmulatorFault) -> None:
        robot = self.robot
        self._log(now, "fault" if begins else "fault over", fault.id or 0, fault.kind)
        if fault.kind == "unplug":
            self.plugged = not begins
        elif fault.kind == "reboot" and begins:
            robot.reboot(now, fault.id)
        for motor_id in robot.motors if fault.id is None else [fault.id]:
            motor = robot.motors[motor_id]
            match fault.kind:
                case "silence" if begins:
                    robot.silent.add(motor_id)
                case "silence":
                    robot.silent.discard(motor_id)
                case "jam":
                    motor.jammed = begins
                case "push":
                    motor.push = _PUSH if begins else 0.0
                case "overheat":
                    motor.temperature = _OVERHEATED_C if begins else ROOM_TEMPERATURE_C
