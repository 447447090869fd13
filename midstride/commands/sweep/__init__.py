"""`sweep`: one experiment over a grid of settings and seeds.

Each run has an ordinary run folder, `SETTING/seed-N`, and a finished one is never run again. So the same call
continues an interrupted sweep, and a larger one adds to it.
"""

import json
import math
import shutil
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import product
from pathlib import Path

from midstride.commands.sweep.carried import CarriedWorld
from midstride.commands.sweep.folders import is_finished, make_setting_folder, seed_folder, short_hash
from midstride.commands.sweep.jobs import SweepJob, carry_out
from midstride.commands.sweep.results import Sweep, Trial
from midstride.config.load import Draft, Target, captured, draft, run_changes
from midstride.config.usercode.upload import upload_for
from midstride.config.worlds.given import given_in
from midstride.deploy.cluster.connect import joined, on_cluster
from midstride.deploy.tasks import slots
from midstride.running.launch import refuse_while_importing
from midstride.running.plan import PlanBuilder
from midstride.running.prepare import set_up
from midstride.running.saved_runs.folders import new_run_folder
from midstride.running.setup import Setup
from midstride.runtime.errors import BadInput, RunFailed
from midstride.runtime.json_types import Tables
from midstride.runtime.storage import files
from midstride.runtime.storage.files import Folder
from midstride.runtime.storage.run_folder import lock_folder
from midstride.terminal.output import shielded_output
from midstride.terminal.progress import counting

MOST_SETTINGS = 1000
MOST_RUNS = 100_000
RESULTS = "sweep.json"
_SCRATCH = ".partial"


def sweep(
    target: Target,
    *,
    vary: Mapping[str, Sequence[object]] | None = None,
    variants: Mapping[str, Mapping[str, object]] | None = None,
    seeds: int | Sequence[int] = 3,
    duration: str | float | None = None,
    steps: int | None = None,
    episodes: int | None = None,
    clock: str | None = None,
    out: Folder | None = None,
    set: Mapping[str, object] | None = None,
    jobs: int | None = None,
    address: str | None = None,
    quiet: bool = False,
) -> Sweep:
    """Run every combination of the values in `vary` and the named `variants`, once for each seed.

    A number of seeds counts up from 0. The clock is virtual unless the experiment or the call names one. `jobs` runs go
    at once as Ray tasks, by default one for each core here or in the cluster at `address`; runs on the wall clock take
    turns. Every setting is checked before any runs. A run that fails is listed in the result. Raises BadInput, or
    RunFailed if every run failed.

    A sweep of an environment object or a factory gets a new folder each time. Given `out`, it keeps the finished runs
    there for as long as the object's state and code are the same.
    """
    refuse_while_importing()
    target = captured(target)
    common = run_changes(set, duration, steps, episodes, clock, None)
    settings = _settings(vary or {}, variants or {"": {}})
    seed_numbers = _seeds(seeds)
    if len(settings) * len(seed_numbers) > MOST_RUNS:
        raise BadInput(f"A sweep may have {MOST_RUNS:,} runs. Use fewer values or seeds.")
    if jobs is not None and jobs < 1:
        raise BadInput("jobs must be 1 or more.")
    setups = {name: _check_setting(target, common | changes) for name, changes in settings.items()}
    folder = Path(out).expanduser() if out else _default_folder(draft(target, common))

    with joined(address), _owning(folder), shielded_output():
        for setup in setups.values():
            PlanBuilder(setup).check_hosts()
        planned = {name: _plan_runs(folder, name, setup, seed_numbers) for name, setup in setups.items()}
        # Seed by seed, so that an interrupted sweep has something of every setting.
        wanted = [job for one_seed in zip(*planned.values(), strict=True) for job in one_seed]
        missing = [job for job in wanted if not is_finished(job.folder)]
        kept = len(wanted) - len(missing)

        upload = upload_for(setup.project for setup in setups.values()) if on_cluster() else None
        failures = {}
        with (
            counting(folder.name, len(wanted), kept, quiet) as advance,
            closing(carry_out(missing, folder / _SCRATCH, jobs or slots(), upload)) as outcomes,
        ):
            for run_folder, failure in outcomes:
                if failure:
                    failures[str(run_folder)] = failure
                advance(f"{run_folder} failed: {failure}" if failure else "")

        trials = {
            name: [Trial.read(job.seed, job.folder) for job in runs if str(job.folder) not in failures]
            for name, runs in planned.items()
        }
        result = Sweep(folder, settings, trials, failures, kept)
        files.replace(folder / RESULTS, json.dumps(result.as_json(), indent=2, default=str).encode(), durable=False)
    if len(failures) == len(wanted):
        raise RunFailed(f"Every run of the sweep in {folder} failed. The first: {next(iter(failures.values()))}")
    return result


def _default_folder(base: Draft) -> Path:
    """An object may depend on what no hash can see, such as a file that it reads, so its sweep is never continued."""
    if given_in(base.tables):
        return new_run_folder(f"{base.name}-sweep")
    return Path("runs", f"{base.name}-sweep-{short_hash(base.tables)}")


def _settings(vary: Mapping[str, Sequence[object]], variants: Mapping[str, Mapping[str, object]]) -> dict[str, Tables]:
    """The changes that make each combination, by its name."""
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
    # A huge count is cut to one that is still refused.
    numbers = range(min(seeds, MOST_RUNS + 1)) if isinstance(seeds, int) else sorted({int(seed) for seed in seeds})
    if not numbers or numbers[0] < 0:
        raise BadInput("A sweep needs at least one seed, and none below 0.")
    return numbers


def _check_setting(target: Target, changes: Tables) -> Setup:
    if "run.seed" in changes:
        raise BadInput("A sweep sets run.seed itself. Use --seeds.")
    drafted = draft(target, changes)
    drafted.tables.setdefault("run", {}).setdefault("clock", "virtual")
    with set_up(drafted) as setup:
        if setup.problem.hardware:
            raise BadInput("A sweep never moves hardware. Sweep a simulator, or give each setting its own `run --arm`.")
        length = setup.experiment.run
        has_duration = length.duration is not None and math.isfinite(length.duration)
        if not (length.steps or length.episodes or has_duration):
            raise BadInput("A sweep's runs need a length. Give --for, --steps or --episodes.")
        return setup


def _plan_runs(folder: Path, name: str, setup: Setup, seeds: Sequence[int]) -> list[SweepJob]:
    tables = tomllib.loads(setup.experiment.toml())
    carried = CarriedWorld.of(setup.world)
    setting_folder = make_setting_folder(folder, name, tables, setup.project, carried)
    return [SweepJob(tables, seed, seed_folder(setting_folder, seed, tables), carried) for seed in seeds]


@contextmanager
def _owning(folder: Path) -> Iterator[None]:
    """Lock the sweep's folder, and remove its scratch folder afterwards."""
    with lock_folder(folder):
        try:
            yield
        except OSError as error:
            raise RunFailed(f"Cannot write to {folder}: {error.strerror}. Free it, and sweep again.") from None
        finally:
            shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
