"""A scenario for each fault: how it is injected, and what must follow."""

import time
from collections.abc import Callable
from functools import partial

import psutil

from midstride.deploy.processes import alive, kill
from midstride.drills.checks import FaultChecks
from midstride.drills.drill_run import START_S, RunBroken
from midstride.drills.event_log import STOPS
from midstride.drills.events import BAD_READING, BAD_REWARD, EventKind
from midstride.drills.promises import Promises
from midstride.runtime.arrays import sha256
from midstride.runtime.durations import MILLISECOND, NEVER, SECOND, Nanos
from midstride.runtime.faults import Fault, FaultKind
from midstride.runtime.node import Plan
from midstride.runtime.storage.checkpoints import Checkpoints
from midstride.runtime.storage.run_folder import CHECKPOINTS, read_summary

Scenario = Callable[[FaultChecks], None]
FATAL_FAULTS: tuple[FaultKind, ...] = ("kill", "freeze", "spin")
"""Those for which the worker is to be replaced."""
_PAUSE_NS = 200 * MILLISECOND
_PARTITION_NS = 400 * MILLISECOND
_DISK_FAULT_NS = 3 * SECOND
_HALT_LIMIT_NS = SECOND
_ORPHAN_LIMIT_S = 10.0


def scenarios_for(plan: Plan, promises: Promises, waits_for_arming: bool) -> dict[tuple[str, str], Scenario]:
    """All that apply to a plan, by fault and worker, in the order in which they run.

    `waits_for_arming` says that the device must be armed again after its worker is replaced.
    """
    world, actor, learner = (plan.nodes[name].worker for name in ("world", "actor", "learner"))
    found: dict[tuple[str, str], Scenario] = {}

    def add_link_fault(kind: FaultKind, worker: str, amount: float, counter: str | None = None) -> None:
        duration_ns = _PARTITION_NS if kind == "partition" else promises.link_fault_ns
        found[kind, worker] = partial(_passing_fault, Fault(kind, worker, 0, duration_ns, amount), counter)

    for kind in FATAL_FAULTS:
        found |= {(kind, worker): partial(_lose_worker, kind, worker) for worker in plan.workers if worker != world}
    found["kill", world] = partial(_kill_world, waits_for_arming)
    for worker in plan.workers:
        found["pause", worker] = partial(_passing_fault, Fault("freeze", worker, 0, _PAUSE_NS, 0), None)
    if len(plan.workers) > 1:
        add_link_fault("delay", actor, min(2 * promises.expiry_ns, promises.link_fault_ns))
        add_link_fault("loss", actor, 0.5)
        add_link_fault("duplicate", actor, 3, "messages_fenced")
        add_link_fault("partition", actor, 1)
        add_link_fault("garbage", actor, 1, "frames_refused")
    found["nan", world] = _corrupt_samples
    if actor != world:
        add_link_fault("nan", actor, 1)
    if learner not in (actor, world):
        add_link_fault("nan", learner, 1, "weights_not_finite")
    first_stage = plan.nodes.get("stage-1")
    if first_stage and first_stage.worker not in (actor, world):
        add_link_fault("loss", first_stage.worker, 0.5)
        add_link_fault("nan", first_stage.worker, 1, "activations_not_finite")
    found["disk-full", ""] = partial(_disk_fault, "disk-full")
    found["disk-stall", ""] = partial(_disk_fault, "disk-stall")
    found["kill", "driver"] = partial(_kill_run, "driver")
    found["kill", "raylet"] = partial(_kill_run, "raylet")
    return found


def _lose_worker(kind: FaultKind, worker: str, checks: FaultChecks) -> None:
    """A worker other than the world's dies or hangs. It must be replaced, and no weights may be lost."""
    run = checks.run
    process = psutil.Process(run.summary["workers"][worker]["pid"])
    version_before = run.log.actor_version
    fault = Fault(kind, worker, 0, NEVER, 0)
    if list(checks.plan.on(worker)) == ["learner"]:
        with checks.checking_on_time():
            acting_since_ns = run.inject(fault)  # acting goes on throughout
            checks.check_learning_resumes(acting_since_ns)
    else:
        acting_since_ns = _interrupt_acting(fault, process, checks)
    checks.require(run.poll(lambda: not alive(process), 1), "the old process is still there")
    checks.check_weights_kept(acting_since_ns, worker, version_before)


