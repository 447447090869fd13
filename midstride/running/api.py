"""`run`, `resume`, `eval` and `arm`."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any, Literal

from midstride.commands.video import VIDEO, ask_for_frames, filming
from midstride.config.load import Draft, Target, draft
from midstride.config.spelling import dotted
from midstride.running.ending.lengths import bounded_for_evaluation, extended, watching_for_an_episode
from midstride.running.launch import Arming, Result, check_armed, launch, prepare
from midstride.running.plan import PlanBuilder
from midstride.running.saved_runs import reopening, transfer
from midstride.running.saved_runs.folders import parse_checkpoint, run_folder, trained
from midstride.running.saved_runs.measured_costs import measured_costs
from midstride.running.saved_runs.stored_code import StoredCode
from midstride.running.session import Watcher
from midstride.runtime.durations import format_seconds
from midstride.runtime.errors import BadInput
from midstride.runtime.storage.checkpoints import Checkpoints
from midstride.runtime.storage.files import Folder
from midstride.runtime.storage.store import ARM_REQUEST, CHECKPOINTS, Store, read_summary

EVALUATION_EPISODES, EVALUATION_STEPS = 10, 20_000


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
    checkpoint: str | float | None = None,
    timing_from: Folder | None = None,
    tensorboard: bool = False,
    address: str | None = None,
    arm: Arming = False,
    quiet: bool = False,
    watch: Watcher | None = None,
) -> Result:
    """Learn until the length is reached, or until Ctrl-C. Durations given as numbers are seconds.

    `out` defaults to a new folder under `runs/`; False writes nothing. `init_from` is a run whose trained agent this
    one starts as, from its `checkpoint`: "best", "last" or a world time. `timing_from` is a wall-clock run whose
    delays and costs the virtual clock is to charge. `address` is the head of the cluster that `run.hosts` refers to.
    Raises BadInput or RunFailed.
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
        checkpoints = trained(source, notices.append, "last" if checkpoint is None else checkpoint)
        drafted = transfer.with_agent_of(drafted, source, reopening.to_start_from(source, checkpoints))
    elif checkpoint is not None:
        raise BadInput("--checkpoint picks from the run that --init-from names. Give that too.")
    with ExitStack() as stack:
        setup = prepare(stack, drafted, address, quiet)
        if source and (saved := checkpoints.restore(transfer.KEPT_ROWS)):
            transfer.check_fit(setup, saved.weights, f"The weights of {source}")
            first = transfer.first_checkpoint(setup, source, saved)
            notices.append(f"Starting from the agent of {source}, as of {checkpoints.description}.")
        check_armed(setup, arm)
        folder = None if out is False else Path(out).expanduser() if out else _new_folder(drafted.name)
        store = stack.enter_context(closing(Store(folder)))
        if source:
            store.checkpoints.keep(first, store.metrics.save())
        for notice in filter(None, [*notices, transfer.action_range_notice(setup)]):
            store.notice(notice)
        return launch(PlanBuilder(setup), store, drafted.name, quiet, watching_for_an_episode(watch))


def resume(
    folder: Folder,
    *,
    duration: str | float | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    clock: str | None = None,
    set: Mapping[str, Any] | None = None,
    checkpoint: str | float = "last",
    code: str | None = None,
    address: str | None = None,
    arm: Arming = False,
    quiet: bool = False,
    watch: Watcher | None = None,
) -> Result:
    """Go on from a checkpoint: for the given length more, or else to the end that the run had.

    `checkpoint` is "best", "last" or a world time. Once the project's code has changed, `code` must say how to go on:
    "stored" runs the folder's copy, and "new" keeps the weights but none of the old code's experience. Each limit is
    the tighter of the run's and that now in its experiment file, unless `set` gives it.
    """
    folder, choice, notices = run_folder(folder), parse_checkpoint(checkpoint), list[str]()
    changes: dict[str, Any] = {"faults": []} | run_changes(set, duration, steps, episodes, clock, None)
    drafted, new_code = reopening.to_resume(folder, changes, code, notices.append)
    drafted = transfer.keeping_meaning(drafted, folder)
    keep_experience = not (new_code or _made_by_earlier_code(folder, choice))
    with ExitStack() as stack:
        store = Store(_reachable(folder, drafted), resume=True, checkpoint=choice, keep_experience=keep_experience)
        stack.enter_context(closing(store))
        setup = prepare(stack, drafted, address, quiet)
        transfer.check_fit(setup, store.checkpoints.weights)
        setup = extended(setup, store, more=any(f"run.{key}" in changes for key in ("duration", "steps", "episodes")))
        check_armed(setup, arm)
        counts = store.metrics.counts
        counts["resumes"] += 1
        if new_code:
            counts["code_changes"] += 1
            counts["steps_at_code_change"], counts["episodes_at_code_change"] = counts["steps"], counts["episodes"]
            notices.append("Going on with new code.")
        for notice in filter(None, [*notices, transfer.action_range_notice(setup)]):
            store.notice(notice)
        return launch(PlanBuilder(setup), store, folder.name, quiet, watching_for_an_episode(watch), new_code)


