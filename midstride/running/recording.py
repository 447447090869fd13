"""Joins the recording, and TensorBoard, to a run that has a folder."""

from dataclasses import replace
from pathlib import Path

from gymnasium.spaces import flatdim

from midstride.reports.tensorboard import TensorBoardLog, remove_oldest
from midstride.running.setup import Setup
from midstride.runtime.durations import NEVER, nanos
from midstride.runtime.errors import explain
from midstride.runtime.messages import Message, Orders
from midstride.runtime.node import Context, Plan, Tracing
from midstride.runtime.recording.mcap_files import SHARE
from midstride.runtime.recording.recorder import Recorder
from midstride.runtime.storage.run_folder import EXPERIMENT, REPORT
from midstride.runtime.storage.store import Store

VIRTUAL_PERIODS = 2000
"""On the virtual clock, calls are recorded for this long: enough for the report, at little cost in speed."""
_BATCH_BYTES = 2**14
_BEHIND_BYTES = 2**22
_LARGEST_KEYFRAME_BYTES = 250_000_000
_BOARD_BYTES = 500_000  # the scalars may take this much after the recording has no room left


def _tracing(setup: Setup, plan: Plan, bound_bytes: int) -> Tracing:
    run, period_ns = setup.experiment.run, nanos(setup.problem.period_s)
    keyframe_bytes = min(bound_bytes // SHARE, _LARGEST_KEYFRAME_BYTES)
    if run.clock == "wall":
        return Tracing(period_ns, _BATCH_BYTES, keyframe_bytes, NEVER)
    # Batches that leave with the beats keep the virtual clock's order of events as it is without a recording.
    bytes_per_beat = 8 * flatdim(setup.observation_space) * plan.beat_ns // period_ns
    batch_bytes = None if bytes_per_beat < keyframe_bytes else _BATCH_BYTES
    return Tracing(period_ns, batch_bytes, keyframe_bytes, NEVER if run.replayable else VIRTUAL_PERIODS * period_ns)


class RecordingWriter:
    """Owns the recorder and the TensorBoard log. Run its `plan`, which has tracing added."""

    def __init__(self, store: Store, folder: Path, setup: Setup, plan: Plan) -> None:
        run = setup.experiment.run
        bound_bytes = int(run.recording.removesuffix("MB")) * 10**6
        self.plan = replace(plan, tracing=_tracing(setup, plan, bound_bytes) if bound_bytes else None)
        about = {"experiment": (folder / EXPERIMENT).read_text("utf-8"), "device": setup.device_spec}
        period_ns = nanos(setup.problem.period_s)
        self.recorder = Recorder(folder, plan, period_ns, bound_bytes, store, about, virtual=run.clock == "virtual")
        self._store = store
        self._notices = 0
        self._board = TensorBoardLog(folder) if run.tensorboard else None
        if self._board:
            self.recorder.sinks.append(self._board.add)
        self._troubled = False
        self._folder = folder
        store.expendable += [self._remove_report, self._remove_scalars]

    def ordering(self, context: Context) -> Context:
        """The supervisor's context, with the recorder's wish for keyframes added to its orders."""

        def send(orders: Message) -> None:
            assert isinstance(orders, Orders)
            context.send(orders._replace(keyframe=self.recorder.keyframe))

        return replace(context, send=send)

    @property
    def behind(self) -> bool:
        """Whether to `write` at once. A simulation makes images faster than any schedule would store them."""
        return self.recorder.waiting_bytes > _BEHIND_BYTES and not self._troubled

    def write(self, last: bool) -> None:
        """It never raises: checkpoints are written next, and matter more."""
        self._pass_on_notices()
        try:
            self.recorder.write(last, self._store.notice)
            if self._board and self._store.room_bytes() > -_BOARD_BYTES:
                self._board.flush()
            elif self._board:
                self._store.notice_once("The disk is nearly full, so TensorBoard's scalars are not being written.")
        except Exception as error:
            if not self._troubled:
                cause = error.strerror if isinstance(error, OSError) and error.strerror else explain(error)
                self._store.notice(f"Cannot write the recording: {cause}.")
            self._troubled = True
        else:
            self._troubled = False

    def _pass_on_notices(self) -> None:
        metrics = self._store.metrics
        with metrics.lock:
            new = metrics.counts["notices"] - self._notices
            self._notices += new
            if new:
                for text in list(metrics.notices)[-new:]:
                    self.recorder.note(text)

    def _remove_report(self) -> bool:
        """That of an earlier stretch. This one ends with its own."""
        found = (self._folder / REPORT).is_file()
        if found:
            (self._folder / REPORT).unlink()
        return found

    def _remove_scalars(self) -> bool:
        removed = remove_oldest(self._folder)
        if removed:
            self._store.notice_once("The disk is full, so TensorBoard's scalars were removed to save a checkpoint.")
        return removed
