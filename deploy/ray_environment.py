"""The environment variables under which Ray calls no outside address and leaves its workers' priority alone."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from midstride.deploy.ray_internals import skip_cloud_lookup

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
_USER_HOME_VARIABLE = "MIDSTRIDE_USER_HOME"
_THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")


@contextmanager
def environment(changes: Mapping[str, str]) -> Iterator[None]:
    """Set these environment variables until the block ends."""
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


def host_environment(home: Path) -> dict[str, str]:
    """What Ray's own processes need beside SETTINGS. `home` is an empty folder that stands in for the user's."""
    skip_cloud_lookup(home)
    thread_counts = {name: os.environ.get(name, "1") for name in _THREAD_COUNTS}
    return thread_counts | {
        "HOME": str(home),
        _USER_HOME_VARIABLE: str(Path.home()),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
    }


def restore_home() -> None:
    """Give a Ray actor or task the user's home folder back. It was started with Ray's private one."""
    if _USER_HOME_VARIABLE in os.environ:
        os.environ["HOME"] = os.environ[_USER_HOME_VARIABLE]
