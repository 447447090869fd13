"""`run`, `resume`, `eval` and `arm`."""

import gc
import json
import math
import statistics
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Literal

import psutil

from midstride import boards, transfer
from midstride.costs import measured_costs
from midstride.deploy.cluster import joined
from midstride.driving import Drive, Watcher
from midstride.experiment import Experiment, RunSettings
from midstride.folders import run_folder, trained
from midstride.learners.learning import checked_arrays
from midstride.preparation import Setup, set_up
from midstride.progress import preparing
from midstride.rehearsal import rehearse
from midstride.reporting import report
from midstride.runtime import files
from midstride.runtime.arrays import Weights
from midstride.runtime.durations import format_seconds
from midstride.runtime.errors import BadInput, RunFailed
from midstride.runtime.files import Folder
from midstride.runtime.store import ARM_REQUEST, DEVICE, EXPERIMENT, Store, read_summary
from midstride.runtime.tally import EpisodeRow
from midstride.spelling import dotted
from midstride.targets import Draft, Target, draft
from midstride.usercode import importing
from midstride.video import VIDEO, ask_for_frames, filming
from midstride.view import View
from midstride.wiring import Wiring

Arming = bool | Callable[[], bool]
"""Whether hardware may move, or a function that asks."""
EVALUATION_EPISODES, EVALUATION_STEPS = 10, 20_000
_MOST_GARBAGE_BYTES = 2**28


@dataclass(frozen=True)
class Result:
    folder: Path | None
    experiment: Experiment
    summary: dict[str, Any]
    episodes: list[EpisodeRow]
    evaluations: list[EpisodeRow]
    """The greedy episodes of `run.evaluate_every`."""
    weights: Weights | None
    video: Path | None = None

    @property
    def returns(self) -> list[float]:
        return [row.reward for row in self.episodes]

    @property
    def mean_return(self) -> float | None:
        return statistics.fmean(self.returns) if self.episodes else None


class _EarlierRuns:
    """Nodes refer to themselves, so only a full collection frees their replay memories and tables.

    Python goes by the number of objects, and would let gigabytes pile up. A collection takes as long as a short run.
    """

    least_bytes = math.inf
    """That this process has held since the last collection."""

    def free(self) -> None:
        process = psutil.Process()
        if process.memory_info().rss > self.least_bytes + _MOST_GARBAGE_BYTES:
            gc.collect()
            self.least_bytes = math.inf
        self.least_bytes = min(self.least_bytes, process.memory_info().rss)


_earlier_runs = _EarlierRuns()


def run(
    target: Target,
    *,
    duration: str | float | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    clock: str | None = None,
    period: str | float | None = None,
    seed: int | None = None,
    out: Folder | Literal[False] | None = None,
    set: Mapping[str, Any] | None = None,
    init_from: Folder | None = None,
    timing_from: Folder | None = None,
    tensorboard: bool = False,
    address: str | None = None,
    arm: Arming = False,
    quiet: bool = False,
    watch: Watcher | None = None,
) -> Result:
    """Learn until the length is reached, or until Ctrl-C. Durations given as numbers are seconds.

    `out` defaults to a new folder under `runs/`; False writes nothing. `init_from` is a run whose trained agent this
    one starts as. `timing_from` is a wall-clock run whose delays and costs the virtual clock is to charge.
    `address` is the head of the cluster that `run.hosts` refers to. Raises BadInput or RunFailed.
    """
    changes = run_changes(set, duration, steps, episodes, clock, seed, period)
    if tensorboard:
        changes["run.tensorboard"] = True
    if timing_from:
        costs = {f"virtual.{name}": cost for name, cost in measured_costs(run_folder(timing_from)).items()}
        changes = {"run.clock": "virtual"} | costs | changes
        if str(changes["run.clock"]).strip().lower() != "virtual":
            raise BadInput("--timing-from sets the costs of a simulation. Use it with --clock virtual.")
    drafted, source, notices = draft(target, changes), run_folder(init_from) if init_from else None, list[str]()
    if source:
        drafted, checkpoints = transfer.with_agent_of(drafted, source), trained(source, notices.append)
    with ExitStack() as stack:
        setup = _prepare(stack, drafted, address, quiet)
        if source and (saved := checkpoints.restore(transfer.KEPT_ROWS)):
            _check_fit(setup, saved.weights, f"The weights of {source}")
            first = transfer.first_checkpoint(setup, source, saved)
            notices.append(f"Starting from the agent of {source}.")
        check_armed(setup, arm)
        folder = None if out is False else Path(out).expanduser() if out else _new_folder(drafted.name)
        store = stack.enter_context(closing(Store(folder)))
        if source:
            store.checkpoints.keep(first, store.tally.save())
        for notice in notices:
            store.notice(notice)
        return launch(Wiring(setup), store, drafted.name, quiet, watch)


