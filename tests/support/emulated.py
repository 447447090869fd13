"""Serial robots joined to their emulators in memory, on a clock that only the test moves."""

import time

import numpy as np

from midstride.config.worlds.arduino import ArduinoSettings
from midstride.config.worlds.servos import ServoSettings
from midstride.devices.emulators.emulator import Emulator, EmulatorFault
from midstride.devices.emulators.in_memory import MemoryPort
from midstride.runtime.durations import nanos

KINDS = ["arduino", "feetech", "dynamixel"]
SERVOS = KINDS[1:]


def minus_one(s):
    return -1.0


def settings(kind, **keys):
    base = {"reward": "support.emulated:minus_one", "port": "emulator"}
    if kind == "arduino":
        return ArduinoSettings(**base | {"limits": {"duty": 0.8, "speed": 28, "current": 2.5}} | keys)
    ranged = {} if keys.get("mode") == "velocity" else {"range": [-1, 1]}
    base |= {
        "baud": 1_000_000,
        "period": "50ms",
        "joints": {f"j{number}": {"id": number, **ranged} for number in range(1, 7)},
        "limits": {"speed": 1.0, "current": 1.5, "temperature": 60},
    }
    return ServoSettings(kind=kind, **base | keys)


class RecordedPort(MemoryPort):
    """Keeps the emulator's record, and lets a test tamper with what arrives."""

    name = "memory"

    def __init__(self, config, baud):
        self.record = []
        self.tamper = lambda data: data
        super().__init__(Emulator(config, 0, lambda *entry: self.record.append(entry)), baud)

    def _receive(self, data):
        super()._receive(self.tamper(data))


class Rig:
    """Plays the world node's part."""

    def __init__(self, kind, **keys):
        self.settings = settings(kind, **keys) if isinstance(kind, str) else kind
        self.port = RecordedPort(self.settings.emulator_config(), self.settings.baud)
        self.emulated = self.port.emulator.robot
        self.twin = self.port.emulator.twin
        self.record = self.port.record
        self.motors = self.emulated.motors
        self.rng = np.random.default_rng(0)
        self.robot = None

    def build(self):
        self.robot = self.settings.connect(self.port)
        return self

    def arm(self):
        """Reset, and wait for the first sample."""
        if self.robot is None:
            self.build()
        self.robot.reset(self.port.time, self.rng)
        for _ in range(1000):
            if sample := self.step():
                self.first = sample
                return self
        raise AssertionError("no sample came after the reset")

    def step(self, action=None):
        """Write if told to, wait for the next tick, and read."""
        if action is not None:
            self.robot.write(self.port.time, np.broadcast_to(np.float32(action), self.robot.action_space.shape))
        period = nanos(self.robot.period_s)
        self.port.sleep(period - self.port.time % period)
        return self.robot.read(self.port.time)

    def run(self, seconds, action=None):
        return [self.step(action) for _ in range(round(seconds / self.robot.period_s))]

    def wait(self, seconds):
        self.port.sleep(nanos(seconds))

    def inject(self, kind, **keys):
        self.port.emulator.inject(self.port.time, EmulatorFault(kind, **keys))

    def noted(self, what, since=0):
        return [entry for entry in self.record if entry[1] == what and entry[0] >= since]

    def speeds(self):
        return [abs(motor.speed) for motor in self.motors.values()]


class Paced:
    """Plays the world node's part on the wall clock, with waits that a busy machine cannot outlast."""

    def __init__(self, robot):
        self.robot = robot

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.robot.close()

    def arm(self):
        self.robot.reset(time.monotonic_ns(), np.random.default_rng(0))
        self.until(lambda sample: True, 0.0)
        return self

    def until(self, condition, action):
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            self.robot.write(time.monotonic_ns(), np.full(self.robot.action_space.shape, action))
            time.sleep(self.robot.period_s)
            if (sample := self.robot.read(time.monotonic_ns())) and condition(sample):
                return sample
        raise AssertionError("it never happened")
