"""Fresh Python environments with midstride's wheel in them. They need a package index, so their tests are slow."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

ROOT = Path(__file__).parents[2]
UV = (find_uv_bin(), "--no-python-downloads", "--no-config")
_OF_THE_TESTS = ("PYTHONPATH", "VIRTUAL_ENV")


def attempt(*command, cwd=None):
    variables = {name: value for name, value in os.environ.items() if name not in _OF_THE_TESTS}
    words = list(map(str, command))
    return subprocess.run(words, cwd=cwd, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def call(*command, cwd=None):
    """The output of a command that must succeed."""
    done = attempt(*command, cwd=cwd)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def build_wheel(folder):
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def conda_python(version, folder):
    """conda-forge's Python, in a new environment. Skips the test if it cannot be had."""
    tool = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if tool is None:
        pytest.skip("needs micromamba, mamba or conda")
    made = attempt(tool, "create", "-y", "-p", folder, "--override-channels", "-c", "conda-forge", f"python={version}")
    if made.returncode:
        pytest.skip(f"conda-forge's Python {version} cannot be had: {made.stderr[-300:]}")
    return folder / "bin/python"


def uv_python(version, folder):
    """Python in a new environment of uv's, which prefers its own builds if `uv python install` has fetched any."""
    if attempt(*UV, "venv", "--python", version, folder).returncode:
        call(*UV, "venv", "--python", conda_python(version, folder.with_name("base")), folder)
    return folder / "bin/python"


def install(python, *arguments):
    call(*UV, "pip", "install", "--python", python, *arguments)


def run_emulated_robot(python, kind, folder):
    """A short wall-clock run of `init`'s robot."""
    call(python, "-m", "midstride", "init", kind, folder, "--emulator")
    call(python, "-m", "midstride", "run", "robot.toml", "--arm", "--for", "1s", "--out", "run", cwd=folder)
