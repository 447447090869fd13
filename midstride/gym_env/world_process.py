"""A stepped world on the wall clock, in a process of its own, and the caller's end of the socket to it.

That process goes on ticking, and expiring commands, whatever the caller is busy with. It halts the device when the
caller's end closes, and hardware also when the caller is suspended.
"""

import gc
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from select import select
from time import monotonic_ns, sleep
from typing import Any

from midstride.config.load import Draft
from midstride.devices.node import TENDING_NS
from midstride.gym_env.stepper import Stepper, greeting
from midstride.running.ending.device_janitor import Claim, device_janitor
from midstride.running.prepare import set_up
from midstride.runtime.clocks.cores import claim_cores, take_role
from midstride.runtime.durations import MICROSECOND, MILLISECOND, NEVER, SECOND
from midstride.runtime.errors import BadInput, RunFailed, explain
from midstride.runtime.recording.packing import pack, unpack

_CLOSING_S = 10.0 + TENDING_NS / SECOND
_LOOK_AT_CALLER_NS = 25 * MILLISECOND
_SPIN_NS = 60 * MICROSECOND


def raising(reply: dict[str, Any]) -> dict[str, Any]:
    if "refusal" in reply:
        raise BadInput(reply["refusal"])
    if "failure" in reply:
        raise RunFailed(reply["failure"])
    return reply


class OnWallClock:
    """The caller's end of `serve`."""

    def __init__(self, drafted: Draft) -> None:
        try:
            opening = pack([drafted.name, drafted.tables, str(drafted.folder), list(map(str, sys.path))])
        except TypeError as error:
            raise BadInput(
                f"The world cannot be described to its process: {error}. Use numbers, text and lists."
            ) from None
        ours, theirs = socket.socketpair()
        with theirs:  # in a session of its own, so that Ctrl-C reaches only the caller, whose exit then halts it
            command = [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()})"]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._connection: Connection[Any, Any] = Connection(ours.detach())
        self._number = 0
        try:
            self.greeting = raising(self._exchange(opening))
        except BaseException:
            self.close()
            raise

    def ask(self, request: str, *arguments: Any) -> dict[str, Any]:
        self._number += 1
        return self._exchange(pack([self._number, request, *arguments]))

    def close(self) -> None:
        with suppress(OSError):
            self._connection.send_bytes(pack([-1, "leave"]))  # a forked child of the caller may hold the socket open
        self._connection.close()
        try:
            self._process.wait(_CLOSING_S)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _exchange(self, request: bytes) -> dict[str, Any]:
        with suppress(OSError):  # its last words may still be there to read
            self._connection.send_bytes(request)
        try:
            while True:
                number, reply = unpack(self._connection.recv_bytes())
                if number in (self._number, -1):
                    return dict(reply)
        except (EOFError, OSError):
            raise RunFailed("The world's process has ended. Make the environment anew.") from None


def serve(descriptor: int) -> None:
    """A request is [number, method, *arguments]. Its reply has the same number; a newer request replaces it.

    After an exception the device is closed, and the last reply has the number -1.
    """
    connection: Connection[Any, Any] = Connection(descriptor)
    name, tables, folder, sys.path[:] = unpack(connection.recv_bytes())
    try:
        with set_up(Draft(name, tables, Path(folder))) as setup, claim_cores() as cores, ExitStack() as stack:
            stepper = Stepper(setup, monotonic_ns)
            if hardware := setup.problem.hardware:
                claim = stack.enter_context(device_janitor(setup.world, _say))
                stepper.on_opening = claim.take
                stack.callback(_close_and_release, stepper, claim)
            else:
                stack.callback(stepper.close)
            stepper.reply = greeting(setup)
            gc.freeze()
            take_role("world", cores)
            with suppress(EOFError, ConnectionError):
                _answer_requests(connection, stepper, hardware)
            stepper.stop()
            while (due_ns := stepper.work()) < NEVER and not stepper.done:
                _pass_on_notices(stepper, hardware)
                sleep(max(due_ns - monotonic_ns(), 0) / SECOND)
            _pass_on_notices(stepper, hardware)
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        with suppress(OSError):
            connection.send_bytes(pack([-1, {"refusal" if isinstance(error, BadInput) else "failure": explain(error)}]))


def _answer_requests(connection: "Connection[Any, Any]", stepper: Stepper, hardware: bool) -> None:
    number, caller_pid, was_suspended = 0, os.getppid(), False
    look_ns = 0 if hardware else NEVER
    while True:
        if monotonic_ns() >= look_ns:
            look_ns = monotonic_ns() + _LOOK_AT_CALLER_NS
            if (suspended := _is_suspended(caller_pid)) and not was_suspended:
                stepper.pause()
            was_suspended = suspended
        due_ns = min(stepper.work() - _SPIN_NS, look_ns)
        if stepper.reply is not None:
            connection.send_bytes(pack([number, stepper.reply]))
            stepper.reply = None
        _pass_on_notices(stepper, hardware)
        if select([connection], (), (), min(max(due_ns - monotonic_ns(), 0), SECOND) / SECOND)[0]:
            number, request, *arguments = unpack(connection.recv_bytes())
            if request == "leave":
                return
            getattr(stepper, request)(*arguments)


def _is_suspended(pid: int) -> bool:
    """By Ctrl-Z or SIGSTOP. Looking from here leaves the signal handlers of the caller's program alone."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/task/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"T")
    return False


def _close_and_release(stepper: Stepper, claim: Claim) -> None:
    stepper.close()
    if stepper.power is not None:
        claim.release(stepper.power)


def _pass_on_notices(stepper: Stepper, hardware: bool) -> None:
    """Hardware may warn that it is about to lose torque."""
    while hardware and stepper.notices:
        _say(stepper.notices.popleft())


def _say(text: str | None) -> None:
    """Dropped if nobody reads it, since this loop must not wait."""
    with suppress(OSError):
        if text and select((), [sys.stderr], (), 0)[1]:
            print(text, file=sys.stderr, flush=True)