def _interrupt_acting(fault: Fault, process: psutil.Process, checks: FaultChecks) -> Nanos:
    """Lose a worker that commands depend on, and return when acting resumed."""
    run = checks.run
    limit_ns = checks.promises.acting_ns
    began_ns = run.inject(fault)
    stopped_ns = checks.check_safe_in_time(began_ns)
    if fault.kind == "spin":  # it begins when the worker hears of it, so only a response from its successor counts
        run.wait(lambda: not alive(process), START_S, "the spinning worker was not replaced")
        stopped_ns = max(stopped_ns, time.monotonic_ns() - _PAUSE_NS)
    # The end of an episode does not pass through a pipeline's stages, so a reset does not show that one is back.
    nodes = checks.plan.on(fault.worker)
    find_response = partial(run.log.first_response, stopped_ns, count_resets="perception" in nodes or "actor" in nodes)
    back_ns = checks.await_event(find_response, limit_ns, "acting did not resume").at_ns
    checks.check_recovery("acting", began_ns, back_ns, limit_ns)
    if "learner" in nodes:
        checks.check_learning_resumes(began_ns)
    return back_ns


def _kill_world(waits_for_arming: bool, checks: FaultChecks) -> None:
    """The new world must first make the device safe, and then begin a new episode."""
    run, log = checks.run, checks.run.log
    limit_ns = checks.promises.world_ns
    worker = checks.worker_of("world")
    version_before = log.actor_version
    run.halt_expected = True
    began_ns = run.inject(Fault("kill", worker, 0, 0, 0))
    opened_ns = checks.await_event(lambda: log.first(began_ns, EventKind.OPENED), limit_ns, "no world came back").at_ns
    calls = (EventKind.RESET, EventKind.READ, EventKind.COMMANDED, *STOPS)
    first_call = checks.await_event(lambda: log.first(opened_ns, *calls), limit_ns, "the device was left alone")
    checks.require(first_call.kind in STOPS, "the new world did not begin by making the device safe")
    checks.outcome.safe_ms = round((first_call.at_ns - began_ns) / MILLISECOND, 1)
    free_since_ns = _rearm(opened_ns, checks) if waits_for_arming else began_ns
    run.halt_expected = False
    command = run.wait(lambda: log.first(opened_ns, EventKind.COMMANDED), START_S, "acting did not resume")
    checks.require(log.first(opened_ns, EventKind.RESET, EventKind.COMMANDED) != command, "no new episode began")
    checks.check_recovery("the world", free_since_ns, command.at_ns, limit_ns)
    checks.check_weights_kept(command.at_ns, worker, version_before)


