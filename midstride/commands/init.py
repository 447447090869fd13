"""`midstride init`: the files that a new experiment starts from."""

import re
from importlib.resources import files
from pathlib import Path

from midstride.config.load import EXAMPLES, examples
from midstride.config.spelling import advice, word
from midstride.runtime.errors import BadInput

_ROBOT = """\
[world]
kind = "{kind}"
port = "{port}"  # "auto" (the only USB adapter), a path, or "emulator"
reward = "task.py:reward"
observe = "task.py:observe"
goal = "task.py:goal"
time_limit = "3s"  # an episode: nothing is reset, but a new goal is drawn
"""

_MOTOR_LIMITS = """
# Each is [low, high], or one number for both directions. An output is kept within its limit; an input past it halts.
[world.limits]
duty = 0.8
speed = 28  # rad/s
current = 1.55  # A: keep it below your motor's stall current times `duty`
stall_current = 0.5  # A: halts a motor that stands still for 0.3 s while it draws more
"""

_MOTOR_TASK = '''\
"""Track a speed. `s` has the sketch's channels by name: s.position (rad), s.speed (rad/s) and s.current (A)."""


def goal(rng):
    return rng.uniform(-15, 15)


def reward(s):  # per second
    return -abs(s.speed - s.goal)


def observe(s):
    return s.speed, s.goal - s.speed
'''

# An SO-101 on 5 V draws only 0.74 A when jammed, and 0.45 A to hold itself out level.
_ARM_LIMITS = """
[world.limits]
speed = 1.0  # rad/s
current = 1.2  # A
stall_current = 0.6  # A: halts a joint that stands still for 0.3 s while it draws more
temperature = 55  # °C

# Ranges are in radians from the servo's centre. Check that the robot can hit nothing within them.
# `midstride doctor robot.toml` shows where each joint is now; each must be within its range to arm.
[world.joints]
"""

_ARM_TASK = '''\
"""Reach a pose. s.position (rad), s.speed (rad/s) and s.current (A) are arrays; s.{joint}.position is one joint's."""


def goal(rng):
    return rng.uniform(-0.4, 0.4, size={count})


def reward(s):  # per second
    return -abs(s.position - s.goal).sum()


def observe(s):  # the fewer numbers the agent sees, the sooner it learns
    return s.goal - s.position
'''

_JOINTS = {
    "feetech": ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"),
    "dynamixel": ("pan", "tilt"),
}

_GYM = """\
[world]
kind = "gym"
id = "Pendulum-v1"  # any Gymnasium id, or "file.py:Id" for your own
period = "50ms"

[agent]
kind = "sac"
"""

_DEVICE_FILE = """\
[world]
kind = "device.py:Cart"

# With `hardware = True`, the device moves only with limits set:
# [world.limits]
# action = 0.5
# position = [-1.5, 1.5]

[agent]
horizon = "1s"
"""

_DEVICE = '''\
"""A world of your own. Check it with `midstride doctor experiment.toml`. No method may wait."""
import numpy as np
from gymnasium.spaces import Box

from midstride import Sample


class Cart:
    observation_space, channels = Box(-2, 2, (1,)), ["position"]
    action_space, safe_action = Box(-1, 1, (1,)), 0.0
    period_s, hardware = 0.02, False  # True if something real moves

    def reset(self, now, rng):  # `now` is in nanoseconds
        self.position, self.speed, self.began, self.then = rng.uniform(-1, 1), 0.0, now, now

    def write(self, now, action):
        self.speed = float(action[0])

    def read(self, now):  # or return None, if there is nothing new
        seconds, self.then = (now - self.then) / 1e9, now
        self.position = np.clip(self.position + self.speed * seconds, -2, 2)
        return Sample(np.float32([self.position]), -abs(self.position) * seconds, truncated=now - self.began >= 2e9)

    def halt(self):
        self.speed = 0.0
'''

KINDS = ("arduino", "feetech", "dynamixel", "gym", "device")


def _contents(kind: str, emulator: bool) -> dict[str, str]:
    world = _ROBOT.format(kind=kind, port="emulator" if emulator else "auto")
    if kind == "arduino":
        library = files("midstride.devices") / "firmware/Midstride"
        sketch = {"MotorEncoder.ino": "examples/MotorEncoder", "Midstride.h": "src"}
        firmware = {f"MotorEncoder/{name}": (library / place / name).read_text() for name, place in sketch.items()}
        return {"robot.toml": world + _MOTOR_LIMITS, "task.py": _MOTOR_TASK, **firmware}
    if names := _JOINTS.get(kind):
        joints = "".join(f"{name} = {{ id = {number}, range = [-0.5, 0.5] }}\n" for number, name in enumerate(names, 1))
        task = _ARM_TASK.format(joint=names[0], count=len(names))
        return {"robot.toml": world + _ARM_LIMITS + joints, "task.py": task}
    if kind not in (known := [*KINDS, *examples()]):
        raise BadInput(f"There is no template {kind!r}. {advice(kind, known)}")
    if emulator:
        raise BadInput(f"Only arduino, feetech and dynamixel have emulators. Leave that option out for {kind}.")
    if kind not in KINDS:
        text = (EXAMPLES / f"{kind}.toml").read_text(encoding="utf-8")
        code = {name: (EXAMPLES / name).read_text(encoding="utf-8") for name in re.findall(r'"(\w+\.py):', text)}
        return {f"{kind}.toml": text, **code}
    return {"experiment.toml": _GYM} if kind == "gym" else {"experiment.toml": _DEVICE_FILE, "device.py": _DEVICE}


def init(kind: str, folder: str | Path = ".", *, emulator: bool = False) -> list[Path]:
    """Write a working experiment, or a copy of a bundled example.

    Returns its files, the experiment file first. Overwrites nothing.
    """
    contents = {Path(folder, name).expanduser(): text for name, text in _contents(word(kind), emulator).items()}
    if taken := [str(path) for path in contents if path.exists()]:
        raise BadInput(f"That would overwrite {', '.join(taken)}. Name another folder: midstride init {kind} FOLDER.")
    try:
        for path, text in contents.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise BadInput(f"Cannot write {error.filename}: {error.strerror}. Name another folder.") from None
    return list(contents)
