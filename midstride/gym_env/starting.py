"""Starts the process of a wall-clock world: a new interpreter, or a fork if only the caller has the environment."""

import gc
import os
import signal
import socket
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil

from midstride.config.load import Draft
from midstride.config.usercode.portable import callers_registration
from midstride.config.worlds.given import given_in
from midstride.config.worlds.gym import registered


def needs_fork(drafted: Draft) -> bool:
    """A new interpreter could get an object, or an id that the caller registered, only as a pickle."""
    gym_id = registered(str(drafted.tables["world"].get("id", "")))
    return bool(given_in(drafted.tables) or (gym_id and callers_registration(gym_id)))


def start_interpreter(code: str, its_end: socket.socket) -> psutil.Process:
    """In a session of its own, so that Ctrl-C reaches only the caller, whose exit then halts the world."""
    command = [sys.executable, "-c", code]
    return psutil.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[its_end.fileno()], start_new_session=True)


def start_fork(work: Callable[[], None], callers_end: socket.socket) -> psutil.Process:
    """Like `start_interpreter`, but the process has all of the caller's objects."""
    _flush_streams()  # or the child would print again what is waiting
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which every notebook has
        pid = os.fork()
    if pid == 0:
        _run_child(work, callers_end)
    return psutil.Process(pid)


def _run_child(work: Callable[[], None], callers_end: socket.socket) -> NoReturn:
    try:
        gc.freeze()  # collecting the caller's garbage would close what the caller owns
        callers_end.close()
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        sys.stdout = sys.__stdout__  # a notebook's streams need threads, which a fork does not have
        sys.stderr = sys.__stderr__
        work()
        _flush_streams()
    finally:
        os._exit(0)  # the caller's exit handlers are not ours to run


def _flush_streams() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream:
            with suppress(OSError, ValueError):
                stream.flush()
