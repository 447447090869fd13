"""`drill`: picks the exercises, runs them, and lays out what they found."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

from midstride.config.load import Target, draft
from midstride.config.usercode import importing
from midstride.drills.exercises import Exercises, Outcome, Promises
from midstride.drills.ground import DrillRun
from midstride.running.dry_run import dry_run
from midstride.running.launch import Arming, check_armed
from midstride.running.plan import PlanBuilder
from midstride.running.prepare import set_up
from midstride.runtime.durations import MILLISECOND, NEVER, SECOND
from midstride.runtime.errors import BadInput
from midstride.runtime.storage.files import scratch_folder
from midstride.runtime.storage.run_folder import EXPERIMENT

_LONGEST_CHECKPOINT_S, _LONGEST_PERIOD_S = 2.0, 5.0
_ROW = "{:24}{:>10}{:>11}{:>14}{:>9}  {}"


@dataclass(frozen=True)
class Drill:
    promises: Promises
    outcomes: list[Outcome]

    @property
    def ok(self) -> bool:
        return all(outcome.ok for outcome in self.outcomes)

    def as_json(self) -> dict[str, Any]:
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
    set: Mapping[str, Any] | None = None,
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
    if setup.problem.period_s > _LONGEST_PERIOD_S:
        raise BadInput(f"A drill would take too long at a period over {_LONGEST_PERIOD_S:g}s. Give a shorter --period.")
    run = setup.experiment.run
    endless = dict.fromkeys(("duration", "steps", "episodes", "evaluate_every"))
    run = run.model_copy(update=endless | {"checkpoint_every": min(run.checkpoint_every, _LONGEST_CHECKPOINT_S)})

    def say(text: str) -> None:
        if not quiet:
            print(text, flush=True)

    with scratch_folder() as folder, closing(DrillRun(folder)) as ground:
        exercises = Exercises(ground, setup, PlanBuilder(setup).plan(0))
        picked = _pick(list(exercises.all()), [faults] if isinstance(faults, str) else list(faults))
        check_armed(setup, arm)
        (folder / EXPERIMENT).write_text(replace(setup.experiment, run=run).toml(), encoding="utf-8")
        say(_heading(exercises.promises))
        outcomes = []
        for fault, worker in picked:
            outcomes.append(exercises.perform(fault, worker))
            say(_row(outcomes[-1]))
            if ground.given_up and (setup.problem.hardware or not ground.summary.get("saved")):
                break  # another run would arm the hardware again, or fail in the same way
    outcomes += [Outcome(*names, broken=["not tried"]) for names in picked[len(outcomes) :]]
    say(_verdict(outcomes))
    return Drill(exercises.promises, outcomes)


def _pick(known: list[tuple[str, str]], wanted: list[str]) -> list[tuple[str, str]]:
    words = [word.strip().lower() for given in wanted for word in given.split(",")]
    names = {pair: {name.lower() for name in (*pair, ":".join(pair)) if name} for pair in known}
    for word in words:
        if not any(word in own for own in names.values()):
            faults, workers = (", ".join(filter(None, dict.fromkeys(column))) for column in zip(*known, strict=True))
            raise BadInput(
                f"There is no drill {word!r}. Give a fault ({faults}), a worker ({workers}) or FAULT:WORKER."
            )
    return [pair for pair in known if not words or names[pair].intersection(words)]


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
