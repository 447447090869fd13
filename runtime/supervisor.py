"""The node that starts, watches and replaces workers, asks for checkpoints, and ends the run.

A run ends in this order: the device halts, the learner takes its last transitions and saves, and the workers leave.
"""

from collections.abc import Callable, Sequence
from typing import Literal

from midstride.runtime.durations import MILLISECOND, NEVER, SECOND, Nanos
from midstride.runtime.errors import RunFailed
from midstride.runtime.faults import Fault
from midstride.runtime.messages import Beat, Checkpoint, Episode, Failure, Fields, Notice, Orders, SlowCall
from midstride.runtime.node import DRIVER, Context, Handler, Handover, Plan
from midstride.runtime.storage.store import Store
from midstride.runtime.supervision.backlog import Backlog
from midstride.runtime.supervision.checkpoint_schedule import CheckpointSchedule
from midstride.runtime.supervision.fault_schedule import FaultSchedule
from midstride.runtime.supervision.liveness import Host, Life, Liveness

Status = Literal["starting", "running", "finished", "stopped", "failed"]
CRASH_LOOP = 5
"""This many short lives in a row end the run."""
_SETTLE_NS = 100 * MILLISECOND  # for links to connect before the first tick, and to drain after the last
_END_PATIENCE_NS = 15 * SECOND
_REQUESTS_EVERY_NS = 10 * MILLISECOND


