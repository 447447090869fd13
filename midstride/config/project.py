"""Finds the user's files that an experiment uses: the code that it names, what that imports, and its data."""

import ast
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from midstride.deploy.cluster.code_upload import CodeUpload, mirrored, pack_user_code

Use = Literal["imported", "read", "named", "packaged"]
"""How a file is known to matter: the code imports it, was seen to read it, names it, or has it in its package."""

_REFERENCE = re.compile(r"(?P<source>.+\.py|[\w.]+):[\w/.-]+")
_MOST_FILES_IN_FOLDER = 1000
"""A folder that the code names is taken for a data set, and left where it is, if it holds more."""
_LARGEST_PACKAGED_BYTES = 2**20
_files_opened: list[dict[str, bool]] = []
"""For each `watching_files` block: by path as given, whether it was opened for writing."""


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
    """Of the imported files, as they were when the run began."""
    working_folder: Path | None = None
    """Set if the code finds any of its data from there."""

    def add_reference(self, source: str, folder: Path) -> None:
        """`source` is a file, relative to the experiment's `folder`, or the name of a module."""
        if source.endswith(".py"):
            path = mirrored((folder / Path(source).expanduser()).resolve())
            self._add_root(path.parent)
            self._add_source(path)
            return
        # A module in the user's own folders is theirs, even if it is also installed from there.
        self._add_module(source, [Path.cwd(), *_editable_root(source, [Path.cwd(), folder.resolve()])])

    def add_data_named_in(self, texts: Iterable[str], folders: Iterable[Path]) -> None:
        """Take each text that is the relative path of a file, or of a small folder, in one of these folders."""
        for text in {text for text in texts if 0 < len(text) < 200 and text.strip("./") and not text.startswith("/")}:
            for folder in folders:
                if os.path.exists(path := Path(os.path.normpath(folder / text))):  # noqa: PTH110 - Path's can raise
                    for file in _files_in(path) if path.is_dir() else [path]:
                        self._add_data(file, "named", from_working_folder=folder not in self._folders())
                    break

    def add_seen(self, opened: Mapping[str, bool], imported: Iterable[str]) -> None:
        """Add what the code did while it was tried: the files that it opened, and the modules that it imported."""
        if not self.sources:
            return
        for name in imported:
            self._add_module(name)
        for given, written in opened.items():
            path = Path(os.path.abspath(given))  # noqa: PTH100 - a link keeps its own name
            relative = not Path(given).is_absolute()
            if written and path not in self.sources:
                self.uses.pop(path, None)  # a log is the code's output
            elif not written and (relative or any(path.is_relative_to(root) for root in self.import_roots)):
                self._add_data(path, "read", from_working_folder=relative)

    def _folders(self) -> set[Path]:
        """Those in which code that mentions `__file__` lies."""
        return {path.parent for path, source in self.sources.items() if b"__file__" in source}

    def _add_root(self, folder: Path) -> None:
        if folder not in self.import_roots:
            self.import_roots.append(folder)

    def _add_data(self, path: Path, use: Use, from_working_folder: bool) -> None:
        if "__pycache__" in path.parts or not path.is_file() or not os.access(path, os.R_OK):
            return
        if self.uses.get(path) not in ("imported", "read") and (use == "named" or not _is_library(path)):
            self.uses[path] = use
        if from_working_folder and path in self.uses:
            self.working_folder = Path.cwd()

    def _add_module(self, name: str, more_roots: Iterable[Path] = ()) -> None:
        top, *inner = name.split(".")
        own_roots = [*self.import_roots, *more_roots]
        if top in (*sys.stdlib_module_names, "midstride", "__main__") or _is_installed(top, own_roots):
            return
        searched = [Path(entry).resolve() for entry in sys.path]
        for root in [*own_roots, *(entry for entry in searched if not _is_library(entry))]:
            if self._add_import(root, [top, *inner]):
                self._add_root(root)
                return

    def _add_import(self, folder: Path, parts: list[str]) -> bool:
        """Add each package on the way to a module, and the module. Says whether any was there."""
        found = False
        for part in parts:
            module, folder = folder / f"{part}.py", folder / part
            if (folder / "__init__.py").is_file():
                self._add_package(folder)
            elif module.is_file():
                self._add_source(module)
                return True
            else:
                continue  # a folder with no __init__.py is a package too
            found = True
        return found

    def _add_package(self, folder: Path) -> None:
        """A package is kept whole, since it may import its modules, and find its data, in any way."""
        if folder / "__init__.py" not in self.uses:
            for path in _files_in(folder, most=sys.maxsize):
                if path.suffix in (".py", ".so") or path.stat().st_size <= _LARGEST_PACKAGED_BYTES:
                    self.uses.setdefault(path, "packaged")
        self._add_source(folder / "__init__.py")

    def _add_source(self, path: Path) -> None:
        if path in self.sources:
            return
        try:
            self.sources[path] = path.read_bytes()
            self.uses[path] = "imported"
            nodes = list(ast.walk(essence(self.sources[path])))
        except (OSError, SyntaxError, ValueError):
            return  # importing it will say what is wrong
        for node in nodes:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._add_module(alias.name)
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    parts = [*(node.module.split(".") if node.module else ()), alias.name]
                    if node.level:
                        self._add_import(path.parents[min(node.level, len(path.parents)) - 1], parts)
                    else:
                        self._add_module(".".join(parts))
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
        for text in texts:
            if (reference := _REFERENCE.fullmatch(text)) and not reference["source"].endswith(".py"):
                self._add_module(reference["source"])  # such as a Gymnasium entry point
        self.add_data_named_in(texts, [path.parent, Path.cwd()] if path.parent in self._folders() else [Path.cwd()])


