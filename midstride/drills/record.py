"""What can be told from the witnesses' notes."""

from collections import deque
from collections.abc import Iterable, Iterator

from midstride.drills.notes import Kind, Note
from midstride.runtime.durations import MILLISECOND, Nanos

RELEASES = (Kind.SAFE, Kind.HALTED)
_CHECK_TO_WRITE_NS = MILLISECOND  # the witness reads the clock a little after the world does
_BURST = 4


class DrillLog:
    def __init__(self) -> None:
        self.notes: list[Note] = []
        """Since the last `turn_page`."""
        self.samples = self.actor_version = self.spares = 0
        self.commanded = False
        """Whether a command is in force."""
        self._steps = 0
        self._unlearned: deque[int] = deque([0], maxlen=5)

    @property
    def unlearned(self) -> int:
        """The steps that the learner does not have. The least of its last few, since some are on their way."""
        return min(self._unlearned)

    def add(self, notes: Iterable[Note]) -> None:
        for note in notes:
            self.notes.append(note)
            if note.kind == Kind.READ:
                self._steps += note.values[0]
            elif note.kind == Kind.LEARNED:
                self.samples, _, self.actor_version = note.values
                self._unlearned.append(self._steps - self.samples)
            elif note.kind == Kind.SPARE:
                self.spares += 1
            elif note.kind in (Kind.COMMANDED, *RELEASES):
                self.commanded = note.kind == Kind.COMMANDED

    def turn_page(self) -> None:
        self.notes = []

    def after(self, since_ns: Nanos, *kinds: Kind) -> Iterator[Note]:
        return (note for note in self.notes if note.kind in kinds and note.at_ns >= since_ns)

    def first(self, since_ns: Nanos, *kinds: Kind) -> Note | None:
        return next(self.after(since_ns, *kinds), None)

    def answer(self, since_ns: Nanos, endings: bool = True) -> Note | None:
        """The agent's first answer to anything after this time: a command, or the start of the next episode."""
        answers = self.after(since_ns, Kind.COMMANDED, *[Kind.RESET] * endings)
        return next((note for note in answers if note.values[0] > (note.kind == Kind.COMMANDED) * since_ns), None)

    def resetting_ns(self, since_ns: Nanos, until_ns: Nanos) -> Nanos:
        """How much of this time the device spent on its own resets."""
        total_ns, began_ns = 0, None
        for note in self.notes:
            if note.kind == Kind.RESET:
                began_ns = note.at_ns
            elif note.kind == Kind.READ and note.values[1] and began_ns is not None:
                total_ns += max(0, min(note.at_ns, until_ns) - max(began_ns, since_ns))
        return total_ns

    def breaches(self, period_ns: Nanos, expiry_ns: Nanos, safe_ns: Nanos) -> list[str]:
        """What must hold under any fault. No command may stand for longer than `safe_ns` after its reading."""
        found = []
        commands = list(self.after(0, Kind.COMMANDED))
        if self.first(0, Kind.NOT_FINITE):
            found.append("a value that is not finite reached the device or the learner")
        if (age_ns := max((n.at_ns - n.values[0] for n in commands), default=0)) > expiry_ns + _CHECK_TO_WRITE_NS:
            found.append(f"a command was applied {age_ns / MILLISECOND:.0f} ms after its reading, when it had expired")
        for name, notes in (("commands", commands), ("readings", list(self.after(0, Kind.READ)))):
            if any(
                last.at_ns - first.at_ns < period_ns for first, last in zip(notes, notes[_BURST - 1 :], strict=False)
            ):
                found.append(f"{_BURST} {name} came within one period")
        stood_ns, reading_ns = 0, None
        for note in self.after(0, Kind.COMMANDED, Kind.READ, *RELEASES):
            stood_ns = max(stood_ns, 0 if reading_ns is None else note.at_ns - reading_ns)
            if note.kind != Kind.READ:
                reading_ns = note.values[0] if note.kind == Kind.COMMANDED else None
        if stood_ns > safe_ns:
            found.append(f"a command still stood {stood_ns / MILLISECOND:.0f} ms after its reading")
        return found
