"""The bytes on the wire: published packets, properties, and fuzzing."""

from random import Random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from midstride.devices.emulators.dynamixel import DynamixelWire
from midstride.devices.emulators.feetech import FeetechWire
from midstride.devices.emulators.packets import Instruction, InstructionParser
from midstride.devices.robots import arduino_protocol as protocol
from midstride.devices.robots.servos import dynamixel, feetech
from midstride.devices.robots.servos.bus import Bus, Register
from midstride.devices.robots.servos.family import ServoModel, ServoReading
from midstride.devices.robots.servos.reading_filter import JumpFilter, possible

from support.emulated import SERVOS, Rig

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
some_frames = st.builds(protocol.Frame, st.integers(0, 255), st.integers(0, 255), st.binary(max_size=60))
FAMILIES = {"feetech": (feetech.FAMILY, FeetechWire()), "dynamixel": (dynamixel.FAMILY, DynamixelWire())}


class Script:
    """A port that answers each write with the next of some replies, a few bytes at a time."""

    baud, latency = 1_000_000, 1

    def __init__(self, *replies):
        self.replies, self.sent, self.pending = list(replies), [], b""

    def write(self, data):
        self.sent.append(data)
        self.pending = self.replies.pop(0) if self.replies else b""
        self.time = 0

    def read(self, deadline):
        data, self.pending = self.pending[:7], self.pending[7:]
        self.time = 0 if data else deadline
        return data

    time = 0

    def now(self):
        return self.time


def slips(data, extras=(0, 1, 0xFD, 0xFF)):
    for at in range(len(data)):
        yield data[:at] + data[at + 1 :]
        for extra in extras:
            yield data[:at] + bytes([extra]) + data[at:]


def test_the_documented_frame():
    # CRC-16/CCITT-FALSE of "123456789" is 0x29B1, its published check value.
    assert protocol.encode(ord("1"), ord("2"), b"3456789") == b"\x00\x0c123456789\xb1\x29\x00"
    assert protocol.encode(protocol.COMMAND, 7, b"\0\0\0\x3f")[:7].hex(" ") == "00 03 43 07 01 01 04"


@seeded
@given(st.lists(some_frames, max_size=5), st.integers(1, 70), st.binary(max_size=200))
def test_frames_survive_any_chunking_and_any_garbage_before_them(sent, chunk, garbage):
    stream, decoder = garbage + b"".join(protocol.encode(*frame) for frame in sent), protocol.Decoder()
    received = [frame for at in range(0, len(stream), chunk) for frame in decoder.feed(stream[at : at + chunk])]
    assert received == sent


@settings(seeded, max_examples=40)
@given(st.lists(some_frames, min_size=3, max_size=3))
def test_a_byte_slipped_anywhere_costs_at_most_one_frame(sent):
    for stream in slips(b"".join(protocol.encode(*frame) for frame in sent)):
        assert protocol.Decoder().feed(stream) in (sent, sent[1:], sent[::2], sent[:2])


def test_endless_garbage_takes_no_memory():
    decoder = protocol.Decoder()
    for _ in range(100):
        assert decoder.feed(b"x" * 4096) == []
    assert len(decoder._rest) < 100
    assert decoder.feed(protocol.encode(1, 2)) == [(1, 2, b"")]


def test_dynamixels_published_packets():
    ping, reply = bytes.fromhex("FFFFFD0001030001194E"), bytes.fromhex("FFFFFD000107005500060426655D")
    port = Script(reply)
    assert Bus(port, dynamixel.FAMILY.packets).scan([1]) == [1]
    assert port.sent == [ping]
    assert DynamixelWire().status(1, 0, bytes.fromhex("060426")) == reply
    write = bytes.fromhex("FFFFFD0001090003740000020000CA89")
    assert InstructionParser(DynamixelWire()).feed(write) == [Instruction(1, 3, bytes.fromhex("740000020000"))]


