"""Carries the user's files to hosts that share no disk with the driver.

There they are unpacked below a mirror folder, each at the path that it has on the driver's host.
"""

import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from midstride.deploy.ray_environment import restore_home
from midstride.runtime.errors import BadInput

_MIRROR_VARIABLE = "MIDSTRIDE_MIRROR"


@dataclass(frozen=True)
class CodeLocation:
    """Where a Ray process finds the user's code."""

    python_path: list[str]
    working_folder: str
    mirror: str = "/"
    """The folder that stands for the root of the driver's disk."""

    @classmethod
    def here(cls) -> "CodeLocation":
        return cls([str(Path(entry).resolve()) for entry in sys.path], str(Path.cwd()))

    def enter(self) -> None:
        """Make this process import and open files as the driver does."""
        restore_home()
        sys.path[:] = dict.fromkeys([*self.python_path, *sys.path])
        os.chdir(self.working_folder)
        os.environ[_MIRROR_VARIABLE] = self.mirror


def mirrored(path: Path) -> Path:
    """Where this process finds a file of the driver's."""
    mirror = Path(os.environ.get(_MIRROR_VARIABLE, "/"))
    path = path.absolute()
    return path if path.is_relative_to(mirror) else mirror / path.relative_to("/")


@dataclass(frozen=True)
class CodeUpload:
    """The user's files, on their way to another host."""

    files: dict[str, bytes]
    """The contents of each, by its absolute path on the driver's host."""
    origin: CodeLocation
    version: str
    """Of the driver's midstride."""

    @classmethod
    def of(cls, files: Mapping[Path, bytes], import_roots: Iterable[Path]) -> "CodeUpload":
        """The other hosts search the `import_roots` in the order in which this process does."""
        searched = CodeLocation.here().python_path
        roots = list(dict.fromkeys(map(str, import_roots)))
        roots.sort(key=lambda root: searched.index(root) if root in searched else len(searched))
        contents = {str(path): data for path, data in files.items()}
        return cls(contents, CodeLocation(roots, str(Path.cwd())), version("midstride"))

    def unpack(self, mirror: Path) -> CodeLocation:
        """Write the files below `mirror`. Raises BadInput if this host has another version of midstride."""
        installed = version("midstride")
        if installed != self.version:
            raise BadInput(f"A host has midstride {installed}, and the driver {self.version}. Install the same on all.")
        for name, contents in self.files.items():
            path = Path(f"{mirror}{name}")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)
        working_folder = f"{mirror}{self.origin.working_folder}"
        Path(working_folder).mkdir(parents=True, exist_ok=True)
        return CodeLocation([f"{mirror}{root}" for root in self.origin.python_path], working_folder, str(mirror))
