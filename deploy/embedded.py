"""An embedded Ray that listens on loopback only, calls no outside address, and leaves nothing behind."""

import logging
import os
import secrets
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from midstride.deploy.cleanup import janitor
from midstride.deploy.ray_internals import lean_node
from midstride.runtime.storage.files import scratch_folder

_USER_HOME = "MIDSTRIDE_USER_HOME"
_TOKEN = secrets.token_hex(32)
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this is what keeps Ray on 127.0.0.1
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a call that comes after the shutdown starts a Ray with its own defaults
    "RAY_worker_niceness": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # a user's learner may still use the GPU
}
_TERMINAL_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_ONE_THREAD = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")


@contextmanager
def environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def node_environment(home: Path) -> dict[str, str]:
    """For Ray's own processes, beside SETTINGS. `home` is an empty folder that stands in for the user's."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks cloud metadata addresses
    return {name: os.environ.get(name, "1") for name in _ONE_THREAD} | {
        "HOME": str(home),
        _USER_HOME: str(Path.home()),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
    }


def token_loader() -> Any:
    """Ray's, made to look afresh: it may hold the token of another cluster."""
    loader = import_module("ray._raylet").AuthenticationTokenLoader.instance()
    loader.reset_cache()
    return loader


def start_ray(**options: Any) -> None:
    """`ray.init`, kept off the terminal and the signal handlers."""
    import ray

    # Ray has no public switch for the page that it prints about each worker that we replace.
    ray._private.worker._worker_logs_enabled = False
    token_loader()
    on_terminate = signal.getsignal(signal.SIGTERM)
    ray.init(log_to_driver=False, **options)
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_terminate)


@contextmanager
def _deaf_to_terminal() -> Iterator[None]:
    """Processes started in the block never get the terminal's signals, so the driver can halt and save first."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _TERMINAL_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def embedded_ray(cpus: int) -> Iterator[list[psutil.Process]]:
    """Start Ray with this many task slots, and give its processes. A Ray that the caller started is used as it is.

    Import `ray` only inside this block: it reads some of its settings on import.
    """
    with environment(SETTINGS):
        import ray

        if ray.is_initialized():
            yield []
            return
        with scratch_folder() as folder, janitor() as marked, environment({"RAY_AUTH_TOKEN": _TOKEN}):
            others = psutil.Process().children()
            started: list[psutil.Process] = []
            try:
                with environment(node_environment(folder) | marked), lean_node(), _deaf_to_terminal():
                    start_ray(
                        address="local",
                        num_cpus=cpus,
                        num_gpus=0,
                        include_dashboard=False,
                        object_store_memory=256 * 2**20,
                        logging_level=logging.ERROR,
                        _temp_dir=str(folder),
                    )
                started = [process for process in psutil.Process().children() if process not in others]
                yield started
            finally:
                everything = with_descendants(started)
                ray.shutdown()  # first: the raylet dies with its agents, and a driver that loses it may exit at once
                kill_all(everything)


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    deadline = time.monotonic() + 5
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.005)


def alive(process: psutil.Process) -> bool:
    """A zombie counts while it has other threads, which may still hold a port open."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


def with_descendants(processes: list[psutil.Process]) -> list[psutil.Process]:
    found = list(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += process.children(recursive=True)
    return found


def restore_home() -> None:
    """Call first in a Ray actor or task: it was started with Ray's private home."""
    if _USER_HOME in os.environ:
        os.environ["HOME"] = os.environ[_USER_HOME]
