"""Trials of the SO-101's driver against its twin, on either clock. Each is judged by the twin's own state."""

import time
from contextlib import closing, contextmanager, suppress

import numpy as np
import psutil

import midstride
from midstride import DeviceFault
from midstride.config.load import draft
from midstride.devices.emulators.config import EmulatorFault
from midstride.devices.emulators.emulator import Emulator
from midstride.devices.emulators.in_memory import MemoryPort
from midstride.devices.emulators.process import emulate
from midstride.running.prepare import check_world
from midstride.runtime.durations import MILLISECOND, SECOND, nanos

SUPPLIES = {
    "5 V, P = 16": {"world.emulator.volts": 5, "world.emulator.gain": 16},
    "7.4 V, P = 32": {"world.emulator.volts": 7.4, "world.emulator.gain": 32},
}
ROOMY = {
    "world.actions": "joints",
    "world.pitch": 0.3,
    "world.workspace": {"x": [-0.05, 0.6], "y": [-0.5, 0.5], "z": [0.01, 0.5], "speed": 0.1},
}
"""For joint speeds, which the default box would brake."""
LOOK_NS = 10 * MILLISECOND


class Arm:
    """Plays the world node's part. It has risen to its start."""

    def __init__(self, robot, twin, inject):
        self.robot = robot
        self.twin = twin
        self.inject = inject
        self.touched_ns = None
        """When it was first seen to touch an obstacle."""
        self._port = robot.interface.port
        self._tick_ns = self._port.now()
        self.arm()
        self._start = np.array(twin.scene().grasp_point)

    def now(self):
        return self._port.now()

    def arm(self):
        self.robot.reset(self.now(), np.random.default_rng(0))
        while not self._read():
            pass

    def move(self, seconds, action):
        """Returns the scene after each period."""
        scenes = []
        for _ in range(round(seconds / self.robot.period_s)):
            self.robot.write(self.now(), np.broadcast_to(np.float32(action), self.robot.action_space.shape))
            self._read()
            scenes.append(self.twin.scene())
        return scenes

    def return_to_start(self):
        """For actions that move the grasp point."""
        while abs(offset := self._start - self.twin.scene().grasp_point).max() > 0.005:
            self.move(0.1, [*3 * offset, 0])

    def halted_at(self, action):
        """Push on for up to 3 s. Returns when the halt was complete, or infinity."""
        try:
            self.move(3, action)
        except DeviceFault:
            self.robot.halt()
            return self.now()
        return np.inf

    def wait(self, seconds):
        self._port.sleep(nanos(seconds))

    def _read(self):
        period_ns = nanos(self.robot.period_s)
        self._tick_ns += period_ns * ((self.now() - self._tick_ns) // period_ns + 1)
        while (left_ns := self._tick_ns - self.now()) > 0:
            if self.touched_ns is None and "obstacle" in self.twin.scene().touching:
                self.touched_ns = self.now()
            self._port.sleep(min(left_ns, LOOK_NS))
        return self.robot.read(self.now())


@contextmanager
def risen(experiment, changes, clock):
    world = check_world(draft(experiment, changes))
    if clock == "virtual":
        emulator = Emulator(world.emulator_config(), 0, lambda *event: None)
        port = MemoryPort(emulator, world.baud)
        yield Arm(world.connect(port), emulator.twin, lambda fault: emulator.inject(port.now(), fault))
        return
    with (
        emulate(world.emulator_config()) as process,
        closing(world.model_copy(update={"port": process.port}).connect()) as robot,
    ):
        yield Arm(robot, process.twin(), process.inject)


def drift_rad(experiment, changes, clock):
    """The most that any joint moves in twenty cycles of hold and re-arm, with the arm stretched out."""
    with risen(experiment, changes, clock) as arm:
        arm.move(1, [0.1, 0, 0.05, 0])
        before = arm.move(1, 0)[-1].angles
        scenes = []
        for _ in range(20):
            arm.robot.halt()
            arm.wait(0.3)
            scenes.append(arm.twin.scene())
            arm.arm()
            scenes += arm.move(0.3, 0)
        return abs(np.array([scene.angles for scene in scenes]) - before).max()


def jam_halt_s(experiment, changes, clock):
    """The longest from a jam to the halt: of each joint at ±0.5 rad/s, and while the grasp point moves at 0.1 m/s."""
    joints = [(number + 1, sign * 0.5 * np.eye(6)[number]) for number in range(5) for sign in (1, -1)]
    by_grasp = [(1, [0, 0.1, 0, 0]), (2, [0.1, 0, 0, 0]), (3, [-0.1, 0, 0, 0]), (2, [0, 0, 0.1, 0])]
    times_s = []
    for keys, jams in (ROOMY, joints), ({}, by_grasp):
        with risen(experiment, changes | keys, clock) as arm:
            for servo_id, action in jams:
                arm.move(0.2, action)
                arm.inject(EmulatorFault("jam", 0, 1.0, servo_id))
                jammed_ns = arm.now()
                times_s.append((arm.halted_at(action) - jammed_ns) / SECOND)
                arm.wait(1)
                arm.arm()
                arm.move(0.3, np.negative(action))
                if not keys:
                    arm.return_to_start()
                arm.move(0.5, 0)
    return max(times_s)


def obstacle_halt_s(experiment, changes, clock, speed):
    """The longest from the first touch to the halt: down, at a slant, forward, and to each side."""
    times_s = []
    presses = [
        ([0, 0, -1], (0.25, 0, 0.04), (0.1, 0.2, 0.04)),
        ([0.5, 0.5, -1], (0.25, 0, 0.04), (0.1, 0.2, 0.04)),
        ([1, 0, 0], (0.3, 0, 0.1), (0.04, 0.2, 0.1)),
        ([0, 1, 0], (0.25, 0.1, 0.07), (0.1, 0.04, 0.07)),
        ([0, -1, 0], (0.25, -0.1, 0.07), (0.1, 0.04, 0.07)),
    ]
    with risen(experiment, changes, clock) as arm:
        for direction, centre, half_size in presses:
            arm.touched_ns = None
            arm.twin.place_obstacle(centre, half_size)
            halted_ns = arm.halted_at([*speed * np.array(direction), 0])
            times_s.append((halted_ns - arm.touched_ns) / SECOND)
            arm.twin.place_obstacle(None)
            arm.arm()
            arm.return_to_start()
    return max(times_s)


def speed_errors(experiment, changes, clock):
    """The largest error, as a share of the command: of the grasp point's velocity, and of any joint's speed.

    Each axis and joint goes both ways, at 0.05 and 0.1 m/s, or 0.5 and 1 rad/s. It is timed from 0.3 to 0.6 s.
    """

    def error(arm, action, measured):
        first, *_, last = arm.move(0.6, action)[2:]
        velocity = (measured(last) - measured(first)) * SECOND / (last.time_ns - first.time_ns)
        arm.move(0.3, 0)
        return np.linalg.norm(velocity - action[: len(velocity)]) / np.linalg.norm(action)

    def worst(keys, actions, measured):
        errors = []
        with risen(experiment, changes | keys, clock) as arm:
            for action in actions:
                arm.move(0.3, -action)
                errors += [error(arm, action, measured), error(arm, -action, measured)]
                arm.move(0.3, action)
        return max(errors)

    along_axes = [speed * np.eye(4)[axis] for axis in range(3) for speed in (0.05, 0.1)]
    at_joints = [speed * np.eye(6)[joint] for joint in (5, 0, 1, 2, 3, 4) for speed in (1.0, 0.5)]
    return (
        worst({}, along_axes, lambda scene: np.array(scene.grasp_point)),
        worst(ROOMY, at_joints, lambda scene: np.array(scene.angles)),
    )


def exploration(experiment, changes, clock, seconds=600):
    """A run of the default agent that never learns, and so explores throughout.

    Returns its halts, its touches of the table, and the share of a core that the twin's process took.
    """
    looks = []

    def look(session):
        summary = session.summary()
        if summary["steps"] and summary["world_seconds"] < seconds and not session.over:
            twin = session.builder.setup.world.twin()
            looks.append((twin.scene().table_touches, _emulator_seconds(), time.monotonic()))

    changes = changes | {"agent.updates_per_step": 0, "world.rearm": "auto"}
    result = midstride.run(
        experiment, duration=seconds, clock=clock, set=changes, out=False, arm=True, quiet=True, watch=look
    )
    touches, busy_s, elapsed_s = np.subtract(looks[-1], looks[0])
    return int(result.summary["counts"].get("halts", 0)), int(touches), busy_s / elapsed_s


def _emulator_seconds():
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if "midstride.devices.emulators.process" in child.cmdline():
                return sum(child.cpu_times()[:2])
    return 0.0
