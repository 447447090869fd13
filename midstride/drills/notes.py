"""The two named pipes between a drill and its run: notes come out, and orders to spoil a sample go in.

So a note costs the control path no disk write, and outlives the process that made it.
"""

import math
import os
import struct
from contextlib import suppress
from enum import IntEnum
from fcntl import F_SETPIPE_SZ, fcntl
from pathlib import Path
from time import monotonic_ns
from typing import NamedTuple

from midstride.devices.device import Sample
from midstride.runtime.durations import Nanos
from midstride.runtime.faults import poisoned

_PIPES = ("notes", "spoils")
"""Each byte in the second spoils one sample."""
BAD_READING, BAD_REWARD = b"o", b"r"
_NOTE = struct.Struct("<5q")
"""The kind, the time, and three values."""


class Kind(IntEnum):
    OPENED = 0
    """A world's worker has made its device."""
    RESET = 1
    """Value: whether a command caused it."""
    READ = 2
    """Values: whether it was a step of an episode, and whether it ended a reset."""
    COMMANDED = 3
    """Value: the time of the reading behind the command."""
    SAFE = 4
    HALTED = 5
    RESTORED = 6
    """A learner was made. Values: its samples and its version."""
    LEARNED = 7
    """It took a transition. Values: its samples, its version, and the actor's version."""
    NOT_FINITE = 8
    """The device or the learner took something that is not."""
    INJECTED = 9
    SPARE = 10
    """A spare process is ready."""


class Note(NamedTuple):
    kind: int
    at_ns: Nanos
    values: tuple[int, ...] = ()


def _open(folder: Path) -> list[int]:
    """For reading and writing, so that no call waits or fails, whatever becomes of the other end."""
    return [os.open(folder / name, os.O_RDWR | os.O_NONBLOCK) for name in _PIPES]


class Notebook:
    """A worker's ends."""

    def __init__(self, folder: Path) -> None:
        self._notes, self._spoils = _open(folder)

    def note(self, kind: Kind, *values: int, at_ns: Nanos | None = None) -> None:
        with suppress(BlockingIOError):
            os.write(self._notes, _NOTE.pack(kind, at_ns or monotonic_ns(), *(*values, 0, 0, 0)[:3]))

    def spoil(self, sample: Sample) -> Sample:
        with suppress(BlockingIOError):
            if os.read(self._spoils, 1) == BAD_REWARD:
                return sample._replace(reward=math.inf)
            return sample._replace(observation=poisoned(sample.observation))
        return sample


class Pipes:
    """The drill's ends."""

    def __init__(self, folder: Path) -> None:
        for name in _PIPES:
            os.mkfifo(folder / name)
        self._notes, self._spoils = _open(folder)
        with suppress(PermissionError):
            fcntl(self._notes, F_SETPIPE_SZ, 2**20)

    def take(self) -> list[Note]:
        try:
            data = os.read(self._notes, _NOTE.size * 2**15)
        except BlockingIOError:
            return []
        return [Note(kind, at_ns, tuple(values)) for kind, at_ns, *values in _NOTE.iter_unpack(data)]

    def spoil(self, samples: bytes) -> None:
        os.write(self._spoils, samples)

    def close(self) -> None:
        os.close(self._notes)
        os.close(self._spoils)
