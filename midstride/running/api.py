"""`run`, `resume` and `arm`."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Literal

from midstride.config.load import Target, draft, run_changes
from midstride.config.worlds.given import EnvironmentSource, GivenEnvironment
from midstride.running.ending.lengths import extended, watching_for_an_episode
from midstride.running.launch import Arming, Result, check_armed, launch, prepare, show_notices
from midstride.running.plan import PlanBuilder
from midstride.running.saved_runs import given_again, reopening, transfer
from midstride.running.saved_runs.folders import new_run_folder, parse_checkpoint, run_folder
from midstride.running.saved_runs.init_from import InitialAgent
from midstride.running.saved_runs.measured_costs import with_measured_costs
from midstride.running.session import Watcher
from midstride.runtime.errors import BadInput
from midstride.runtime.storage.files import Folder
from midstride.runtime.storage.run_folder import ARM_REQUEST, read_summary
from midstride.runtime.storage.store import Store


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
    set: Mapping[str, object] | None = None,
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

    A `target` that is a Gymnasium environment is copied, so yours is neither changed nor closed. A class or a factory
    is called with `world.options`.

    `out` defaults to a new folder under `runs/`; False writes nothing. `init_from` is a run whose trained agent this
    one starts as, from its `checkpoint`: "best", "last" or a world time. `timing_from` is a wall-clock run whose
    delays and costs the virtual clock is to charge. `address` is the head of the cluster that `run.hosts` refers to.
    `set` changes keys of the experiment, as in `{"agent.kind": "sac"}`. `arm` lets hardware move. `watch` is called
    with the `Session` a few times a second. Raises BadInput or RunFailed.
    """
    changes = run_changes(set, duration, steps, episodes, clock, seed, period)
    if tensorboard:
        changes["run.tensorboard"] = True
    if timing_from:
        changes = with_measured_costs(changes, run_folder(timing_from))
    drafted = draft(target, changes)

    initial_agent = None
    if init_from:
        initial_agent = InitialAgent(run_folder(init_from), "last" if checkpoint is None else checkpoint)
        drafted = initial_agent.apply_to(drafted)
    elif checkpoint is not None:
        raise BadInput("--checkpoint picks from the run that --init-from names. Give that too.")

    with ExitStack() as stack:
        setup = prepare(stack, drafted, address, quiet)
        if initial_agent:
            initial_agent.load(setup)
        check_armed(setup, arm)

        # Only now, so that a refusal leaves no folder behind.
        store = stack.enter_context(closing(Store(_results_folder(out, drafted.name))))
        if initial_agent:
            initial_agent.hand_to(store)
        transfer.note_action_range(setup, store.notice)
        return launch(PlanBuilder(setup), store, drafted.name, quiet, watching_for_an_episode(watch))


def resume(
    folder: Folder,
    *,
    env: EnvironmentSource | GivenEnvironment | None = None,
    duration: str | float | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    clock: str | None = None,
    set: Mapping[str, object] | None = None,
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
    the tighter of the run's and that now in its experiment file, unless `set` gives it. `env` is the environment or
    factory again, if the run was given one.
    """
    folder = run_folder(folder)
    choice = parse_checkpoint(checkpoint)
    changes = {"faults": [], **run_changes(set, duration, steps, episodes, clock, None)}
    changes = given_again.environment_changes(folder, env) | changes
    length_given = any(f"run.{key}" in changes for key in ("duration", "steps", "episodes"))

    notices: list[str] = []
    drafted, new_code = reopening.to_resume(folder, changes, code, notices.append)
    drafted = transfer.keeping_meaning(drafted, folder)
    keep_experience = not new_code and not reopening.made_by_earlier_code(folder, choice)

    with ExitStack() as stack:
        store = Store(drafted.reachable(folder), resume=True, checkpoint=choice, keep_experience=keep_experience)
        stack.enter_context(closing(store))
        reopening.note_where_project_is(folder)
        for notice in notices:
            store.notice(notice)
        notices_shown = show_notices(store, quiet)

        setup = prepare(stack, drafted, address, quiet)
        given_again.check_same_spaces(setup, folder)
        transfer.check_fit(setup, store.checkpoints.weights)
        setup = extended(setup, store, more=length_given)
        check_armed(setup, arm)

        _count_resume(store, new_code)
        transfer.note_action_range(setup, store.notice)
        watch = watching_for_an_episode(watch)
        return launch(PlanBuilder(setup), store, folder.name, quiet, watch, new_code, notices_shown)


def arm(folder: Folder) -> None:
    """Let the halted device of a running run move again."""
    folder = run_folder(folder)
    summary = read_summary(folder)
    if summary.get("status") != "running" or not summary["needs_arming"]:
        raise BadInput(f"The run in {folder} is not waiting to be re-armed.")
    (folder / ARM_REQUEST).touch()


def _results_folder(out: Folder | Literal[False] | None, name: str) -> Path | None:
    if out is False:
        return None
    return Path(out).expanduser() if out else new_run_folder(name)


def _count_resume(store: Store, new_code: bool) -> None:
    """A report judges learning only from the last change of code on, so that place is counted too."""
    counts = store.metrics.counts
    counts["resumes"] += 1
    if new_code:
        counts["code_changes"] += 1
        counts["steps_at_code_change"] = counts["steps"]
        counts["episodes_at_code_change"] = counts["episodes"]
        store.notice("Going on with new code.")
