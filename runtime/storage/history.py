"""`checkpoints/history.json`: which checkpoints a run keeps besides its last two, and why."""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from midstride.runtime.errors import BadInput, check_format
from midstride.runtime.storage import files
from midstride.runtime.storage.scores import MEASURES, RATE, RETURN, Score

FORMAT = 1
HISTORY = "history.json"
SERIES_FILES = 16
SERIES_BYTES = 256 * 10**6
SERIES_GAP_S = 10.0
"""The least world time between two checkpoints of the series."""


class HistoryEntry(NamedTuple):
    """A checkpoint that is kept."""

    number: int
    world_seconds: float
    size_bytes: int


class Best(NamedTuple):
    entry: HistoryEntry
    score: Score
    weights_sha256: str


@dataclass(frozen=True)
class History:
    """Its fields are the keys of the file."""

    bests: dict[str, Best] = field(default_factory=dict)
    """By measure. Scores by different measures cannot be compared, so one never displaces another."""
    series: tuple[HistoryEntry, ...] = ()
    """Older checkpoints, spread over the run's time. Oldest first."""
    set_aside: tuple[HistoryEntry, ...] = ()
    """What a run left behind when it went back to an earlier checkpoint or changed its code. Never thinned."""
    set_aside_blocks: tuple[str, ...] = ()
    """The names of the replay blocks that were left behind with them."""
    experience_from: int = 0
    """Checkpoints with a lower number hold the experience of other code."""
    episodes_from: int = 0
    evaluations_from: int = 0
    """The rows before these were earned by weights or code that the run has left behind."""

    @property
    def best(self) -> Best | None:
        return next((self.bests[measure] for measure in MEASURES if measure in self.bests), None)

    @property
    def entries(self) -> list[HistoryEntry]:
        return [*self.set_aside, *(best.entry for best in self.bests.values()), *self.series]

    @property
    def series_bytes(self) -> int:
        return sum(entry.size_bytes for entry in self.series)

    @property
    def newest_s(self) -> float:
        """The world time from which the gap to the next of the series counts."""
        return max((entry.world_seconds for entry in (*self.series[-1:], *self.set_aside)), default=0.0)

    def beaten_by(self, score: Score, world_seconds: float) -> bool:
        """Whether a checkpoint with this score, from this time, is the new best.

        Of equal scores the later wins, since it has learned from more. It must be 10% later, to limit the writing.
        """
        if score.measure == RATE and RETURN in self.bests:
            return False
        best = self.bests.get(score.measure)
        if best is None or score.value > best.score.value:
            return True
        return score.value == best.score.value and world_seconds >= 1.1 * best.entry.world_seconds

    def with_best(self, best: Best) -> "History":
        bests = self.bests | {best.score.measure: best}
        if RETURN in bests:  # the reward per second only stood in until enough episodes had ended
            bests.pop(RATE, None)
        return replace(self, bests=bests)

    def with_older(self, entry: HistoryEntry, most_bytes: int) -> "History":
        """Add to the series, and thin it so that its gaps grow in proportion to their age."""
        series = [*self.series, entry]
        while len(series) > SERIES_FILES or sum(it.size_bytes for it in series) > most_bytes:
            del series[_least_missed(series)]
        return replace(self, series=tuple(series))

    def thinned(self) -> "History":
        """With one fewer in the series."""
        index = _least_missed(list(self.series))
        return replace(self, series=self.series[:index] + self.series[index + 1 :])

    def setting_aside(self, entries: Iterable[HistoryEntry]) -> "History":
        return replace(self, set_aside=tuple(dict.fromkeys([*self.set_aside, *entries])))

    def setting_aside_blocks(self, names: Iterable[str]) -> "History":
        return replace(self, set_aside_blocks=tuple(sorted({*self.set_aside_blocks, *names})))

    def with_new_code(self, first_number: int) -> "History":
        """Checkpoints from this number on are made under other code, for which the old scores mean nothing."""
        history = self.setting_aside(best.entry for best in self.bests.values())
        return replace(history, bests={}, experience_from=first_number)

    def restricted_to(self, numbers: Collection[int]) -> "History":
        """With only the checkpoints that have these numbers."""
        return replace(
            self,
            bests={measure: best for measure, best in self.bests.items() if best.entry.number in numbers},
            series=tuple(entry for entry in self.series if entry.number in numbers),
            set_aside=tuple(entry for entry in self.set_aside if entry.number in numbers),
        )

    def write(self, folder: Path) -> None:
        files.replace(folder / HISTORY, json.dumps({"format": FORMAT} | vars(self)).encode())

    @classmethod
    def read(cls, folder: Path) -> "History":
        """Raises FileNotFoundError, Damaged, or BadInput for a newer format."""
        try:
            saved = json.loads((folder / HISTORY).read_bytes())
            check_format(folder / HISTORY, saved["format"], FORMAT)
            return cls(
                {
                    measure: Best(HistoryEntry(*entry), Score(*score), sha256)
                    for measure, (entry, score, sha256) in saved["bests"].items()
                },
                tuple(HistoryEntry(*entry) for entry in saved["series"]),
                tuple(HistoryEntry(*entry) for entry in saved["set_aside"]),
                tuple(saved["set_aside_blocks"]),
                int(saved["experience_from"]),
                int(saved["episodes_from"]),
                int(saved["evaluations_from"]),
            )
        except BadInput:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise files.Damaged(f"{HISTORY} is damaged") from error


def _least_missed(series: list[HistoryEntry]) -> int:
    """The index of the entry whose removal leaves the smallest gap for its age. The newest goes last."""
    times_s = [0.0, *(entry.world_seconds for entry in series)]

    def gap_for_age(index: int) -> float:
        return (times_s[index + 2] - times_s[index]) / (abs(times_s[-1] - times_s[index + 2]) + SERIES_GAP_S)

    return min(range(len(series) - 1), key=gap_for_age, default=0)