def _rearm(opened_ns: Nanos, checks: FaultChecks) -> Nanos:
    """Check that the hardware stays still until it is armed. Then arm it, and return when."""
    run = checks.run
    run.wait(lambda: run.summary["needs_arming"], 5, "the hardware did not wait to be re-armed")
    run.sleep(3 * SECOND // 2)
    moved = run.log.first(opened_ns, EventKind.RESET, EventKind.COMMANDED)
    checks.require(not moved, "it moved before it was re-armed")
    if "replaced" not in run.summary["halted"]:  # the drill's arming covers only the halt that it caused
        raise RunBroken(f"the device halted for a cause of its own: {run.summary['halted']}")
    armed_ns = time.monotonic_ns()
    run.order("arm")
    run.wait(lambda: not run.summary["needs_arming"], 5, "re-arming had no effect")
    return armed_ns


def _passing_fault(fault: Fault, counter: str | None, checks: FaultChecks) -> None:
    """A short pause, or a fault on a worker's links. Acting must resume after it, and the run's `counter` must rise."""
    run = checks.run
    stops_before = run.count("safe_stops")
    counted_before = run.count(counter) if counter else 0
    began_ns = run.inject(fault)
    end_ns = began_ns + fault.duration_ns
    back_ns = run.wait(lambda: run.log.first_response(end_ns), START_S, "acting did not resume").at_ns
    checks.check_recovery("acting", end_ns, back_ns, checks.promises.acting_ns)
    if fault.kind != "loss" and run.poll(lambda: run.count("safe_stops") > stops_before, 0.3):
        checks.measure_safe(began_ns, back_ns)
    if fault.kind == "delay":
        run.sleep(round(fault.amount))  # the last of the late messages are still to come
    if counter:
        checks.require(run.poll(lambda: run.count(counter) > counted_before, 2), f"{counter} did not go up")


def _corrupt_samples(checks: FaultChecks) -> None:
    """The device gives NaN readings and infinite rewards, which must be counted and kept from the learner."""
    run = checks.run
    before = run.count("readings_not_finite")
    run.pipes.order_corruption((BAD_READING + BAD_REWARD) * 2)
    # A reading of whole numbers cannot hold NaN, so only the two rewards are sure to count.
    run.wait(lambda: run.count("readings_not_finite") >= before + 2, START_S, "bad samples were not counted")


def _disk_fault(kind: FaultKind, checks: FaultChecks) -> None:
    """Acting must go on, the user must be told, and saving must resume."""
    run = checks.run
    failed_before = run.count("saves_failed")
    with checks.checking_on_time():
        end_ns = run.inject(Fault(kind, "", 0, _DISK_FAULT_NS, 0)) + _DISK_FAULT_NS
        checks.require(run.poll(lambda: run.summary["save_trouble"], _DISK_FAULT_NS / SECOND), "nothing was shown")
        run.sleep(end_ns - time.monotonic_ns())
    steps = run.summary["steps"]
    run.wait(lambda: read_summary(run.out)["steps"] >= steps, 10, "saving did not resume")
    checks.outcome.recover_s = round((time.monotonic_ns() - end_ns) / SECOND, 2)
    checks.require(run.count("saves_failed") > failed_before, "the failed saves were not counted")


def _kill_run(victim: str, checks: FaultChecks) -> None:
    """The "driver" or the "raylet" dies. The device must halt, no process may be left, and `resume` must work."""
    run = checks.run
    run.wait(lambda: read_summary(run.out).get("weights_sha256"), 10, "no checkpoint reached the disk")
    processes = run.processes()
    victims = processes[:1] if victim == "driver" else [process for process in processes if process.name() == victim]
    run.end_expected = True
    began_ns = time.monotonic_ns()
    kill(victims)
    try:
        halt = run.poll(lambda: run.log.first(began_ns, EventKind.HALTED), 2 * _HALT_LIMIT_NS / SECOND)
        checks.require(halt and halt.at_ns - began_ns <= _HALT_LIMIT_NS, "the device was not halted within 1 s")
        checks.measure_safe(began_ns)
        left_s = _ORPHAN_LIMIT_S - (time.monotonic_ns() - began_ns) / SECOND
        run.poll(lambda: not any(map(alive, processes)), left_s)
        orphans = [process.name() for process in processes if alive(process)]
        checks.require(not orphans, f"left running after {_ORPHAN_LIMIT_S:g} s: {', '.join(orphans)}")
    finally:
        kill(processes)
    if victim != "driver":
        checks.require(read_summary(run.out)["status"] == "failed", "the summary does not say that the run failed")
    _check_resume(checks)


def _check_resume(checks: FaultChecks) -> None:
    """Resume the killed run, check that it learns on from its checkpoint, and stop it."""
    run = checks.run
    checkpoints = Checkpoints(run.out / CHECKPOINTS, notice=checks.outcome.broken.append)
    checkpoints.open()
    assert checkpoints.details
    saved_samples = checkpoints.details["gauges"]["samples"]
    checks.outcome.samples_lost = run.log.samples - saved_samples
    resumed_ns = time.monotonic_ns()
    run.start(resume=True)
    same_weights = run.summary["weights_sha256"] == sha256(checkpoints.weights or {})
    from_checkpoint = same_weights and run.summary["samples"] >= saved_samples
    checks.require(from_checkpoint, "`resume` did not start from the checkpoint")
    run.wait(lambda: run.summary["samples"] > saved_samples, START_S, "`resume` learned nothing")
    checks.outcome.recover_s = round((time.monotonic_ns() - resumed_ns) / SECOND, 2)
    run.stop()
