"""The steps that `run`, `resume` and `eval` share: `prepare`, `check_armed` and `launch`."""

import json
import os
import statistics
import tomllib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from midstride.config.experiment import Experiment, RunSettings
from midstride.config.load import Draft
from midstride.config.usercode import importing
from midstride.config.usercode.portable import make_portable
from midstride.config.usercode.project import references
from midstride.config.usercode.watching import watching_files
from midstride.config.worlds.gym import GymSettings
from midstride.deploy.cluster.connect import joined
from midstride.reports import tensorboard
from midstride.reports.page import report
from midstride.running.dry_run import dry_run
from midstride.running.memory import free_earlier_runs
from midstride.running.plan import PlanBuilder
from midstride.running.prepare import set_up
from midstride.running.saved_runs.stored_code import StoredCode, store_code
from midstride.running.session import Session, Watcher
from midstride.running.setup import Setup
from midstride.runtime.arrays import Weights
from midstride.runtime.errors import BadInput, RunFailed
from midstride.runtime.storage import files
from midstride.runtime.storage.metrics import EpisodeRow
from midstride.runtime.storage.run_folder import DEVICE, EXPERIMENT
from midstride.runtime.storage.store import Store
from midstride.runtime.storage.summary import Summary
from midstride.terminal.output import shielded_output
from midstride.terminal.progress import preparing
from midstride.terminal.view import View

Arming = bool | Callable[[], bool]
"""Whether hardware may move, or a function that asks."""


@dataclass(frozen=True)
class Result:
    """What `run`, `resume` and `eval` return."""

    folder: Path | None
    """None if nothing was written."""
    experiment: Experiment
    summary: Summary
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


def prepare(stack: ExitStack, drafted: Draft, address: str | None, quiet: bool, learning: bool = True) -> Setup:
    """Check the experiment and try its agent, moving nothing. `stack` holds what the run needs until it ends."""
    refuse_while_importing()
    free_earlier_runs()
    settings = drafted.check("run", RunSettings)
    if settings.tensorboard:
        tensorboard.check_installed()
    if address is not None and settings.clock == "virtual":
        raise BadInput("A run on the virtual clock is a single process. Leave out --address, or use `sweep`.")
    stack.enter_context(shielded_output())
    with preparing(quiet):
        stack.enter_context(joined(address))
        setup = stack.enter_context(set_up(drafted))
        PlanBuilder(setup).check_hosts(learning)
        with watching_files(setup.project):
            setup = dry_run(setup, acting=True, learning=learning)
        if settings.clock == "wall" and isinstance(setup.world, GymSettings):
            make_portable(setup.world)
        return setup


def refuse_while_importing() -> None:
    """Workers import the user's files. A file that started a run on import would start one in each of them."""
    if script := importing.get():
        raise BadInput(f'{script} starts a run when it is imported. Put that under `if __name__ == "__main__":`.')


def show_notices(store: Store, quiet: bool) -> int:
    """Print the notices so far, and return their number for `launch`.

    The user must learn whose code is to run, and under which limits, before it runs and before they arm the device.
    """
    if not quiet:
        with shielded_output():
            for notice in store.metrics.notices:
                print(notice, flush=True)
    return store.metrics.counts["notices"]


def check_armed(setup: Setup, arm: Arming) -> None:
    if setup.moves_hardware:
        insist_on_arming(arm)


def insist_on_arming(arm: Arming) -> None:
    armed = arm() if callable(arm) else arm
    if not armed:
        raise BadInput("This experiment moves hardware. Clear its surroundings, then add --arm (in Python, arm=True).")


def launch(
    builder: PlanBuilder,
    store: Store,
    name: str,
    quiet: bool,
    watch: Watcher | None = None,
    new_code: bool = False,
    notices_shown: int = 0,
) -> Result:
    """Run to the end. With `new_code`, the folder gets another copy of the user's code. Raises RunFailed."""
    setup = builder.setup
    if store.folder:
        _write_inputs(store.folder, setup, store.metrics.world_seconds, new_code)

    for notice in setup.notices:
        store.notice(notice)

    with ExitStack() as stack:
        watchers: list[Watcher] = []
        if not quiet:
            view = View(name, setup.experiment, setup.problem.period_s, builder.evaluating is None, notices_shown)
            watchers.append(stack.enter_context(view))
        if watch:
            watchers.append(watch)

        def watch_all(session: Session) -> None:
            while store.metrics.printed:  # by the user's code, in the workers
                print(store.metrics.printed.popleft(), end="", flush=True)
            for watcher in watchers:
                watcher(session)

        session = Session(builder, store, watch_all)
        saved = session.complete()
        if saved and store.folder:
            try:
                report(store.folder)
            except BadInput as refusal:
                store.notice(str(refusal))
        watch_all(session)

    summary = session.summary()
    _raise_if_failed(summary, store, saved)
    weights = builder.evaluating or store.checkpoints.weights
    return Result(store.folder, setup.experiment, summary, list(store.episodes), list(store.evaluations), weights)


def _raise_if_failed(summary: Summary, store: Store, saved: bool) -> None:
    if summary["status"] == "failed":
        message = f"{(summary['cause'] or 'The run failed').rstrip('.')}."
        if store.folder and saved and summary["samples"]:
            message += f" What was learned is in {store.folder}."
        raise RunFailed(message)
    if not saved:
        trouble = store.trouble or "the disk stalled"
        raise RunFailed(f"The end of the run could not be saved in {store.folder}: {trouble}.")


def _write_inputs(folder: Path, setup: Setup, world_seconds: float, new_code: bool) -> None:
    """Write the user's code, the experiment and the device's spec. Every path in them is relative to the folder."""
    try:
        tables = tomllib.loads(setup.experiment.toml())
        stored = StoredCode.read(folder)
        if stored is None or new_code:
            stored = store_code(folder, setup.project, references(tables), setup.experiment_file, world_seconds)
        version = stored.versions[-1]
        tables = version.drafted_at(Path(version.folder), Draft("", tables, folder)).tables
        if record := tables["world"].get("emulator", {}).get("record"):
            tables["world"]["emulator"]["record"] = os.path.relpath(os.path.realpath(record), folder.resolve())
        files.replace(folder / DEVICE, json.dumps(setup.device_spec).encode())
        files.replace(folder / EXPERIMENT, tomli_w.dumps(tables).encode())
    except OSError as error:
        raise BadInput(f"Cannot write to {folder}: {error.strerror}. Free it, or use another.") from None
    except TypeError as error:
        raise BadInput(f"The experiment cannot be stored: {error}. Use numbers, text, lists and tables.") from None
