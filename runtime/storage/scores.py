"""Scores checkpoints by what the agent earned with them, so that the best can be kept."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from statistics import fmean, median
from typing import Generic, NamedTuple, TypeVar

from midstride.runtime.storage.metrics import EpisodeRow, Interval
from midstride.runtime.storage.outliers import wild_places

EVALUATION = "evaluation return"
RETURN = "return"
RATE = "reward per second"
MEASURES = (EVALUATION, RETURN, RATE)
"""In order of preference."""
# The size of the window on each side of a checkpoint
_LEAST_VALUES = 3
_MOST_VALUES = 100
_WINDOW_STEPS = 1000
_NOISE_VALUES = 30
_EVALUATIONS_AVERAGED = 3
_LEAST_SHARE_ACTING = 0.8

Candidate = TypeVar("Candidate")


class Score(NamedTuple):
    """A mean of `samples` values by one of the MEASURES."""

    measure: str
    value: float
    deviation: float
    """The standard deviation of one of the values behind it."""
    samples: int

    def __str__(self) -> str:
        return f"{self.measure} {self.figure}"

    @property
    def figure(self) -> str:
        return f"{self.value:.0f}" if 100 <= abs(self.value) < 1e9 else f"{self.value:.3g}"

    def clearly_below(self, best: "Score", opening: float | None) -> bool:
        """Whether this score is below the best by over three standard errors, and by over 5%.

        The highest of many scores is biased upward, so 1.5 of its own standard errors are added to that margin. The
        margin is doubled for a fall of under a quarter of what was gained since the run's `opening` score.
        """
        deviation = max(self.deviation, best.deviation)
        best_error, own_error = deviation / math.sqrt(best.samples), deviation / math.sqrt(self.samples)
        noise = 1.5 * best_error + 3 * math.hypot(best_error, own_error)
        fall = best.value - self.value
        if opening is not None and fall < (best.value - opening) / 4:
            noise *= 2
        return fall > max(noise, 0.05 * abs(best.value))


def _without_wild(values: Sequence[float]) -> list[float]:
    wild = wild_places(values)
    return [value for place, value in enumerate(values) if place not in wild]


def _deviation(values: Sequence[float]) -> float:
    """The sample standard deviation, computed so that it cannot overflow. 0 for a single value."""
    mean = fmean(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(max(len(values) - 1, 1))


def _differences(values: Sequence[float], lag: int) -> list[float]:
    """The distances between values that lie `lag` apart, smallest first."""
    return sorted(abs(later - earlier) for earlier, later in zip(values, values[lag:], strict=False))


def _trimmed_score(measure: str, values: Sequence[float]) -> Score:
    """A trimmed mean: without wild values, and without the highest and the lowest of the rest."""
    ordered = sorted(_without_wild(values))
    inner = ordered[1:-1] or ordered
    return Score(measure, fmean(inner), _deviation([inner[0], *inner, inner[-1]]), len(ordered))


class _Window(Generic[Candidate]):
    """Scores one candidate at a time, by equally many values before and after it.

    The values before a checkpoint say nothing of damage done just before it was made. Those after it may be the work
    of later learning. So a checkpoint scores well only if the values on both sides are good.
    """

    def __init__(self, measure: str, credit: Callable[[Candidate, Score], None]) -> None:
        self.candidate: Candidate | None = None
        self.recent: deque[tuple[float, int]] = deque(maxlen=_MOST_VALUES)
        """Each value, and the steps that it covers."""
        self._measure = measure
        self._credit = credit
        self._steps = 0
        self._values: list[float] = []
        self._wanted = 0

    def add(self, value: float, steps: int) -> None:
        if not math.isfinite(value):
            return
        self.recent.append((value, steps))
        self._steps += steps
        if self.candidate is not None:
            self._values.append(value)
            if len(self._values) == self._wanted:
                self._credit(self.candidate, _trimmed_score(self._measure, self._values))
                self.candidate = None

    def offer(self, candidate: Candidate) -> None:
        """Begin to score this checkpoint, unless another is being scored or there are too few values yet."""
        if self.candidate is None and len(self.recent) >= _LEAST_VALUES:
            self.candidate = candidate
            self._values = self.latest(_LEAST_VALUES)
            self._wanted = 2 * len(self._values)

    def latest(self, least: int) -> list[float]:
        """The newest values, newest first: at least `least`, and enough for 1,000 steps or a quarter of a short run."""
        values: list[float] = []
        missing_steps = min(_WINDOW_STEPS, self._steps // 4)
        for value, steps in reversed(self.recent.copy()):  # another thread may be adding
            if missing_steps <= 0 and len(values) >= least:
                break
            values.append(value)
            missing_steps -= steps
        return values

    def present(self) -> list[Score]:
        """Scores of the newest values: a short stretch shows a recent fall, and a longer one a fall amid noise."""
        if len(self.recent) < _LEAST_VALUES:
            return []
        noise = self.noise()
        scores = [_trimmed_score(self._measure, self.latest(least)) for least in (5, 12)]
        if scores[0].value - scores[1].value > 2 * noise / math.sqrt(scores[0].samples):  # it has been recovering
            del scores[1]
        return [score._replace(deviation=max(score.deviation, noise)) for score in scores]

    def noise(self) -> float:
        """The standard deviation of one value. It is raised for correlated values, which count as fewer samples."""
        values = _without_wild([value for value, _ in self.recent.copy()])
        if self._measure != RATE:  # episodes begin anew, and so are independent
            differences = _differences(values[-_NOISE_VALUES:], lag=1)[:-1]  # the largest may be a real change
            return math.hypot(*differences) / math.sqrt(2 * max(len(differences), 1))
        near, far = (median(_differences(values, lag) or [0.0]) for lag in (1, 4))  # each about one deviation
        return far * min(max(far / near, 1), 2) ** 2 if near else far


class Scorer(Generic[Candidate]):
    """Takes episodes and checkpoints in the order of their arrival, and calls `credit` with each checkpoint's score."""

    def __init__(self, credit: Callable[[Candidate, Score], None]) -> None:
        self._credit = credit
        self._returns = _Window(RETURN, credit)
        self._rates = _Window(RATE, credit)
        self._step_rates: deque[float] = deque(maxlen=15)
        self._evaluations: deque[float] = deque(maxlen=10)
        self._episode = 0
        self._previous: tuple[Candidate, int] | None = None
        """The newest checkpoint, and the last episode that ended before it."""
        self._uncredited: list[tuple[int, Score]] = []
        """The first and the last evaluation since then, each with the episode before it."""

    @property
    def candidates(self) -> list[Candidate]:
        """The checkpoints whose score is still being measured."""
        return [window.candidate for window in (self._returns, self._rates) if window.candidate is not None]

    def add_episode(self, row: EpisodeRow, evaluation: bool) -> None:
        self._episode = row.episode
        if not evaluation:
            self._returns.add(row.reward, row.steps)
        elif math.isfinite(row.reward):
            self._evaluations.append(row.reward)
            if self._previous and (score := self._score_evaluation()):
                self._uncredited = [*self._uncredited[:1], (row.episode, score)]

    def add_checkpoint(self, candidate: Candidate, since_last: Interval) -> None:
        """`since_last` is what the world did since the last one. It gives a score until enough episodes have ended."""
        self._credit_evaluations(candidate)
        self._previous = candidate, self._episode
        self._returns.offer(candidate)
        if len(self._returns.recent) >= 2 * _LEAST_VALUES:
            self._rates.candidate = None
            return
        if since_last.steps and since_last.seconds:
            # A halted device earns 0, which would be the best score of a task that has only costs.
            self._step_rates.append(since_last.steps / since_last.seconds)
            if self._step_rates[-1] >= _LEAST_SHARE_ACTING * median(self._step_rates):
                self._rates.add(since_last.reward / since_last.seconds, since_last.steps)
        self._rates.offer(candidate)

    def present(self, measure: str) -> list[Score]:
        """How the agent has been doing lately."""
        if measure == EVALUATION:
            return [self._mean_evaluation()] if self._evaluations else []
        if measure == RATE:
            return [] if self._returns.recent else self._rates.present()
        return self._returns.present()

    def _credit_evaluations(self, candidate: Candidate) -> None:
        """Each of two successive checkpoints gets the evaluation nearest to it, unless the other is nearer."""
        if self._previous and self._uncredited:
            previous, previous_episode = self._previous
            middle = (previous_episode + self._episode) / 2
            first_episode, first = self._uncredited[0]
            last_episode, last = self._uncredited[-1]
            if first_episode <= middle:
                self._credit(previous, first)
            if last_episode > middle:
                self._credit(candidate, last)
        self._uncredited.clear()

    def _score_evaluation(self) -> Score | None:
        """The newest evaluation, but no more than the mean of the last three: one may have had an easy start."""
        values = self._returns.latest(_LEAST_VALUES) + list(self._evaluations)
        if len(values) - 1 in wild_places(values, even_among_zeros=True):
            return None
        mean = self._mean_evaluation()
        return mean._replace(value=min(mean.value, values[-1]))

    def _mean_evaluation(self) -> Score:
        returns = self._returns.latest(_LEAST_VALUES)
        evaluations = list(self._evaluations)
        wild = wild_places(returns + evaluations)
        sound = [value for place, value in enumerate(evaluations, len(returns)) if place not in wild]
        latest = (sound or evaluations)[-_EVALUATIONS_AVERAGED:]
        # So few values say little about their own noise.
        deviation = max(_deviation(latest), self._returns.noise())
        return Score(EVALUATION, fmean(latest), deviation, len(latest))
