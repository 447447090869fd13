"""The user's own modules, carried to hosts that share no disk with the driver."""

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from midstride.deploy.embedded import restore_home
from midstride.runtime.errors import BadInput
from midstride.runtime.messages import MEGABYTE

_MIRROR = "MIDSTRIDE_MIRROR"
_MOST_BYTES, _MOST_DATA_BYTES = 64 * MEGABYTE, MEGABYTE


@dataclass(frozen=True)
class CodeLocation:
    """Where a Ray process finds the user's code."""

    python_path: list[str]
    working_folder: str
    mirror: str = "/"
    """It stands for the root of the driver's disk."""

    @classmethod
    def here(cls) -> "CodeLocation":
        return cls([str(Path(entry).resolve()) for entry in sys.path], str(Path.cwd()))

    def enter(self) -> None:
        restore_home()
        sys.path[:] = dict.fromkeys([*self.python_path, *sys.path])
        os.chdir(self.working_folder)
        os.environ[_MIRROR] = self.mirror


def mirrored(path: Path) -> Path:
    """Where this process finds a file of the driver's."""
    mirror, path = Path(os.environ.get(_MIRROR, "/")), path.absolute()
    return path if path.is_relative_to(mirror) else mirror / path.relative_to("/")


@dataclass(frozen=True)
class CodeUpload:
    files: dict[str, bytes]
    """By their path on the driver's host."""
    origin: CodeLocation
    version: str

    def unpack(self, folder: Path) -> CodeLocation:
        if (installed := version("midstride")) != self.version:
            raise BadInput(f"A host has midstride {installed}, and the driver {self.version}. Install the same on all.")
        for name, contents in self.files.items():
            path = Path(f"{folder}{name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
        working_folder = f"{folder}{self.origin.working_folder}"
        Path(working_folder).mkdir(parents=True, exist_ok=True)
        return CodeLocation([f"{folder}{root}" for root in self.origin.python_path], working_folder, str(folder))


def pack_user_code(paths: Iterable[Path] = (), import_roots: Iterable[Path] = ()) -> CodeUpload:
    """Each imported module that is not installed, and the modules and packages beside it, which it may yet import.

    A package that is imported also brings its small data files.
    """
    roots: dict[Path, set[str]] = {root: set() for root in import_roots}
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"))
    for module in list(sys.modules.values()):
        attributes = getattr(module, "__dict__", {})  # a lazy module would import on any other access
        file, package = str(attributes.get("__file__")), str(attributes.get("__package__") or "")
        installed = file.startswith(libraries) or "site-packages" in file or "dist-packages" in file
        if file.endswith(".py") and not installed and package.partition(".")[0] != "midstride" and Path(file).is_file():
            names = package.split(".") if package else []
            root = Path(os.path.abspath(file)).parents[len(names)]  # noqa: PTH100 - a link keeps its own name
            roots.setdefault(root, set()).update(names[:1])
    files, size, paths = {}, 0, list(paths)
    for root, imported in roots.items():
        for path in {*_sources(root, imported), *(path for path in paths if path.is_relative_to(root))}:
            if (size := size + path.stat().st_size) > _MOST_BYTES:
                raise BadInput(f"The code in {root} is over 64 MiB. Install it on each host, or move yours out of it.")
            files[str(path)] = path.read_bytes()
    order = {entry: position for position, entry in reversed(list(enumerate(CodeLocation.here().python_path)))}
    python_path = sorted(map(str, roots), key=lambda root: order.get(root, len(order)))
    return CodeUpload(files, CodeLocation(python_path, str(Path.cwd())), version("midstride"))


def _sources(root: Path, imported: set[str]) -> Iterator[Path]:
    for entry in sorted(root.iterdir()):
        package = entry.name in imported or (entry.name != "midstride" and os.path.isfile(entry / "__init__.py"))  # noqa: PTH113
        for path in sorted(entry.rglob("*")) if package else [entry]:
            hidden = any(part.startswith((".", "__pycache__")) for part in path.relative_to(root).parts)
            if hidden or not os.access(path, os.R_OK) or not path.is_file():
                continue
            if path.suffix == ".py" or (entry.name in imported and path.stat().st_size <= _MOST_DATA_BYTES):
                yield path
