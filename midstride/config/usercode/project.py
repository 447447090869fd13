"""Finds the user's files that an experiment uses: the code that it names, what that imports, and its data."""

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from midstride.config.usercode.libraries import editable_root, is_installed, is_library
from midstride.config.usercode.syntax import import_time_tree, imports_in, strings_in
from midstride.deploy.cluster.code_upload import mirrored

Use = Literal["imported", "read", "named", "packaged"]
"""How a file is known to matter: the code imports it, was seen to read it, names it, or has it in its package."""

_REFERENCE = re.compile(r"(?P<source>.+\.py|[\w.]+):[\w/.-]+")
_MOST_FILES_IN_FOLDER = 1000
"""A folder that the code names is taken for a data set, and left where it is, if it holds more."""
_LARGEST_PACKAGED_BYTES = 2**20
_LONGEST_PATH = 200


def references(tables: Mapping[str, Any]) -> dict[str, str]:
    """Each `file.py:name` or `module:name` in an experiment's tables, by its dotted key."""
    return {
        f"{table}.{key}": value.strip()
        for table in ("world", "agent", "perception")
        for key, value in tables.get(table, {}).items()
        if isinstance(value, str) and _REFERENCE.fullmatch(value.strip())
    }


@dataclass
class Project:
    """The user's files behind one experiment, by absolute path. Installed libraries are no part of it."""

    import_roots: list[Path] = field(default_factory=list)
    """The folders in which its top-level modules and packages lie."""
    uses: dict[Path, Use] = field(default_factory=dict)
    sources: dict[Path, bytes] = field(default_factory=dict)
    """The contents of the imported files, as they were when the run began."""
    top_level: dict[str, Path] = field(default_factory=dict)
    """The import root of each top-level module or package, by its name."""
    working_folder: Path | None = None
    """Set if the code opens any of its data by a path relative to the working folder."""

    def add_reference(self, source: str, folder: Path) -> None:
        """Add what a reference names. `source` is a file, relative to the experiment's `folder`, or a module's name."""
        if source.endswith(".py"):
            path = mirrored((folder / Path(source).expanduser()).resolve())
            self._add_top_level(path.stem, path.parent)
            self._add_source(path)
            return
        # A module in the user's own folders is theirs, even if it is also installed from there.
        installed_from = editable_root(source, [Path.cwd(), folder.resolve()])
        self.add_module(source, [Path.cwd(), installed_from] if installed_from else [Path.cwd()])

    def add_module(self, name: str, more_roots: Sequence[Path] = ()) -> None:
        """Add the module with this dotted name, and all that it imports or names, unless it is a library's."""
        parts = name.split(".")
        own_roots = [*self.import_roots, *more_roots]
        if parts[0] in ("", "__main__") or is_installed(parts[0], own_roots):
            return
        search_path = [Path(entry).resolve() for entry in sys.path]
        for root in [*own_roots, *(entry for entry in search_path if not is_library(entry))]:
            if self._add_import(root, parts):
                self._add_top_level(parts[0], root)
                return

    def add_data_named_in(self, texts: Iterable[str], code_folders: Sequence[Path]) -> None:
        """Add each file or small folder whose relative path is one of the texts.

        A path may start from one of the `code_folders`, or else from the working folder.
        """
        self_locating = self.self_locating_folders()
        for text in filter(_may_be_relative_path, dict.fromkeys(texts)):
            for folder in [*code_folders, Path.cwd()]:
                path = Path(os.path.normpath(folder / text))
                if os.path.exists(path):  # noqa: PTH110 - Path's can raise
                    files = files_in(path, _MOST_FILES_IN_FOLDER) if path.is_dir() else [path]
                    for file in files:
                        self._add_data(file, "named", from_working_folder=folder not in self_locating)
                    break

    def add_opened(self, given_path: str, written: bool) -> None:
        """Take account of a file that the code was seen to open, by the path that it gave."""
        path = Path(os.path.abspath(given_path))  # noqa: PTH100 - a link keeps its own name
        relative = not Path(given_path).is_absolute()
        if written:
            if path not in self.sources:
                self.uses.pop(path, None)  # it is the code's output, such as a log
        elif (relative or any(path.is_relative_to(root) for root in self.import_roots)) and not is_library(path):
            self._add_data(path, "read", from_working_folder=relative)

    def self_locating_folders(self) -> list[Path]:
        """The folders of the sources that mention `__file__`, and so may find data beside themselves."""
        return list(dict.fromkeys(path.parent for path, source in self.sources.items() if b"__file__" in source))

    def _add_top_level(self, name: str, root: Path) -> None:
        self.top_level.setdefault(name, root)
        if root not in self.import_roots:
            self.import_roots.append(root)

    def _add_data(self, path: Path, use: Use, from_working_folder: bool) -> None:
        if "__pycache__" in path.parts or not _is_readable_file(path):
            return
        if self.uses.get(path) not in ("imported", "read"):
            self.uses[path] = use
        if from_working_folder:
            self.working_folder = Path.cwd()

    def _add_import(self, folder: Path, parts: list[str]) -> bool:
        """Add the module with these parts of a dotted name, and each package on the way. Says whether any was there."""
        found = False
        for part in parts:
            if (folder / part / "__init__.py").is_file():
                self._add_package(folder / part)
                found = True
            elif (folder / f"{part}.py").is_file():
                self._add_source(folder / f"{part}.py")
                return True
            folder /= part  # a folder with no __init__.py is a package too
        return found

    def _add_package(self, folder: Path) -> None:
        """A package is kept whole, since it may import its modules, and find its data, in any way."""
        if folder / "__init__.py" not in self.sources:
            for path in package_files(folder):
                self.uses.setdefault(path, "packaged")
        self._add_source(folder / "__init__.py")

    def _add_source(self, path: Path) -> None:
        """Add a Python file, and whatever it imports or names."""
        if path in self.sources:
            return
        try:
            self.sources[path] = path.read_bytes()
            self.uses[path] = "imported"
            tree = import_time_tree(self.sources[path])
        except (OSError, SyntaxError, ValueError, RecursionError):
            return  # importing it will say what is wrong
        for parts, level in imports_in(tree):
            if level == 0:
                self.add_module(".".join(parts))
            elif level <= len(path.parents):
                self._add_import(path.parents[level - 1], parts)
        texts = strings_in(tree)
        for text in texts:
            reference = _REFERENCE.fullmatch(text)
            if reference and not reference["source"].endswith(".py"):
                self.add_module(reference["source"])  # such as a Gymnasium entry point
        self.add_data_named_in(texts, [path.parent] if path.parent in self.self_locating_folders() else [])


