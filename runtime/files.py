"""Writing files so that a kill or a full disk never leaves half of one."""

import fcntl
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from midstride.runtime.arrays import Arrays, raw_bytes

_SCRATCH = Path("/tmp")  # socket paths hold 107 bytes, which rules out a long TMPDIR
_OWNED = ".owned"


class Damaged(Exception):
    """A stored file that cannot be read whole."""


def sweep_scratch() -> None:
    """Remove the scratch folders of this user's processes that were killed."""
    for mark in _SCRATCH.glob(f"midstride-*/{_OWNED}"):
        with suppress(OSError), locked(mark.parent):
            if mark.parent.lstat().st_uid == os.getuid():
                shutil.rmtree(mark.parent)  # which refuses a link


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder with a short path."""
    sweep_scratch()
    with ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="midstride-", dir=_SCRATCH))
        stack.enter_context(locked(folder))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        (folder / _OWNED).touch()  # only now can others tell whether its owner lives
        yield folder


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Until the block or the process ends. Raises BlockingIOError if another holds it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the path's place atomically, once whole. If `durable`, it also survives a power cut."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    if durable:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            with suppress(OSError):  # the file is in place, and some file systems cannot sync a folder
                os.fsync(folder)
        finally:
            os.close(folder)


def replace(path: Path, contents: bytes, durable: bool = True) -> None:
    with replacing(path, durable) as file:
        file.write(contents)


def write_archive(path: Path, details: dict[str, Any], groups: dict[str, Arrays]) -> None:
    """An .npz file: `details.json`, and `GROUP/NAME.npy` for each array."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("details.json", json.dumps(details))
        for group, arrays in groups.items():
            for name, array in arrays.items():
                array = np.asarray(array, order="C")
                with archive.open(f"{group}/{name}.npy", "w", force_zip64=True) as member:
                    npy.write_array_header_1_0(member, npy.header_data_from_array_1_0(array))
                    member.write(raw_bytes(array))  # numpy's own writer would copy it first


def read_archive(path: Path) -> tuple[dict[str, Any], dict[str, Arrays]]:
    """Every member's checksum is verified."""
    groups: dict[str, Arrays] = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                with archive.open(entry) as member:
                    if entry.filename != "details.json":
                        group, name = entry.filename.removesuffix(".npy").split("/", 1)
                        groups.setdefault(group, {})[name] = npy.read_array(member, allow_pickle=False)
                    member.read()  # the checksum is compared at the end
            return json.loads(archive.read("details.json")), groups
    except Exception as error:  # a changed byte can select any of zipfile's decompressors, each with its own errors
        raise Damaged(f"{path.name} is damaged ({error})") from error
