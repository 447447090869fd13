"""Clears up after a killed driver: Ray's agents would linger for a minute, and a frozen worker for ever."""

import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from midstride.runtime.storage.files import sweep_scratch

_MARK = "MIDSTRIDE_JANITOR"
_GRACE_S = 2.0  # for the world's worker to halt its device


@contextmanager
def janitor() -> Iterator[dict[str, str]]:
    """Give an environment. Should this process die within the block, those that were started with it are killed."""
    mark = secrets.token_hex(8)
    # A shell does the waiting, which costs no start-up time and next to no memory.
    command = ["/bin/sh", "-c", 'read -r _; exec "$@"', "midstride-janitor", sys.executable, "-P", "-m", __name__, mark]
    nothing, environment = subprocess.DEVNULL, os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=nothing, stderr=nothing, env=environment, start_new_session=True
    ) as waiting:
        try:
            yield {_MARK: mark, "SPT_NOENV": "1"}  # or Ray writes its process titles over the environment
        finally:
            waiting.kill()


def _clear_up(mark: str) -> None:
    time.sleep(_GRACE_S)
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(_MARK) == mark:
                process.kill()
    time.sleep(0.2)  # so that they write no more logs
    sweep_scratch()


if __name__ == "__main__":
    _clear_up(sys.argv[1])
