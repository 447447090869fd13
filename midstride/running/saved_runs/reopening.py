"""The experiment of an earlier run, with the code and the limits under which it may be used again."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from midstride.config.load import Draft, draft
from midstride.config.spelling import advice, word
from midstride.config.usercode import locate
from midstride.config.usercode.project import references
from midstride.config.worlds.limits import tighter_limits
from midstride.running.saved_runs.stored_code import CodeVersion, StoredCode
from midstride.runtime.errors import BadInput
from midstride.runtime.storage.checkpoints import Checkpoints
from midstride.runtime.storage.run_folder import CHECKPOINTS, EXPERIMENT, is_run_folder

Notice = Callable[[str], None]
_CODE_CHOICES = ("stored", "new")


def with_stored_code(folder: Path, drafted: Draft, notice: Notice, world_seconds: float = math.inf) -> Draft:
    """`drafted` is the run's experiment. Its code becomes the folder's copy of what ran from that world time on."""
    stored = StoredCode.read(folder)
    if stored is None:
        return _with_project_of_release_0_2(folder, drafted, notice)
    return _with_version(folder, stored, stored.version_at(world_seconds), drafted, notice)


def for_checkpoint(folder: Path, checkpoints: Checkpoints, notice: Notice) -> Draft:
    """The run's experiment, with the folder's copy of the code that the opened checkpoint was trained with."""
    stored = StoredCode.read(folder)
    drafted = draft(folder / EXPERIMENT)
    if stored is None:
        return _with_project_of_release_0_2(folder, drafted, notice)
    return _with_version(folder, stored, stored.version_before(checkpoints.world_seconds), drafted, notice)


def to_start_from(folder: Path, checkpoints: Checkpoints) -> Draft:
    """As `for_checkpoint`, but with the project's own files where they still do the same."""
    stored = StoredCode.read(folder)
    if stored and stored.version_before(checkpoints.world_seconds) == stored.versions[-1]:
        root = stored.find_project()
        if root and not stored.changed_files(root):
            return stored.versions[-1].drafted_at(root, draft(folder / EXPERIMENT))
    return for_checkpoint(folder, checkpoints, lambda _: None)


def to_resume(folder: Path, changes: Mapping[str, object], code: str | None, notice: Notice) -> tuple[Draft, bool]:
    """The experiment to go on with, and whether its code is new. `code` is the user's answer to a change."""
    code = None if code is None else word(code)
    if code not in (None, *_CODE_CHOICES):
        raise BadInput(f"--code {code} is no choice. {advice(code, _CODE_CHOICES)}")
    stored = StoredCode.read(folder)
    drafted = draft(folder / EXPERIMENT)
    changed: list[str] = []
    root = stored.find_project() if stored and code != "stored" else None
    if stored and root:
        drafted = stored.versions[-1].drafted_at(root, drafted)
        changed = stored.changed_files(root)
    else:
        drafted = with_stored_code(folder, drafted, notice)
    files = _experiment_files(folder, drafted)
    drafted = replace(drafted, file=files[0] if files else None)

    before = _located(drafted)
    drafted = with_tighter_limits(folder, drafted, notice).changed(changes)
    changed += [key for key, reference in _located(drafted).items() if before.get(key) != reference]
    if changed and code != "new":
        raise BadInput(
            f"The code has changed since {folder} was trained: {', '.join(changed)}. Its experience would not fit. "
            "Go on with --code stored, which runs the folder's copy, or with --code new, which keeps the weights and "
            "sets aside the experience made by the old code."
        )
    if code == "new" and stored and stored.versions[-1].uses and not root and not changed:
        raise BadInput(f"The project of {folder} is no longer at {stored.last_seen}. Name its new code with --set.")
    return drafted, bool(changed) or (code == "new" and not stored)


def note_where_project_is(folder: Path) -> None:
    """For a caller that holds the folder's lock. A folder that cannot be written is reported when the run starts."""
    stored = StoredCode.read(folder)
    if stored:
        with suppress(OSError):
            stored.note_where_project_is()


def made_by_earlier_code(folder: Path, choice: str | float) -> bool:
    """Whether the chosen checkpoint is from before the run's last change of code."""
    stored = StoredCode.read(folder)
    if stored is None or len(stored.versions) == 1:
        return False
    checkpoints = Checkpoints(folder / CHECKPOINTS, lambda _: None)
    checkpoints.open(choice)
    return stored.version_before(checkpoints.world_seconds) != stored.versions[-1]


def with_tighter_limits(folder: Path, drafted: Draft, notice: Notice) -> Draft:
    """Each limit becomes the tighter of the run's and that in the user's experiment file as it is now."""
    world = drafted.tables["world"]
    paths = _experiment_files(folder, drafted)
    if not paths and (world.get("limits") or world.get("joints")):
        notice("The run's stored limits apply. It has no experiment file of yours to compare them with.")
    for path in paths:
        if world.get("limits") or world.get("joints") or _mentions_limits(path):
            world, differences = tighter_limits(world, draft(path).tables.get("world", {}))
            for difference in differences:
                notice(f"{path.name}: {difference}")
    return replace(drafted, tables=drafted.tables | {"world": world})


def _mentions_limits(path: Path) -> bool:
    return b"limits" in path.read_bytes().lower()


def _with_version(folder: Path, stored: StoredCode, version: CodeVersion, drafted: Draft, notice: Notice) -> Draft:
    root = stored.root_of(version)
    if version.files_used:
        notice(f"Running the code stored in {folder / version.folder}: {', '.join(version.files_used)}.")
    return version.drafted_at(root, drafted)


def _located(drafted: Draft) -> dict[str, str]:
    """The experiment's references to code by dotted key, with absolute paths so that they can be compared."""
    parts = {key: reference.rpartition(":") for key, reference in references(drafted.tables).items()}
    return {key: f"{locate(source.strip(), drafted.folder)}:{name.strip()}" for key, (source, _, name) in parts.items()}


def _experiment_files(folder: Path, drafted: Draft) -> list[Path]:
    """The file that the run was started from. Release 0.2 did not note it, so there it is any that names its code."""
    if stored := StoredCode.read(folder):
        root = stored.find_project()
        return [root / stored.experiment] if root and stored.experiment and (root / stored.experiment).is_file() else []
    world_code = {key: reference for key, reference in _located(drafted).items() if key.startswith("world.")}
    beside = {Path(reference).parent for reference in world_code.values() if reference.startswith("/")}
    found = []
    for path in sorted(path for parent in beside if not is_run_folder(parent) for path in parent.glob("*.toml")):
        with suppress(BadInput):
            if world_code.items() <= _located(draft(path)).items():
                found.append(path)
    return found


def _with_project_of_release_0_2(folder: Path, drafted: Draft, notice: Notice) -> Draft:
    """Such a folder has absolute paths, and no copy. A file that has gone is looked for around the folder."""
    moved = {}
    used = []
    for key, reference in _located(drafted).items():
        source, _, name = reference.rpartition(":")
        if source.endswith(".py"):
            file = str(_find_moved_file(Path(source), folder))
            used.append(file)
            moved[key] = f"{file}:{name}"
    if used:
        notice(f"{folder} has no copy of its code. Running these as they are now: {', '.join(dict.fromkeys(used))}.")
    return drafted.changed(moved)


def _find_moved_file(file: Path, folder: Path) -> Path:
    """The file itself, or else the longest ending of its path that exists below a parent of the run's folder."""
    if file.is_file():
        return file
    for start in range(1, len(file.parts)):
        for parent in folder.resolve().parents:
            candidate = parent.joinpath(*file.parts[start:])
            if candidate.is_file():
                return candidate
    return file
