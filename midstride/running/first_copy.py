"""The first copy of a world, which is made only to read its spaces, and must then let go of all that it opened.

A Device is simply closed. But authors write a Gymnasium environment's `close` for a copy that has run: it may park an
arm, or use what `reset` made. So that is never called before a reset: the copy is used by the run, or dropped and
collected. Only one that this would not release is reset, and then closed.
"""

import importlib
import io
import json
import os
import signal
import socket
import sys
import threading
import warnings
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NoReturn

import gymnasium
import numpy as np
import psutil

from midstride.config.settings import WorldSettings
from midstride.config.usercode.libraries import imported_user_files
from midstride.config.usercode.openings import Opening, watching_openings
from midstride.config.worlds.gym import GymSettings
from midstride.devices.device import Device, GymEnv
from midstride.devices.sim.gym import GymDevice
from midstride.devices.spec import SpecDevice, describe_device
from midstride.devices.wrappers import innermost
from midstride.runtime.errors import BadInput, explain
from midstride.runtime.json_types import Parsed


class FirstCopy:
    """`device` declares what the world's will. A simulated environment stays open until it is taken or released."""

    def __init__(self, world: WorldSettings) -> None:
        self._open = False
        if not isinstance(world, GymSettings):
            self.device = world.device()
            self.device.close()
            return
        world.load_code()  # first, so that what an import opens is not taken for the environment's
        if world.hardware:
            self.device = _examined_in_a_child(world)
            return
        before = _Resources.now()
        with watching_openings() as openings:
            self.device = world.device()
        self._open = True
        self._opened = _Resources.now().since(before)
        self._needs_closing = _needs_closing(_gym_device(self.device).env, self._opened, openings)

    def take(self) -> Device | None:
        """The device itself if it is still open, so that no second copy need be made. The taker closes it."""
        was_open = self._open
        self._open = False
        return self.device if was_open else None

    def release(self) -> None:
        if self.take() is None:
            return
        reference = weakref.ref(_gym_device(self.device).env.unwrapped)
        try:
            if self._needs_closing:
                self.device.reset(0, np.random.default_rng(0))
        finally:
            self.device.close()
        survivor = reference()  # held by a global, as after `atexit.register(self.close)`
        if survivor is not None:
            for descriptor, file in _own_files(survivor).items():
                if descriptor in self._opened.descriptors:
                    file.close()


class _Resources(NamedTuple):
    """What this process has open."""

    descriptors: set[int]
    threads: set[threading.Thread]
    children: set[psutil.Process]

    @classmethod
    def now(cls) -> "_Resources":
        return cls(open_descriptors(), set(threading.enumerate()), set(psutil.Process().children()))

    def since(self, before: "_Resources") -> "_Resources":
        return _Resources(
            self.descriptors - before.descriptors, self.threads - before.threads, self.children - before.children
        )


def open_descriptors() -> set[int]:
    """Empty on a system that does not list them."""
    listed = list(Path("/dev/fd").glob("*"))
    return {int(path.name) for path in listed if os.path.lexists(path)}  # less the listing's own


def _gym_device(device: Device) -> GymDevice:
    inner = innermost(device)
    assert isinstance(inner, GymDevice)
    return inner


def _layers(env: GymEnv) -> list[GymEnv]:
    return [env, *_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def _own_files(env: GymEnv) -> dict[int, socket.socket | io.IOBase]:
    """The sockets, files and serial ports among its attributes, by descriptor. They close when it is collected."""
    files: dict[int, socket.socket | io.IOBase] = {}
    for layer in _layers(env):
        for value in vars(layer).values():
            if isinstance(value, socket.socket | io.IOBase):
                with suppress(OSError, ValueError):  # closed, or in memory
                    files[value.fileno()] = value
    return files


def _needs_closing(env: GymEnv, opened: _Resources, openings: list[Opening]) -> bool:
    """Whether the environment has a `close`, and has opened more than dropping it would release.

    That is a thread, a process, a lock file, or a descriptor that a library holds: a window's, say, or a camera's.
    """
    if all(type(layer).close in (gymnasium.Env.close, gymnasium.Wrapper.close) for layer in _layers(env)):
        return False
    created = [path for path, flags in openings if flags & os.O_CREAT and not flags & os.O_APPEND]
    lock_files = [path for path in created if "__pycache__" not in path and os.path.lexists(path)]
    return bool(opened.descriptors - set(_own_files(env)) or opened.threads or opened.children or lock_files)


def _examined_in_a_child(world: GymSettings) -> Device:
    """Hardware may not be reset before it is armed. So it is made in a process whose end releases everything."""
    _flush_output()
    reading, writing = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of forking beside other threads
        pid = os.fork()
    if not pid:
        _report_and_end(world, writing)
    os.close(writing)
    try:
        with os.fdopen(reading, "rb") as pipe:
            line = pipe.readline()
    finally:
        for kill in (os.kill, os.killpg):
            with suppress(ProcessLookupError, PermissionError):
                kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    report: Parsed = json.loads(line) if line else {"error": f"Making {world.id} crashed its process."}
    if "error" in report:
        raise BadInput(report["error"])
    # A run keeps the files that its code uses, and finds them by watching this process.
    for path, flags in report["openings"]:
        sys.audit("open", path, None, flags)
    for name in report["modules"]:
        with suppress(ImportError):
            importlib.import_module(name)
    stand_in = SpecDevice(report["spec"])
    stand_in.notices = report["notices"]
    return world.with_guard(stand_in)


def _report_and_end(world: GymSettings, writing: int) -> NoReturn:
    report: Parsed
    try:
        os.setsid()  # so that the processes that the environment starts are killed with this one
        try:
            with watching_openings() as openings:
                device = world.device()
            report = {
                "spec": describe_device(_gym_device(device)),
                "notices": device.notices,
                "openings": openings,
                "modules": list(imported_user_files()),
            }
        except BaseException as error:
            report = {"error": explain(error)}
        _flush_output()
        with os.fdopen(writing, "w", encoding="utf-8") as pipe:
            print(json.dumps(report), file=pipe)
        os.killpg(0, signal.SIGKILL)
    finally:
        os._exit(1)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):  # closed, or None
            stream.flush()
