"""`checkpoints/history.json`: which checkpoints a run keeps besides its last two, and why."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from midstride.runtime.errors import BadInput, check_format
from midstride.runtime.storage import files
from midstride.runtime.storage.scores import MEASURES, RATE, RETURN, Score

FORMAT = 1
HISTORY = "history.json"
SERIES_FILES, SERIES_BYTES, SERIES_GAP_S = 16, 256 * 10**6, 10.0


class Entry(NamedTuple):
    number: int
    world_seconds: float
    size_bytes: int


class Best(NamedTuple):
    entry: Entry
    score: Score
    weights_sha256: str


@dataclass(frozen=True)
class History:
    bests: dict[str, Best] = field(default_factory=dict)
    """By measure. Scores by different measures cannot be compared, so one never displaces another."""
    series: tuple[Entry, ...] = ()
    """Oldest first."""
    set_aside: tuple[Entry, ...] = ()
    """What a run left behind when it went back to an earlier checkpoint or changed its code. Never thinned."""
    set_aside_blocks: tuple[str, ...] = ()
    experience_from: int = 0
    """Checkpoints with a lower number hold the experience of other code."""
    episodes_from: int = 0
    evaluations_from: int = 0
    """The rows before these were earned by weights or code that the run has left behind."""

    @property
    def best(self) -> Best | None:
        return next((self.bests[measure] for measure in MEASURES if measure in self.bests), None)

    @property
    def entries(self) -> list[Entry]:
        return [*self.set_aside, *(best.entry for best in self.bests.values()), *self.series]

    @property
    def newest_s(self) -> float:
        return max((entry.world_seconds for entry in (*self.series[-1:], *self.set_aside)), default=0.0)

    def beaten_by(self, score: Score, world_seconds: float) -> bool:
        """Of equal scores the later wins, since it has learned from more, but not so often that writing it costs."""
        if score.measure == RATE and RETURN in self.bests:
            return False
        if (best := self.bests.get(score.measure)) is None or score.value > best.score.value:
            return True
        return score.value == best.score.value and world_seconds >= 1.1 * best.entry.world_seconds

    def with_best(self, best: Best) -> "History":
        bests = self.bests | {best.score.measure: best}
        if RETURN in bests:  # the reward per second only stood in until enough episodes had ended
            bests.pop(RATE, None)
        return replace(self, bests=bests)

    def with_older(self, entry: Entry, most_bytes: int) -> "History":
        """Add to the series, and thin it so that its gaps grow in proportion to their age."""
        series = [*self.series, entry]
        while len(series) > SERIES_FILES or sum(it.size_bytes for it in series) > most_bytes:
            del series[_least_missed(series)]
        return replace(self, series=tuple(series))

    def thinned(self) -> "History":
        place = _least_missed(list(self.series))
        return replace(self, series=self.series[:place] + self.series[place + 1 :])

    def write(self, folder: Path) -> None:
        files.replace(folder / HISTORY, json.dumps({"format": FORMAT} | vars(self)).encode())

    @classmethod
    def read(cls, folder: Path) -> "History":
        """Raises FileNotFoundError, Damaged, or BadInput for a newer format."""
        try:
            saved = json.loads((folder / HISTORY).read_bytes())
            check_format(folder / HISTORY, saved["format"], FORMAT)
            return cls(
                {name: Best(Entry(*it[0]), Score(*it[1]), it[2]) for name, it in saved["bests"].items()},
                tuple(Entry(*entry) for entry in saved["series"]),
                tuple(Entry(*entry) for entry in saved["set_aside"]),
                tuple(saved["set_aside_blocks"]),
                int(saved["experience_from"]),
                int(saved["episodes_from"]),
                int(saved["evaluations_from"]),
            )
        except BadInput:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise files.Damaged(f"{HISTORY} is damaged") from error


def _least_missed(series: list[Entry]) -> int:
    """The place of the entry whose removal leaves the smallest gap for its age. The newest goes last."""
    times_s = [0.0, *(entry.world_seconds for entry in series)]

    def gap_for_age(place: int) -> float:
        return (times_s[place + 2] - times_s[place]) / (abs(times_s[-1] - times_s[place + 2]) + SERIES_GAP_S)

    return min(range(len(series) - 1), key=gap_for_age, default=0)