def resume(
    folder: Folder,
    *,
    duration: str | float | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    clock: str | None = None,
    set: Mapping[str, Any] | None = None,
    address: str | None = None,
    arm: Arming = False,
    quiet: bool = False,
    watch: Watcher | None = None,
) -> Result:
    """Go on from the last whole checkpoint: for the given length more, or else to the end that the run had."""
    folder = run_folder(folder)
    changes: dict[str, Any] = {"faults": []} | run_changes(set, duration, steps, episodes, clock, None)
    with ExitStack() as stack:
        store = stack.enter_context(closing(Store(folder, resume=True)))
        setup = _prepare(stack, transfer.keeping_meaning(draft(folder / EXPERIMENT, changes), folder), address, quiet)
        _check_fit(setup, store.checkpoints.weights)
        settings, counts = setup.experiment.run, store.tally.counts
        so_far = {"duration": store.tally.world_seconds, "steps": counts["steps"], "episodes": counts["episodes"]}
        lengths = {key: getattr(settings, key) for key in so_far if getattr(settings, key)}
        if any(f"run.{key}" in changes for key in so_far):
            totals = {key: round(length + so_far[key], 9) for key, length in lengths.items()}
            setup = replace(setup, experiment=replace(setup.experiment, run=settings.model_copy(update=totals)))
        elif any(so_far[key] >= length for key, length in lengths.items()):
            raise BadInput(f"{folder} has reached its end. Say how much more: --for, --steps or --episodes.")
        check_armed(setup, arm)
        return launch(Wiring(setup), store, folder.name, quiet, watch)


def eval(
    folder: Folder,
    *,
    duration: str | float | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    clock: str | None = None,
    seed: int | None = None,
    set: Mapping[str, Any] | None = None,
    video: Folder | bool = False,
    address: str | None = None,
    arm: Arming = False,
    quiet: bool = False,
    watch: Watcher | None = None,
) -> Result:
    """Act greedily on the last checkpoint's weights, learning and writing nothing.

    The default length is 10 episodes or 20,000 steps, whichever comes first. `video` films a Gymnasium world, on the
    virtual clock: to the given file, or if True to `eval.mp4` in the folder.
    """
    folder = run_folder(folder)
    if duration is None and steps is None and episodes is None:
        steps, episodes = EVALUATION_STEPS, EVALUATION_EPISODES
    drafted = draft(folder / EXPERIMENT, {"faults": []} | run_changes(set, duration, steps, episodes, clock, seed))
    transfer.keeping_meaning(drafted, folder)
    drafted.tables["run"].pop("evaluate_every", None)
    drafted.tables["run"].pop("tensorboard", None)
    if video:
        ask_for_frames(drafted, clock)
    store = Store(None)
    checkpoints = trained(folder, store.notice)
    with ExitStack() as stack:
        setup = _prepare(stack, drafted, address, quiet, learning=False)
        _check_fit(setup, checkpoints.weights)
        check_armed(setup, arm)
        film = None if not video else folder / VIDEO if video is True else Path(video).expanduser()
        camera = stack.enter_context(filming(film, setup.device(), setup.problem.period_s)) if film else None
        wiring = Wiring(setup, evaluating=checkpoints.weights, wrap_device=camera)
        return replace(launch(wiring, store, folder.name, quiet, watch), video=film)


def arm(folder: Folder) -> None:
    """Let the halted device of a running run move again."""
    folder = run_folder(folder)
    summary = read_summary(folder)
    if summary.get("status") != "running" or not summary["needs_arming"]:
        raise BadInput(f"The run in {folder} is not waiting to be re-armed.")
    (folder / ARM_REQUEST).touch()


