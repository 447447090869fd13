"""The two named pipes between a drill and its run: events come out, and orders to corrupt a sample go in.

With a pipe, an event costs the control path no disk write, and outlives the process that sent it.
"""

import math
import os
import struct
from contextlib import suppress
from enum import IntEnum
from fcntl import F_SETPIPE_SZ, fcntl
from pathlib import Path
from typing import NamedTuple

from midstride.devices.device import Sample
from midstride.runtime.durations import Nanos
from midstride.runtime.faults import poisoned

BAD_READING = b"o"
BAD_REWARD = b"r"
_EVENTS_PIPE = "events"
_CORRUPTIONS_PIPE = "corruptions"
_PIPE_BYTES = 2**20
_PACKED_EVENT = struct.Struct("<Bqq???qqq")


class EventKind(IntEnum):
    OPENED = 0
    """A world's worker has made its device."""
    RESET = 1
    READ = 2
    COMMANDED = 3
    """The device was given an agent's action."""
    SAFE = 4
    """The device was given its safe action."""
    HALTED = 5
    RESTORED = 6
    """A learner was made."""
    LEARNED = 7
    """The learner took a transition."""
    NOT_FINITE = 8
    """The device or the learner took NaN or infinity."""
    INJECTED = 9
    """The supervisor began a fault."""
    SPARE = 10
    """A spare process is ready."""


class Event(NamedTuple):
    """Something that happened in the run. Each field after the time is set only for the kinds that it names."""

    kind: EventKind
    at_ns: Nanos
    reading_ns: Nanos = 0
    """COMMANDED: the time of the reading behind the command."""
    by_command: bool = False
    """RESET: whether the agent asked for it."""
    is_step: bool = False
    """READ: whether it was a step of an episode."""
    ends_reset: bool = False
    """READ: whether it was an episode's first reading."""
    samples: int = 0
    """RESTORED, LEARNED: how many transitions the learner has taken."""
    version: int = 0
    """RESTORED, LEARNED: the version of the learner's weights."""
    actor_version: int = 0
    """LEARNED: the version of the weights that chose the action."""


def _open_pipe(path: Path) -> int:
    """For reading and writing, so that no call waits or fails, whatever becomes of the other end."""
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


class WorkerPipes:
    """A worker's ends of the pipes."""

    def __init__(self, folder: Path) -> None:
        self._events = _open_pipe(folder / _EVENTS_PIPE)
        self._corruptions = _open_pipe(folder / _CORRUPTIONS_PIPE)

    def send(self, event: Event) -> None:
        """The event is dropped if the pipe is full."""
        with suppress(BlockingIOError):
            os.write(self._events, _PACKED_EVENT.pack(*event))

    def corrupt_if_ordered(self, sample: Sample) -> Sample:
        try:
            order = os.read(self._corruptions, 1)
        except BlockingIOError:
            return sample
        if order == BAD_REWARD:
            return sample._replace(reward=math.inf)
        return sample._replace(observation=poisoned(sample.observation))


class DrillPipes:
    """The drill's ends of the pipes, which it makes in `folder`."""

    def __init__(self, folder: Path) -> None:
        os.mkfifo(folder / _EVENTS_PIPE)
        os.mkfifo(folder / _CORRUPTIONS_PIPE)
        self._events = _open_pipe(folder / _EVENTS_PIPE)
        self._corruptions = _open_pipe(folder / _CORRUPTIONS_PIPE)
        with suppress(PermissionError):
            fcntl(self._events, F_SETPIPE_SZ, _PIPE_BYTES)

    def take_events(self) -> list[Event]:
        """All that have arrived since the last call."""
        try:
            data = os.read(self._events, _PACKED_EVENT.size * 2**15)
        except BlockingIOError:
            return []
        return [Event(EventKind(kind), *fields) for kind, *fields in _PACKED_EVENT.iter_unpack(data)]

    def order_corruption(self, orders: bytes) -> None:
        """Each BAD_READING or BAD_REWARD in `orders` corrupts one of the next samples."""
        os.write(self._corruptions, orders)

    def close(self) -> None:
        os.close(self._events)
        os.close(self._corruptions)
