"""Janitors: processes that outlive a killed driver, and clean up after it.

The one here kills Ray's processes. Without it Ray's agents would linger for a minute, and a frozen worker for ever.
"""

import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from midstride.deploy.processes import environment_with_python_path, module_command
from midstride.runtime.storage.files import sweep_scratch

_MARK_VARIABLE = "MIDSTRIDE_JANITOR"
_HALT_GRACE_S = 2.0  # for the world's worker to halt its device
_LAST_LOGS_S = 0.2  # for killed processes to stop writing to the scratch folders


@contextmanager
def janitor_process(command: list[str], stderr: int | None = None) -> Iterator["subprocess.Popen[bytes]"]:
    """Run a janitor until the block ends. Its standard input closes if this process dies first.

    It has a session of its own, so that the terminal's signals do not reach it.
    """
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=stderr,
        env=environment_with_python_path(),
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def ray_janitor() -> Iterator[dict[str, str]]:
    """Gives environment variables. If this process dies in the block, all that were started with them are killed."""
    mark = secrets.token_hex(8)
    # A shell does the waiting, which costs no start-up time and next to no memory.
    wait_then_run = ["/bin/sh", "-c", 'read -r _; exec "$@"', "midstride-janitor"]
    with janitor_process([*wait_then_run, *module_command(__name__, mark)], stderr=subprocess.DEVNULL):
        # Without SPT_NOENV, Ray writes its process titles over the environment, and so over the mark.
        yield {_MARK_VARIABLE: mark, "SPT_NOENV": "1"}


def _kill_marked_processes(mark: str) -> None:
    time.sleep(_HALT_GRACE_S)
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(_MARK_VARIABLE) == mark:
                process.kill()
    time.sleep(_LAST_LOGS_S)
    sweep_scratch()


if __name__ == "__main__":
    _kill_marked_processes(sys.argv[1])
