"""For tests that start real processes, and wait on the wall clock."""

import os
import subprocess
import sys
import time
from pathlib import Path

MIDSTRIDE = [sys.executable, "-m", "midstride"]
_PATHS = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
WITH_TOYS = os.environ | {"PYTHONPATH": os.pathsep.join(_PATHS)}
"""An environment in which the tests' shared modules can be imported."""


def run_midstride(*arguments, cwd=None):
    command = [*MIDSTRIDE, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=WITH_TOYS, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def wait_for(condition, seconds=180):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value
