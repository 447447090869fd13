"""Tries what the janitor does after a kill: make the device again, though it was never closed.

Both instances are made in child processes, which run this module and report a line on their standard output.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import TextIO

from midstride.config.settings import WorldSettings
from midstride.running.first_copy import open_descriptors
from midstride.runtime.errors import explain

_MAKING_S = 30.0
_CLOSING_S = 5.0
_DONE = "done"


def try_after_kill(world: WorldSettings, halt: bool) -> str | None:
    """What went wrong, or None. One process makes the device and dies; another makes it, and halts it if told to."""
    with _child("abandon", world) as first:
        outcome = _read_report(first, _MAKING_S)
        if outcome != _DONE:
            return f"it cannot be made in another process: {outcome}"
        with _child("halt" if halt else "make", world) as second:
            outcome = _read_report(second, _MAKING_S)
        if outcome == _DONE:
            return None
        assert first.stdin
        with suppress(BrokenPipeError):
            first.stdin.write(b"\n")  # so that this trial leaves no stale lock file behind
        _read_report(first, _CLOSING_S)
        return outcome


@contextmanager
def _child(role: str, world: WorldSettings) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, role],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        start_new_session=True,
    ) as process:
        try:
            assert process.stdin
            settings = [type(world).__module__, type(world).__name__, world.model_dump(mode="json", exclude_none=True)]
            process.stdin.write(json.dumps(settings).encode() + b"\n")
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _read_report(process: subprocess.Popen[bytes], timeout_s: float) -> str:
    assert process.stdout
    if not select.select([process.stdout], [], [], timeout_s)[0]:
        return f"a second instance did not answer within {timeout_s:g} s"
    return process.stdout.readline().decode(errors="replace").strip() or "its process crashed"


def _abandon(world: WorldSettings, reports: TextIO) -> None:
    """The process that made the device dies. A child keeps the object, but none of its files, to close it later."""
    before = open_descriptors()
    device = world.build()
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    opened = open_descriptors() - before
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in opened:
        os.dup2(nothing, descriptor)
    while os.getppid() == parent:
        time.sleep(0.005)
    print(_DONE, file=reports)
    if sys.stdin.buffer.read(1):
        device.close()


def _make_again(world: WorldSettings, halt: bool) -> str:
    try:
        device = world.build()
    except Exception as error:
        return f"it cannot be made again unless it was closed: {explain(error)}"
    try:
        try:
            if halt:
                device.halt()
        finally:
            device.close()
    except Exception as error:
        return f"a fresh instance cannot be halted and closed: {explain(error)}"
    return _DONE


def _main(role: str) -> None:
    reports = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
    os.dup2(2, 1)  # the device may print
    try:
        module, name, table = json.loads(sys.stdin.buffer.readline())
        world: WorldSettings = getattr(import_module(module), name).model_validate(table)
        if role == "abandon":
            _abandon(world, reports)
            outcome = _DONE
        else:
            outcome = _make_again(world, halt=role == "halt")
    except Exception as error:
        outcome = explain(error)
    print(" ".join(outcome.split()), file=reports)


if __name__ == "__main__":
    _main(sys.argv[1])
