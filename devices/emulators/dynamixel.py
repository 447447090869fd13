"""An emulated Dynamixel XM430-W350: its packets and its control table, by ROBOTIS's e-Manual."""

import struct
from math import tau

from midstride.devices.emulators.motor import ENCODER_CENTRE, ENCODER_COUNT_RAD, Motor, MotorModel, PositionController
from midstride.devices.emulators.packets import Instruction, WireFormat
from midstride.devices.emulators.robot import LogEvent
from midstride.devices.emulators.servo_bus import ServoSetup
from midstride.runtime.durations import MICROSECOND, MILLISECOND, Nanos

# At 12 V it stalls at 4.1 Nm and 2.3 A, and turns freely at 46 rpm. Its friction and inertia are guesses.
_MOTOR = MotorModel(
    nm_per_a=1.78,
    volts_per_rad_s=2.39,
    ohms=5.2,
    friction_nm=0.16,
    damping_nm_s=0.0,
    inertia_kg_m2=0.017,
    degrees_per_w=9.0,
)
_VOLTS = 12.0
_TOP_SPEED = 4.8
_FACTORY_P = 800
_DUTY_PER_RAD_AND_P = 1 / 128 / 885 / ENCODER_COUNT_RAD  # PWM is P / 128 times the error in counts, and 885 is full
_WHEEL_DUTY_PER_RAD = 8.0

_VELOCITY_LIMIT = 44
_TORQUE_ENABLE = 64  # before it lies the EEPROM, which torque locks
_POSITION_P_GAIN = 84
_BUS_WATCHDOG = 98
_GOAL_VELOCITY = 104
_PROFILE_VELOCITY = 112
_GOAL_POSITION = 116
_READ_ONLY = 120
_PRESENT_PWM = 124

_DATA_RANGE_ERROR = 4
_ACCESS_ERROR = 7
_WATCHDOG_TRIPPED = 255
_SPEED_UNIT = 0.229 * tau / 60  # rad/s
_CURRENT_UNIT_A = 0.00269
_MARK = b"\xff\xff\xfd"
_STUFFED_MARK = _MARK + b"\xfd"


def _crc_of_byte(byte: int) -> int:
    crc = byte << 8
    for _ in range(8):
        crc = (crc << 1 ^ (0x8005 if crc & 0x8000 else 0)) & 0xFFFF
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _crc(data: bytes) -> bytes:
    crc = 0
    for byte in data:
        crc = ((crc << 8) & 0xFFFF) ^ _CRC_TABLE[(crc >> 8) ^ byte]
    return crc.to_bytes(2, "little")


class DynamixelWire:
    header = _MARK + b"\0"
    width = 2

    def decode(self, packet: bytes) -> Instruction | None:
        if len(packet) < 10 or _crc(packet[:-2]) != packet[-2:]:
            return None
        return Instruction(packet[4], packet[7], packet[8:-2].replace(_STUFFED_MARK, _MARK))

    def status(self, servo: int, error: int, data: bytes) -> bytes:
        body = (bytes((0x55, error)) + data).replace(_MARK, _STUFFED_MARK)
        packet = self.header + bytes((servo,)) + (len(body) + 2).to_bytes(2, "little") + body
        return packet + _crc(packet)


