"""`sweep`: one experiment over a grid of settings and seeds.

Each run has an ordinary run folder, `SETTING/seed-N`, and a finished one is never run again. So the same call
continues an interrupted sweep, and a larger one adds to it.
"""

import hashlib
import json
import math
import re
import shutil
import statistics
import tempfile
import tomllib
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from itertools import chain, count, product
from pathlib import Path
from typing import Any

from midstride.config.load import Target, draft
from midstride.config.project import Project, pack, references
from midstride.deploy.cluster.code_upload import CodeUpload, mirrored
from midstride.deploy.cluster.connect import joined, on_cluster
from midstride.deploy.tasks import as_completed, slots
from midstride.reports.intervals import Estimate
from midstride.reports.tensorboard import TENSORBOARD
from midstride.running.api import resume, run, run_changes
from midstride.running.ending.lengths import give_up_without_an_episode
from midstride.running.plan import PlanBuilder
from midstride.running.prepare import Setup, set_up
from midstride.running.saved_runs.stored_code import fingerprint
from midstride.runtime.errors import BadInput, RunFailed
from midstride.runtime.storage import files, store
from midstride.runtime.storage.files import Folder
from midstride.runtime.storage.metrics import EpisodeRow
from midstride.runtime.storage.store import (
    EPISODES,
    EVALUATIONS,
    EXPERIMENT,
    SUMMARY,
    lock_folder,
    read_episodes,
    read_summary,
)
from midstride.terminal.output import shielded_output
from midstride.terminal.progress import counting, table

MOST_SETTINGS, MOST_RUNS = 1000, 100_000
RESULTS, _SCRATCH = "sweep.json", ".partial"
_WRITTEN_BY_A_RUN = (
    *(EXPERIMENT, SUMMARY, EPISODES, EVALUATIONS, store.EVENTS, store.CHECKPOINTS, store.DEVICE, store.OVERVIEW),
    *(store.RECORDING, store.REPORT, store.CODE, store.CODE_INDEX, TENSORBOARD),
)


@dataclass(frozen=True)
class Trial:
    """One finished run."""

    seed: int
    folder: Path
    summary: dict[str, Any]
    episodes: list[EpisodeRow]
    evaluations: list[EpisodeRow]

    @property
    def returns(self) -> list[float]:
        return [row.reward for row in self.episodes]

    @property
    def figures(self) -> dict[str, float]:
        """`final_return` is over the last fifth of the episodes. The returns are absent if no episode ended."""
        rate = {"reward_per_s": self.summary["counts"].get("reward", 0) / (self.summary["world_seconds"] or 1)}
        if not (returns := self.returns):
            return rate
        last = returns[-math.ceil(len(returns) / 5) :]
        return {"mean_return": statistics.fmean(returns), "final_return": statistics.fmean(last)} | rate


@dataclass(frozen=True)
class Sweep:
    folder: Path
    settings: dict[str, dict[str, Any]]
    """The changes that make each setting, by its name."""
    trials: dict[str, list[Trial]]
    """By setting, in order of seed."""
    failures: dict[str, str]
    """Why each missing run failed, by its folder. The next call tries them again."""
    kept: int
    """How many runs an earlier call had finished."""

    def estimates(self, setting: str) -> dict[str, Estimate]:
        """Each figure that all of the setting's runs have, over its seeds."""
        runs = [trial.figures for trial in self.trials[setting]]
        shared = [name for name in (runs[0] if runs else ()) if all(name in figures for figures in runs)]
        return {name: Estimate.of([figures[name] for figures in runs]) for name in shared}

    def markdown(self) -> str:
        estimates = {name: self.estimates(name) for name in self.settings}
        figures = list(dict.fromkeys(figure for found in estimates.values() for figure in found))
        rows = [
            [name, len(self.trials[name]), *(found.get(it, "") for it in figures)] for name, found in estimates.items()
        ]
        return f"{table(['setting', 'runs', *figures], rows)}\n\nMeans over seeds, with 95% intervals."

    def as_json(self) -> dict[str, Any]:
        settings = [
            {"name": name, "set": changes}
            | {figure: estimate._asdict() for figure, estimate in self.estimates(name).items()}
            | {"runs": [{"seed": it.seed, "folder": str(it.folder)} | it.figures for it in self.trials[name]]}
            for name, changes in self.settings.items()
        ]
        return {"folder": str(self.folder), "kept": self.kept, "settings": settings, "failures": self.failures}


