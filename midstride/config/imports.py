"""Imports a project's modules from the sources that its run began with, whatever has happened to the files since."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from midstride.config.project import Project
from midstride.deploy.cluster.code_upload import mirrored


class _SourceLoader(SourceFileLoader):
    """It uses no bytecode cache, which can miss an edit made within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(source_of(Path(self.path)), self.path, "exec", dont_inherit=True)


class _ProjectFinder(MetaPathFinder):
    def __init__(self, project: Project) -> None:
        self.roots = [mirrored(root) for root in project.import_roots]
        self.sources = {mirrored(path): source for path, source in project.sources.items()}
        self.names = {
            path.relative_to(root).parts[0].removesuffix(".py"): root
            for root in reversed(self.roots)
            for path in self.sources
            if path.is_relative_to(root) and (path.parent == root or path.name == "__init__.py")
        }
        """The root of each top-level module."""
        self.names = {name: root for name, root in self.names.items() if not _belongs_to_a_library(name, root)}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (root := self.names.get(name.partition(".")[0])) is None:
            return None
        spec = PathFinder.find_spec(name, path or [str(root)])
        if spec and spec.origin and spec.origin.endswith(".py"):
            spec.loader = _SourceLoader(name, spec.origin)
        return spec

    def owns(self, name: str, module: ModuleType) -> bool:
        """Whether a module has one of the project's names, or was made from a file that the experiment names."""
        return name.partition(".")[0] in self.names or name.startswith(FILE_MODULE)


FILE_MODULE = "midstride_file_"
"""Begins the name of a module that was imported by its path."""
_finders: list[_ProjectFinder] = []
_last: tuple[dict[Path, bytes], dict[str, ModuleType]] = ({}, {})
"""The sources and modules of the last project. Importing it again for each run of a sweep would be slow."""
_first_seen: dict[Path, bytes] = {}


def source_of(path: Path) -> bytes:
    """As the present project has it."""
    pinned = _finders[-1].sources.get(path) if _finders else None
    return path.read_bytes() if pinned is None else pinned


def pin(project: Project) -> None:
    """For the rest of a worker's life. A replacement must not run code that the user has edited meanwhile."""
    if project.sources and not _finders:
        _install(_ProjectFinder(project))


@contextmanager
def importing_from(project: Project) -> Iterator[None]:
    """Within the block, the project's module names mean its own files. Afterwards the process's are as they were."""
    global _last
    finder, search_path = _ProjectFinder(project), list(sys.path)
    if not project.sources or (_finders and _finders[-1].sources == finder.sources):
        yield
        return
    # The caller may have imported the project itself. Its modules serve, unless one is another file or out of date.
    present = _modules(finder)
    theirs = {name: module for name, module in present.items() if not name.startswith(FILE_MODULE)}
    shared = theirs if all(_is_current(module, finder) for module in theirs.values()) else {}
    set_aside = {name: sys.modules.pop(name) for name in present if name not in shared}
    if _last[0] == finder.sources and not shared:
        sys.modules.update(_last[1])
    _install(finder)
    try:
        yield
    finally:
        _finders.remove(finder)
        sys.meta_path.remove(finder)
        sys.path[:] = [entry for entry in sys.path if entry in search_path or not _is_within(entry, finder.roots)]
        # Modules that were imported beside shared ones stay, since those may now refer to them.
        ours = {name: sys.modules.pop(name) for name in _modules(finder) if not shared or name.startswith(FILE_MODULE)}
        sys.modules.update(set_aside)
        if shared:
            _first_seen.update(finder.sources)
        _last = (finder.sources, {} if shared else ours)


def _belongs_to_a_library(name: str, root: Path) -> bool:
    """A file that the experiment names by its path may share its name with one, as signal.py would."""
    spec = PathFinder.find_spec(name)
    origin = spec.origin if spec and spec.origin else ""
    return name in sys.stdlib_module_names or ("site-packages" in origin and not Path(origin).is_relative_to(root))


def _install(finder: _ProjectFinder) -> None:
    _finders.append(finder)
    sys.meta_path.insert(0, finder)
    sys.path += [str(root) for root in finder.roots if str(root) not in sys.path]


def _modules(finder: _ProjectFinder) -> dict[str, ModuleType]:
    return {name: module for name, module in sys.modules.copy().items() if finder.owns(name, module)}


def _is_within(entry: str, roots: list[Path]) -> bool:
    return any(Path(entry).is_relative_to(root) for root in roots)


def _is_current(module: ModuleType, finder: _ProjectFinder) -> bool:
    """Whether a module that the caller has already imported is the project's own, and unedited as far as is known."""
    path = Path(vars(module).get("__file__") or "").resolve()
    if path not in finder.sources:
        return _is_within(str(path), finder.roots) and path.stem not in finder.names
    return _first_seen.setdefault(path, finder.sources[path]) == finder.sources[path]
