"""Without Linux's calls, as on macOS, the virtual clock works and the wall clock is refused."""

import json
import os
import subprocess
import sys

import pytest

# Python imports a sitecustomize at its start, so Ray's workers lose the calls too.
NOT_LINUX = '''
import os, select, sys, time

for module, prefixes in (
    (os, ("sched_", "SCHED_", "eventfd", "pidfd_", "memfd_", "timerfd_", "posix_f", "fdatasync", "pipe2", "O_TMPFILE")),
    (select, ("epoll", "EPOLL")),
    (time, ("CLOCK_BOOTTIME", "CLOCK_TAI", "pthread_getcpuclockid")),
):
    for name in dir(module):
        if name.startswith(prefixes):
            delattr(module, name)


def ours(frame):
    """Whether midstride made the call, perhaps through the standard library. Other packages have macOS builds."""
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return frame and frame.f_globals.get("__name__", "").startswith("midstride")


def refuse(event, arguments):
    if event in ("open", "os.listdir", "os.scandir"):
        linux_only = str(arguments[0]).startswith(("/proc", "/sys/", "/dev/shm"))
    elif event in ("socket.bind", "socket.connect"):
        linux_only = str(arguments[1]).startswith("\\0")
    else:
        linux_only = event == "ctypes.dlsym" and str(arguments[1]).startswith(("timerfd_", "prctl", "syscall"))
    if linux_only and ours(sys._getframe(1)):
        raise FileNotFoundError(2, "only on Linux", str(arguments))


sys.addaudithook(refuse)


class Platform(str):
    """Compiled packages here are Linux's builds, and must be told so."""

    def seen(self):
        return "darwin" if sys._getframe(2).f_globals.get("__name__", "").startswith("midstride") else "linux"

    def __eq__(self, other):
        return self.seen() == other

    def __ne__(self, other):
        return self.seen() != other

    __hash__ = str.__hash__


sys.platform = Platform("linux")
'''


@pytest.fixture
def python(tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(NOT_LINUX)

    def call(*arguments, code=0):
        variables = os.environ | {"PYTHONPATH": str(site)}
        done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
        return done.stdout + done.stderr

    return call


def test_every_module_imports_and_the_virtual_clock_works(python, tmp_path):
    script = """
import importlib, os, pkgutil, midstride
assert not hasattr(os, "sched_getaffinity")
for module in pkgutil.walk_packages(midstride.__path__, "midstride."):
    if not module.name.startswith(("midstride.__main__", "midstride.examples")):
        importlib.import_module(module.name)
midstride.run("own-agent", clock="virtual", steps=100, out="run")
midstride.resume("run", steps=200)
midstride.eval("run", episodes=1)
midstride.replay("run")
midstride.report("run")
assert len(midstride.read("run").steps["reward"]) >= 200
midstride.load_policy(midstride.export("run"))([0, 0, 0, 0])
with midstride.make_env("CartPole-v1", clock="virtual") as env:
    env.reset(seed=0)
    env.step(0)
"""
    python("-c", script)


@pytest.mark.parametrize("jobs", [pytest.param([], marks=pytest.mark.slow), ["--jobs", "2"]], ids=["default", "two"])
def test_a_sweep_runs_its_jobs(python, tmp_path, jobs):
    python("-m", "midstride", "sweep", "own-agent", "--seeds", "2", "--steps", "100", "--out", "sweep", *jobs)
    summaries = [json.loads(path.read_text()) for path in tmp_path.glob("sweep/*/**/summary.json")]
    assert [summary["status"] for summary in summaries] == ["finished"] * 2


@pytest.mark.parametrize(
    "command",
    [
        "run Pendulum-v1 --clock wall",
        *(
            pytest.param(command, marks=pytest.mark.slow)
            for command in ("doctor Pendulum-v1", "head 127.0.0.1", "drill Pendulum-v1")
        ),
    ],
)
def test_the_wall_clock_is_refused(python, command):
    assert "needs Linux" in python("-m", "midstride", *command.split(), code=2)
