"""An emulated robot as the host meets it: bytes that take time, and faults."""

from collections import deque
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

from midstride.devices.emulators.board import Board
from midstride.devices.emulators.motor import ROOM_TEMPERATURE, Machine, Note
from midstride.devices.emulators.servos import Chain, Sts3215, Xm430
from midstride.devices.robots.port import wire_time
from midstride.runtime.durations import NEVER, Nanos, nanos


class EmulatorFault(NamedTuple):
    kind: str
    """unplug, reboot, silence, jam, push or overheat."""
    at_s: float = 0.0
    lasts_s: float = float("inf")
    id: int | None = None
    """A servo. None means all of them."""


class EmulatorConfig(NamedTuple):
    kind: str
    baud: int
    ids: Sequence[int] = (1,)
    mode: str = "position"
    boot_s: float = 0.3
    lose: float = 0.0
    """The share of replies that never arrive."""
    corrupt: float = 0.0
    """The share with one to three bytes changed."""
    slip: float = 0.0
    """The share with a byte inserted or deleted."""
    seed: int = 0
    faults: Sequence[EmulatorFault] = ()
    """Timed from when the robot is first armed."""


class Emulator:
    def __init__(self, setup: EmulatorConfig, now: Nanos, note: Note) -> None:
        self.setup, self._record, self._rng = setup, note, Random(setup.seed)
        self._awaiting_torque = setup.faults
        self.machine: Machine = (
            Board(now, self._note, self._rng, nanos(setup.boot_s))
            if setup.kind == "arduino"
            else Chain(now, self._note, Sts3215 if setup.kind == "feetech" else Xm430, setup.ids, setup.mode)
        )
        self.plugged = True
        self._outgoing = deque[tuple[Nanos, bytes]]()
        self._heard_until = self._talks_until = now
        self._schedule: list[tuple[Nanos, bool, EmulatorFault]] = []

    def inject(self, now: Nanos, fault: EmulatorFault) -> None:
        begins = now + nanos(fault.at_s)
        self._schedule += [(begins, True, fault), (begins + nanos(fault.lasts_s), False, fault)]
        self._schedule.sort(key=lambda entry: entry[0])

    def opened(self, now: Nanos) -> None:
        self._advance(now)
        self._outgoing.clear()
        self.machine.opened(now)

    def receive(self, now: Nanos, data: bytes, baud: int) -> None:
        """The host wrote these bytes, with its port set to `baud`."""
        began = max(now, self._heard_until)
        self._heard_until = began + wire_time(len(data), baud)
        self._advance(self._heard_until)
        if baud != self.setup.baud:
            data = self._rng.randbytes(len(data))
        for pause, reply in self.machine.hear(began, self._heard_until, data):
            self._send(max(self._heard_until, self._talks_until) + pause, self._damage(reply))

    def transmit(self, now: Nanos) -> bytes:
        """Run until `now`. Returns the bytes that have reached the host."""
        self._advance(now)
        data = b""
        while self.due <= now:
            data += self._outgoing.popleft()[1]
        return data if self.plugged else b""

    @property
    def due(self) -> Nanos:
        """When the next reply will have arrived."""
        return self._outgoing[0][0] if self._outgoing else NEVER

    def _note(self, now: Nanos, what: str, motor: int, value: object) -> None:
        self._record(now, what, motor, value)
        if what == "torque":
            faults, self._awaiting_torque = self._awaiting_torque, ()
            for fault in faults:
                self.inject(now, fault)

    def _send(self, at: Nanos, data: bytes) -> None:
        if data:
            self._talks_until = at + wire_time(len(data), self.setup.baud)
            self._outgoing.append((self._talks_until, data))

    def _damage(self, reply: bytes) -> bytes:
        rng, setup, damaged = self._rng, self.setup, bytearray(reply)
        draw = rng.random()
        if draw < setup.lose:
            return b""
        if draw < setup.lose + setup.corrupt:
            for at in rng.sample(range(len(reply)), rng.randint(1, 3)):
                damaged[at] ^= rng.randrange(1, 256)
        elif draw < setup.lose + setup.corrupt + setup.slip:
            at = rng.randrange(len(reply))
            damaged[at : at + 1] = rng.choice([b"", rng.randbytes(1) + reply[at : at + 1]])
        return bytes(damaged)

    def _advance(self, now: Nanos) -> None:
        while self._schedule and self._schedule[0][0] <= now:
            at, begins, fault = self._schedule.pop(0)
            self.machine.advance(at)
            self._apply(at, begins, fault)
        if garbage := self.machine.advance(now):
            self._outgoing.append((now, garbage))

    def _apply(self, now: Nanos, begins: bool, fault: EmulatorFault) -> None:
        machine = self.machine
        self._note(now, "fault" if begins else "fault over", fault.id or 0, fault.kind)
        if fault.kind == "unplug":
            self.plugged = not begins
        elif fault.kind == "reboot" and begins:
            machine.reboot(now, fault.id)
        for number in machine.motors if fault.id is None else [fault.id]:
            motor = machine.motors[number]
            match fault.kind:
                case "silence":
                    (machine.silent.add if begins else machine.silent.discard)(number)
                case "jam":
                    motor.jammed = begins
                case "push":
                    motor.push = 1.5 * begins
                case "overheat":
                    motor.temperature = 85.0 if begins else ROOM_TEMPERATURE
