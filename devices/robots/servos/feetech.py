"""Feetech STS and SMS servos, as in the SO-100 and SO-101 arms.

It uses no SDK. The maker's and LeRobot's both install `scservo_sdk`, so installing one breaks users of the other.
A packet is FF FF, the servo's id, a length, an instruction or a status byte, the parameters, and a checksum.
"""

from collections.abc import Sequence
from struct import Struct

from midstride.devices.robots.servos.bus import Register, Reply, SdkPort
from midstride.devices.robots.servos.family import RADIANS_PER_COUNT, ServoFamily, ServoModel, ServoReading, to_radians

_HEADER = b"\xff\xff"
_BROADCAST = 0xFE
_PING, _SYNC_READ, _SYNC_WRITE = 0x01, 0x82, 0x83
_SHORTEST_REPLY = 6
_LONGEST_LENGTH = 250
_HIGHEST_STATUS = 0x7F
# From 0: model, lowest and highest goal, the torque limit at power-on, phase, P, mode, and the torque limit now.
_IDENTITY = Struct("<3xH4xHH3xHB2xB11xB14xH")
_STATE = Struct("<HH2xBB5xH")  # from 56: position, speed, voltage, temperature, current
_CURRENT_UNIT_A = 0.0065
_FINE_SPEED = 0x04  # in Phase: speeds are in counts a second, not in fifties of them
_MODES = {0: "position", 1: "velocity (wheel)", 2: "PWM", 3: "step"}
_SERIES = (6, 8, 9)  # a model number's low byte: SMCL, SMBL and STS share the registers used here
_COUNTS_TURNS = 0x10  # in Phase: readings go on past 0 and 4095
_CLEAR_PHASE = "Bit 4 of its Phase (register 18) makes it count on. Clear that, as a recent LeRobot does."

# Rhoban's measurements of the 7.4 V STS3215 (Rhoban/bam). The 12 V version is wound to turn about as fast.
_GAIN_PER_P = 0.166
_FREE_SPEED_PER_VOLT = 0.746  # rad/s
RATED_VOLTS = 7.4

# Ceilings in rad/s and A, which only catch a limit in the wrong unit. With 1:345 gears, an STS3215 turns freely at
# 5.5 rad/s (the 7.4 V version, by DFRobot's specification of its SER0069) or 4.7 rad/s (the 12 V version, by
# Waveshare's ST3215 wiki, which also gives its stall current as 2.7 A).
_STS3215 = 777
_STS3215_TOPS = (6.0, 3.25)
# A generous guess for the other models. Feetech's specification gives an STS3250 7.9 rad/s.
_OTHER_TOPS = (12.0, 14.0)
_ALARMS = {1: "a bad supply voltage", 2: "an encoder fault", 4: "overheating", 8: "overcurrent", 32: "an overload"}
_OVERLOAD = 32


def _checksum(body: Sequence[int]) -> int:
    """Of all that lies between the header and the checksum."""
    return ~sum(body) & 0xFF


def _begins_reply(start: bytes) -> bool:
    servo, length, status = start[2:5]
    return start.startswith(_HEADER) and servo < _BROADCAST and length <= _LONGEST_LENGTH and status <= _HIGHEST_STATUS


class _FeetechPackets:
    overhead = _SHORTEST_REPLY
    chained = False

    def __init__(self, line: SdkPort) -> None:
        self._line = line

    def ping(self, servo: int) -> None:
        self._send(servo, _PING, [])

    def sync_read(self, block: Register, servos: Sequence[int]) -> None:
        self._send(_BROADCAST, _SYNC_READ, [*block, *servos])

    def sync_write(self, register: Register, parameters: list[int]) -> None:
        self._send(_BROADCAST, _SYNC_WRITE, [*register, *parameters])

    def receive(self) -> Reply | int:
        read = self._line.readPort
        packet = read(_SHORTEST_REPLY)
        while len(packet) == _SHORTEST_REPLY and not _begins_reply(packet):
            packet = packet[1:] + read(1)
        if len(packet) < _SHORTEST_REPLY:
            return len(packet)
        size = packet[3] + 4  # the length counts what follows it
        packet += read(size - _SHORTEST_REPLY)
        if len(packet) != size or packet[-1] != _checksum(packet[2:-1]):
            return len(packet)
        return Reply(servo=packet[2], status=packet[4], data=packet[5:-1])

    def _send(self, servo: int, instruction: int, parameters: list[int]) -> None:
        body = [servo, len(parameters) + 2, instruction, *parameters]
        self._line.clearPort()
        self._line.writePort([*_HEADER, *body, _checksum(body)])


def _model(identity: bytes) -> ServoModel:
    number, lowest, highest, first_torque_limit, phase, p_gain, mode, torque_limit = _IDENTITY.unpack(identity)
    if identity[2]:
        raise ValueError("is of the big-endian SCS series. Only STS and SMS servos are supported")
    if number & 0xFF not in _SERIES:
        raise ValueError(f"is model {number}, which is not supported. Only STS and SMS servos are, and not HLS or SCS")
    if not p_gain:
        raise ValueError("has a P gain of 0, so it cannot hold a position. Set register 21 to 16 or 32")
    speed_unit = RADIANS_PER_COUNT * (1 if phase & _FINE_SPEED else 50)
    top_speed, top_current = _STS3215_TOPS if number == _STS3215 else _OTHER_TOPS
    model = ServoModel(
        number,
        _MODES.get(mode, str(mode)),
        lowest,
        highest or 4095,
        speed_unit,
        top_speed,
        _CURRENT_UNIT_A,
        top_current,
        gain=_GAIN_PER_P * p_gain,
        torque_limit=min(first_torque_limit, torque_limit) / 1000,
    )
    return model._replace(seam_advice=_CLEAR_PHASE) if phase & _COUNTS_TURNS else model


def _lag_s(model: ServoModel, volts: float) -> float:
    return 1 / (model.gain * _FREE_SPEED_PER_VOLT * min(volts, RATED_VOLTS))


def _signed(word: int) -> int:
    """From sign and magnitude."""
    return -(word & 0x7FFF) if word & 0x8000 else word


def _reading(model: ServoModel, state: bytes) -> ServoReading:
    position, speed, decivolts, temperature, current = _STATE.unpack(state)
    return ServoReading(
        to_radians(_signed(position)),
        _signed(speed) * model.speed_unit,
        _signed(current) * _CURRENT_UNIT_A,
        temperature,
        decivolts / 10,
    )


FAMILY = ServoFamily(
    name="Feetech",
    tool="Feetech's FD software",
    bauds=(1000000, 500000, 250000, 128000, 115200, 76800, 57600, 38400, 19200),
    packets=_FeetechPackets,
    identity=Register(0, _IDENTITY.size),
    model=_model,
    state=Register(56, _STATE.size),
    reading=_reading,
    lag_s=_lag_s,
    alarm=lambda status: " and ".join(alarm for bit, alarm in _ALARMS.items() if status & bit),
    overload=_OVERLOAD,
    weak_checksum=True,
    torque=Register(40, 1),
    speed_cap=Register(46, 2),
    goals={"position": Register(42, 2)},
    watchdog=None,
)