class Supervisor:
    """Other threads may read `status` and `cause`, and call the `request_` methods, which take no lock."""

    def __init__(
        self,
        plan: Plan,
        store: Store,
        faults: Sequence[Fault],
        checkpoint_ns: Nanos,
        thrifty: bool,
        hardware: bool,
        judge: Callable[[Status], str | None],
    ) -> None:
        """`checkpoint_ns` and `thrifty` are for the CheckpointSchedule.

        `judge` is asked about a run that has finished or was stopped. It gives the reason if that is a failure.
        """
        self.status: Status = "starting"
        self.cause = ""
        """Why the run failed."""
        self.refusal = ""
        """The world's own words, if it failed for a mistake in what the user gave."""
        self.over = False
        self.workers = plan.workers
        self.roster = dict.fromkeys([DRIVER, *plan.workers], 0)
        self.backlog = Backlog(store.metrics)
        self._plan = plan
        self._store = store
        self._metrics = store.metrics
        self._hardware = hardware
        self._judge = judge
        self._faults = FaultSchedule(faults, store, self.roster)
        self._saves = CheckpointSchedule(store, checkpoint_ns, thrifty)
        self._learner = next((node.worker for node in plan.nodes.values() if node.restores), None)
        self._world = plan.nodes["world"].worker
        self._stop_requested = self._go = self._halted = self._host_lost = False
        self._pauses = self._pauses_ordered = self._pauses_cleared = self._armed = 0
        self._outcome: Status | None = None
        """Set once the run is ending."""
        self._orders_due_ns = self._end_by_ns = NEVER
        self.handlers: dict[type, Handler] = {
            Beat: self._on_beat,
            Episode: lambda episode: store.add_episode(self._metrics.add_episode(episode), episode.greedy),
            Notice: lambda notice: store.notice(notice.text),
            Failure: self._on_failure,
            SlowCall: lambda call: self._liveness.hear_of_call(call, self._context.now()),
            Checkpoint: self._on_checkpoint,
        }

    def attach(self, context: Context, host: Host) -> "Supervisor":
        """Become the node of the driver's worker, and start the others."""
        self._context = context
        self._host = host
        self._liveness = Liveness(self._plan, host, self._store.notice)
        self._faults.attach(context, host, self._send_orders)
        for worker in self._plan.workers:
            self._start(worker)
        context.at(context.now(), self._check)
        if self._hardware:
            context.at(context.now(), self._watch_requests)
        return self

    def request_stop(self) -> None:
        self._stop_requested = True

    def request_pause(self) -> None:
        """Halt the device until it is armed, whatever `world.rearm` says."""
        self._pauses += 1

    def pause_pending(self) -> bool:
        """Whether the device may still be moving, although a pause was requested."""
        return self._go and not (self._halted or self.over) and self._world_gauges().get("pause") != self._pauses

    def request_arming(self, halt_number: int | None = None) -> None:
        """Clear the halt with this number in the summary, by default the present one. A later halt stands."""
        world = self._world_gauges()
        if world.get("needs_arming") and halt_number in (None, world["halt_number"]):
            self._armed = world["halt_number"]
            self._pauses_cleared = world["pause"]

    def request_fault(self, fault: Fault, tell: Callable[[Nanos], None]) -> None:
        """Inject it at the next check, whatever its `at_ns`. `tell` gets the time, in the supervisor's thread."""
        self._faults.requested.append((fault, tell))

    def abandon(self, cause: str) -> None:
        """The supervisor's own loop has ended, so the run has."""
        self._store.notice(cause)
        self.cause = self.cause or cause
        self.status = "failed"
        self.over = True

    def gauges(self) -> Fields:
        return {}

    def close(self) -> None:
        pass

    def _world_gauges(self) -> Fields:
        return self._metrics.gauges.get("world", {})

    def _start(self, worker: str, short_lives: int = 0) -> None:
        self._liveness.lives[worker] = Life(self._context.now(), short_lives)
        counts = dict(self._metrics.counts)
        restore = self._store.checkpoints.restore if worker == self._learner else lambda: None
        self._host.start(worker, dict(self.roster), lambda: Handover(counts, restore()))

    def _send_orders(self) -> None:
        self._orders_due_ns = self._context.now() + self._plan.beat_ns
        self._pauses_ordered = pauses = self._pauses
        orders = Orders(
            roster=dict(self.roster),
            go=self._go,
            stop=self._outcome is not None,
            leave=self.over,
            armed=self._armed,
            save=self._saves.asked,
            saved_rows=self._store.checkpoints.saved_rows,
            faults=list(self._faults.ordered.values()),
            pause=pauses if pauses > self._pauses_cleared else 0,
        )
        self._context.send(orders)

    def _on_beat(self, beat: Beat) -> None:
        now = self._context.now()
        self._metrics.add(beat)
        if "learner" in beat.gauges and self.backlog.hear(beat.gauges["learner"]["samples"], now):
            self._allow_time_to_end()
        if self._liveness.hear(beat.worker, now):
            self._send_orders()
        if self.status == "starting" and self._all_ready():
            self.status = "running"
            self._context.at(now + _SETTLE_NS, self._begin)
        if any(node.get("done") for node in beat.gauges.values()):
            self._end("finished")
            self._on_halted()

    def _all_ready(self) -> bool:
        gauges = self._metrics.gauges
        return all(name in gauges and gauges[name].get("ready", True) for name in self._plan.nodes)

    def _begin(self, _: Nanos) -> None:
        self._go = True
        self._saves.start_interval(self._context.now())
        self._faults.begin()
        self._send_orders()

    def _watch_requests(self, _: Nanos) -> None:
        """A request to halt hardware does not wait for the next check."""
        self._context.at(self._context.now() + _REQUESTS_EVERY_NS, self._watch_requests)
        self._pass_on_requests()

    def _pass_on_requests(self) -> None:
        if self._stop_requested:
            self._end("stopped")
        elif self._pauses != self._pauses_ordered:
            self._send_orders()

    def _check(self, due: Nanos) -> None:
        now, liveness = self._context.now(), self._liveness
        self._context.at(now + liveness.check_every_ns, self._check)
        self._pass_on_requests()
        for worker, life in list(liveness.lives.items()):
            liveness.excuse(life, now - due, now)
            if not life.retired:
                if life.call:
                    self._attend_slow_call(worker, now)
                cause = self._death(worker) or liveness.silence(worker, now, run_ending=self._outcome is not None)
                if cause:
                    self._replace(worker, cause)
        self._store.watch_disk()
        self._faults.inject_requested()
        if self._outcome is None and self._saves.due(now):
            self._saves.start_interval(now)
            self._ask_to_save()
        elif now >= self._orders_due_ns:
            self._send_orders()
            self._count_starvation()
        if now >= self._end_by_ns:
            self._store.notice("A worker did not answer at the end. The last checkpoint stands.")
            self._finish()

    def _attend_slow_call(self, worker: str, now: Nanos) -> None:
        """An ending run waits for a first update, unless the user stopped it. A halt waits for nothing."""
        self._allow_time_to_end()
        halt_wanted = self._outcome is not None or self.pause_pending()
        if self._stop_requested or (worker == self._world and halt_wanted):
            self._liveness.hurry(worker, now)

    def _count_starvation(self) -> None:
        """The learner has the lowest priority, so other programs can keep it from running. The diagnosis says so."""
        starved_ns = self._liveness.newly_starved_ns(self._learner) if self._learner else 0
        if starved_ns:
            with self._metrics.lock:
                self._metrics.counts["learner_starved_ns"] += starved_ns

    def _death(self, worker: str) -> str | None:
        """Workers may outlive their host, and then still stop the device and save."""
        try:
            return None if self._host_lost else self._host.death(worker)
        except RunFailed as error:
            self._host_lost = True
            self._fail(str(error))
            return None

    def _on_failure(self, failure: Failure) -> None:
        if failure.restart:
            self._replace(failure.worker, f"stopped: {failure.cause}")
        else:
            if failure.bad_input and failure.worker == self._world and not self.cause:
                self.refusal = failure.cause
            self._fail(f"The {failure.worker} stopped: {failure.cause}", failure.traceback)
            self._retire(failure.worker)

    def _replace(self, worker: str, cause: str) -> None:
        life = self._liveness.lives[worker]
        short_lives = life.short_lives()
        if worker == self._learner and worker != self._world and life.call:
            self._metrics.count("first_updates_lost")
        must_halt = worker == self._world and not (self._halted or self._host_lost)  # only its worker can stop a device
        if self._outcome is not None and not must_halt:
            self._retire(worker)
        elif short_lives >= CRASH_LOOP:
            hint = " If its calls are meant to take that long, raise run.patience." if "progress" in cause else ""
            self._fail(f"The {worker} failed {short_lives} times in a row. It last {cause.rstrip('.')}.{hint}")
            self._retire(worker)
        else:
            self._store.notice(f"The {worker} {cause.rstrip('.')}. Replacing it.")
            self._metrics.count(f"restarts.{worker}")
            if worker == self._world:
                self._store.count_episodes()
                world = self._world_gauges()
                if world.get("held") and world["halt_number"] != self._armed:
                    self.request_pause()  # or a successor that re-arms itself would move
            self.roster[worker] += 1
            self._send_orders()  # which fences the old incarnation
            self._start(worker, short_lives)

    def _fail(self, cause: str, traceback: str = "") -> None:
        self._store.notice(cause, traceback)
        self.cause = self.cause or cause
        self._end("failed")
        self._outcome = "failed"

    def _retire(self, worker: str) -> None:
        self._liveness.lives[worker].retired = True
        self._host.kill(worker)
        if worker == self._world:
            self._on_halted()
        if worker == self._learner and self._saves.last is not None:
            self._finish()

    def _end(self, outcome: Status) -> None:
        if self._outcome is None:
            self._outcome = outcome
            self._faults.closed = True
            self._allow_time_to_end()
            self._send_orders()
            if not self._go:
                self._finish()

    def _allow_time_to_end(self) -> None:
        """Call it again on each sign of progress, since a starved learner is slow to store its queue."""
        if self._outcome is not None:
            self._end_by_ns = self._context.now() + _END_PATIENCE_NS + max(self._liveness.patience_ns.values())

    def _on_halted(self) -> None:
        if not self._halted:
            self._halted = True
            self._allow_time_to_end()
            self.backlog.expect_more(self._context.now())
            self._send_orders()  # which each worker answers with its last counts
            self._context.at(self._context.now() + _SETTLE_NS, self._save_last)

    def _save_last(self, _: Nanos) -> None:
        if self._learner is None or self._liveness.lives[self._learner].retired:
            self._finish()
        elif self._saves.waiting:  # its rows must arrive before later ones are asked for
            self._context.at(self._context.now() + _SETTLE_NS, self._save_last)
        elif not self.backlog.drained():
            self._send_orders()
            self._context.at(self._context.now() + _SETTLE_NS, self._save_last)
        else:
            self._ask_to_save()
            self._saves.last = self._saves.asked

    def _ask_to_save(self) -> None:
        if self._learner is not None:
            self._saves.asked += 1
        self._send_orders()

    def _on_checkpoint(self, checkpoint: Checkpoint) -> None:
        if checkpoint.details["lineage"] != self.roster[self._learner or ""]:
            return  # it was already queued when its learner was replaced, and the new one starts from an earlier one
        saves = self._saves
        self.backlog.note_saved(checkpoint.details["gauges"]["samples"])
        self._allow_time_to_end()
        saves.keep(checkpoint)
        if checkpoint.details["behind"] and checkpoint.request == saves.asked:  # more rows than one message takes
            self._ask_to_save()
            if saves.last is not None:
                saves.last = saves.asked
        elif checkpoint.request == saves.last:
            self._finish()

    def _finish(self) -> None:
        if not self.over:
            self.backlog.count_lost()
            cause = self._judge(self._outcome) if self._outcome in ("finished", "stopped") else None
            if cause:
                self._store.notice(cause)
                self.cause = cause
                self._outcome = "failed"
        self.status = self._outcome or "failed"
        self.over = True
        self._send_orders()
