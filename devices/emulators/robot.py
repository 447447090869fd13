"""What every emulated robot provides."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from midstride.devices.emulators.motor import Motor
from midstride.runtime.durations import Nanos

LogEvent = Callable[[Nanos, str, int, object], None]
"""Adds to the robot's own record of what it applied: the time, the kind of event, the motor's id, and a value."""


@contextmanager
def logging_to(record: Path) -> Iterator[LogEvent]:
    """The file gets a JSON line for each event: [ns, what, motor, value]."""
    with record.open("a", buffering=1) as lines:
        yield lambda *event: print(json.dumps(event), file=lines)


class EmulatedRobot(Protocol):
    """The controller and motors at the far end of the serial line."""

    motors: dict[int, Motor]
    silent: set[int]
    """The ids of motors whose controller neither receives nor answers."""

    def advance(self, now: Nanos) -> bytes:
        """Run until `now`, if that is later. Returns whatever it printed unasked."""
        ...

    def receive(self, began: Nanos, now: Nanos, data: bytes) -> list[tuple[Nanos, bytes]]:
        """Take bytes that were on the wire from `began` to `now`. Returns replies, each with the pause before it."""
        ...

    def opened(self, now: Nanos) -> None:
        """The host opened the port."""
        ...

    def reboot(self, now: Nanos, motor_id: int | None) -> None:
        """None means every controller."""
        ...
