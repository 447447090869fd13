"""The measurements and checks that the drill's scenarios share."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from midstride.drills.drill_run import START_S, DrillRun
from midstride.drills.event_log import STOPS
from midstride.drills.events import Event, EventKind
from midstride.drills.promises import Outcome, Promises
from midstride.runtime.durations import MILLISECOND, NEVER, SECOND, Nanos
from midstride.runtime.node import Plan

_LATE_SHARE = 0.01
_SETTLED_STEPS = 5


class FaultChecks:
    """Watches a run through one fault, and writes what it finds into an `Outcome`."""

    def __init__(self, run: DrillRun, plan: Plan, promises: Promises, outcome: Outcome) -> None:
        self.run = run
        self.plan = plan
        self.promises = promises
        self.outcome = outcome
        self.saved_version = 0
        """The version of the weights in the last checkpoint before the fault."""

    def worker_of(self, node: str) -> str:
        return self.plan.nodes[node].worker

    def require(self, kept: object, otherwise: str) -> None:
        """Unless `kept` is true, note a broken promise, and go on."""
        if not kept:
            self.outcome.broken.append(otherwise)

    def await_event(self, find: Callable[[], Event | None], promised_ns: Nanos, otherwise: str) -> Event:
        """Waits well beyond the promised time, so that a miss is measured too."""
        return self.run.wait(find, 4 * promised_ns / SECOND + 10, otherwise)

    def await_steady_state(self) -> None:
        """Wait until the agent has acted and learned for a few steps, and a command is in force."""
        log = self.run.log
        since_ns = time.monotonic_ns()
        self.run.sleep(self.plan.beat_ns // 2)

        def steady() -> bool:
            return log.command_in_force and len(list(log.after(since_ns, EventKind.LEARNED))) >= _SETTLED_STEPS

        self.run.wait(steady, START_S, "the agent is not acting and learning")

    def check_safe_in_time(self, began_ns: Nanos) -> Nanos:
        """Check that the device gets its safe action after the agent is lost, and return when it did."""
        log = self.run.log
        limit_ns = self.promises.safe_ns
        if limit_ns >= NEVER:
            return began_ns
        self.run.sleep(limit_ns)
        # With a long expiry a successor can be acting before the last command runs out, and no stop is needed.
        if not log.first(began_ns, *STOPS) and log.first_response(began_ns + limit_ns // 4, count_resets=False):
            return began_ns

        def find_stop() -> Event | None:
            stop = log.first(began_ns, *STOPS)
            if stop is None and not log.command_in_force:  # between episodes, the device is safe already
                return Event(EventKind.SAFE, began_ns)
            return stop

        stop = self.await_event(find_stop, limit_ns, "the device never got its safe action")
        earlier = [event for event in log.after(0, EventKind.COMMANDED, *STOPS) if event.at_ns < stop.at_ns]
        was_safe_already = bool(earlier) and earlier[-1].kind in STOPS
        taken_ns = 0 if was_safe_already else stop.at_ns - began_ns
        self.outcome.safe_ms = round(taken_ns / MILLISECOND, 1)
        self.require(taken_ns <= limit_ns, f"the safe action took longer than {limit_ns / MILLISECOND:g} ms")
        return began_ns + taken_ns

    def measure_safe(self, began_ns: Nanos, until_ns: Nanos = NEVER) -> None:
        """Note how soon the device was safe, if it was made so in this time."""
        stop = self.run.log.first(began_ns, *STOPS)
        if stop and stop.at_ns <= until_ns:
            self.outcome.safe_ms = round((stop.at_ns - began_ns) / MILLISECOND, 1)

    def check_recovery(self, what: str, began_ns: Nanos, back_ns: Nanos, limit_ns: Nanos) -> None:
        """The time that a device takes over its own reset is shown, but not held against the promise."""
        self.outcome.recover_s = max(round((back_ns - began_ns) / SECOND, 2), self.outcome.recover_s or 0)
        taken_ns = back_ns - began_ns - self.run.log.resetting_ns(began_ns, back_ns)
        self.require(taken_ns <= limit_ns, f"{what} took longer than {limit_ns / SECOND:g} s to resume")

    def check_learning_resumes(self, began_ns: Nanos) -> None:
        """Check that a new learner starts from the checkpoint, and publishes newer weights in time."""
        log = self.run.log
        limit_ns = self.promises.learning_ns
        restored = self.await_event(lambda: log.first(began_ns, EventKind.RESTORED), limit_ns, "no learner came back")
        self.require(restored.version >= self.saved_version, "the new learner did not start from the checkpoint")

        def find_update() -> Event | None:
            learned = log.after(restored.at_ns, EventKind.LEARNED)
            return next((event for event in learned if event.version > restored.version), None)

        update = self.run.wait(find_update, START_S, "learning did not resume")
        self.check_recovery("learning", began_ns, update.at_ns, limit_ns)

    def check_weights_kept(self, since_ns: Nanos, lost_worker: str, version_before: int) -> None:
        """Check that the actor has not gone back behind `version_before`, or behind the checkpoint if it was lost."""
        self.await_steady_state()
        least = self.saved_version if lost_worker == self.worker_of("actor") else version_before
        oldest = min(event.actor_version for event in self.run.log.after(since_ns, EventKind.LEARNED))
        self.require(oldest >= least, f"the actor fell back from weights of version {least} to {oldest}")

    @contextmanager
    def checking_on_time(self) -> Iterator[None]:
        """Check that 99% of the decisions in the block are on time. One may be late, as there may be under 100."""
        run = self.run
        missed_before = run.summary["missed"]
        on_time_before = run.count("on_time")
        yield
        run.sleep(2 * self.plan.beat_ns)
        missed = max(run.summary["missed"] - missed_before, 0)
        on_time = run.count("on_time") - on_time_before
        decisions = on_time + missed
        self.outcome.on_time = round(on_time / decisions, 4) if decisions else None
        self.require(missed <= max(1, _LATE_SHARE * decisions), "under 99% of decisions were on time")
