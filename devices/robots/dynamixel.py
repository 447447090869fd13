"""Dynamixel X series servos, on protocol 2.0."""

from collections.abc import Sequence
from math import tau
from struct import Struct

from dynamixel_sdk import COMM_SUCCESS, INST_PING, Protocol2PacketHandler

from midstride.devices.robots.bus import Register, Reply, SdkPort
from midstride.devices.robots.family import CENTRE, RADIANS_PER_COUNT, Family, ServoModel, ServoReading

_IDENTITY = Struct("<H4xB3xBB32xIII")  # from 0: model, firmware, drive mode, mode, top speed, highest and lowest goal
_STATE = Struct("<hii8xHB")  # from 126: current or load, speed, position, voltage, temperature
_SPEED_UNIT = 0.229 * tau / 60
_CURRENTS: dict[int, tuple[float | None, float]] = {  # A per unit, and the series' highest Current Limit in A
    **dict.fromkeys((1060, 1070, 1080, 1090, 1160), (None, 0.0)),  # XL430 and XC430 report load
    **dict.fromkeys((1190, 1200, 1210, 1220, 1230, 1240), (0.001, 2.4)),  # XL330, XC330
    **dict.fromkeys((1040, 1050), (0.00134, 1.0)),  # XH430-V
    **dict.fromkeys((1000, 1001, 1010, 1011, 1020, 1030, 1270, 1280), (0.00269, 3.3)),  # the other 430s
    **dict.fromkeys((1100, 1101, 1110, 1111, 1120, 1130, 1140, 1150, 1170, 1180), (0.00269, 5.6)),  # the 540s
}


class _DynamixelPackets:
    overhead = 11
    chained = True

    def __init__(self, line: SdkPort) -> None:
        self._line, self._handler = line, Protocol2PacketHandler()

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
        return Reply(packet[4], packet[8], bytes(packet[9 : 5 + (packet[5] | packet[6] << 8)]))


def _model(identity: bytes) -> ServoModel:
    number, firmware, drive_mode, mode, top_speed, highest, lowest = _IDENTITY.unpack(identity)
    if number not in _CURRENTS:
        raise ValueError(f"is model {number}. Only the X series is supported")
    if firmware < 38:
        raise ValueError(f"has firmware {firmware}, and the bus watchdog needs 38. Update it with DYNAMIXEL Wizard")
    if drive_mode & 4:
        raise ValueError("has a time-based profile, which cannot cap its speed. Clear bit 2 of its Drive Mode")
    named = {1: "velocity", 3: "position"}.get(mode, str(mode))
    return ServoModel(number, named, lowest, highest, _SPEED_UNIT, top_speed * _SPEED_UNIT, *_CURRENTS[number])


def _reading(model: ServoModel, state: bytes) -> ServoReading:
    effort, speed, position, voltage, temperature = _STATE.unpack(state)
    return ServoReading(
        (position - CENTRE) * RADIANS_PER_COUNT,
        speed * _SPEED_UNIT,
        effort * (model.amperes or 0.001),
        temperature,
        voltage / 10,
    )


FAMILY = Family(
    name="Dynamixel",
    tool="DYNAMIXEL Wizard",
    bauds=(57600, 1000000, 115200, 2000000, 3000000, 4000000, 9600),
    packets=_DynamixelPackets,
    identity=Register(0, _IDENTITY.size),
    model=_model,
    state=Register(126, _STATE.size),
    reading=_reading,
    alarm=lambda status: "a hardware error (overload, heat or voltage), which a power cycle clears" * (status >> 7),
    weak_checksum=False,
    torque=Register(64, 1),
    speed_cap=Register(112, 4),
    goals={"position": Register(116, 4), "velocity": Register(104, 4)},
    watchdog=Register(98, 1),
)
