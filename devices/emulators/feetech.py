"""An emulated Feetech STS3215, as LeRobot leaves it: its packets and its control table.

The motor and the controller's gain are those that Rhoban measured on the 7.4 V version (github.com/Rhoban/bam).
"""

import struct

from midstride.devices.emulators.motor import ENCODER_CENTRE, ENCODER_COUNT_RAD, Motor, MotorModel, PositionController
from midstride.devices.emulators.packets import Instruction, WireFormat
from midstride.devices.emulators.robot import LogEvent
from midstride.devices.emulators.servo_bus import ServoSetup
from midstride.runtime.durations import MICROSECOND, Nanos

MOTOR = MotorModel(
    nm_per_a=1.21,
    volts_per_rad_s=1.21,
    ohms=2.68,
    friction_nm=0.052,
    damping_nm_s=0.059,
    inertia_kg_m2=0.028,
    degrees_per_w=25.0,
)
_DUTY_PER_RAD_AND_P = 0.166
_HIGHEST_DUTY = 0.97
_TOP_SPEED = 3400 * ENCODER_COUNT_RAD
_KIT_VOLTS = 5.0
_LEROBOT_P = 16
_GRIPPER_ID = 6

_POSITION_LIMITS = 9
_MAX_TORQUE_LIMIT = 16
_PHASE = 18
_P_COEFFICIENT = 21
_HOMING_OFFSET = 31
_PROTECTIVE_TORQUE = 34
_TORQUE_ENABLE = 40
_GOAL_POSITION = 42
_TORQUE_LIMIT = 48
_PRESENT_POSITION = 56  # from here on, the table is read-only
_CONTROL = struct.Struct("<9xHH5xB2xB12xBBB3xBxH2xHH")
_UNWRAPPED = 0x10  # in Phase
_OVERLOAD = 0x20  # in the status
_CURRENT_UNIT_A = 0.0065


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


def _signed(word: int, sign_bit: int = 15) -> int:
    sign = 1 << sign_bit
    return -(word & (sign - 1)) if word & sign else word


def calibration_registers(homing_offset: int, range_min: int, range_max: int) -> dict[int, bytes]:
    """What LeRobot's calibration writes into a servo, by address."""
    return {
        _POSITION_LIMITS: struct.pack("<HH", range_min, range_max),
        _HOMING_OFFSET: struct.pack("<H", _sign_magnitude(homing_offset, sign_bit=11)),
    }


class Sts3215:
    """Where the maker's documents are silent, it does what is worst for the host."""

    wire: WireFormat = FeetechWire()
    chained = False
    return_delay_ns: Nanos = 20 * MICROSECOND

    def __init__(self, servo_id: int, log: LogEvent, setup: ServoSetup) -> None:
        self._id = servo_id
        self._log = log
        self.controller = PositionController(Motor(MOTOR, setup.volts or _KIT_VOLTS), _TOP_SPEED)
        self.memory = bytearray(87)
        torque_limit, overload_percent = (500, 25) if servo_id == _GRIPPER_ID else (1000, 80)
        # Firmware 3.10, model, id, lowest and highest goal, torque limit, phase.
        struct.pack_into("<BBxHB3xHH3xHB", self.memory, 0, 3, 10, 777, servo_id, 0, 4095, torque_limit, 12)
        self.memory[_P_COEFFICIENT] = setup.gain or _LEROBOT_P
        # After 2 s above the overload torque, it falls back to 20%.
        struct.pack_into("<BBB", self.memory, _PROTECTIVE_TORQUE, 20, 200, overload_percent)
        self.power_on()

    def power_on(self) -> None:
        memory = self.memory
        memory[_TORQUE_ENABLE:_PRESENT_POSITION] = bytes(16)  # with a goal of 0, half a turn from the centre
        memory[_TORQUE_LIMIT : _TORQUE_LIMIT + 2] = memory[_MAX_TORQUE_LIMIT : _MAX_TORQUE_LIMIT + 2]
        self.status = 0
        self._strained_s = 0.0
        homing_offset = _signed(struct.unpack_from("<H", memory, _HOMING_OFFSET)[0], sign_bit=11)
        self._unwrapped_shift = -4096 * ((self.controller.encoder + homing_offset) // 4096)
        """The magnet's angle wraps before the offset is subtracted, so an unwrapped reading may be a turn off."""

    def feed_watchdog(self, now: Nanos) -> None:
        """It has none."""

    def ping(self) -> bytes:
        return b""

    def step(self, now: Nanos, step_s: float) -> None:
        control = _CONTROL.unpack_from(self.memory)
        lowest, highest, phase, p, protective, patience, overload, torque, goal, speed_cap, torque_limit = control
        controller = self.controller
        if torque != 1:
            self.status = 0
            self._strained_s = 0.0
            controller.release(step_s)
            return
        goal = min(max(_signed(goal), lowest), highest) if highest else _signed(goal)
        if phase & _UNWRAPPED:
            goal -= self._unwrapped_shift
        controller.approach((goal - ENCODER_CENTRE) * ENCODER_COUNT_RAD, speed_cap * ENCODER_COUNT_RAD, step_s)
        limit = min(torque_limit / 1000, _HIGHEST_DUTY)
        allowed = min(limit, protective / 100) if self.status else limit
        wanted = controller.follow(_DUTY_PER_RAD_AND_P * p, allowed, step_s)
        self._strained_s = self._strained_s + step_s if min(wanted, limit) > overload / 100 else 0.0
        self.status = _OVERLOAD if self._strained_s > patience / 100 else 0

    def read(self, address: int, size: int) -> bytes:
        controller, motor = self.controller, self.controller.motor
        unwrapped = self.memory[_PHASE] & _UNWRAPPED
        position = controller.encoder + self._unwrapped_shift if unwrapped else controller.encoder % 4096
        speed = _sign_magnitude(50 * round(motor.speed / ENCODER_COUNT_RAD / 50))
        load = _sign_magnitude(1000 * controller.duty, sign_bit=10)
        current = round(abs(motor.current) / _CURRENT_UNIT_A)
        decivolts, temperature = round(10 * motor.volts), min(int(motor.temperature), 255)
        state = (_sign_magnitude(position), speed, load, decivolts, temperature, self.status, current)
        struct.pack_into("<HHHBBxB3xH", self.memory, _PRESENT_POSITION, *state)
        return bytes(self.memory[address : address + size])

    def write(self, now: Nanos, address: int, data: bytes) -> int:
        end = address + len(data)
        if end > _PRESENT_POSITION:
            return self.status
        torque_before = self.memory[_TORQUE_ENABLE]
        self.memory[address:end] = data
        if address <= _GOAL_POSITION < end:
            self.memory[_TORQUE_ENABLE] = 1  # a goal switches the torque on
            (goal,) = struct.unpack_from("<H", self.memory, _GOAL_POSITION)
            goal_rad = (_signed(goal) - ENCODER_CENTRE) * ENCODER_COUNT_RAD
            self._log(now, "command", self._id, (goal_rad, self.controller.motor.position))
        if self.memory[_TORQUE_ENABLE] != torque_before:
            self._log(now, "torque", self._id, bool(self.memory[_TORQUE_ENABLE]))
        return self.status
