"""The copy of the user's code that a run's folder keeps, and how it compares with their project now.

`code/` holds the files, laid out as in the project, and `code.json` lists them. Resuming under new code adds
`code-2/` and so on, so that every checkpoint and every part of the recording keeps the code that made it.
"""

import ast
import filecmp
import hashlib
import json
import os
import shutil
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from midstride.config.load import Draft
from midstride.config.usercode.project import Project, Use
from midstride.config.usercode.syntax import import_time_tree
from midstride.deploy.cluster.code_upload import mirrored
from midstride.runtime.errors import BadInput, check_format
from midstride.runtime.storage import files
from midstride.runtime.storage.run_folder import CODE, CODE_INDEX, is_run_folder

FORMAT = 1
_SAME_TIME_S = 1e-5
LARGEST_FILE_BYTES = 10_000_000
MOST_BYTES = 100_000_000
"""A data file beyond these is linked to, and its hash is kept."""


@dataclass(frozen=True)
class CodeVersion:
    """One copy of the user's code. Its `folder` mirrors the project's root, and its paths are relative to that."""

    folder: str
    since_world_seconds: float
    references: dict[str, str]
    """The experiment's, by dotted key."""
    uses: dict[str, Use]
    import_roots: list[str]
    working_folder: str | None
    linked: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each file that was too large to copy."""

    @property
    def files_used(self) -> list[str]:
        return [name for name, use in self.uses.items() if use != "packaged"]

    def drafted_at(self, root: Path, drafted: Draft) -> Draft:
        """The same experiment, with its code taken from below `root`."""
        tables = {name: dict(table) if isinstance(table, dict) else table for name, table in drafted.tables.items()}
        for place, reference in self.references.items():
            table, key = place.split(".")
            tables.setdefault(table, {})[key] = f"{root}/{reference}" if _names_a_file(reference) else reference
        return replace(
            drafted,
            tables=tables,
            import_roots=tuple(root / name for name in self.import_roots),
            working_folder=root / self.working_folder if self.working_folder else None,
        )


@dataclass(frozen=True)
class StoredCode:
    """What a run's folder knows of the project that it came from."""

    run_folder: Path
    versions: list[CodeVersion]
    project: str
    """Its root, relative to the run's folder, so that the two can be moved or copied together."""
    last_seen: str | None
    """Where that was, for a run's folder that was moved without it."""
    experiment: str | None
    """The user's experiment file, in the project."""

    @classmethod
    def read(cls, run_folder: Path) -> "StoredCode | None":
        """None for a folder of release 0.2 or earlier."""
        path = run_folder / CODE_INDEX
        try:
            index = json.loads(path.read_bytes())
            check_format(path, index.pop("format"), FORMAT)
            return cls(run_folder.resolve(), [CodeVersion(**version) for version in index.pop("versions")], **index)
        except FileNotFoundError:
            return None
        except BadInput:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            raise BadInput(f"{path} is damaged. Restore it from a backup, or delete it and the code folders.") from None

    def version_at(self, world_seconds: float) -> CodeVersion:
        """The code under which the run went on from that time."""
        begun = [version for version in self.versions if version.since_world_seconds <= world_seconds]
        return begun[-1] if begun else self.versions[0]

    def version_before(self, world_seconds: float) -> CodeVersion:
        """The code under which the run got to that time, and so made the checkpoint there."""
        return self.version_at(world_seconds - _SAME_TIME_S)

    def root_of(self, version: CodeVersion) -> Path:
        """The folder of a copy. Raises BadInput if a file is missing from it, or a linked one has changed."""
        root = self.run_folder / version.folder
        for name in version.files_used:
            if not (root / name).is_file() or (name in version.linked and _sha256(root / name) != version.linked[name]):
                how = "was too large to copy, and has changed or moved" if name in version.linked else "is missing"
                raise BadInput(f"{root / name}, which the run was trained with, {how}. Put the original there.")
        return root

    def find_project(self) -> Path | None:
        """The project's root today: at its place beside the run, where it was last seen, or in the current folder."""
        landmarks = [*self.versions[-1].files_used, *filter(None, [self.experiment])]
        for place in filter(None, (self.project, self.last_seen)):
            root = (self.run_folder / place).resolve()
            if any((root / name).is_file() for name in landmarks):
                return root
        current = Path.cwd()
        if self.experiment and not is_run_folder(current) and not current.is_relative_to(self.run_folder):
            # Nothing points here, so one file of the same name could be chance.
            return current if all((current / name).is_file() for name in landmarks) else None
        return None

    def note_where_project_is(self) -> None:
        """Rewrite `code.json` if the project has moved, so that it is found from any folder again. Raises OSError."""
        root = self.find_project()
        if root:
            updated = replace(self, project=os.path.relpath(root, self.run_folder), last_seen=str(root))
            if updated != self:
                updated.write()

    def write(self) -> None:
        index = {"format": FORMAT} | {key: value for key, value in asdict(self).items() if key != "run_folder"}
        files.replace(self.run_folder / CODE_INDEX, json.dumps(index, indent=2).encode())

    def changed_files(self, project_root: Path) -> list[str]:
        """The files that the run uses, and that are now gone from the project or differ in more than layout."""
        version = self.versions[-1]
        root = self.run_folder / version.folder

        def unchanged(name: str) -> bool:
            if not (project_root / name).is_file() or not (root / name).is_file():
                return False
            if name in version.linked:
                return _sha256(project_root / name) == version.linked[name]
            if filecmp.cmp(root / name, project_root / name, shallow=False):
                return True
            then, now = (root / name).read_bytes(), (project_root / name).read_bytes()
            grew_like_a_log = version.uses[name] == "named" and now.startswith(then)
            return grew_like_a_log or meaning(name, then) == meaning(name, now)

        return [name for name in version.files_used if not unchanged(name)]


