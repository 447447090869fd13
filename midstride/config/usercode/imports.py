"""Imports a project's modules from the sources that its run began with, whatever has happened to the files since.

One process may run several projects, or several versions of one, whose modules have the same names. So a project's
modules are in `sys.modules` only during its run.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

import gymnasium
from gymnasium.envs.registration import EnvSpec

from midstride.config.usercode.libraries import clashes_with_library
from midstride.config.usercode.project import Project
from midstride.deploy.cluster.code_upload import mirrored

FILE_MODULE = "midstride_file_"
"""Begins the name of a module that was imported by its path."""


class _PinnedLoader(SourceFileLoader):
    """Compiles the pinned source. It uses no bytecode cache, which can miss an edit made within the same second."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(source_of(Path(self.path)), self.path, "exec", dont_inherit=True)


class _ProjectFinder(MetaPathFinder):
    """Finds a project's modules ahead of any others of the same names."""

    def __init__(self, project: Project) -> None:
        self.roots = [mirrored(root) for root in project.import_roots]
        self.sources = {mirrored(path): source for path, source in project.sources.items()}
        self.top_level = {
            name: mirrored(root)
            for name, root in project.top_level.items()
            if not clashes_with_library(name, mirrored(root))
        }

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        root = self.top_level.get(name.partition(".")[0])
        if root is None:
            return None
        spec = PathFinder.find_spec(name, path or [str(root)])
        if spec and spec.origin and spec.origin.endswith(".py"):
            spec.loader = _PinnedLoader(name, spec.origin)
        return spec

    def install(self) -> None:
        _finders.append(self)
        sys.meta_path.insert(0, self)
        sys.path += [str(root) for root in self.roots if str(root) not in sys.path]

    def uninstall(self, earlier_search_path: list[str]) -> None:
        _finders.remove(self)
        sys.meta_path.remove(self)
        sys.path[:] = [entry for entry in sys.path if entry in earlier_search_path or not self._holds(Path(entry))]

    def named_modules(self) -> dict[str, ModuleType]:
        """The imported modules that have one of the project's names, whichever files they came from."""
        return {name: module for name, module in sys.modules.copy().items() if name.split(".")[0] in self.top_level}

    def is_current(self, module: ModuleType) -> bool:
        """Whether a module that the caller has imported is the project's own, and unedited as far as is known."""
        file = getattr(module, "__dict__", {}).get("__file__")
        if file is None:  # a package with no __init__.py has no code that could be out of date
            return True
        path = Path(file).resolve()
        if path not in self.sources:
            return self._holds(path) and path.stem not in self.top_level
        return _callers_sources.setdefault(path, self.sources[path]) == self.sources[path]

    def _holds(self, path: Path) -> bool:
        return any(path.is_relative_to(root) for root in self.roots)


@dataclass
class _ModuleCache:
    """The last project's modules. Importing them again for each run of a sweep would be slow."""

    sources: dict[Path, bytes] = field(default_factory=dict)
    modules: dict[str, ModuleType] = field(default_factory=dict)


_finders: list[_ProjectFinder] = []
"""Those that are installed. The last is the present project's."""
_cache = _ModuleCache()
_callers_sources: dict[Path, bytes] = {}
"""The source behind each module that the calling program imported itself, as it was when first seen here."""


def source_of(path: Path) -> bytes:
    """A file's contents as the present project has pinned them, or else as they are on disk."""
    pinned = _finders[-1].sources.get(path) if _finders else None
    return path.read_bytes() if pinned is None else pinned


def pin(project: Project) -> None:
    """Import from the project's sources for the rest of a worker's life.

    A worker that replaces another must not run code that the user has edited meanwhile.
    """
    if project.sources and not _finders:
        _ProjectFinder(project).install()


@contextmanager
def importing_from(project: Project) -> Iterator[None]:
    """Within the block, the project's module names mean its own files. Afterwards the process's are as they were."""
    finder = _ProjectFinder(project)
    if not project.sources or (_finders and _finders[-1].sources == finder.sources):
        yield
        return
    search_path = list(sys.path)
    # The caller may have imported the project itself. Its modules serve, unless one is another file or out of date.
    callers_modules = finder.named_modules()
    shares_modules = bool(callers_modules) and all(map(finder.is_current, callers_modules.values()))
    set_aside = _take_out(_file_module_names())
    if not shares_modules:
        set_aside |= _take_out(list(callers_modules))
    names_before = set(sys.modules)
    if not shares_modules and _cache.sources == finder.sources:
        sys.modules.update(_cache.modules)
    scripts_ids = _registered_by_script()
    finder.install()
    try:
        yield
    finally:
        finder.uninstall(search_path)
        gymnasium.registry.update(scripts_ids)  # importing the script for one of its functions registers them anew
        modules = _take_out(_file_module_names())
        if shares_modules:  # those imported beside the caller's stay, since the caller's may now refer to them
            _callers_sources.update(finder.sources)
        else:
            # A new finder, because the project has grown if its code imported a module by a computed name.
            modules |= _take_out([name for name in _ProjectFinder(project).named_modules() if name not in names_before])
        sys.modules.update(set_aside)
        _cache.sources = finder.sources
        _cache.modules = modules if not shares_modules and _is_code_alone(project, finder) else {}


def _is_code_alone(project: Project, finder: _ProjectFinder) -> bool:
    """Whether the modules depend on nothing but the finder's sources, and so can serve again while those are unchanged.

    A module that has read data would go on with the old contents, and hide that file from `watching_files`.
    """
    has_data = any(use in ("read", "named") for use in project.uses.values())
    return not has_data and len(project.sources) == len(finder.sources)


def _registered_by_script() -> dict[str, EnvSpec]:
    """The Gymnasium ids whose classes or factories the running script defines."""
    specs = gymnasium.registry.items()
    return {gym_id: spec for gym_id, spec in specs if getattr(spec.entry_point, "__module__", None) == "__main__"}


def _file_module_names() -> list[str]:
    return [name for name in sys.modules.copy() if name.startswith(FILE_MODULE)]


def _take_out(names: list[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in names}
