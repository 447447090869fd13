"""Carries out a sweep's runs: virtual ones in parallel as Ray tasks, and those on the wall clock one at a time."""

import shutil
import tempfile
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from midstride.commands.sweep.carried import CarriedWorld
from midstride.deploy.cluster.code_upload import CodeUpload, mirrored
from midstride.deploy.cluster.connect import on_cluster
from midstride.deploy.tasks import as_completed
from midstride.running.api import resume, run
from midstride.running.ending.lengths import give_up_without_an_episode
from midstride.runtime.errors import BadInput, RunFailed
from midstride.runtime.json_types import Tables
from midstride.runtime.storage import files
from midstride.runtime.storage.run_folder import EXPERIMENT, SUMMARY

FileContents = dict[str, bytes]
"""The files of a run's folder, by relative path."""


class SweepJob(NamedTuple):
    """One run that is to be made."""

    tables: Tables
    seed: int
    folder: Path
    carried: CarriedWorld

    @property
    def virtual(self) -> bool:
        return bool(self.tables["run"]["clock"] == "virtual")


def carry_out(
    jobs: Sequence[SweepJob], scratch: Path, most_at_once: int, upload: CodeUpload | None
) -> Generator[tuple[Path, str], None, None]:
    """As each run ends, yields its folder, and why it failed or "". Closing the generator ends the runs under way.

    Tasks work in the folder `scratch`. `upload` is the user's code, for other hosts.
    """
    virtual = [job for job in jobs if job.virtual]
    at_once = min(most_at_once, len(virtual))
    use_tasks = at_once > 1 or (at_once == 1 and on_cluster())
    if use_tasks:
        for carried in {job.carried for job in virtual}:
            carried.make_portable()
        calls = [(job, scratch.resolve(), on_cluster()) for job in virtual]
        with closing(as_completed(_run_as_task, calls, at_once, upload)) as outcomes:
            for position, outcome in outcomes:
                folder = virtual[position].folder
                if isinstance(outcome, RunFailed):
                    yield folder, str(outcome)
                else:
                    made, failure = outcome
                    _move_into_place(made, folder)
                    yield folder, failure
    for job in jobs:
        if not (use_tasks and job.virtual):
            yield job.folder, _run_here(job)


def _run_here(job: SweepJob) -> str:
    """Returns why the run failed, or "".

    A virtual run that was cut off starts afresh, to give the same result. A wall-clock run is resumed, to save time.
    """
    try:
        if not job.virtual and (job.folder / EXPERIMENT).exists():
            result = resume(job.folder, env=job.carried.given, quiet=True, watch=give_up_without_an_episode)
        else:
            shutil.rmtree(job.folder, ignore_errors=True)
            tables = job.carried.added_to(job.tables)
            result = run(tables, seed=job.seed, out=job.folder, quiet=True, watch=give_up_without_an_episode)
    except (BadInput, RunFailed) as error:
        return str(error)
    if result.summary["status"] != "finished":
        raise KeyboardInterrupt  # the run took the signal, which was meant for the sweep
    return ""


def _run_as_task(job: SweepJob, scratch: Path, remote: bool) -> tuple[Path | FileContents, str]:
    """Returns the run's folder, or its files if the task may be on another host; and why it failed, or "".

    It runs in a folder of its own, since a task can be tried twice, or outlive its driver.
    """
    scratch = mirrored(scratch)
    scratch.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=scratch), "run")
    job.carried.register()
    failure = _run_here(job._replace(folder=folder))
    failure = failure.partition(" What was learned is in")[0]  # that would name the scratch folder
    if not remote:
        return folder, failure
    contents = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    shutil.rmtree(folder.parent)
    return contents, failure


def _move_into_place(made: Path | FileContents, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if isinstance(made, dict):
        for name in sorted(made, key=lambda name: name == SUMMARY):  # the summary last: it marks the run as finished
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            files.replace(folder / name, made[name])
    elif made.exists():
        made.rename(folder)
