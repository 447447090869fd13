"""An emulated Feetech STS3215: its packets and its control table."""

import struct

from midstride.devices.emulators.motor import ENCODER_CENTRE, ENCODER_COUNT_RAD, PositionController
from midstride.devices.emulators.packets import Instruction, WireFormat
from midstride.devices.emulators.robot import LogEvent
from midstride.runtime.durations import MICROSECOND, Nanos

_TORQUE_ENABLE = 40
_GOAL_POSITION = 42
_PRESENT_POSITION = 56  # from here on, the table is read-only
_CURRENT_UNIT_A = 0.0065
_SUPPLY_DECIVOLTS = 74


class FeetechWire:
    header = b"\xff\xff"
    width = 1

    def decode(self, packet: bytes) -> Instruction | None:
        if len(packet) < 6 or sum(packet[2:]) & 0xFF != 0xFF:
            return None
        return Instruction(packet[2], packet[4], packet[5:-1])

    def status(self, servo: int, error: int, data: bytes) -> bytes:
        body = bytes((servo, len(data) + 2, error)) + data
        return self.header + body + bytes((~sum(body) & 0xFF,))


def _sign_magnitude(value: float, sign_bit: int = 15) -> int:
    sign = 1 << sign_bit
    magnitude = min(round(abs(value)), sign - 1)
    return magnitude | sign if value < 0 else magnitude


class Sts3215:
    wire: WireFormat = FeetechWire()
    chained = False
    return_delay_ns: Nanos = 20 * MICROSECOND

    def __init__(self, servo_id: int, log: LogEvent, mode: str) -> None:
        self._id = servo_id
        self._log = log
        self.controller = PositionController()
        self.memory = bytearray(87)
        # Firmware 3.10, model, id, lowest and highest goal, phase.
        struct.pack_into("<BBxHB3xHH5xB", self.memory, 0, 3, 10, 777, servo_id, 0, 4095, 12)
        self.power_on()

    def power_on(self) -> None:
        self.memory[_TORQUE_ENABLE:_PRESENT_POSITION] = bytes(16)  # with a goal of 0, half a turn from the centre

    def feed_watchdog(self, now: Nanos) -> None:
        """It has none."""

    def ping(self) -> bytes:
        return b""

    def step(self, now: Nanos) -> None:
        torque, goal, speed_cap = struct.unpack_from("<BxH2xH", self.memory, _TORQUE_ENABLE)
        self.controller.step(torque == 1, (goal - ENCODER_CENTRE) * ENCODER_COUNT_RAD, speed_cap * ENCODER_COUNT_RAD)

    def read(self, address: int, size: int) -> bytes:
        motor = self.controller.motor
        position = self.controller.encoder % 4096
        speed = _sign_magnitude(50 * round(motor.speed / ENCODER_COUNT_RAD / 50))
        load = _sign_magnitude(1000 * motor.current / motor.stall_current, sign_bit=10)
        current = round(abs(motor.current) / _CURRENT_UNIT_A)
        state = (position, speed, load, _SUPPLY_DECIVOLTS, int(motor.temperature), current)
        struct.pack_into("<HHHBB5xH", self.memory, _PRESENT_POSITION, *state)
        return bytes(self.memory[address : address + size])

    def write(self, now: Nanos, address: int, data: bytes) -> int:
        end = address + len(data)
        if end > _PRESENT_POSITION:
            return 0
        torque_before = self.memory[_TORQUE_ENABLE]
        self.memory[address:end] = data
        if address <= _GOAL_POSITION < end:
            self.memory[_TORQUE_ENABLE] = 1  # the worst case for the host: a goal switches the torque on
            (goal,) = struct.unpack_from("<H", self.memory, _GOAL_POSITION)
            goal_rad = (goal - ENCODER_CENTRE) * ENCODER_COUNT_RAD
            self._log(now, "command", self._id, (goal_rad, self.controller.motor.position))
        if self.memory[_TORQUE_ENABLE] != torque_before:
            self._log(now, "torque", self._id, bool(self.memory[_TORQUE_ENABLE]))
        return 0
