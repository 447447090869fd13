"""The protocol of a learner, and the `Agent` that pairs one with its policies."""

from dataclasses import dataclass
from typing import Protocol

from numpy.random import Generator

from midstride.actors.pipeline.layout import Pipeline
from midstride.actors.policy import Policy
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition


class Journal(Protocol):
    """A replay buffer that can be checkpointed in pieces: a ring of rows, numbered from the start of the run."""

    @property
    def oldest(self) -> int:
        """The number of the oldest row still held."""
        ...

    @property
    def written(self) -> int:
        """The number that the next row will get."""
        ...

    def rows(self, start: int, stop: int) -> Arrays:
        """Copies of rows oldest <= start <= stop <= written, as one array for each column."""
        ...

    def load(self, start: int, rows: Arrays) -> None:
        """Put back saved rows, before `restore`. They may start at any number."""
        ...


class Learner(Protocol):
    """Turns experience into weights. The learner's node calls it like this:

        learner.restore(saved)                  # only if there is a checkpoint
        for each transition:
            learner.observe(step)
            while learner.train(rng):           # newer transitions may be observed in between
                pass
            publish(learner.weights())

    The caller copies what `weights`, `save` and `save_transient` return. A class of your own needs only `observe`,
    `train`, `weights`, `save` and `restore`, and need not inherit from this one. The attributes are only
    read, so each may be a property.
    """

    train_s: float = 100e-6
    """The time that the virtual clock charges for each update."""
    updates: int | None = None
    """Updates made so far, restored with the rest. With None, calls to `train` are counted."""
    waiting: str = ""
    """Why nothing is being learned yet, or "". It is shown to the user."""
    replay: Journal | None = None
    """A replay buffer that is checkpointed in pieces, and that `save` leaves out."""

    def observe(self, step: Transition) -> None:
        """Take in one step of experience."""
        ...

    def train(self, rng: Generator) -> bool:
        """Do one bounded piece of work, and say whether there is more."""
        ...

    def weights(self) -> Weights:
        """All that the policies need. Every value must be finite."""
        ...

    def save(self) -> Arrays:
        """The checkpoint: all that has been learned, as numeric arrays."""
        ...

    def restore(self, saved: Arrays) -> None:
        """Take up a checkpoint, after `replay` has been loaded."""
        ...

    def gauges(self) -> dict[str, float]:
        """Named numbers, such as a loss. They are recorded, and plotted in the report."""
        return {}

    def changes(self) -> tuple[Array, Weights] | None:
        """For large tables: the numbers of the rows changed since the last call, and copies of those rows by table.

        A weight whose name starts with "_" is not indexed by row, and is given whole. A learner that always
        publishes all of its weights always returns None.
        """
        return None

    def save_transient(self) -> Arrays:
        """What an exact replay needs beyond `save` and `replay`, such as eligibility traces. It changes nothing.

        A restarted learner does without it, since the steps around a restart are lost anyway.
        """
        return {}

    def restore_transient(self, saved: Arrays) -> None:
        """Take up what `save_transient` returned, after `restore`."""
        return None


REQUIRED_METHODS = ("observe", "train", "weights", "save", "restore")
_OPTIONAL_MEMBERS = ("train_s", "gauges", "changes", "save_transient", "restore_transient")


class AdaptedLearner(Learner):
    """A user's learner, with defaults for the members that it lacks. Its own methods are called directly."""

    def __init__(self, own: object) -> None:
        self._own = own
        for name in (*REQUIRED_METHODS, *_OPTIONAL_MEMBERS):
            if hasattr(own, name):
                setattr(self, name, getattr(own, name))

    @property
    def updates(self) -> int | None:  # type: ignore[override]
        return getattr(self._own, "updates", None)

    @property
    def waiting(self) -> str:  # type: ignore[override]
        return getattr(self._own, "waiting", "")

    @property
    def replay(self) -> Journal | None:  # type: ignore[override]
        replay = getattr(self._own, "replay", None)
        return replay if _is_journal(replay) else None


def _is_journal(replay: object) -> bool:
    """A user's learner may keep a buffer of some other kind under the name `replay`."""
    return hasattr(replay, "written")


def complete_learner(learner: Learner) -> Learner:
    """The learner itself if it already fits the whole protocol, and otherwise an adapter that does."""
    if Learner in type(learner).__mro__ and (learner.replay is None or _is_journal(learner.replay)):
        return learner
    return AdaptedLearner(learner)  # type: ignore[abstract]


@dataclass(frozen=True)
class Agent:
    """A policy and a learner that are built together, by a function `make(problem, rng)`.

    Each worker makes both, and uses one. To build each only where it runs, write an `AgentBuilder`.
    """

    policy: Policy
    learner: Learner
    greedy: Policy | None = None
    """Acts in evaluation episodes. Default: `policy`."""
    latency_s: float = 0.0
    """How much longer than one period a decision takes by design."""
    pipeline: Pipeline | None = None
    """Set by SAC and DQN when their layers are to run as stages."""
