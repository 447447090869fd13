"""One `ray start` on a host of a cluster, with all the processes that it starts."""

import os
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from midstride.deploy import ray_internals
from midstride.deploy.cleanup import ray_janitor
from midstride.deploy.cluster.connect import TOKEN_ADVICE
from midstride.deploy.processes import kill_all, module_command, wait_until_gone, with_descendants
from midstride.deploy.ray_environment import host_environment
from midstride.runtime.errors import RunFailed
from midstride.runtime.storage.files import scratch_folder

HEALTH = {  # a silent host is given up after 20 s, and one that refuses connections after 5 s
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "5",
}
POLL_S = 0.25
_HALT_GRACE_S = 1.0


@dataclass(frozen=True)
class RayProcess:
    """A `ray start` that has imported Ray, and waits for `bring_up`."""

    process: "subprocess.Popen[bytes]"
    log: Path

    @property
    def ended(self) -> bool:
        return self.process.poll() is not None

    def bring_up(self, ip: str, stop: threading.Event, keep_waiting: Callable[[], bool] = lambda: True) -> bool:
        """Start Ray at this address, and wait until it is up. False if the wait was called off. Raises RunFailed."""
        assert self.process.stdin
        with suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), f"{ip}\n".encode())
        while True:
            ended = self.ended  # before the log is read, so that the log of an ended process is whole
            log = self.log.read_text(errors="replace")
            if "Ray runtime started" in log:
                return True
            if ended and "AuthenticationError" in log:
                raise RunFailed(f"The head refused this host's token. {TOKEN_ADVICE}")
            if ended:
                raise RunFailed(f"Ray could not start: {self.last_log_line()}")
            if stop.wait(POLL_S) or not keep_waiting():
                return False

    def last_log_line(self) -> str:
        lines = self.log.read_text(errors="replace").strip().splitlines()
        return lines[-1].strip() if lines else "it was killed"


@contextmanager
def ray_process(options: list[str]) -> Iterator[RayProcess]:
    """Run `ray start` with these options until the block ends."""
    # No log monitor is needed, since what workers print travels in their beats.
    command = module_command(ray_internals.__name__, *options, "--block", "--include-log-monitor=false")
    command.insert(1, "-u")  # unbuffered, since the log is read while it runs
    with scratch_folder() as home, ray_janitor() as janitor_mark, (home / "log").open("wb") as log:
        variables = HEALTH | _token_variable() | dict(os.environ) | host_environment(home) | janitor_mark
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=variables, start_new_session=True
        ) as process:
            starter = psutil.Process(process.pid)
            try:
                yield RayProcess(process, home / "log")
            finally:
                _stop(starter)


def _token_variable() -> dict[str, str]:
    """Ray gets a home folder of its own, so it must be told where the user's token is."""
    token = Path.home() / ".ray" / "auth_token"
    return {"RAY_AUTH_TOKEN_PATH": str(token)} if token.exists() else {}


def _stop(starter: psutil.Process) -> None:
    """Kill Ray's own processes first. Workers see their raylet end, and halt their devices."""
    everything = with_descendants([starter])
    with suppress(psutil.NoSuchProcess):
        kill_all([starter, *starter.children()])
    wait_until_gone(everything, _HALT_GRACE_S)
    kill_all(everything)
