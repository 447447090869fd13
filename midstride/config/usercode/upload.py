"""Packs the user's files for the other hosts of a cluster."""

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

from midstride.config.usercode.libraries import imported_user_files
from midstride.config.usercode.project import Project, files_in, package_files
from midstride.deploy.cluster.code_upload import CodeUpload
from midstride.runtime.errors import BadInput

MOST_BYTES = 64 * 2**20


def upload_for(projects: Iterable[Project]) -> CodeUpload:
    """The projects' files, what the calling program has imported, and the modules beside both. Raises BadInput.

    The calling program counts because a worker may need it, as when it has registered a Gymnasium id. Neighbouring
    modules count because a worker may import one by a computed name. Data files go along for as long as there is room.
    """
    projects = [*projects, _calling_program()]
    roots = list(dict.fromkeys(root for project in projects for root in project.import_roots))
    uses = [(path, use) for project in projects for path, use in project.uses.items()]
    code = {path for path, use in uses if use in ("imported", "packaged")}
    code.update(path for root in roots for path in _modules_in(root))
    data = {path for path, _ in uses} - code
    if sum(map(_size_bytes, code)) > MOST_BYTES:
        largest = max(roots, key=lambda root: sum(_size_bytes(path) for path in code if path.is_relative_to(root)))
        raise BadInput(f"The code in {largest} is over 64 MiB. Install it on each host, or move yours out of it.")
    files = {}
    room_bytes = MOST_BYTES
    for path in [*sorted(code), *sorted(data, key=_size_bytes)]:
        if os.access(path, os.R_OK) and _size_bytes(path) <= room_bytes:
            files[path] = path.read_bytes()
            room_bytes -= len(files[path])
    for project in projects:
        files.update(project.sources)
    return CodeUpload.of(files, roots)


def _calling_program() -> Project:
    """The import root of each user's module that this process has imported, and the files of its package."""
    program = Project()
    packages = set()
    for name, file in imported_user_files().items():
        if file.suffix != ".py" or not file.is_file() or file.is_relative_to(sysconfig.get_path("scripts")):
            continue
        package = vars(sys.modules[name]).get("__package__")
        parts = package.split(".") if package else []
        root = Path(os.path.abspath(file)).parents[len(parts)]  # noqa: PTH100 - a link keeps its own name
        if root not in program.import_roots:
            program.import_roots.append(root)
        if parts:
            packages.add(root / parts[0])
    program.uses = {path: "packaged" for folder in packages for path in package_files(folder)}
    return program


def _modules_in(root: Path) -> Iterator[Path]:
    """The Python files that lie in a folder, or in its packages."""
    for entry in sorted(root.glob("[!.]*")):
        if entry.suffix == ".py" and entry.is_file():
            yield entry
        elif entry.name != "midstride" and os.path.isfile(entry / "__init__.py"):  # noqa: PTH113 - Path's can raise
            yield from (path for path in files_in(entry) if path.suffix == ".py")


def _size_bytes(path: Path) -> int:
    """0 for a file that has been removed since it was found."""
    try:
        return path.stat().st_size
    except OSError:
        return 0
