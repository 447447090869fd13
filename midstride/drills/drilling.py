"""`drill`: picks the scenarios, runs them one after another, and prints what they found."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, replace

from midstride.config.experiment import Experiment
from midstride.config.load import Target, draft
from midstride.config.usercode import importing
from midstride.drills.checks import FaultChecks
from midstride.drills.drill_run import START_S, DrillRun, RunBroken
from midstride.drills.promises import Outcome, Promises
from midstride.drills.scenarios import FATAL_FAULTS, Scenario, scenarios_for
from midstride.running.dry_run import dry_run
from midstride.running.launch import Arming, check_armed
from midstride.running.plan import PlanBuilder
from midstride.running.prepare import set_up
from midstride.runtime.durations import MILLISECOND, NEVER, SECOND
from midstride.runtime.errors import BadInput
from midstride.runtime.json_types import JsonObject
from midstride.runtime.storage.files import scratch_folder
from midstride.runtime.storage.run_folder import EXPERIMENT

_LONGEST_CHECKPOINT_S = 2.0
_LONGEST_PERIOD_S = 5.0
_SPARE_TIMEOUT_S = 15.0
_ROW = "{:24}{:>10}{:>11}{:>14}{:>9}  {}"


@dataclass(frozen=True)
class Drill:
    """The result of `drill`. Printed, it is a table."""

    promises: Promises
    outcomes: list[Outcome]

    @property
    def ok(self) -> bool:
        return all(outcome.ok for outcome in self.outcomes)

    def as_json(self) -> JsonObject:
        promises = {
            name.replace("_ns", "_ms"): None if value >= NEVER else value / MILLISECOND
            for name, value in asdict(self.promises).items()
        }
        faults = [asdict(outcome) | {"ok": outcome.ok} for outcome in self.outcomes]
        return {"ok": self.ok, "promises": promises, "faults": faults}

    def __str__(self) -> str:
        return "\n".join([_heading(self.promises), *map(_row, self.outcomes), _verdict(self.outcomes)])


def drill(
    target: Target,
    *,
    faults: Iterable[str] = (),
    period: str | None = None,
    set: Mapping[str, object] | None = None,
    arm: Arming = False,
    quiet: bool = False,
) -> Drill:
    """Run the target on the wall clock, in a scratch folder, and inject one fault after another.

    Each of `faults` picks by fault, by worker, or by both, as in "kill:actor". The default is all. With `arm`,
    hardware is also re-armed after each halt that the drill itself causes. Raises BadInput.
    """
    if script := importing.get():
        raise BadInput(f'{script} starts a drill when it is imported. Put that under `if __name__ == "__main__":`.')
    drafted = draft(target, {**(set or {}), "world.period": period, "run.clock": "wall", "faults": []})
    with set_up(drafted) as setup:
        setup = dry_run(setup, acting=True, learning=True)
        plan = PlanBuilder(setup).plan(0)
    if setup.problem.period_s > _LONGEST_PERIOD_S:
        raise BadInput(f"A drill would take too long at a period over {_LONGEST_PERIOD_S:g}s. Give a shorter --period.")
    hardware = setup.problem.hardware
    promises = Promises.of(setup, plan)
    scenarios = scenarios_for(plan, promises, waits_for_arming=hardware and setup.experiment.world.rearm == "manual")
    picked = _pick(list(scenarios), [faults] if isinstance(faults, str) else list(faults))
    check_armed(setup, arm)

    def say(text: str) -> None:
        if not quiet:
            print(text, flush=True)

    say(_heading(promises))
    outcomes = []
    with scratch_folder() as folder, closing(DrillRun(folder)) as run:
        (folder / EXPERIMENT).write_text(_endless(setup.experiment).toml(), encoding="utf-8")
        for fault, worker in picked:
            outcome = Outcome(fault, worker)
            _try(scenarios[fault, worker], FaultChecks(run, plan, promises, outcome))
            outcomes.append(outcome)
            say(_row(outcome))
            if run.given_up and (hardware or not run.summary.get("saved")):
                break  # another run would arm the hardware again, or fail in the same way
    outcomes += [Outcome(fault, worker, broken=["not tried"]) for fault, worker in picked[len(outcomes) :]]
    say(_verdict(outcomes))
    return Drill(promises, outcomes)


def _endless(experiment: Experiment) -> Experiment:
    """The experiment with no end and no evaluations, and with frequent checkpoints."""
    changes: dict[str, float | None] = dict.fromkeys(("duration", "steps", "episodes", "evaluate_every"))
    changes["checkpoint_every"] = min(experiment.run.checkpoint_every, _LONGEST_CHECKPOINT_S)
    return replace(experiment, run=experiment.run.model_copy(update=changes))


def _pick(known: list[tuple[str, str]], wanted: list[str]) -> list[tuple[str, str]]:
    """The (fault, worker) pairs that the user's words name, or all if there are no words. Raises BadInput."""
    words = [word.strip().lower() for given in wanted for word in given.split(",")]

    def is_named(word: str, fault: str, worker: str) -> bool:
        return word != "" and word in (fault, worker.lower(), f"{fault}:{worker.lower()}")

    for word in words:
        if not any(is_named(word, *pair) for pair in known):
            faults = ", ".join(dict.fromkeys(fault for fault, _ in known))
            workers = ", ".join(dict.fromkeys(worker for _, worker in known if worker))
            raise BadInput(
                f"There is no drill {word!r}. Give a fault ({faults}), a worker ({workers}) or FAULT:WORKER."
            )
    return [pair for pair in known if not words or any(is_named(word, *pair) for word in words)]


