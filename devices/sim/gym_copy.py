"""One copy of a Gymnasium environment, from its making until all that it opened is released."""

import gc
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

import psutil

from midstride.devices.device import GymEnv


class _Resources(NamedTuple):
    """What this process has open."""

    files: int
    threads: set[threading.Thread]
    children: set[psutil.Process]

    @classmethod
    def now(cls) -> "_Resources":
        process = psutil.Process()
        files = process.num_fds() if psutil.POSIX else 0
        return cls(files, set(threading.enumerate()), set(process.children()))


class EnvCopy:
    """Authors write `close` for an environment that has run: it may park an arm, or use what `reset` made.

    So a copy that was only looked at is dropped and collected, which closes its files and sockets. Only if that cannot
    release it, since a thread, a child process or a global holds on, is it closed. A simulator is then reset first.
    """

    def __init__(self, make: Callable[[], GymEnv], may_reset: bool) -> None:
        before = _Resources.now()
        self._env: GymEnv | None = make()
        after = _Resources.now()
        self.was_reset = False
        self._may_reset = may_reset
        self._opened_files = after.files > before.files
        opened_in_thread = self._opened_files and bool(after.threads - before.threads)
        self._needs_closing = opened_in_thread or bool(after.children - before.children)

    @property
    def env(self) -> GymEnv:
        assert self._env is not None, "The environment has been released."
        return self._env

    def release(self) -> None:
        if self._env is None:
            return
        closed = self.was_reset or self._needs_closing
        reference = weakref.ref(self._env.unwrapped)
        try:
            if closed:
                self._close(self._env)
        finally:
            self._env = None
        if reference() is not None:  # in a reference cycle, or held from outside
            gc.collect()
        survivor = reference()
        if survivor is not None and self._opened_files and not closed:
            self._close(survivor)

    def _close(self, env: GymEnv) -> None:
        if self._may_reset and not self.was_reset:
            env.reset(seed=0)
        env.close()
