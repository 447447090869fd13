"""Serial robots joined to their emulators in memory, on a clock that only the test moves."""

import time

import numpy as np

from midstride.config.worlds.arduino import ArduinoSettings
from midstride.config.worlds.servos import ServoSettings
from midstride.devices.device import DeviceFault
from midstride.devices.emulators.emulator import Emulator, EmulatorFault
from midstride.runtime.durations import MILLISECOND, nanos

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


class MemoryPort:
    name, latency = "memory", 10 * MILLISECOND

    def __init__(self, config, baud):
        self.time, self.baud, self.is_open, self.record = 0, baud, False, []
        self.emulator = Emulator(config, 0, lambda *entry: self.record.append(entry))
        self._arrived = b""
        self.tamper = lambda data: data

    def open(self):
        self.sleep(0)
        if not self.emulator.plugged:
            raise DeviceFault("The port is not there.")
        if not self.is_open:
            self.is_open, self._arrived = True, b""
            self.emulator.opened(self.time)

    def close(self):
        self.is_open = False

    def set_baud(self, baud):
        self.baud = baud

    def write(self, data):
        self._check()
        self.emulator.receive(self.time, data, self.baud)

    def read(self, deadline):
        self._check()
        while not self._arrived and self.time < deadline:
            self.sleep(max(min(deadline, self.emulator.due) - self.time, 0))
        data, self._arrived = self._arrived, b""
        return data

    def now(self):
        return self.time

    def sleep(self, duration):
        self.time += duration
        if data := self.emulator.transmit(self.time):
            self._arrived += self.tamper(data)
        self.is_open &= self.emulator.plugged

    def _check(self):
        self.sleep(0)
        if not self.is_open:
            raise DeviceFault("The port was unplugged.")


class Rig:
    """Plays the world node's part."""

    def __init__(self, kind, **keys):
        self.settings = settings(kind, **keys) if isinstance(kind, str) else kind
        self.port = MemoryPort(self.settings.emulator_config(), self.settings.baud)
        self.emulated = self.port.emulator.robot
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
