"""Emulated Feetech servos, worked through their registers with no driver."""

import struct
from math import tau

from midstride.devices.emulators.config import EmulatorConfig
from midstride.devices.emulators.emulator import Emulator
from midstride.runtime.durations import nanos

COUNT_RAD = tau / 4096


def signed(word, sign_bit=15):
    return -(word ^ 1 << sign_bit) if word >> sign_bit else word


class BareServos:
    def __init__(self, **keys):
        self.now = 0
        self.emulator = Emulator(
            EmulatorConfig("feetech", 1_000_000, (1, 2, 3, 4, 5, 6), **keys), 0, lambda *event: None
        )
        self.servos = self.emulator.robot.servos
        self.motors = self.emulator.robot.motors
        self.twin = self.emulator.twin

    def wait(self, seconds):
        self.now += nanos(seconds)
        return self.emulator.transmit(self.now)

    def word(self, servo, address):
        return struct.unpack("<H", self.servos[servo].read(address, 2))[0]

    def set_word(self, servo, address, value):
        self.servos[servo].write(self.now, address, struct.pack("<H", value))

    def position(self, servo):
        return signed(self.word(servo, 56))

    def set_goal(self, servo, counts):
        self.set_word(servo, 42, round(counts))

    def status(self, servo):
        """The error byte of its reply to a ping."""
        self.emulator.receive(self.now, bytes([255, 255, servo, 2, 1, ~(servo + 3) & 255]), 1_000_000)
        return self.wait(0.002)[4]