def _try(scenario: Scenario, checks: FaultChecks) -> None:
    """Run one scenario, with the checks that apply to all. If it breaks or kills the run, the next starts another."""
    run, promises, outcome = checks.run, checks.promises, checks.outcome
    try:
        _await_healthy_run(checks)
        log = run.log
        unlearned_before = log.unlearned_steps
        allowed_restarts = run.restarts()
        if outcome.fault in FATAL_FAULTS and outcome.worker in allowed_restarts:
            allowed_restarts[outcome.worker] += 1
        checks.saved_version = run.summary["saved"]["version"]
        log.clear_events()
        scenario(checks)
        if run.probed:
            checks.await_steady_state()
            outcome.samples_lost = max(log.unlearned_steps - unlearned_before, 0)
            for worker, restarts in run.restarts().items():
                checks.require(restarts <= allowed_restarts[worker], f"the {worker} was restarted without need")
        # A world that is not running cannot expire its last command.
        world_stopped = outcome.worker == checks.worker_of("world") and outcome.fault in ("kill", "pause")
        safe_ns = NEVER if world_stopped else promises.safe_ns
        outcome.broken += log.violations(promises.period_ns, promises.expiry_ns, safe_ns)
    except RunBroken as broken:
        outcome.broken.append(str(broken))
        run.stop()
        run.given_up = True


def _await_healthy_run(checks: FaultChecks) -> None:
    """Start a run if none is under way, and wait until it has a checkpoint and has got over the last fault."""
    run = checks.run
    if not run.probed:
        run.start()
        run.wait(lambda: (run.summary["saved"] or {}).get("samples"), START_S, "nothing was saved")
        run.poll(lambda: not run.summary["waiting"], 10)  # an agent that is training makes the better test
    # Each restart uses up a spare process, and the run has got over it when it has another.
    run.poll(lambda: run.log.spares_started > sum(run.restarts().values()), _SPARE_TIMEOUT_S)
    checks.await_steady_state()


def _heading(promises: Promises) -> str:
    safe = f"safe within {promises.safe_ns / MILLISECOND:g} ms" if promises.safe_ns < NEVER else "commands never expire"
    return (
        f"Promised at a period of {promises.period_ns / MILLISECOND:g} ms: {safe}; acting again within "
        f"{promises.acting_ns / SECOND:.3g} s, learning {promises.learning_ns / SECOND:.3g} s, "
        f"a world {promises.world_ns / SECOND:.3g} s.\n"
    ) + _ROW.format("fault", "to safe", "to recover", "samples lost", "on time", "").rstrip()


def _row(outcome: Outcome) -> str:
    figures = zip(
        (outcome.safe_ms, outcome.recover_s, outcome.samples_lost, outcome.on_time),
        ("{:.0f} ms", "{:.2f} s", "{}", "{:.1%}"),
        strict=True,
    )
    cells = ["-" if figure is None else form.format(figure) for figure, form in figures]
    verdict = "ok" if outcome.ok else f"BROKEN: {'; '.join(outcome.broken)}"
    return _ROW.format(f"{outcome.fault} {outcome.worker}", *cells, verdict)


def _verdict(outcomes: list[Outcome]) -> str:
    failed = sum(not outcome.ok for outcome in outcomes)
    return f"{failed} of {len(outcomes)} drills did not pass." if failed else "Every promise was kept."
