"""Tells when a worker has died or stopped making progress."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from midstride.runtime.durations import SECOND, Nanos
from midstride.runtime.messages import Fields, SlowCall
from midstride.runtime.node import Handover, Plan

START_PATIENCE_NS = 120 * SECOND
SHORT_LIFE_NS = 10 * SECOND
CHECKS_PER_BEAT = 5
_HURRY_AFTER_NS = SECOND // 2
_HURRIED_NS = 2 * SECOND


class Host(Protocol):
    """Where workers live. No call waits."""

    def start(self, worker: str, roster: Mapping[str, int], handover: Callable[[], Handover]) -> None:
        """Start a worker, once any earlier incarnation is surely gone. `handover` may read the disk."""
        ...

    def death(self, worker: str) -> str | None:
        """How the worker's present incarnation ended, if it has. Raises RunFailed if none can be started."""
        ...

    def starved_ns(self, worker: str) -> Nanos:
        """A running total of the time it has waited for a core."""
        ...

    def describe(self, worker: str) -> Fields:
        """At least `host` and `pid`, and `waiting_for` while no host will do."""
        ...

    def kill(self, worker: str) -> None: ...

    def freeze(self, worker: str, duration_ns: Nanos) -> None: ...

    def interrupt(self, worker: str) -> None:
        """Raise CallInterrupted in its slow call, if it is still in one that allows that."""
        ...


@dataclass
class Life:
    """What is known of one incarnation of a worker."""

    heard_ns: Nanos
    short_lives_before: int = 0
    """In a row."""
    first_heard_ns: Nanos | None = None
    starved_ns: Nanos | None = None
    """The host's total at the last check, while the worker is overdue."""
    starved_counted_ns: Nanos | None = None
    """The host's total when `Liveness.newly_starved_ns` last asked."""
    excused: bool = False
    """Whether this silence has already been put down to a long stall of the supervisor."""
    waited_for_host: bool = False
    call: SlowCall | None = None
    """The slow call that it is in."""
    hurried: bool = False
    """Whether that call has been told to end."""
    retired: bool = False
    """It has ended, and will not be replaced."""

    def short_lives(self) -> int:
        """How many in a row, if this one ends now."""
        lived_ns = self.heard_ns - (self.first_heard_ns or self.heard_ns)
        return self.short_lives_before + 1 if lived_ns < SHORT_LIFE_NS else 0


class Liveness:
    """Judges workers by their beats, allowing for stalls and a crowded machine."""

    def __init__(self, plan: Plan, host: Host, notice: Callable[[str], None]) -> None:
        self.lives: dict[str, Life] = {}
        self.patience_ns = {name: max(node.patience_ns for node in plan.on(name).values()) for name in plan.workers}
        self.check_every_ns = plan.beat_ns // CHECKS_PER_BEAT
        self._beat_ns = plan.beat_ns
        self._host = host
        self._notice = notice
        self._world = plan.nodes["world"].worker
        self._learners = {node.worker for node in plan.nodes.values() if node.restores}
        self._suspect_until_ns = 0

    def hear(self, worker: str, now: Nanos) -> bool:
        """Take note of a beat, and say whether it is this incarnation's first."""
        life = self.lives[worker]
        life.heard_ns = now
        life.starved_ns = None
        life.excused = False
        life.call = None
        first = life.first_heard_ns is None
        if first:
            life.first_heard_ns = now
        return first

    def hear_of_call(self, call: SlowCall, now: Nanos) -> None:
        life = self.lives[call.worker]
        life.heard_ns = now
        life.starved_ns = None
        life.call = call if call.name else None
        life.hurried = False

    def hurry(self, worker: str, now: Nanos) -> None:
        """Its slow call is no longer worth waiting for. A brief one may finish, and so may a device's `close`."""
        life = self.lives[worker]
        if life.call and life.call.name != "close" and not life.hurried and now - life.heard_ns > _HURRY_AFTER_NS:
            life.hurried = True
            life.heard_ns = now
            life.call = life.call._replace(limit_ns=min(life.call.limit_ns, _HURRIED_NS))
            self._host.interrupt(worker)

    def excuse(self, life: Life, late_ns: Nanos, now: Nanos) -> None:
        """While the supervisor's own loop stood still, beats went unread.

        A long stall is excused only once, since a spinning worker can keep that loop still for ever.
        """
        if late_ns > self.check_every_ns and not life.excused:
            life.heard_ns = min(life.heard_ns + late_ns, now)
            life.excused = late_ns > self._beat_ns and life.first_heard_ns is not None

    def silence(self, worker: str, now: Nanos, run_ending: bool) -> str | None:
        """Why the worker is to be given up, if it has been silent for too long."""
        life = self.lives[worker]
        if life.first_heard_ns is None:
            return self._slow_start(worker, life, now, run_ending)
        if now - life.heard_ns > self._beat_ns * 3 // 2:
            self._allow_for_starvation(worker, life, now)
        patience_ns = self.patience_ns[worker]
        if worker == self._world and now < self._suspect_until_ns:
            # A stuck worker on the control core can silence the world too. Replacing that one may be enough.
            patience_ns += 3 * self._beat_ns
        if life.call:
            patience_ns = max(patience_ns, life.call.limit_ns)
        if now - life.heard_ns <= patience_ns:
            return None
        where = f" in its {life.call.name}" if life.call else ""
        return f"made no progress for {patience_ns / SECOND:g}s{where}"

    def newly_starved_ns(self, worker: str) -> Nanos:
        """How long it has waited for a core since the last call."""
        life = self.lives[worker]
        if life.first_heard_ns is None or life.retired:
            return 0
        before = life.starved_counted_ns
        life.starved_counted_ns = self._host.starved_ns(worker)
        return 0 if before is None else max(life.starved_counted_ns - before, 0)

    def _slow_start(self, worker: str, life: Life, now: Nanos, run_ending: bool) -> str | None:
        wanted = self._host.describe(worker).get("waiting_for")
        if not wanted:
            return "did not start" if now - life.heard_ns > START_PATIENCE_NS else None
        if not life.waited_for_host:  # the rest of the run goes on meanwhile
            self._notice(f"The {worker} is waiting for {wanted}.")
        life.heard_ns = now
        life.waited_for_host = True
        return "has no host" if run_ending else None

    def _allow_for_starvation(self, worker: str, life: Life, now: Nanos) -> None:
        """Time spent waiting for a core on a crowded machine is not held against it, unless it is mostly running."""
        before = life.starved_ns
        life.starved_ns = self._host.starved_ns(worker)
        if before is None:
            return
        if life.starved_ns - before > self.check_every_ns * 3 // 4:
            life.heard_ns = min(life.heard_ns + life.starved_ns - before, now)
        elif worker != self._world and worker not in self._learners and not life.call:
            self._suspect_until_ns = now + 2 * self._beat_ns
