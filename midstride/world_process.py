"""A stepped world on the wall clock, in a process of its own, and the caller's end of the socket to it.

That process goes on ticking, and expiring commands, whatever the caller is busy with. It halts the device when the
caller's end closes.
"""

import gc
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from select import select
from time import monotonic_ns
from typing import Any

from midstride.preparation import set_up
from midstride.runtime.cores import claim_cores, take_role
from midstride.runtime.durations import MICROSECOND, SECOND
from midstride.runtime.errors import BadInput, RunFailed, explain
from midstride.runtime.packing import pack, unpack
from midstride.stepping import Stepper, greeting
from midstride.targets import Draft

_CLOSING_S = 10.0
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
    number = 0
    try:
        with set_up(Draft(name, tables, Path(folder))) as setup, claim_cores() as cores, ExitStack() as stack:
            stepper = Stepper(setup, monotonic_ns)
            stack.callback(stepper.close)
            stepper.reply = greeting(setup)
            gc.freeze()
            take_role("world", cores)
            while True:
                due_ns = stepper.work()
                if stepper.reply is not None:
                    connection.send_bytes(pack([number, stepper.reply]))
                    stepper.reply = None
                if select([connection], (), (), min(max(due_ns - _SPIN_NS - monotonic_ns(), 0), SECOND) / SECOND)[0]:
                    number, request, *arguments = unpack(connection.recv_bytes())
                    if request == "leave":
                        return
                    getattr(stepper, request)(*arguments)
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        with suppress(OSError):
            connection.send_bytes(pack([-1, {"refusal" if isinstance(error, BadInput) else "failure": explain(error)}]))
