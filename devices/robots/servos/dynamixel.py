"""Dynamixel X series servos, on protocol 2.0.

Addresses, units and limits are from the control tables in ROBOTIS's e-Manual (ROBOTIS-GIT/emanual, docs/en/dxl/x).
"""

from collections.abc import Sequence
from math import tau
from struct import Struct

from dynamixel_sdk import COMM_SUCCESS, INST_PING, Protocol2PacketHandler

from midstride.devices.robots.servos.bus import Register, Reply, SdkPort
from midstride.devices.robots.servos.family import RADIANS_PER_COUNT, ServoFamily, ServoModel, ServoReading, to_radians

# From 0: model, firmware, drive mode, mode, top speed, highest and lowest goal, and the position's P gain.
_IDENTITY = Struct("<H4xB3xBB32xIII28xH")
_STATE = Struct("<hii8xHB")  # from 126: current or load, speed, position, voltage, temperature
_SPEED_UNIT = 0.229 * tau / 60  # rad/s. The top speed is each servo's own Velocity Limit
_LOAD_UNIT = 0.001
_MODES = {0: "current", 1: "velocity", 3: "position", 4: "extended position", 5: "current-based position", 16: "PWM"}
_GAIN_PER_P = 1 / (128 * 885 * RADIANS_PER_COUNT)  # P / 128 for each count of error, where full torque is 885
_FACTORY_P = 800
_XM430_FREE_SPEED = 4.8  # rad/s. A Velocity Limit below that was probably lowered by its owner
_TIME_BASED_PROFILE = 0x04  # in Drive Mode
_HARDWARE_ERROR = 0x80  # in a reply's status byte
_HEADER = b"\xff\xff\xfd"

# By model number: amperes per unit of current, and the highest Current Limit in the series, rounded up, in amperes.
# The pages of the XC330-M288, XH430-V210, XM430-W350 and XM540-W270 give limits of 2,352, 689, 1,193 and 2,047 units.
_CURRENTS: dict[int, tuple[float | None, float]] = {
    **dict.fromkeys((1060, 1070, 1080, 1090, 1160), (None, 0.0)),  # XL430 and XC430 report load
    **dict.fromkeys((1190, 1200, 1210, 1220, 1230, 1240), (0.001, 2.4)),  # XL330, XC330
    **dict.fromkeys((1040, 1050), (0.00134, 1.0)),  # XH430-V
    **dict.fromkeys((1000, 1001, 1010, 1011, 1020, 1030, 1270, 1280), (0.00269, 3.3)),  # the other 430s
    **dict.fromkeys((1100, 1101, 1110, 1111, 1120, 1130, 1140, 1150, 1170, 1180, 1310), (0.00269, 5.6)),  # 540s
}


class _PacketHandler(Protocol2PacketHandler):  # type: ignore[misc]
    def removeStuffing(self, packet: list[int]) -> list[int]:
        """Left to `receive`. The SDK's works in place, and can then mistake a byte of data for stuffing."""
        return packet


class _DynamixelPackets:
    overhead = 11
    chained = True

    def __init__(self, line: SdkPort) -> None:
        self._line = line
        self._handler = _PacketHandler()

    def ping(self, servo: int) -> None:
        self._handler.txPacket(self._line, [0, 0, 0, 0, servo, 3, 0, INST_PING, 0, 0])

    def sync_read(self, block: Register, servos: Sequence[int]) -> None:
        self._handler.syncReadTx(self._line, *block, servos, len(servos), False)

    def sync_write(self, register: Register, parameters: list[int]) -> None:
        self._handler.syncWriteTxOnly(self._line, *register, parameters, len(parameters))

    def receive(self) -> Reply | int:
        packet, result = self._handler.rxPacket(self._line, False)
        if result != COMM_SUCCESS:
            return len(packet)
        length = packet[5] | packet[6] << 8  # of the instruction, the status byte, the data and the CRC
        body = bytes(packet[7 : 5 + length]).replace(_HEADER + b"\xfd", _HEADER)
        return Reply(servo=packet[4], status=packet[8], data=body[2:])


def _model(identity: bytes) -> ServoModel:
    number, firmware, drive_mode, mode, top_speed, highest, lowest, p_gain = _IDENTITY.unpack(identity)
    if number not in _CURRENTS:
        raise ValueError(f"is model {number}. Only the X series is supported")
    if firmware < 38:
        raise ValueError(f"has firmware {firmware}, and the bus watchdog needs 38. Update it with DYNAMIXEL Wizard")
    if drive_mode & _TIME_BASED_PROFILE:
        raise ValueError("has a time-based profile, which cannot cap its speed. Clear bit 2 of its Drive Mode")
    amperes, top_current = _CURRENTS[number]
    return ServoModel(
        number,
        _MODES.get(mode, str(mode)),
        lowest,
        highest,
        _SPEED_UNIT,
        top_speed * _SPEED_UNIT,
        amperes,
        top_current,
        gain=_GAIN_PER_P * (p_gain or _FACTORY_P),
    )


def _reading(model: ServoModel, state: bytes) -> ServoReading:
    effort, speed, position, decivolts, temperature = _STATE.unpack(state)
    effort_unit = model.amperes or _LOAD_UNIT
    return ServoReading(to_radians(position), speed * _SPEED_UNIT, effort * effort_unit, temperature, decivolts / 10)


def _alarm(status: int) -> str:
    if status & _HARDWARE_ERROR:
        return "a hardware error (overload, heat or voltage), which a power cycle clears"
    return ""


FAMILY = ServoFamily(
    name="Dynamixel",
    tool="DYNAMIXEL Wizard",
    bauds=(57600, 1000000, 115200, 2000000, 3000000, 4000000, 4500000, 9600),
    packets=_DynamixelPackets,
    identity=Register(0, _IDENTITY.size),
    model=_model,
    state=Register(126, _STATE.size),
    reading=_reading,
    lag_s=lambda model, volts: 1 / (model.gain * max(model.top_speed, _XM430_FREE_SPEED)),
    alarm=_alarm,
    overload=0,
    weak_checksum=False,
    torque=Register(64, 1),
    speed_cap=Register(112, 4),
    goals={"position": Register(116, 4), "velocity": Register(104, 4)},
    watchdog=Register(98, 1),
)
