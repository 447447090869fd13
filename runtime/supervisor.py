"""The node that starts, watches and replaces workers, asks for checkpoints, and ends the run."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal, Protocol

from midstride.runtime.backlog import Backlog
from midstride.runtime.durations import MILLISECOND, NEVER, SECOND, Nanos
from midstride.runtime.errors import RunFailed
from midstride.runtime.faults import Fault
from midstride.runtime.messages import Beat, Checkpoint, Episode, Failure, Notice, Orders
from midstride.runtime.node import DRIVER, Context, Handler, Handover, Plan
from midstride.runtime.storage.store import Store

Status = Literal["starting", "running", "finished", "stopped", "failed"]
START_PATIENCE_NS = 120 * SECOND
SHORT_LIFE_NS = 10 * SECOND
CRASH_LOOP = 5
"""This many short lives in a row end the run."""
_CHECKS_PER_BEAT = 5
_SAVED_BYTES_PER_WORK = 2000  # for a step or an update, of which copying this much is a few percent
_SETTLE_NS = 100 * MILLISECOND  # for links to connect before the first tick, and to drain after the last
_END_PATIENCE_NS = 15 * SECOND
_REQUESTS_EVERY_NS = 10 * MILLISECOND


class Host(Protocol):
    """Where workers live. No call waits."""

    def start(self, worker: str, roster: Mapping[str, int], handover: Callable[[], Handover]) -> None:
        """Start a worker, once any earlier incarnation is surely gone. `handover` may read the disk."""
        ...

    def death(self, worker: str) -> str | None:
        """How the worker's present incarnation ended, if it has. Raises RunFailed if none can be started."""
        ...

    def starved_ns(self, worker: str) -> Nanos:
        """A running total of the time it has waited for a core."""
        ...

    def describe(self, worker: str) -> dict[str, Any]:
        """At least `host` and `pid`, and `waiting_for` while no host will do."""
        ...

    def kill(self, worker: str) -> None: ...

    def freeze(self, worker: str, duration_ns: Nanos) -> None: ...


