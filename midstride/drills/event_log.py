"""The events of a drilled run, and the questions that the drill asks of them."""

from collections import deque
from collections.abc import Iterable, Iterator

from midstride.drills.events import Event, EventKind
from midstride.runtime.durations import MILLISECOND, Nanos

STOPS = (EventKind.SAFE, EventKind.HALTED)
"""The events after which no command is in force."""
_PROBE_LAG_NS = MILLISECOND  # the probe reads the clock a little after the world has checked a command's age
_BURST = 4


class DrillLog:
    """Holds the events since the present fault began, and totals over the whole run."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.samples = 0
        self.actor_version = 0
        self.spares_started = 0
        self.command_in_force = False
        self._steps = 0
        self._unlearned: deque[int] = deque([0], maxlen=5)

    @property
    def unlearned_steps(self) -> int:
        """How many steps the learner does not have. The least of the last few counts, as some are on their way."""
        return min(self._unlearned)

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            self.events.append(event)
            if event.kind == EventKind.READ and event.is_step:
                self._steps += 1
            elif event.kind == EventKind.LEARNED:
                self.samples = event.samples
                self.actor_version = event.actor_version
                self._unlearned.append(self._steps - self.samples)
            elif event.kind == EventKind.SPARE:
                self.spares_started += 1
            elif event.kind == EventKind.COMMANDED:
                self.command_in_force = True
            elif event.kind in STOPS:
                self.command_in_force = False

    def clear_events(self) -> None:
        self.events = []

    def after(self, since_ns: Nanos, *kinds: EventKind) -> Iterator[Event]:
        return (event for event in self.events if event.kind in kinds and event.at_ns >= since_ns)

    def first(self, since_ns: Nanos, *kinds: EventKind) -> Event | None:
        return next(self.after(since_ns, *kinds), None)

    def first_response(self, since_ns: Nanos, count_resets: bool = True) -> Event | None:
        """The agent's first command for a reading after this time, or its first request for a new episode."""
        for event in self.after(since_ns, EventKind.COMMANDED, EventKind.RESET):
            if event.kind == EventKind.COMMANDED and event.reading_ns > since_ns:
                return event
            if event.kind == EventKind.RESET and event.by_command and count_resets:
                return event
        return None

    def resetting_ns(self, since_ns: Nanos, until_ns: Nanos) -> Nanos:
        """How much of this time the device spent on its own resets."""
        total_ns = 0
        began_ns = None
        for event in self.events:
            if event.kind == EventKind.RESET:
                began_ns = event.at_ns
            elif event.ends_reset and began_ns is not None:
                total_ns += max(0, min(event.at_ns, until_ns) - max(began_ns, since_ns))
        return total_ns

    def violations(self, period_ns: Nanos, expiry_ns: Nanos, safe_ns: Nanos) -> list[str]:
        """A phrase for each broken rule that must hold under any fault.

        No command may be applied later than `expiry_ns` after its reading, or stay in force beyond `safe_ns` after it.
        """
        found = []
        commands = list(self.after(0, EventKind.COMMANDED))
        readings = list(self.after(0, EventKind.READ))
        if self.first(0, EventKind.NOT_FINITE):
            found.append("a value that is not finite reached the device or the learner")
        age_ns = max((command.at_ns - command.reading_ns for command in commands), default=0)
        if age_ns > expiry_ns + _PROBE_LAG_NS:
            found.append(f"a command was applied {age_ns / MILLISECOND:.0f} ms after its reading, when it had expired")
        for name, events in (("commands", commands), ("readings", readings)):
            if _has_burst(events, period_ns):
                found.append(f"{_BURST} {name} came within one period")
        stood_ns = self._oldest_command_in_force_ns()
        if stood_ns > safe_ns:
            found.append(f"a command still stood {stood_ns / MILLISECOND:.0f} ms after its reading")
        return found

    def _oldest_command_in_force_ns(self) -> Nanos:
        """The longest time after its reading at which a command was seen to be still in force."""
        oldest_ns = 0
        in_force: Event | None = None
        for event in self.after(0, EventKind.COMMANDED, EventKind.READ, *STOPS):
            if in_force:
                oldest_ns = max(oldest_ns, event.at_ns - in_force.reading_ns)
            if event.kind == EventKind.COMMANDED:
                in_force = event
            elif event.kind in STOPS:
                in_force = None
        return oldest_ns


def _has_burst(events: list[Event], period_ns: Nanos) -> bool:
    windows = zip(events, events[_BURST - 1 :], strict=False)
    return any(last.at_ns - first.at_ns < period_ns for first, last in windows)
