"""`run --init-from`: a new run that starts as the trained agent of an earlier one."""

from pathlib import Path

from midstride.config.load import Draft
from midstride.running.saved_runs import reopening, transfer
from midstride.running.saved_runs.folders import trained
from midstride.running.setup import Setup
from midstride.runtime.messages import Checkpoint
from midstride.runtime.storage.store import Store


class InitialAgent:
    """One checkpoint of the run in `source`. Call `apply_to`, `load` and `hand_to`, in that order."""

    def __init__(self, source: Path, checkpoint: str | float) -> None:
        self._source = source
        self._notices: list[str] = []
        self._checkpoints = trained(source, self._notices.append, checkpoint)
        self._first: Checkpoint | None = None

    def apply_to(self, drafted: Draft) -> Draft:
        """The new experiment, with the source's `[agent]` and `[perception]` as its defaults."""
        earlier = reopening.to_start_from(self._source, self._checkpoints)
        return transfer.with_agent_of(drafted, self._source, earlier)

    def load(self, setup: Setup) -> None:
        """Read the learner's state. Raises BadInput if it does not fit the new experiment."""
        saved = self._checkpoints.restore(transfer.KEPT_ROWS)
        assert saved is not None  # `trained` refuses a run without a checkpoint
        transfer.check_fit(setup, saved.weights, f"The weights of {self._source}")
        self._first = transfer.first_checkpoint(setup, self._source, saved)

    def hand_to(self, store: Store) -> None:
        """Make it the new run's first checkpoint, from which the learner starts."""
        assert self._first is not None
        store.checkpoints.keep(self._first, store.metrics.save())
        for notice in self._notices:
            store.notice(notice)
        store.notice(f"Starting from the agent of {self._source}, as of {self._checkpoints.description}.")