def eval(
    folder: Folder,
    *,
    duration: str | float | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    clock: str | None = None,
    seed: int | None = None,
    set: Mapping[str, Any] | None = None,
    checkpoint: str | float = "last",
    video: Folder | bool = False,
    address: str | None = None,
    arm: Arming = False,
    quiet: bool = False,
    watch: Watcher | None = None,
) -> Result:
    """Act greedily on a checkpoint's weights, with the code that the folder keeps, learning and writing nothing.

    The default length is 10 episodes or 20,000 steps, whichever comes first. `checkpoint` is "best", "last" or a world
    time. `video` films a Gymnasium world, on the virtual clock: to the given file, or if True to `eval.mp4` in the
    folder. Limits are as for `resume`.
    """
    folder, store = run_folder(folder), Store(None)
    if duration is None and steps is None and episodes is None:
        steps, episodes = EVALUATION_STEPS, EVALUATION_EPISODES
    checkpoints = trained(folder, store.notice, checkpoint)
    drafted = reopening.with_tighter_limits(
        folder, reopening.for_checkpoint(folder, checkpoints, store.notice), store.notice
    )
    drafted = drafted.changed({"faults": []} | run_changes(set, duration, steps, episodes, clock, seed))
    drafted = transfer.keeping_meaning(drafted, folder)
    drafted.tables["run"].pop("evaluate_every", None)
    drafted.tables["run"].pop("tensorboard", None)
    film = None
    if video:
        film = _reachable(folder / VIDEO if video is True else Path(video).expanduser(), drafted)
        ask_for_frames(drafted, clock)
    folder = _reachable(folder, drafted)
    with ExitStack() as stack:
        setup = prepare(stack, drafted, address, quiet, learning=False)
        transfer.check_fit(setup, checkpoints.weights)
        setup, watch = bounded_for_evaluation(setup, folder, watch)
        check_armed(setup, arm)
        if notice := transfer.action_range_notice(setup):
            store.notice(notice)
        camera = stack.enter_context(filming(film, setup.device(), setup.problem.period_s)) if film else None
        result = launch(PlanBuilder(setup, checkpoints.weights, camera), store, folder.name, quiet, watch)
    evaluated = {"checkpoint": checkpoints.description, "weights_sha256": checkpoints.weights_sha256}
    return replace(result, summary=result.summary | evaluated, video=film)


def arm(folder: Folder) -> None:
    """Let the halted device of a running run move again."""
    folder = run_folder(folder)
    summary = read_summary(folder)
    if summary.get("status") != "running" or not summary["needs_arming"]:
        raise BadInput(f"The run in {folder} is not waiting to be re-armed.")
    (folder / ARM_REQUEST).touch()


def _made_by_earlier_code(folder: Path, choice: str | float) -> bool:
    stored = StoredCode.read(folder)
    if stored is None or len(stored.versions) == 1:
        return False
    checkpoints = Checkpoints(folder / CHECKPOINTS, lambda _: None)
    checkpoints.open(choice)
    return stored.version_before(checkpoints.world_seconds) != stored.versions[-1]


def _reachable(path: Path, drafted: Draft) -> Path:
    """A relative path would lead elsewhere from the working folder that the user's code needs."""
    return path.absolute() if drafted.working_folder else path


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