def sweep(
    target: Target,
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    seeds: int | Sequence[int] = 3,
    duration: str | float | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    clock: str | None = None,
    out: Folder | None = None,
    set: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> Sweep:
    """Run every combination of the values in `vary` and the named `variants`, once for each seed.

    A number of seeds counts up from 0. The clock is virtual unless the experiment or the call names one. `jobs` runs go
    at once as Ray tasks, by default one for each core here or in the cluster at `address`; runs on the wall clock take
    turns. Every setting is checked before any runs. Raises BadInput; a run that fails is listed in the result.
    """
    common = run_changes(set, duration, steps, episodes, clock, None)
    settings, numbers = _settings(vary or {}, variants or {"": {}}), _seeds(seeds)
    if len(settings) * len(numbers) > MOST_RUNS:
        raise BadInput(f"A sweep may have {MOST_RUNS:,} runs. Use fewer values or seeds.")
    if jobs is not None and jobs < 1:
        raise BadInput("jobs must be 1 or more.")
    setups = {name: _resolve(target, common | changes) for name, changes in settings.items()}
    experiments = {name: tomllib.loads(setup.experiment.toml()) for name, setup in setups.items()}
    base = draft(target, common)
    folder = Path(out).expanduser() if out else Path("runs", f"{base.name}-sweep-{_digest(base.tables)}")
    with joined(address), _owning(folder), shielded_output():
        for setup in setups.values():
            PlanBuilder(setup).check_hosts()
        homes = {name: _claim(folder, name, experiments[name], setup.project) for name, setup in setups.items()}
        places = {
            name: {seed: _place(homes[name], seed, tables) for seed in numbers} for name, tables in experiments.items()
        }
        wanted = [(experiments[name], seed, places[name][seed]) for seed in numbers for name in settings]
        missing = [job for job in wanted if not _finished(job[2])]
        failures, upload = {}, pack(setup.project for setup in setups.values()) if on_cluster() else None
        with (
            counting(folder.name, len(wanted), len(wanted) - len(missing), quiet) as advance,
            closing(_carry_out(missing, folder / _SCRATCH, jobs or slots(), upload)) as outcomes,
        ):
            for place, failure in outcomes:
                if failure:
                    failures[str(place)] = failure
                advance(f"{place} failed: {failure}" if failure else "")
        trials = {
            name: [_trial(seed, place) for seed, place in by_seed.items() if str(place) not in failures]
            for name, by_seed in places.items()
        }
        result = Sweep(folder, settings, trials, failures, len(wanted) - len(missing))
        files.replace(folder / RESULTS, json.dumps(result.as_json(), indent=2, default=str).encode(), durable=False)
    return result


def _settings(
    vary: Mapping[str, Sequence[Any]], variants: Mapping[str, Mapping[str, Any]]
) -> dict[str, dict[str, Any]]:
    for key, values in vary.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise BadInput(f"Give a list of values to vary {key} over, as in --vary agent.step_size=0.1,0.2.")
        if len({str(value) for value in values}) < len(values):
            raise BadInput(f"A value of {key} is given twice. Keep one.")
    if len(variants) * math.prod(map(len, vary.values())) > MOST_SETTINGS:
        raise BadInput(f"A sweep may have {MOST_SETTINGS:,} settings. Vary fewer keys or values.")
    settings = {}
    for (variant, changes), values in product(variants.items(), product(*vary.values())):
        point = dict(zip(vary, values, strict=True))
        name = " ".join([variant, *(f"{key}={value}" for key, value in point.items())]).strip()
        settings[name or "default"] = {**changes, **point}
    return settings


def _seeds(seeds: int | Sequence[int]) -> Sequence[int]:
    numbers = range(min(seeds, MOST_RUNS + 1)) if isinstance(seeds, int) else sorted(Counter(map(int, seeds)))
    if not numbers or numbers[0] < 0:
        raise BadInput("A sweep needs at least one seed, and none below 0.")
    return numbers


def _resolve(target: Target, changes: dict[str, Any]) -> Setup:
    if "run.seed" in changes:
        raise BadInput("A sweep sets run.seed itself. Use --seeds.")
    drafted = draft(target, changes)
    drafted.tables.setdefault("run", {}).setdefault("clock", "virtual")
    with set_up(drafted) as setup:
        if setup.problem.hardware:
            raise BadInput("A sweep never moves hardware. Sweep a simulator, or give each setting its own `run --arm`.")
        length = setup.experiment.run
        if not (length.steps or length.episodes or (length.duration or math.inf) < math.inf):
            raise BadInput("A sweep's runs need a length. Give --for, --steps or --episodes.")
        return setup


def _digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(f"{version('midstride')}{text}".encode()).hexdigest()[:8]


@contextmanager
def _owning(folder: Path) -> Iterator[None]:
    with lock_folder(folder):
        try:
            yield
        except OSError as error:
            raise RunFailed(f"Cannot write to {folder}: {error.strerror}. Free it, and sweep again.") from None
        finally:
            shutil.rmtree(folder / _SCRATCH, ignore_errors=True)


def _claim(folder: Path, name: str, tables: dict[str, Any], project: Project) -> Path:
    """The setting's folder. Changed tables or code get a new one, so nothing is overwritten or wrongly reused."""
    named = {key: Path(reference).name for key, reference in references(tables).items()}
    digest = _digest([name, _without_paths(tables), named, fingerprint(project)])
    home = folder / f"{re.sub(r'[^A-Za-z0-9_=.+-]+', '_', name)[:120].lstrip('.')}-{digest}"
    home.mkdir(exist_ok=True)
    return home


def _without_paths(tables: dict[str, Any]) -> dict[str, Any]:
    code = references(tables)
    return {
        name: {key: value for key, value in table.items() if f"{name}.{key}" not in code}
        if isinstance(table, dict)
        else table
        for name, table in tables.items()
    }


def _place(home: Path, seed: int, tables: dict[str, Any]) -> Path:
    """The folder of one run. One that the user has taken further is left alone, and the run is made beside it."""
    names = chain([f"seed-{seed}"], (f"seed-{seed}.{number}" for number in count(2)))
    return next(home / name for name in names if not _taken_over(home / name, tables, seed))


def _taken_over(place: Path, tables: dict[str, Any], seed: int) -> bool:
    if not (place / EXPERIMENT).exists():
        return False
    try:
        with files.locked(place):
            stored, summary = tomllib.loads((place / EXPERIMENT).read_text("utf-8")), read_summary(place)
    except (BlockingIOError, ValueError):
        return True
    counts, expected = summary.get("counts", {}), tables | {"run": tables["run"] | {"seed": seed}}
    if _without_paths(stored) | {"faults": []} != _without_paths(expected) | {"faults": []} or "code_changes" in counts:
        return True
    if tables["run"]["clock"] == "wall":
        return False  # the sweep itself would resume it to the same end
    has_users_files = any(path.name not in _WRITTEN_BY_A_RUN for path in place.glob("[!.]*"))
    return "resumes" in counts or (has_users_files and summary.get("status") != "finished")


def _finished(place: Path) -> bool:
    return read_summary(place).get("status") == "finished"


def _trial(seed: int, place: Path) -> Trial:
    return Trial(seed, place, read_summary(place), read_episodes(place / EPISODES), read_episodes(place / EVALUATIONS))


def _carry_out(
    missing: list[tuple[dict[str, Any], int, Path]], scratch: Path, jobs: int, upload: CodeUpload | None
) -> Generator[tuple[Path, str], None, None]:
    """Yields each run's folder, and why it failed or ""."""
    shared = [job for job in missing if job[0]["run"]["clock"] == "virtual"]
    if min(jobs, len(shared)) < 2 and not on_cluster():
        shared = []
    if shared:
        calls = [(tables, seed, scratch.resolve(), on_cluster()) for tables, seed, _ in shared]
        with closing(as_completed(_run_as_task, calls, min(jobs, len(shared)), upload)) as outcomes:
            for position, outcome in outcomes:
                place = shared[position][2]
                yield place, str(outcome) if isinstance(outcome, RunFailed) else _bring(*outcome, place)
    for tables, seed, place in missing:
        if not shared or tables["run"]["clock"] == "wall":
            yield place, _run_here(tables, seed, place)


def _run_here(tables: dict[str, Any], seed: int, place: Path) -> str:
    """A virtual run that was cut off starts afresh, to give the same result. A real one's time is not thrown away."""
    try:
        if tables["run"]["clock"] == "wall" and (place / EXPERIMENT).exists():
            result = resume(place, quiet=True, watch=give_up_without_an_episode)
        else:
            shutil.rmtree(place, ignore_errors=True)
            result = run(tables, seed=seed, out=place, quiet=True, watch=give_up_without_an_episode)
    except (BadInput, RunFailed) as error:
        return str(error)
    if result.summary["status"] != "finished":
        raise KeyboardInterrupt  # the run took the signal, which was meant for the sweep
    return ""


def _run_as_task(tables: dict[str, Any], seed: int, scratch: Path, far: bool) -> tuple[Path | dict[str, bytes], str]:
    """The run's folder, or its files if the task may be `far` from the driver's disk; and why it failed.

    It runs in a folder of its own, since a task can be tried twice, or outlive its driver.
    """
    scratch = mirrored(scratch)
    scratch.mkdir(parents=True, exist_ok=True)
    place = Path(tempfile.mkdtemp(dir=scratch), "run")
    failure = _run_here(tables, seed, place).partition(" What was learned is in")[0]
    if not far:
        return place, failure
    contents = {str(path.relative_to(place)): path.read_bytes() for path in place.rglob("*") if path.is_file()}
    shutil.rmtree(place.parent)
    return contents, failure


def _bring(made: Path | dict[str, bytes], failure: str, place: Path) -> str:
    shutil.rmtree(place, ignore_errors=True)
    if isinstance(made, dict):
        for name in sorted(made, key=SUMMARY.__eq__):  # the summary goes last, as it marks the run as finished
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            files.replace(place / name, made[name])
    elif made.exists():
        made.rename(place)
    return failure