def find_project(tables: Mapping[str, Any], folder: Path, import_roots: Iterable[Path] = ()) -> Project:
    """Find an experiment's files by reading its code, and running none of it.

    `folder` is where the experiment's relative paths start. Modules are looked for in the `import_roots` first.
    """
    project = Project(list(import_roots))
    for reference in references(tables).values():
        project.add_reference(reference.rpartition(":")[0].strip(), folder)
    if project.sources:
        for table in ("world", "agent"):
            options = tables.get(table, {}).get("options")
            project.add_data_named_in(_strings_within(options), project.self_locating_folders())
    return project


def package_files(folder: Path) -> list[Path]:
    """A package's modules, and its small data files."""
    return [
        path
        for path in files_in(folder)
        if path.suffix in (".py", ".so") or path.stat().st_size <= _LARGEST_PACKAGED_BYTES
    ]


def files_in(folder: Path, most: int = sys.maxsize) -> list[Path]:
    """The files below a folder, or none if there are more than `most`. Hidden files, caches and runs are left out."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        if "episodes.csv" in names and "summary.json" in names:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        found += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
        if len(found) > most:
            return []
    return [path for path in found if _is_readable_file(path)]


def _strings_within(value: object) -> list[str]:
    """The strings in any nesting of tables and lists."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [text for item in value for text in _strings_within(item)]
    return [value] if isinstance(value, str) else []


def _may_be_relative_path(text: str) -> bool:
    return len(text) < _LONGEST_PATH and text.strip("./") != "" and not text.startswith("/")


def _is_readable_file(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK)  # noqa: PTH113 - Path's can raise
