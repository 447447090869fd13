"""Tells the user's own files from those of Python, midstride and installed libraries."""

import site
import sys
import sysconfig
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path

_MIDSTRIDE = Path(__file__).parents[2]


def is_library(path: Path) -> bool:
    """Whether a file or folder lies in an installation, or is the folder from which a library is installed in place."""
    in_python = path.is_relative_to(_standard_library()) or path.is_relative_to(_MIDSTRIDE)
    return in_python or _in_site_packages(path) or path in _editable_folders()


def is_installed(name: str, own_roots: Collection[Path]) -> bool:
    """Whether Python would take this top-level module from a library, and not from one of the user's `own_roots`."""
    if name in sys.stdlib_module_names or name == "midstride":
        return True
    root = _import_root(PathFinder.find_spec(name))
    return root is not None and root not in own_roots and is_library(root)


def clashes_with_library(name: str, root: Path) -> bool:
    """Whether a top-level module of the user's in `root` shares its name with a library, as signal.py would."""
    if name in sys.stdlib_module_names:
        return True
    spec = PathFinder.find_spec(name)
    if spec is None:
        return False
    places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
    return any(_in_site_packages(Path(place)) and not _lies_directly_in(Path(place), root, name) for place in places)


def editable_root(module: str, own_folders: Collection[Path]) -> Path | None:
    """The folder from which a module is installed in place, if that lies within one of the user's."""
    with suppress(ImportError, ValueError):
        root = _import_root(find_spec(module.partition(".")[0]))
        if root and not _in_site_packages(root) and any(root.is_relative_to(folder) for folder in own_folders):
            return root
    return None


def imported_user_files() -> dict[str, Path]:
    """The file of each module that this process has imported from outside its libraries, by the module's name."""
    found = {}
    for name, module in sys.modules.copy().items():
        # An entry may be any object, and a lazy module would import something on any other access.
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name.partition(".")[0] != "midstride" and not is_library(Path(file)):
            found[name] = Path(file)
    return found


def _import_root(spec: ModuleSpec | None) -> Path | None:
    """The folder in which a top-level module or package lies."""
    if spec is None or spec.origin is None or not spec.has_location:
        return None
    folder = Path(spec.origin).parent
    is_package = spec.submodule_search_locations is not None
    return folder.parent if is_package else folder


def _lies_directly_in(place: Path, root: Path, name: str) -> bool:
    return place.is_relative_to(root / name) or place == root / f"{name}.py"


def _in_site_packages(path: Path) -> bool:
    return "site-packages" in path.parts or "dist-packages" in path.parts


@cache
def _standard_library() -> Path:
    return Path(sysconfig.get_path("stdlib"))


@cache
def _editable_folders() -> frozenset[Path]:
    """The folders that `pip install --editable` has put on the search path."""
    folders: set[Path] = set()
    for site_folder in site.getsitepackages():
        for listing in Path(site_folder).glob("*.pth"):
            with suppress(OSError):
                lines = listing.read_text(errors="replace").splitlines()
                folders.update(Path(line) for line in lines if line.startswith("/"))
    return frozenset(folders)