def check_armed(setup: Setup, arm: Arming) -> None:
    if setup.problem.hardware:
        insist_on_arming(arm)


def insist_on_arming(arm: Arming) -> None:
    if not (arm() if callable(arm) else arm):
        raise BadInput("This experiment moves hardware. Clear its surroundings, then add --arm (in Python, arm=True).")


def launch(wiring: Wiring, store: Store, name: str, quiet: bool, watch: Watcher | None = None) -> Result:
    experiment = wiring.setup.experiment
    if store.folder:
        try:
            files.replace(store.folder / EXPERIMENT, experiment.toml().encode())
            files.replace(store.folder / DEVICE, json.dumps(wiring.setup.portrait).encode(), durable=False)
        except OSError as error:
            raise BadInput(f"Cannot write to {store.folder}: {error.strerror}. Free it, or use another.") from None
        except TypeError as error:
            raise BadInput(f"The experiment cannot be stored: {error}. Use numbers, text, lists and tables.") from None
    with ExitStack() as stack:
        watchers: list[Watcher] = [*([] if quiet else [stack.enter_context(View(name))]), *([watch] if watch else [])]

        def watch_all(drive: Drive) -> None:
            while store.tally.printed:
                with suppress(OSError):
                    print(store.tally.printed.popleft(), end="", flush=True)
            for watcher in watchers:
                watcher(drive)

        drive = Drive(wiring, store, watch_all)
        saved = drive.complete()
        if saved and store.folder:
            try:
                report(store.folder)
            except BadInput as refusal:
                store.notice(str(refusal))
        watch_all(drive)
    summary = drive.summary()
    if summary["status"] == "failed":
        kept = f" What was learned is in {store.folder}." if store.folder and saved and summary["samples"] else ""
        raise RunFailed(f"{summary['cause'].rstrip('.')}.{kept}")
    if not saved:
        raise RunFailed(
            f"The end of the run could not be saved in {store.folder}: {store.trouble or 'the disk stalled'}."
        )
    weights = wiring.evaluating or store.checkpoints.weights
    return Result(store.folder, experiment, summary, list(store.episodes), list(store.evaluations), weights)


def refuse_while_importing() -> None:
    if script := importing.get():
        raise BadInput(f'{script} starts a run when it is imported. Put that under `if __name__ == "__main__":`.')


def _prepare(stack: ExitStack, drafted: Draft, address: str | None, quiet: bool, learning: bool = True) -> Setup:
    refuse_while_importing()
    _earlier_runs.free()
    if (settings := drafted.check("run", RunSettings)).tensorboard:
        boards.check_installed()
    if address is not None and settings.clock == "virtual":
        raise BadInput("A run on the virtual clock is a single process. Leave out --address, or use `sweep`.")
    with preparing(quiet):
        stack.enter_context(joined(address))
        setup = stack.enter_context(set_up(drafted))
        Wiring(setup).check_hosts(learning)
        return rehearse(setup, acting=True, learning=learning)


def _check_fit(setup: Setup, saved: Weights | None, whose: str = "The checkpoint's weights") -> None:
    fresh = checked_arrays(setup.agent().learner.weights(), "weights")
    for name, array in fresh.items():
        if saved is not None and (name not in saved or saved[name].shape != array.shape):
            raise BadInput(f"{whose} ({name}) do not fit this agent and perception. Undo the change, or run anew.")


def run_changes(
    assignments: Mapping[str, Any] | None,
    duration: str | float | None,
    steps: int | None,
    episodes: int | None,
    clock: str | None,
    seed: int | None,
    period: str | float | None = None,
) -> dict[str, Any]:
    options = {"duration": _spelled(duration), "steps": steps, "episodes": episodes, "clock": clock, "seed": seed}
    given = {f"run.{key}": value for key, value in options.items()} | {"world.period": _spelled(period)}
    return dotted(assignments) | dotted(given)


def _spelled(duration: str | float | None) -> str | None:
    return format_seconds(duration) if isinstance(duration, int | float) else duration


def _new_folder(name: str) -> Path:
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    for number in count(1):
        folder = Path("runs", stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError:
            pass  # the store says why
        return folder
    raise AssertionError
