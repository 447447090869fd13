"""An emulated robot at the end of a serial line: bytes take time and may be damaged, and faults can be injected."""

from collections import deque
from pkgutil import resolve_name
from random import Random
from typing import TYPE_CHECKING, NamedTuple

from midstride.devices.emulators.arduino import EmulatedArduino
from midstride.devices.emulators.config import EmulatorConfig as EmulatorConfig
from midstride.devices.emulators.config import EmulatorFault as EmulatorFault
from midstride.devices.emulators.config import Preset
from midstride.devices.emulators.feetech import calibration_registers
from midstride.devices.emulators.motor import ROOM_TEMPERATURE_C
from midstride.devices.emulators.robot import EmulatedRobot, LogEvent
from midstride.devices.emulators.servo_bus import EmulatedServo, EmulatedServoBus, SeparateShafts, ServoSetup
from midstride.devices.robots.port import wire_time
from midstride.devices.robots.servos.families import FAMILIES
from midstride.runtime.durations import NEVER, Nanos, nanos
from midstride.runtime.errors import BadInput

if TYPE_CHECKING:
    from midstride.devices.emulators.twin.physics import TwinPhysics

_PUSH = 1.5  # times the stall torque
_OVERHEATED_C = 85.0
_ARM_LOADS_NM = {2: 0.539, 3: 0.453, 4: 0.117}
"""By id: what gravity asks of an SO-101 that is held out level, by its maker's model."""


class _FaultEdge(NamedTuple):
    time_ns: Nanos
    begins: bool
    fault: EmulatorFault


def _presets(config: EmulatorConfig) -> list[Preset]:
    calibrated = [
        Preset(address, tuple(data), servo_id)
        for servo_id, calibration in (config.twin.calibration if config.twin else {}).items()
        for address, data in calibration_registers(*calibration).items()
    ]
    return [*calibrated, *config.presets]


def _write(servo: EmulatedServo, presets: list[Preset]) -> None:
    for address, data, _ in presets:
        if address + len(data) > len(servo.memory):
            raise BadInput(f"[world.emulator] sets register {address}, but the last is {len(servo.memory) - 1}.")
        servo.memory[address : address + len(data)] = data


class Emulator:
    """It has no clock of its own: every call says what time it is."""

    def __init__(self, config: EmulatorConfig, now: Nanos, log: LogEvent) -> None:
        self._config = config
        self._log = log
        self._rng = Random(config.seed)
        self._faults_once_armed = config.faults
        self.twin: TwinPhysics | None = None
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
        if config.kind not in FAMILIES:
            return EmulatedArduino(now, self._on_event, self._rng, nanos(config.boot_s))
        model: type[EmulatedServo] = resolve_name(FAMILIES[config.kind].emulator)
        setup = ServoSetup(config.mode, config.volts, config.gain)
        servos = {servo_id: model(servo_id, self._on_event, setup) for servo_id in config.ids}
        controllers = {servo_id: servo.controller for servo_id, servo in servos.items()}
        if config.twin:
            from midstride.devices.emulators.twin.physics import TwinPhysics

            self.twin = TwinPhysics(config.twin, controllers, now)
        elif config.mode == "position":
            loads = _ARM_LOADS_NM if config.loads is None else dict(zip(config.ids, config.loads, strict=False))
            for servo_id, controller in controllers.items():
                controller.motor.load = loads.get(servo_id, 0.0)
        for servo_id, servo in servos.items():
            presets = [preset for preset in _presets(config) if preset.id in (None, servo_id)]
            _write(servo, presets)
            servo.power_on()  # which reads some of them, and clears others
            _write(servo, presets)
        mechanism = self.twin or SeparateShafts(controller.motor for controller in controllers.values())
        return EmulatedServoBus(now, self._on_event, model, servos, mechanism)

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
                    motor.push = _PUSH * motor.stall_torque if begins else 0.0
                case "overheat":
                    motor.temperature = _OVERHEATED_C if begins else ROOM_TEMPERATURE_C
