"""Starting, watching and killing operating-system processes."""

import ctypes
import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

_PIDFD_OPEN = 434  # the system call's number on x86, ARM and RISC-V alike
_KILL_TIMEOUT_S = 5.0
_POLL_S = 0.005


def module_command(module: str, *arguments: object) -> list[str]:
    """The command that runs a module in this Python. No file in the working folder can shadow its imports."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def environment_with_python_path() -> dict[str, str]:
    """The environment for a child Python that imports from the same folders as this one."""
    folders = [str(Path(entry).resolve()) for entry in sys.path]
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders)}


def pidfd_open(pid: int) -> int:
    """A descriptor that becomes readable when the process ends. Raises OSError.

    It makes the system call itself, because conda's and uv's Pythons may be built without `os.pidfd_open`.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor: int = libc.syscall(ctypes.c_long(_PIDFD_OPEN), ctypes.c_long(pid), ctypes.c_long(0))
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def alive(process: psutil.Process) -> bool:
    """Whether a process still runs. A zombie counts while it has other threads, which may hold a port open."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


def with_descendants(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """These processes, followed by all their children, grandchildren and so on."""
    parents = list(processes)
    found = list(parents)
    for process in parents:
        with suppress(psutil.NoSuchProcess):
            found += process.children(recursive=True)
    return found


def wait_until_gone(processes: list[psutil.Process], timeout_s: float) -> None:
    deadline_s = time.monotonic() + timeout_s
    while any(map(alive, processes)) and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)


def kill(processes: Iterable[psutil.Process]) -> None:
    """Send each SIGKILL, without waiting."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def kill_all(processes: list[psutil.Process]) -> None:
    """Send each SIGKILL, and wait until all are gone."""
    kill(processes)
    wait_until_gone(processes, _KILL_TIMEOUT_S)