@dataclass
class _Life:
    heard_ns: Nanos
    first_heard_ns: Nanos | None = None
    starved_ns: Nanos | None = None
    """At the last check, while it is overdue."""
    excused: bool = False
    """Whether this silence has already been put down to a long stall of the supervisor."""
    waited: bool = False
    """For a host."""
    short_before: int = 0
    ended: bool = False
    """For good."""
    starved_counted_ns: Nanos | None = None
    """The learner's total, when it was last added to the run's counts."""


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
        """If `thrifty`, large checkpoints are rarer: in a simulation, copying them would take most of the time.

        `judge` is asked about a run that has finished or was stopped. It gives the reason if that is a failure.
        """
        self._hardware, self._judge = hardware, judge
        self.backlog = Backlog(store.metrics)
        self._pauses = self._pauses_ordered = self._pauses_cleared = 0
        self.status: Status = "starting"
        self.cause = ""
        """Why the run failed."""
        self.over = False
        self.workers = plan.workers
        self.roster = dict.fromkeys([DRIVER, *plan.workers], 0)
        self._plan, self._store, self._metrics = plan, store, store.metrics
        self._faults, self._checkpoint_ns = faults, checkpoint_ns
        self._thrifty, self._save_due_work = thrifty, 0
        self._saver = next((node.worker for node in plan.nodes.values() if node.restores), None)
        self._world = plan.nodes["world"].worker
        self._patience_ns = {name: max(node.patience_ns for node in plan.on(name).values()) for name in plan.workers}
        self._lives: dict[str, _Life] = {}
        self._stop_requested = self._go = self._halted = self._host_lost = False
        self._suspect_until_ns = 0
        self._outcome: Status | None = None
        self._armed = self._asked = self._answered = 0
        self._last_save: int | None = None
        self._save_due_ns = self._orders_due_ns = self._end_by_ns = NEVER
        self._injected: dict[int, list[Any]] = {}
        self._fault_numbers = count()
        self._requested: deque[tuple[Fault, Callable[[Nanos], None]]] = deque()
        self.handlers: dict[type, Handler] = {
            Beat: self._on_beat,
            Episode: lambda episode: store.add_episode(self._metrics.add_episode(episode), episode.greedy),
            Notice: lambda notice: store.notice(notice.text),
            Failure: self._on_failure,
            Checkpoint: self._on_checkpoint,
        }

    def attach(self, context: Context, host: Host) -> "Supervisor":
        """Become the node of the driver's worker, and start the others."""
        self._context, self._host = context, host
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
            self._armed, self._pauses_cleared = world["halt_number"], world["pause"]

    def request_fault(self, fault: Fault, tell: Callable[[Nanos], None]) -> None:
        """Inject it at the next check, whatever its `at_ns`. `tell` gets the time, in the supervisor's thread."""
        self._requested.append((fault, tell))

    def abandon(self, cause: str) -> None:
        """The supervisor's own loop has ended, so the run has."""
        self._store.notice(cause)
        self.status, self.cause, self.over = "failed", self.cause or cause, True

    def gauges(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        pass

    def _world_gauges(self) -> dict[str, Any]:
        return self._metrics.gauges.get("world", {})

    def _start(self, worker: str, short_before: int = 0) -> None:
        self._lives[worker] = _Life(self._context.now(), short_before=short_before)
        counts, checkpoints = dict(self._metrics.counts), self._store.checkpoints
        restore = checkpoints.restore if worker == self._saver else lambda: None
        self._host.start(worker, dict(self.roster), lambda: Handover(counts, restore()))

    def _order(self) -> None:
        self._orders_due_ns = self._context.now() + self._plan.beat_ns
        stop, rows = self._outcome is not None, self._store.checkpoints.saved_rows
        faults = list(self._injected.values())
        self._pauses_ordered = pauses = self._pauses
        pause = pauses if pauses > self._pauses_cleared else 0
        self._context.send(
            Orders(dict(self.roster), self._go, stop, self.over, self._armed, self._asked, rows, faults, pause=pause)
        )

    def _on_beat(self, beat: Beat) -> None:
        now, life = self._context.now(), self._lives[beat.worker]
        life.heard_ns, life.starved_ns, life.excused = now, None, False
        self._metrics.add(beat)
        if "learner" in beat.gauges and self.backlog.hear(beat.gauges["learner"]["samples"], now):
            self._allow_time_to_end()
        if life.first_heard_ns is None:
            life.first_heard_ns = now
            self._order()
        gauges = self._metrics.gauges
        if self.status == "starting" and all(
            name in gauges and gauges[name].get("ready", True) for name in self._plan.nodes
        ):
            self.status = "running"
            self._context.at(now + _SETTLE_NS, self._begin)
        if any(node.get("done") for node in beat.gauges.values()):
            self._end("finished")
            self._on_halted()

    def _begin(self, _: Nanos) -> None:
        now, self._go = self._context.now(), True
        self._save_due_ns = now + self._checkpoint_ns
        for fault in self._faults:
            self._context.at(now + fault.at_ns, lambda _, fault=fault: self._inject(fault))  # type: ignore[misc]
        self._order()

    def _watch_requests(self, _: Nanos) -> None:
        """A request to halt hardware does not wait for the next check."""
        self._context.at(self._context.now() + _REQUESTS_EVERY_NS, self._watch_requests)
        self._pass_on_requests()

    def _pass_on_requests(self) -> None:
        if self._stop_requested:
            self._end("stopped")
        elif self._pauses != self._pauses_ordered:
            self._order()

    def _check(self, due: Nanos) -> None:
        now, interval_ns = self._context.now(), self._plan.beat_ns // _CHECKS_PER_BEAT
        self._context.at(now + interval_ns, self._check)
        self._pass_on_requests()
        for worker, life in list(self._lives.items()):
            # When this loop stood still, beats are unread. But a spinning worker can make it stand still for ever.
            if now - due > interval_ns and not life.excused:
                life.heard_ns = min(life.heard_ns + now - due, now)
                life.excused = now - due > self._plan.beat_ns and life.first_heard_ns is not None
            if not life.ended and (cause := self._death(worker) or self._silence(worker, life, now)):
                self._replace(worker, cause)
        self._store.watch_disk()
        while self._requested:
            fault, tell = self._requested.popleft()
            tell(self._context.now())
            self._inject(fault)
        wanted = now >= self._save_due_ns and self._work() >= self._save_due_work
        if wanted and self._asked == self._answered and self._outcome is None:
            self._save_due_ns = now + self._checkpoint_ns
            self._ask_to_save()
        elif now >= self._orders_due_ns:
            self._order()
            self._count_starvation()
        if now >= self._end_by_ns:
            self._store.notice("A worker did not answer at the end. The last checkpoint stands.")
            self._finish()

    def _count_starvation(self) -> None:
        """The learner has the lowest priority, so other programs can keep it from running. The diagnosis says so."""
        if self._saver is None or (life := self._lives[self._saver]).first_heard_ns is None or life.ended:
            return
        before, life.starved_counted_ns = life.starved_counted_ns, self._host.starved_ns(self._saver)
        if before is not None and life.starved_counted_ns > before:
            with self._metrics.lock:
                self._metrics.counts["learner_starved_ns"] += life.starved_counted_ns - before

    def _work(self) -> int:
        return int(self._metrics.counts["steps"] + self._metrics.gauges.get("learner", {}).get("updates", 0))

    def _death(self, worker: str) -> str | None:
        """Workers may outlive their host, and then still stop the device and save."""
        try:
            return None if self._host_lost else self._host.death(worker)
        except RunFailed as error:
            self._host_lost = True
            self._fail(str(error))
            return None

    def _silence(self, worker: str, life: _Life, now: Nanos) -> str | None:
        if life.first_heard_ns is None:
            if wanted := self._host.describe(worker).get("waiting_for"):  # the rest of the run goes on meanwhile
                if not life.waited:
                    self._store.notice(f"The {worker} is waiting for {wanted}.")
                life.heard_ns, life.waited = now, True
                return None if self._outcome is None else "has no host"
            return "did not start" if now - life.heard_ns > START_PATIENCE_NS else None
        if now - life.heard_ns > self._plan.beat_ns * 3 // 2:
            # Time spent waiting for a core on a crowded machine is not held against it, unless it is mostly running.
            before, life.starved_ns = life.starved_ns, self._host.starved_ns(worker)
            if before is not None and life.starved_ns - before > self._plan.beat_ns // _CHECKS_PER_BEAT * 3 // 4:
                life.heard_ns = min(life.heard_ns + life.starved_ns - before, now)
            elif before is not None and worker not in (self._world, self._saver):
                self._suspect_until_ns = now + 2 * self._plan.beat_ns
        patience_ns = self._patience_ns[worker]
        if worker == self._world and now < self._suspect_until_ns:
            # A stuck worker on the control core can silence the world too. Replacing that one may be enough.
            patience_ns += 3 * self._plan.beat_ns
        return f"made no progress for {patience_ns / SECOND:g}s" if now - life.heard_ns > patience_ns else None

    def _on_failure(self, failure: Failure) -> None:
        if failure.restart:
            self._replace(failure.worker, f"stopped: {failure.cause}")
        else:
            self._give_up(failure.worker, f"The {failure.worker} stopped: {failure.cause}", failure.traceback)

    def _replace(self, worker: str, cause: str) -> None:
        life = self._lives[worker]
        lived_ns = life.heard_ns - (life.first_heard_ns or life.heard_ns)
        short = life.short_before + 1 if lived_ns < SHORT_LIFE_NS else 0
        to_halt = worker == self._world and not (self._halted or self._host_lost)  # only its worker can stop a device
        if self._outcome is not None and not to_halt:
            self._retire(worker)
        elif short >= CRASH_LOOP:
            hint = " If its calls are meant to take that long, raise run.patience." if "progress" in cause else ""
            self._give_up(worker, f"The {worker} failed {short} times in a row. It last {cause.rstrip('.')}.{hint}")
        else:
            self._store.notice(f"The {worker} {cause.rstrip('.')}. Replacing it.")
            self._metrics.count(f"restarts.{worker}")
            if worker == self._world:
                self._store.count_episodes()
                world = self._world_gauges()
                if world.get("held") and world["halt_number"] != self._armed:
                    self.request_pause()  # or a successor that re-arms itself would move
            self.roster[worker] += 1
            self._order()  # fences the old incarnation
            self._start(worker, short)

    def _give_up(self, worker: str, cause: str, trace: str = "") -> None:
        self._fail(cause, trace)
        self._retire(worker)

    def _fail(self, cause: str, trace: str = "") -> None:
        self._store.notice(cause, trace)
        self.cause = self.cause or cause
        self._end("failed")
        self._outcome = "failed"

    def _retire(self, worker: str) -> None:
        self._lives[worker].ended = True
        self._host.kill(worker)
        if worker == self._world:
            self._on_halted()
        if worker == self._saver and self._last_save is not None:
            self._finish()

    def _end(self, outcome: Status) -> None:
        """The device stops first. Once it has, the learner saves."""
        if self._outcome is None:
            self._outcome = outcome
            self._allow_time_to_end()
            self._order()
            if not self._go:
                self._finish()

    def _allow_time_to_end(self) -> None:
        """Call it again on each sign of progress, since a starved learner is slow to store its queue."""
        if self._outcome is not None:
            self._end_by_ns = self._context.now() + _END_PATIENCE_NS + max(self._patience_ns.values())

    def _on_halted(self) -> None:
        if not self._halted:
            self._halted = True
            self._allow_time_to_end()
            self.backlog.expect_more(self._context.now())
            self._order()  # which each worker answers with its last counts
            self._context.at(self._context.now() + _SETTLE_NS, self._save_last)

    def _save_last(self, _: Nanos) -> None:
        if self._saver is None or self._lives[self._saver].ended:
            self._finish()
        elif self._asked != self._answered:  # its rows must arrive before later ones are asked for
            self._context.at(self._context.now() + _SETTLE_NS, self._save_last)
        elif not self.backlog.drained():
            self._order()
            self._context.at(self._context.now() + _SETTLE_NS, self._save_last)
        else:
            self._ask_to_save()
            self._last_save = self._asked

    def _ask_to_save(self) -> None:
        self._asked += self._saver is not None
        self._order()

    def _on_checkpoint(self, checkpoint: Checkpoint) -> None:
        if checkpoint.details["lineage"] != self.roster[self._saver or ""]:
            return  # it was already queued when its learner was replaced, and the new one starts from an earlier one
        self._answered = checkpoint.request
        self.backlog.note_saved(checkpoint.details["gauges"]["samples"])
        self._allow_time_to_end()
        with self._metrics.lock:
            self._metrics.gauges["learner"] = self._metrics.gauges["learner"] | checkpoint.details["gauges"]
        self._store.keep_checkpoint(checkpoint)
        if self._thrifty:
            self._save_due_work = self._work() + self._store.checkpoints.size_bytes // _SAVED_BYTES_PER_WORK
        if checkpoint.details["behind"] and checkpoint.request == self._asked:  # more rows than one message takes
            self._ask_to_save()
            self._last_save = self._last_save and self._asked
        elif checkpoint.request == self._last_save:
            self._finish()

    def _finish(self) -> None:
        if not self.over:
            self.backlog.count_lost()
            if self._outcome in ("finished", "stopped") and (cause := self._judge(self._outcome)):
                self._store.notice(cause)
                self.cause, self._outcome = cause, "failed"
        self.status, self.over = self._outcome or "failed", True
        self._order()

    def _inject(self, fault: Fault) -> None:
        if self._outcome is not None:
            return
        end_ns = self._context.now() + fault.duration_ns
        self._store.notice(f"Injected fault: {fault.kind} {fault.worker}".rstrip() + ".")
        if fault.kind == "kill":
            self._host.kill(fault.worker)
        elif fault.kind == "freeze":
            self._host.freeze(fault.worker, fault.duration_ns)
        elif fault.kind.startswith("disk"):
            self._store.injected.append(fault.kind)
            self._context.at(end_ns, lambda _: self._store.injected.remove(fault.kind))
        else:
            number, incarnation = next(self._fault_numbers), self.roster[fault.worker]
            self._injected[number] = [number, fault.worker, incarnation, fault.kind, fault.duration_ns, fault.amount]
            self._context.at(end_ns, lambda _: self._injected.__delitem__(number))
            self._order()
