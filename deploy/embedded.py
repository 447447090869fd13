"""An embedded Ray that listens on loopback only, calls no outside address, and leaves nothing behind."""

import logging
import secrets
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from midstride.deploy.cleanup import ray_janitor
from midstride.deploy.processes import kill_all, with_descendants
from midstride.deploy.ray_environment import SETTINGS, environment, host_environment
from midstride.deploy.ray_internals import (
    forget_token,
    lean_node,
    loopback_address,
    silence_worker_reports,
    temp_folder_option,
)
from midstride.runtime.errors import RunFailed
from midstride.runtime.storage.files import scratch_folder

OBJECT_STORE_BYTES = 256 * 2**20
_TOKEN = secrets.token_hex(32)
_TERMINAL_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


def start_ray(**options: Any) -> None:
    """Call `ray.init` with these options, without letting Ray print to the terminal or take over SIGTERM."""
    import ray

    silence_worker_reports()
    forget_token()
    on_terminate = signal.getsignal(signal.SIGTERM)
    with loopback_address():
        try:
            ray.init(log_to_driver=False, **options)
        except Exception as error:
            if "timed out during startup" not in str(error):  # Ray gives it no class of its own
                raise
            raise RunFailed("Ray did not start in time. Close busy programs, and try again.") from error
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_terminate)


@contextmanager
def _blocking_terminal_signals() -> Iterator[None]:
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
        with scratch_folder() as folder, ray_janitor() as janitor_mark, environment({"RAY_AUTH_TOKEN": _TOKEN}):
            earlier_children = psutil.Process().children()
            started: list[psutil.Process] = []
            try:
                with environment(host_environment(folder) | janitor_mark), lean_node(), _blocking_terminal_signals():
                    start_ray(
                        address="local",
                        num_cpus=cpus,
                        num_gpus=0,
                        include_dashboard=False,
                        object_store_memory=OBJECT_STORE_BYTES,
                        logging_level=logging.ERROR,
                        **temp_folder_option(folder),
                    )
                started = [process for process in psutil.Process().children() if process not in earlier_children]
                yield started
            finally:
                everything = with_descendants(started)
                ray.shutdown()  # first: the raylet dies with its agents, and a driver that loses it may exit at once
                kill_all(everything)