def test_units_and_signs():
    model = ServoModel(777, "position", 0, 4095, feetech.RADIANS_PER_COUNT, 50, 0.0065, 3.25, gain=2.66)
    state = bytes.fromhex("000c 0084 0000 4a 1e 0000000000 6400")  # 3072 counts, -1024 counts/s, 7.4 V, 30 °C, 100
    assert feetech.FAMILY.reading(model, state) == pytest.approx((1.5708, -1.5708, 0.65, 30, 7.4), abs=1e-4)
    state = bytes.fromhex("9cff f6ffffff 00040000 0000000000000000 7800 28")  # -100, -10, 1024 counts, 12 V, 40 °C
    reading = dynamixel.FAMILY.reading(model._replace(amperes=0.00269), state)
    assert reading == pytest.approx((-1.5708, -0.2398, -0.269, 40, 12), abs=1e-4)


@pytest.mark.parametrize("kind", SERVOS)
@seeded
@given(st.lists(st.sampled_from([0, 1, 0xFD, 0xFF]), min_size=1, max_size=20).map(bytes))
@example(data=bytes.fromhex("fffffdfffdfd"))  # the SDK's own unstuffing loses a byte of this
def test_data_that_looks_like_a_header_comes_through(kind, data):
    family, wire = FAMILIES[kind]
    replies = Bus(Script(wire.status(7, 0, data)), family.packets).read(Register(0, len(data)), [7], 1)
    assert replies == {7: (7, 0, data)}


@pytest.mark.parametrize("kind", SERVOS)
def test_a_byte_slipped_anywhere_on_the_bus_costs_at_most_two_replies(kind):
    family, wire = FAMILIES[kind]
    data = {servo: Random(servo).randbytes(8) for servo in range(1, 7)}
    stream = b"".join(wire.status(servo, 0, data[servo]) for servo in data)
    for slipped in slips(stream):
        bus = Bus(Script(slipped, stream), family.packets)
        assert sum(reply.data == data[servo] for servo, reply in bus.read(Register(0, 8), data, 1).items()) >= 4
        assert {servo: reply.data for servo, reply in bus.read(Register(0, 8), data, 1).items()} == data


@pytest.mark.parametrize("kind", SERVOS)
def test_fuzzed_bus_parsers_end_and_give_only_what_was_asked(kind):
    family, wire = FAMILIES[kind]
    rng, accepted = Random(0), 0
    pieces = [wire.header, wire.header + b"\1", b"\0", b"\2", b"\xff", b"\x55", b"\xfd", wire.status(1, 0, b"ab")]
    pieces += [wire.status(1, 0, b""), wire.status(9, 0, b"ab"), b"\xff\xff\1\0\xfe\0"]
    for _ in range(3000):
        noise = b"".join(rng.choice([*pieces, rng.randbytes(3)]) for _ in range(rng.randrange(12)))
        InstructionParser(wire).feed(noise)
        replies = Bus(Script(noise), family.packets).read(Register(0, 2), [1, 2], 1)
        assert all(servo in (1, 2) and len(reply.data) == 2 for servo, reply in replies.items())
        accepted += len(replies)
    assert accepted > 300


def test_a_real_jump_is_believed_at_the_second_reading_and_a_lone_one_never():
    jumps, calm = JumpFilter(speed_limit=1.0), ServoReading(0.0, 0.0, 0.1, 30, 7.4)
    readings = [calm, calm, calm._replace(position=1), calm, *[calm._replace(temperature=80)] * 2]
    believed = [jumps.believe(step * 10**7, reading, 0) for step, reading in enumerate(readings)]
    assert believed == [False, True, False, True, False, True]
    assert possible(calm) and not possible(calm._replace(position=10)) and not possible(calm._replace(voltage=0))


def test_corruption_that_passes_feetechs_checksum_does_not_reach_the_agent():
    rig, wire, rng = Rig("feetech", emulator={"loads": []}).arm(), FeetechWire(), Random(0)

    def forge(data):
        if len(data) != 21 or rng.random() > 0.05:
            return data
        return wire.status(data[2], 0, data[5:6] + bytes([data[6] ^ 1 << rng.randrange(8)]) + data[7:-1])

    rig.port.tamper = forge
    samples = [sample for sample in rig.run(10) if sample]
    assert len(samples) > 190
    assert max(abs(sample.observation[:12]).max() for sample in samples) < 0.02
    assert sum(rig.robot.counts().values()) > 40