def find_project(tables: Mapping[str, Any], folder: Path, import_roots: Iterable[Path] = ()) -> Project:
    """By reading the code, and running none of it. `folder` is where the experiment's relative paths start."""
    project = Project(list(import_roots))
    for reference in references(tables).values():
        project.add_reference(reference.rpartition(":")[0].strip(), folder)
    if project.sources:
        options = [tables.get(table, {}).get("options") for table in ("world", "agent")]
        texts = [it for table in options if isinstance(table, dict) for it in table.values() if isinstance(it, str)]
        project.add_data_named_in(texts, [*project._folders(), Path.cwd()])
    return project


def pack(projects: Iterable[Project]) -> CodeUpload:
    """For the other hosts of a cluster."""
    projects = list(projects)
    return pack_user_code(
        [path for project in projects for path in project.uses],
        [root for project in projects for root in project.import_roots],
    )


@contextmanager
def watching_files(project: Project) -> Iterator[None]:
    """Add to the project what its code opens or imports within the block, which reading it cannot always tell."""
    if not project.sources:
        yield
        return
    _watch_opens()
    before, opened = set(sys.modules), dict[str, bool]()
    _files_opened.append(opened)
    try:
        yield
    finally:
        _files_opened.pop()
    new = {name: vars(module).get("__file__") for name, module in sys.modules.copy().items() if name not in before}
    project.add_seen(opened, [name for name, file in new.items() if file and not _is_library(Path(file))])


def essence(source: bytes) -> ast.Module:
    """What a module does when it is imported: its tree without docstrings, or the block that runs it as a script."""
    tree = ast.parse(source)
    for statement in tree.body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'":
            statement.body = []
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [it for it in body if not (isinstance(it, ast.Expr) and isinstance(it.value, ast.Constant))]
    return tree


@cache
def _watch_opens() -> None:
    """An audit hook cannot be removed, so there is only ever one."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and _files_opened and not isinstance(arguments[0], int):
            path, written = os.fsdecode(arguments[0]), bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
            _files_opened[-1][path] = written or _files_opened[-1].get(path, False)

    sys.addaudithook(hook)


@cache
def _installed_in_place() -> frozenset[Path]:
    """The folders that `pip install --editable` has put on the search path."""
    listings = [path for folder in site.getsitepackages() for path in Path(folder).glob("*.pth")]
    return frozenset(Path(line) for path in listings for line in path.read_text().splitlines() if line.startswith("/"))


def _is_library(path: Path) -> bool:
    in_python = path.is_relative_to(sysconfig.get_path("stdlib")) or path.is_relative_to(Path(__file__).parents[1])
    return in_python or path in _installed_in_place() or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _is_installed(name: str, own_roots: list[Path]) -> bool:
    """Whether Python would take this top-level module from a library."""
    spec = PathFinder.find_spec(name)
    if spec is None or spec.origin is None:
        return False
    root = Path(spec.origin).parents[spec.submodule_search_locations is not None]
    return root not in own_roots and _is_library(root)


def _editable_root(module: str, own_folders: list[Path]) -> list[Path]:
    """The folder from which a module is installed in place, if that lies within one of the user's."""
    with suppress(ImportError, ValueError):
        if (spec := find_spec(module.partition(".")[0])) and spec.origin and "site-packages" not in spec.origin:
            root = Path(spec.origin).parents[spec.submodule_search_locations is not None]
            return [root] if any(root.is_relative_to(folder) for folder in own_folders) else []
    return []


def _files_in(folder: Path, most: int = _MOST_FILES_IN_FOLDER) -> list[Path]:
    """None if there are too many. Hidden files, caches and runs are left out."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        if "episodes.csv" in names and "summary.json" in names:
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        found += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
        if len(found) > most:
            return []
    return [path for path in found if path.is_file() and os.access(path, os.R_OK)]
