"""Which folder each run of a sweep gets, so that finished runs are reused and nothing of the user's is overwritten."""

import hashlib
import json
import re
import tomllib
from importlib.metadata import version
from pathlib import Path

from midstride.commands.sweep.carried import CarriedWorld
from midstride.config.usercode.project import Project, references
from midstride.reports.tensorboard import TENSORBOARD
from midstride.running.saved_runs.stored_code import fingerprint
from midstride.runtime.json_types import Tables
from midstride.runtime.storage import files, run_folder

_WRITTEN_BY_A_RUN = (
    run_folder.EXPERIMENT,
    run_folder.SUMMARY,
    run_folder.EPISODES,
    run_folder.EVALUATIONS,
    run_folder.EVENTS,
    run_folder.CHECKPOINTS,
    run_folder.DEVICE,
    run_folder.OVERVIEW,
    run_folder.RECORDING,
    run_folder.REPORT,
    run_folder.CODE,
    run_folder.CODE_INDEX,
    TENSORBOARD,
)


def short_hash(value: object) -> str:
    """Eight hex digits, which also change with midstride's version."""
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(f"{version('midstride')}{text}".encode()).hexdigest()[:8]


def make_setting_folder(sweep_folder: Path, name: str, tables: Tables, project: Project, carried: CarriedWorld) -> Path:
    """Changed tables or code get a new folder, so nothing is overwritten or wrongly reused."""
    code_names = {key: Path(reference).name for key, reference in references(tables).items()}
    suffix = short_hash([name, _without_code_paths(tables), code_names, fingerprint(project), *carried.hashes()])
    safe_name = re.sub(r"[^A-Za-z0-9_=.+-]+", "_", name)[:120].lstrip(".")
    folder = sweep_folder / f"{safe_name}-{suffix}"
    folder.mkdir(exist_ok=True)
    return folder


def seed_folder(setting_folder: Path, seed: int, tables: Tables) -> Path:
    """The folder of one run. One that the user has taken further is left alone, and the run is made beside it."""
    folder = setting_folder / f"seed-{seed}"
    number = 1
    while _taken_over(folder, tables, seed):
        number += 1
        folder = setting_folder / f"seed-{seed}.{number}"
    return folder


def is_finished(folder: Path) -> bool:
    return run_folder.read_summary(folder).get("status") == "finished"


def _taken_over(folder: Path, tables: Tables, seed: int) -> bool:
    """Whether the folder holds a run that the user is running, has resumed or changed, or has added files to."""
    if not (folder / run_folder.EXPERIMENT).exists():
        return False
    try:
        with files.locked(folder):
            stored = tomllib.loads((folder / run_folder.EXPERIMENT).read_text("utf-8"))
            summary = run_folder.read_summary(folder)
    except (BlockingIOError, ValueError):
        return True
    counts = summary.get("counts", {})
    expected = tables | {"run": tables["run"] | {"seed": seed}}
    no_faults: Tables = {"faults": []}  # `resume` clears them
    if _without_code_paths(stored) | no_faults != _without_code_paths(expected) | no_faults or "code_changes" in counts:
        return True
    if tables["run"]["clock"] == "wall":
        return False  # the sweep itself would resume it to the same end
    has_users_files = any(path.name not in _WRITTEN_BY_A_RUN for path in folder.glob("[!.]*"))
    return "resumes" in counts or (has_users_files and summary.get("status") != "finished")


def _without_code_paths(tables: Tables) -> Tables:
    code = references(tables)
    copy = dict(tables)
    for name, table in tables.items():
        if isinstance(table, dict):
            copy[name] = {key: value for key, value in table.items() if f"{name}.{key}" not in code}
    return copy
