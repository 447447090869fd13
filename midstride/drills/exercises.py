"""One exercise for each fault: how it is injected, what is measured, and what was promised."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import psutil

from midstride.deploy.processes import alive
from midstride.drills.ground import START_S, Broken, DrillRun, kill
from midstride.drills.notes import BAD_READING, BAD_REWARD, Kind, Note
from midstride.drills.record import RELEASES
from midstride.running.prepare import Setup
from midstride.runtime.arrays import sha256
from midstride.runtime.durations import MILLISECOND, NEVER, SECOND, Nanos, nanos
from midstride.runtime.faults import Fault, FaultKind
from midstride.runtime.node import Plan
from midstride.runtime.storage.checkpoints import Checkpoints
from midstride.runtime.storage.run_folder import CHECKPOINTS, read_summary

_NOMINAL_PERIOD_NS = 10 * MILLISECOND
_PAUSE_NS, _DISK_NS = 200 * MILLISECOND, 3 * SECOND
_HALT_NS, _ORPHANS_S, _SPARE_S = SECOND, 10.0, 15.0
_LATE_SHARE = 0.01


@dataclass(frozen=True)
class Promises:
    """At a 10 ms period with 50 ms expiry: safe within 70 ms, acting within 3 s, learning and a world within 5 s."""

    period_ns: Nanos
    expiry_ns: Nanos
    safe_ns: Nanos
    acting_ns: Nanos
    learning_ns: Nanos
    world_ns: Nanos

    @classmethod
    def of(cls, setup: Setup, plan: Plan) -> "Promises":
        period_ns, expiry_ns = nanos(setup.problem.period_s), nanos(setup.experiment.world.expiry or 0)
        slower_ns = 3 * max(0, period_ns - _NOMINAL_PERIOD_NS) + nanos(setup.latency_s)
        return cls(
            period_ns,
            expiry_ns,
            safe_ns=min(expiry_ns + 2 * max(period_ns, _NOMINAL_PERIOD_NS), NEVER),
            acting_ns=plan.nodes["actor"].patience_ns + 2 * SECOND + slower_ns,
            learning_ns=plan.nodes["learner"].patience_ns + 3 * SECOND + slower_ns,
            world_ns=5 * SECOND + slower_ns,
        )


@dataclass
class Outcome:
    fault: str
    worker: str
    safe_ms: float | None = None
    """From the fault until the device was in its safe action or halted. None if it had no need to be."""
    recover_s: float | None = None
    samples_lost: int | None = None
    on_time: float | None = None
    """During the fault, where acting is to go on."""
    broken: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.broken


class Exercises:
    def __init__(self, ground: DrillRun, setup: Setup, plan: Plan) -> None:
        self.promises = Promises.of(setup, plan)
        self._ground, self._plan = ground, plan
        self._manual = setup.problem.hardware and setup.experiment.world.rearm == "manual"
        self._world, self._actor, self._learner = (plan.nodes[name].worker for name in ("world", "actor", "learner"))
        self._spell_ns = max(SECOND // 2, 10 * self.promises.period_ns)
        """Long enough for a fault on a link to meet several messages."""
        self._outcome = Outcome("", "")
        self._saved_version = 0

    def all(self) -> dict[tuple[str, str], Callable[[], None]]:
        """By fault and worker, in the order in which they run."""
        workers, actor = self._plan.workers, self._actor
        found: dict[tuple[str, str], Callable[[], None]] = {}
        kinds: tuple[FaultKind, ...] = ("kill", "freeze", "spin")
        for kind in kinds:
            found |= {(kind, name): partial(self._lose, kind, name) for name in workers if name != self._world}
        found["kill", self._world] = self._kill_world
        found |= {("pause", name): partial(self._pause, name) for name in workers}
        if len(workers) > 1:
            late_ns = min(2 * self.promises.expiry_ns, self._spell_ns)
            found["delay", actor] = partial(self._on_links, "delay", actor, late_ns)
            found["loss", actor] = partial(self._on_links, "loss", actor, 0.5)
            found["duplicate", actor] = partial(self._on_links, "duplicate", actor, 3, "messages_fenced")
            found["partition", actor] = partial(self._on_links, "partition", actor, 1)
            found["garbage", actor] = partial(self._on_links, "garbage", actor, 1, "frames_refused")
        found["nan", self._world] = self._spoil_samples
        if actor != self._world:
            found["nan", actor] = partial(self._on_links, "nan", actor, 1)
        if self._learner not in (actor, self._world):
            found["nan", self._learner] = partial(self._on_links, "nan", self._learner, 1, "weights_not_finite")
        if "stage-1" in self._plan.nodes and (stage := self._plan.nodes["stage-1"].worker) not in (actor, self._world):
            found["loss", stage] = partial(self._on_links, "loss", stage, 0.5)
            found["nan", stage] = partial(self._on_links, "nan", stage, 1, "activations_not_finite")
        found["disk-full", ""] = partial(self._on_disk, "disk-full")
        found["disk-stall", ""] = partial(self._on_disk, "disk-stall")
        return found | {("kill", name): partial(self._kill_run, name) for name in ("driver", "raylet")}

    def perform(self, fault: str, worker: str) -> Outcome:
        """After a promise is `Broken`, or the run was killed, the next exercise starts another run."""
        ground, promises = self._ground, self.promises
        outcome = self._outcome = Outcome(fault, worker)
        try:
            if not ground.witnessed:
                ground.start()
                ground.wait(lambda: (ground.summary["saved"] or {}).get("samples"), START_S, "nothing was saved")
                ground.look_for(lambda: not ground.summary["waiting"], 10)  # better with an agent that is training
            # One fault at a time: the run has got over the last when it has a spare process again.
            ground.look_for(lambda: ground.record.spares > sum(self._restarts().values()), _SPARE_S)
            self._settle()
            record, unlearned, restarts = ground.record, ground.record.unlearned, self._restarts()
            self._saved_version = ground.summary["saved"]["version"]
            record.turn_page()
            self.all()[fault, worker]()
            if ground.witnessed:
                self._settle()
                outcome.samples_lost = max(record.unlearned - unlearned, 0)
                restarts[worker] = restarts.get(worker, 0) + (fault in ("kill", "freeze", "spin"))
                for name, count in self._restarts().items():
                    self._promise(count <= restarts[name], f"the {name} was restarted without need")
            stands_still = worker == self._world and fault in ("kill", "pause")
            safe_ns = NEVER if stands_still else promises.safe_ns
            outcome.broken += record.breaches(promises.period_ns, promises.expiry_ns, safe_ns)
        except Broken as broken:
            outcome.broken.append(str(broken))
            ground.stop()
            ground.given_up = True
        return outcome

    def _lose(self, kind: FaultKind, worker: str) -> None:
        ground, record, promises = self._ground, self._ground.record, self.promises
        process, held = psutil.Process(ground.summary["workers"][worker]["pid"]), record.actor_version
        fault = Fault(kind, worker, 0, NEVER, 0)
        if list(self._plan.on(worker)) == ["learner"]:
            with self._on_time():
                since_ns = ground.inject(fault)  # acting goes on, so its weights count from the fault
                self._learning_again(since_ns)
        else:
            began_ns = ground.inject(fault)
            safe_ns = self._safe_after(began_ns, promises.safe_ns) if promises.safe_ns < NEVER else began_ns
            if kind == "spin":  # it begins when the worker hears of it, so only an answer from its successor counts
                ground.wait(lambda: not alive(process), START_S, "the spinning worker was not replaced")
                safe_ns = max(safe_ns, time.monotonic_ns() - _PAUSE_NS)
            endings = bool(self._plan.on(worker).keys() & {"perception", "actor"})  # they do not pass through stages
            answer = partial(record.answer, safe_ns, endings)
            since_ns = self._await(answer, promises.acting_ns, "acting did not resume").at_ns
            self._recovered("acting", began_ns, since_ns, promises.acting_ns)
            if worker == self._learner:
                self._learning_again(began_ns)
        self._promise(ground.look_for(lambda: not alive(process), 1), "the old process is still there")
        self._check_weights(since_ns, self._saved_version if worker == self._actor else held)

    def _kill_world(self) -> None:
        ground, record, promises = self._ground, self._ground.record, self.promises
        ground.may_halt, held = True, record.actor_version
        began_ns = since_ns = ground.inject(Fault("kill", self._world, 0, 0, 0))
        opened = self._await(lambda: record.first(began_ns, Kind.OPENED), promises.world_ns, "no world came back")
        calls = (Kind.RESET, Kind.READ, Kind.COMMANDED, *RELEASES)
        first = self._await(lambda: record.first(opened.at_ns, *calls), promises.world_ns, "the device was left alone")
        self._promise(first.kind in RELEASES, "the new world did not begin by making the device safe")
        self._outcome.safe_ms = round((first.at_ns - began_ns) / MILLISECOND, 1)
        if self._manual:
            ground.wait(lambda: ground.summary["needs_arming"], 5, "the hardware did not wait to be re-armed")
            ground.idle(3 * SECOND // 2)
            self._promise(not record.first(opened.at_ns, Kind.RESET, Kind.COMMANDED), "it moved before it was re-armed")
            if "replaced" not in ground.summary["halted"]:  # the drill's arming covers only the halt that it caused
                raise Broken(f"the device halted for a cause of its own: {ground.summary['halted']}")
            since_ns = time.monotonic_ns()
            ground.order("arm")
            ground.wait(lambda: not ground.summary["needs_arming"], 5, "re-arming had no effect")
        ground.may_halt = False
        back = ground.wait(lambda: record.first(opened.at_ns, Kind.COMMANDED), START_S, "acting did not resume")
        self._promise(record.first(opened.at_ns, Kind.RESET, Kind.COMMANDED) != back, "no new episode began")
        self._recovered("the world", since_ns, back.at_ns, promises.world_ns)
        self._check_weights(back.at_ns, self._saved_version if self._actor == self._world else held)

    def _pause(self, worker: str) -> None:
        self._sit_out(Fault("freeze", worker, 0, _PAUSE_NS, 0))

    def _on_links(self, kind: FaultKind, worker: str, amount: float, counted: str = "") -> None:
        ground = self._ground
        before = ground.count(counted)
        self._sit_out(Fault(kind, worker, 0, 2 * _PAUSE_NS if kind == "partition" else self._spell_ns, amount))
        if counted:
            self._promise(ground.look_for(lambda: ground.count(counted) > before, 2), f"{counted} did not go up")

    def _spoil_samples(self) -> None:
        ground = self._ground
        before = ground.count("readings_not_finite")
        ground.pipes.spoil((BAD_READING + BAD_REWARD) * 2)
        # A reading of whole numbers cannot be spoilt, but the rewards always are.
        ground.wait(lambda: ground.count("readings_not_finite") >= before + 2, START_S, "bad samples were not counted")

    def _on_disk(self, kind: FaultKind) -> None:
        ground = self._ground
        before = ground.count("saves_failed")
        with self._on_time():
            end_ns = ground.inject(Fault(kind, "", 0, _DISK_NS, 0)) + _DISK_NS
            self._promise(
                ground.look_for(lambda: ground.summary["save_trouble"], _DISK_NS / SECOND), "nothing was shown"
            )
            ground.idle(end_ns - time.monotonic_ns())
        steps = ground.summary["steps"]
        ground.wait(lambda: read_summary(ground.out)["steps"] >= steps, 10, "saving did not resume")
        self._outcome.recover_s = round((time.monotonic_ns() - end_ns) / SECOND, 2)
        self._promise(ground.count("saves_failed") > before, "the failed saves were not counted")

    def _kill_run(self, victim: str) -> None:
        ground, record = self._ground, self._ground.record
        ground.wait(lambda: read_summary(ground.out).get("weights_sha256"), 10, "no checkpoint reached the disk")
        processes = ground.processes()
        victims = (
            processes[:1] if victim == "driver" else [process for process in processes if process.name() == victim]
        )
        ground.may_end, began_ns = True, time.monotonic_ns()
        kill(victims)
        try:
            halted = ground.look_for(lambda: record.first(began_ns, Kind.HALTED), 2 * _HALT_NS / SECOND)
            self._promise(halted and halted.at_ns - began_ns <= _HALT_NS, "the device was not halted within 1 s")
            self._note_safe(began_ns, NEVER)
            left_s = _ORPHANS_S - (time.monotonic_ns() - began_ns) / SECOND
            ground.look_for(lambda: not any(map(alive, processes)), left_s)
            orphans = [process.name() for process in processes if alive(process)]
            self._promise(not orphans, f"left running after {_ORPHANS_S:g} s: {', '.join(orphans)}")
        finally:
            kill(processes)
        ended = victim == "driver" or read_summary(ground.out)["status"] == "failed"
        self._promise(ended, "the summary does not say that the run failed")
        checkpoints = Checkpoints(ground.out / CHECKPOINTS, self._outcome.broken.append)
        checkpoints.open()
        assert checkpoints.details
        saved, resumed_ns = checkpoints.details["gauges"], time.monotonic_ns()
        self._outcome.samples_lost = record.samples - saved["samples"]
        ground.start(resume=True)
        summary = ground.summary
        same = summary["samples"] >= saved["samples"] and summary["weights_sha256"] == sha256(checkpoints.weights or {})
        self._promise(same, "`resume` did not start from the checkpoint")
        ground.wait(lambda: ground.summary["samples"] > saved["samples"], START_S, "`resume` learned nothing")
        self._outcome.recover_s = round((time.monotonic_ns() - resumed_ns) / SECOND, 2)
        ground.stop()

    def _sit_out(self, fault: Fault) -> None:
        """A fault that passes, and that nothing is to be replaced for."""
        ground, stops = self._ground, self._ground.count("safe_stops")
        began_ns = ground.inject(fault)
        end_ns = began_ns + fault.duration_ns
        back = ground.wait(lambda: ground.record.answer(end_ns), START_S, "acting did not resume")
        self._recovered("acting", end_ns, back.at_ns, self.promises.acting_ns)
        if fault.kind != "loss" and ground.look_for(lambda: ground.count("safe_stops") > stops, 0.3):
            self._note_safe(began_ns, back.at_ns)
        if fault.kind == "delay":
            ground.idle(round(fault.amount))  # the last of the late messages are still to come

    def _learning_again(self, began_ns: Nanos) -> None:
        ground, record, limit_ns = self._ground, self._ground.record, self.promises.learning_ns
        made = self._await(lambda: record.first(began_ns, Kind.RESTORED), limit_ns, "no learner came back")
        version = made.values[1]
        self._promise(version >= self._saved_version, "the new learner did not start from the checkpoint")
        trained = ground.wait(
            lambda: next((note for note in record.after(made.at_ns, Kind.LEARNED) if note.values[1] > version), None),
            START_S,
            "learning did not resume",
        )
        self._recovered("learning", began_ns, trained.at_ns, limit_ns)

    def _check_weights(self, since_ns: Nanos, least: int) -> None:
        self._settle()
        versions = [note.values[2] for note in self._ground.record.after(since_ns, Kind.LEARNED)]
        self._promise(min(versions) >= least, f"the actor fell back from weights of version {least} to {min(versions)}")

    def _safe_after(self, began_ns: Nanos, limit_ns: Nanos) -> Nanos:
        record = self._ground.record
        self._ground.idle(limit_ns)
        # With a long expiry a successor can be acting before the last command runs out, and no stop is needed.
        if not record.first(began_ns, *RELEASES) and record.answer(began_ns + limit_ns // 4, endings=False):
            return began_ns
        # Between episodes the device is safe already, and the first reading of the next one says so again.
        safe = self._await(
            lambda: record.first(began_ns, *RELEASES) or (None if record.commanded else Note(Kind.SAFE, began_ns)),
            limit_ns,
            "the device never got its safe action",
        )
        earlier = [note.kind for note in record.after(0, Kind.COMMANDED, *RELEASES) if note.at_ns < safe.at_ns]
        taken_ns = 0 if earlier[-1:] and earlier[-1] in RELEASES else safe.at_ns - began_ns
        self._outcome.safe_ms = round(taken_ns / MILLISECOND, 1)
        self._promise(taken_ns <= limit_ns, f"the safe action took longer than {limit_ns / MILLISECOND:g} ms")
        return began_ns + taken_ns

    def _note_safe(self, began_ns: Nanos, until_ns: Nanos) -> None:
        if (safe := self._ground.record.first(began_ns, *RELEASES)) and safe.at_ns <= until_ns:
            self._outcome.safe_ms = round((safe.at_ns - began_ns) / MILLISECOND, 1)

    def _recovered(self, what: str, began_ns: Nanos, back_ns: Nanos, limit_ns: Nanos) -> None:
        """The time that a device takes over its own reset is shown, but not held against the promise."""
        self._outcome.recover_s = max(round((back_ns - began_ns) / SECOND, 2), self._outcome.recover_s or 0)
        taken_ns = back_ns - began_ns - self._ground.record.resetting_ns(began_ns, back_ns)
        self._promise(taken_ns <= limit_ns, f"{what} took longer than {limit_ns / SECOND:g} s to resume")

    @contextmanager
    def _on_time(self) -> Iterator[None]:
        """A few seconds may hold under 100 decisions, so a single late one never breaks the promise."""
        ground = self._ground
        missed, timely = ground.summary["missed"], ground.count("on_time")
        yield
        ground.idle(2 * self._plan.beat_ns)
        missed, timely = max(ground.summary["missed"] - missed, 0), ground.count("on_time") - timely
        self._outcome.on_time = round(timely / (timely + missed), 4) if timely + missed else None
        self._promise(missed <= max(1, _LATE_SHARE * (timely + missed)), "under 99% of decisions were on time")

    def _settle(self) -> None:
        """Until the agent has acted and learned for a few steps, and a command is in force."""
        ground, record, since_ns = self._ground, self._ground.record, time.monotonic_ns()
        ground.idle(self._plan.beat_ns // 2)
        ground.wait(
            lambda: record.commanded and len(list(record.after(since_ns, Kind.LEARNED))) >= 5,
            START_S,
            "the agent is not acting and learning",
        )

    def _await(self, look: Callable[[], Note | None], promised_ns: Nanos, otherwise: str) -> Note:
        """Well beyond the promise, so that a miss is measured too."""
        return self._ground.wait(look, 4 * promised_ns / SECOND + 10, otherwise)

    def _restarts(self) -> dict[str, int]:
        return {name: worker["restarts"] for name, worker in self._ground.summary["workers"].items()}

    def _promise(self, kept: object, otherwise: str) -> None:
        if not kept:
            self._outcome.broken.append(otherwise)
