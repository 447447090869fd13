"""The protocol of a learner, and the pairing of one with its policies."""

from dataclasses import dataclass
from typing import Protocol

from numpy.random import Generator

from midstride.actors.pipeline.layout import Pipeline
from midstride.actors.policy import Policy
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Transition


class Learner(Protocol):
    """Turns experience into weights.

    `restore`, if there is a checkpoint, comes first. After one or more `observe`, `train` is called until it
    returns False, with newer transitions observed in between. The caller copies what `weights` and `save` return.

    Optional attributes:
        updates: int        updates made so far, restored with the rest. Without it, calls to `train` are counted.
        waiting: str        why nothing is being learned yet, or "". Shown to the user.
        train_s: float      the time that the virtual clock charges for each update.
        replay: Journal     a memory that is checkpointed in pieces, and that `save` leaves out.
        gauges()            a dict of named numbers, such as a loss. They are recorded, and plotted in the report.
        changes()           see `SparseLearner`.
    """

    def observe(self, step: Transition) -> None: ...

    def train(self, rng: Generator) -> bool:
        """Do one bounded piece of work, and say whether there is more."""
        ...

    def weights(self) -> Weights:
        """All that the policies need, and finite."""
        ...

    def save(self) -> Arrays:
        """Everything that `restore` needs to go on as if nothing had happened, as numeric arrays."""
        ...

    def restore(self, saved: Arrays) -> None: ...


class SparseLearner(Learner, Protocol):
    """A learner with large tables, of which a step changes few rows."""

    def changes(self) -> tuple[Array, Weights]:
        """The rows changed since the last call, and fresh arrays of their present values in each table.

        Weights not indexed by row are left out of the tables by a name that starts with "_", and given whole.
        """
        ...


class Journal(Protocol):
    """A ring of rows that never change once written, numbered from the start of the run."""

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


@dataclass(frozen=True)
class Agent:
    """What an agent's `make(problem, rng)` returns. Each worker makes its own, and uses its part."""

    policy: Policy
    learner: Learner
    greedy: Policy | None = None
    """Acts in evaluation episodes. Default: `policy`."""
    latency_s: float = 0.0
    """How much longer than one period a decision takes by design."""
    pipeline: Pipeline | None = None
    """Set by SAC and DQN when their layers are to run as stages."""