def fingerprint(project: Project) -> str:
    """A hash that changes with what the project's files do, and not with their comments or their place on disk."""
    digest = hashlib.sha256()
    for path in sorted(path for path, use in project.uses.items() if use != "packaged"):
        small = path.stat().st_size <= LARGEST_FILE_BYTES
        digest.update(repr((path.name, meaning(path.name, path.read_bytes()) if small else _sha256(path))).encode())
    return digest.hexdigest()


def meaning(name: str, contents: bytes) -> str | bytes:
    """Equal for two files that differ only in comments, layout or line ends."""
    with suppress(SyntaxError, ValueError, RecursionError):
        if name.endswith(".py"):
            return ast.dump(import_time_tree(contents))
        if name.endswith(".json"):
            return repr(json.loads(contents))
        if name.endswith(".toml"):
            return repr(tomllib.loads(contents.decode("utf-8-sig")))
        return contents.decode().replace("\r\n", "\n")
    return contents


def store_code(
    run_folder: Path, project: Project, references: Mapping[str, str], experiment: Path | None, world_seconds: float
) -> StoredCode:
    """Add a copy of the project to the run's folder. `references` are absolute. Raises OSError."""
    earlier = StoredCode.read(run_folder)
    experiment = experiment and mirrored(experiment)
    places = [*project.import_roots, *(path.parent for path in project.uses)]
    places += filter(None, [project.working_folder, experiment and experiment.parent])
    root = Path(os.path.commonpath(places or [run_folder.resolve()]))
    versions = earlier.versions if earlier else []

    def relative(path: Path) -> str:
        return path.relative_to(root).as_posix()

    def relative_reference(reference: str) -> str:
        source, _, name = reference.rpartition(":")
        return f"{relative(mirrored(Path(source)))}:{name}" if _names_a_file(reference) else reference

    folder = _unused_folder_name(run_folder)
    try:
        linked = {relative(path): digest for path, digest in _copy(project, root, run_folder.resolve() / folder)}
        version = CodeVersion(
            folder=folder,
            since_world_seconds=world_seconds if versions else 0.0,
            references={key: relative_reference(reference) for key, reference in references.items()},
            uses={relative(path): use for path, use in sorted(project.uses.items())},
            import_roots=[relative(path) for path in project.import_roots],
            working_folder=relative(project.working_folder) if project.working_folder else None,
            linked=linked,
        )
        stored = StoredCode(
            run_folder=run_folder.resolve(),
            versions=[*versions, version],
            project=os.path.relpath(root, run_folder.resolve()),
            last_seen=str(root) if places else None,
            experiment=relative(experiment) if experiment else None,
        )
        stored.write()
    except OSError:
        shutil.rmtree(run_folder / folder, ignore_errors=True)
        raise
    return stored


def _unused_folder_name(run_folder: Path) -> str:
    name = CODE
    number = 1
    while (run_folder / name).exists():
        number += 1
        name = f"{CODE}-{number}"
    return name


def _copy(project: Project, root: Path, copy: Path) -> Iterator[tuple[Path, str]]:
    """Copy the project's files, smallest first. Yields each that is too large and is linked to, with its hash."""
    room_bytes = MOST_BYTES
    if project.working_folder:
        (copy / project.working_folder.relative_to(root)).mkdir(parents=True, exist_ok=True)
    for path in sorted(project.uses, key=lambda path: path.stat().st_size):
        place = copy / path.relative_to(root)
        place.parent.mkdir(parents=True, exist_ok=True)
        size = path.stat().st_size
        if path in project.sources:
            files.replace(place, project.sources[path])
        elif size <= min(LARGEST_FILE_BYTES, room_bytes):
            room_bytes -= size
            files.replace(place, path.read_bytes(), durable=project.uses[path] != "packaged")
        else:
            place.symlink_to(os.path.relpath(path, place.parent))
            yield path, _sha256(path)


def _names_a_file(reference: str) -> bool:
    return reference.rpartition(":")[0].endswith(".py")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