class Xm430:
    wire: WireFormat = DynamixelWire()
    chained = True
    return_delay_ns: Nanos = 500 * MICROSECOND  # the factory's
    status = 0

    def __init__(self, servo_id: int, log: LogEvent, setup: ServoSetup) -> None:
        self._id = servo_id
        self._log = log
        self._wheel = setup.mode == "velocity"
        self._gain = setup.gain or _FACTORY_P
        self._fed_ns: Nanos = 0
        self.controller = PositionController(Motor(_MOTOR, setup.volts or _VOLTS), _TOP_SPEED)
        self.memory = bytearray(147)
        # Model, firmware, id, return delay, drive mode, operating mode; then top speed, highest and lowest goal.
        struct.pack_into("<H4xBBxBBB", self.memory, 0, 1020, 46, servo_id, 250, 0, 1 if self._wheel else 3)
        struct.pack_into("<III", self.memory, _VELOCITY_LIMIT, 200, 4095, 0)
        self.power_on()

    def power_on(self) -> None:
        self.memory[_TORQUE_ENABLE:_READ_ONLY] = bytes(_READ_ONLY - _TORQUE_ENABLE)
        struct.pack_into("<H", self.memory, _POSITION_P_GAIN, self._gain)
        self._stand_still()

    def feed_watchdog(self, now: Nanos) -> None:
        self._fed_ns = now

    def ping(self) -> bytes:
        return bytes(self.memory[:2] + self.memory[6:7])  # model and firmware

    def step(self, now: Nanos, step_s: float) -> None:
        torque = self.memory[_TORQUE_ENABLE]
        watchdog = self.memory[_BUS_WATCHDOG]
        if torque and 0 < watchdog < 128 and now - self._fed_ns > watchdog * 20 * MILLISECOND:
            self.memory[_BUS_WATCHDOG] = _WATCHDOG_TRIPPED
            self._stand_still()
            self._log(now, "watchdog", self._id, "hold")
        controller = self.controller
        if torque != 1:
            controller.release(step_s)
        elif self._wheel:
            controller.spin(self._goal(), step_s)
            controller.follow(_WHEEL_DUTY_PER_RAD, 1.0, step_s)
        else:
            (speed_cap,) = struct.unpack_from("<I", self.memory, _PROFILE_VELOCITY)
            (p,) = struct.unpack_from("<H", self.memory, _POSITION_P_GAIN)
            controller.approach(self._goal(), speed_cap * _SPEED_UNIT, step_s)
            controller.follow(_DUTY_PER_RAD_AND_P * p, 1.0, step_s)

    def read(self, address: int, size: int) -> bytes:
        motor = self.controller.motor
        current = round(motor.current / _CURRENT_UNIT_A)
        speed = round(motor.speed / _SPEED_UNIT)
        pwm = round(885 * self.controller.duty)
        decivolts, temperature = round(10 * motor.volts), min(int(motor.temperature), 255)
        state = (pwm, current, speed, self.controller.encoder, decivolts, temperature)
        struct.pack_into("<hhii8xHB", self.memory, _PRESENT_PWM, *state)
        return bytes(self.memory[address : address + size])

    def write(self, now: Nanos, address: int, data: bytes) -> int:
        torque_before = self.memory[_TORQUE_ENABLE]
        if address + len(data) > _READ_ONLY or (address < _TORQUE_ENABLE and torque_before):
            return _ACCESS_ERROR
        is_goal = address == (_GOAL_VELOCITY if self._wheel else _GOAL_POSITION)
        in_range = self._wheel or int.from_bytes(data, "little") < 4096
        if is_goal and (self.memory[_BUS_WATCHDOG] == _WATCHDOG_TRIPPED or not in_range):
            return _DATA_RANGE_ERROR
        self.memory[address : address + len(data)] = data
        if is_goal:
            self._log(now, "command", self._id, (self._goal(), self.controller.motor.position))
        if self.memory[_TORQUE_ENABLE] != torque_before:
            self._log(now, "torque", self._id, bool(self.memory[_TORQUE_ENABLE]))
        return 0

    def _stand_still(self) -> None:
        struct.pack_into("<i", self.memory, _GOAL_VELOCITY, 0)
        struct.pack_into("<i", self.memory, _GOAL_POSITION, self.controller.encoder)

    def _goal(self) -> float:
        """In rad/s for a wheel, or else in radians."""
        speed, position = struct.unpack_from("<i8xi", self.memory, _GOAL_VELOCITY)
        return float(speed * _SPEED_UNIT if self._wheel else (position - ENCODER_CENTRE) * ENCODER_COUNT_RAD)
