"""A task: the user's functions, and the view of the robot that they are given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from midstride.devices.guard.channels import Channel
from midstride.runtime.arrays import Array
from midstride.runtime.errors import BadInput

Layout: TypeAlias = dict[str, "int | Array | Layout"]
"""A name's index into a reading: a number, an array of them, or the Layout of one joint."""
RESERVED = ("action", "goal", "time")


def layout(channels: Sequence[Channel]) -> Layout:
    """Each of a board's channels, each joint and each point by name, and each quantity across the joints."""
    names: Layout = {}
    joints: dict[str, Layout] = {}
    across_joints: dict[str, list[int]] = {}
    for index, channel in enumerate(channels):
        if channel.name == f"{channel.joint}.x":  # a point, whose y and z follow
            names[channel.joint] = index + np.arange(3)
        elif channel.joint and channel.quantity in ("y", "z"):
            continue
        elif channel.joint:
            names[channel.joint] = joints.setdefault(channel.joint, {})
            joints[channel.joint][channel.quantity] = index
            across_joints.setdefault(channel.quantity, []).append(index)
        else:
            names[channel.quantity] = index
    for name in names:
        if name in RESERVED or name in across_joints:
            raise BadInput(f"The name {name!r} already means something to a task. Rename that joint or channel.")
    return names | {quantity: np.array(indices) for quantity, indices in across_joints.items()}


class RobotState:
    """A reading by name, in physical units.

    On a board, `s.speed` is the channel of that name. On servos it is an array over the joints, and `s.elbow.speed`
    is one of them. `s.action` is what is being applied, `s.goal` the task's goal, and `s.time` the seconds since the
    episode, or its reset, began.
    """

    def __init__(self, names: Layout, values: Array, **extras: float | Array) -> None:
        self._names = names
        self._values = values
        self.__dict__.update(extras)

    def __getattr__(self, name: str) -> Any:
        index = None if name.startswith("_") else self._names.get(name)
        if index is None:
            known = [key for key in self.__dict__ if key in RESERVED] + list(self.__dict__.get("_names", ()))
            raise AttributeError(f"The robot has no {name!r}. It has: {', '.join(known)}")
        return RobotState(index, self._values) if isinstance(index, dict) else self._values[index]


@dataclass(frozen=True)
class Task:
    """The functions that `[world]` names."""

    reward: Callable[[RobotState], float]
    """Per second."""
    observe: Callable[[RobotState], object] | None = None
    """Numbers and arrays for the agent. The applied action is always added."""
    goal: Callable[[Generator], ArrayLike] | None = None
    """Drawn for each episode, and every `goal_every_s` within one."""
    terminated: Callable[[RobotState], bool] | None = None
    reset: Callable[[RobotState], object] | None = None
    """Called each period before an episode. Returns an action, or None when the robot is ready."""
    goal_every_s: float = float("inf")
    reset_timeout_s: float = 60.0


def flat(parts: object) -> list[float]:
    """The numbers in a number, an array, or a sequence of them."""
    if isinstance(parts, list | tuple):
        return [number for part in parts for number in flat(part)]
    if isinstance(parts, np.ndarray):
        return list(parts.ravel().tolist())
    return [float(parts)]  # type: ignore[arg-type]
