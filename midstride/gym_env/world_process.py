"""A stepped world on the wall clock, in a process of its own, and the caller's end of the socket to it.

That process goes on ticking, and expiring commands, whatever the caller is busy with. It halts the device when the
caller's end closes, and hardware also when the caller is suspended.

The first message describes the experiment. Each later one is [number, method, argument], and its reply is
[number, reply]. A newer request replaces one that has not been answered, as after Ctrl-C in the caller.
"""

import gc
import os
import socket
import sys
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from select import select
from time import monotonic_ns
from typing import cast

import psutil

from midstride.config.load import Draft
from midstride.devices.node import TENDING_NS
from midstride.gym_env.requests import Argument, Method, WorldReply, raise_if_error
from midstride.gym_env.starting import needs_fork, start_fork, start_interpreter
from midstride.gym_env.stepper import Stepper
from midstride.running.ending.device_janitor import Claim, device_janitor
from midstride.running.prepare import Setup, set_up
from midstride.runtime.clocks.cores import claim_cores, take_role
from midstride.runtime.clocks.wall import run_on_wall_clock
from midstride.runtime.durations import MILLISECOND, NEVER, SECOND, Nanos, nanos
from midstride.runtime.errors import BadInput, RunFailed, explain
from midstride.runtime.transport.packing import pack, unpack

_CLOSE_TIMEOUT_S = 10.0 + TENDING_NS / SECOND
_CHECK_CALLER_EVERY_NS = 25 * MILLISECOND
_LAST = -1
"""The number of the caller's request to leave, and of the reply that reports an exception in the world."""


class WorldProcess:
    """A `SteppedWorld` on the wall clock: the caller's end of `serve`."""

    def __init__(self, drafted: Draft) -> None:
        forks = needs_fork(drafted)
        experiment = b"" if forks else _describe(drafted)  # a fork has it already
        ours, theirs = socket.socketpair()
        with theirs:
            if forks:
                self._process = start_fork(lambda: serve(theirs.detach(), drafted), ours)
            else:
                self._process = start_interpreter(f"from {__name__} import serve; serve({theirs.fileno()})", theirs)
        self._connection = Connection(ours.detach())
        self._number = 0
        try:
            self.description = raise_if_error(self._exchange(experiment))
        except BaseException:
            self.close()
            raise

    def ask(self, method: Method, argument: Argument = None) -> WorldReply:
        self._number += 1
        return self._exchange(pack([self._number, method, argument]))

    def close(self) -> None:
        with suppress(OSError):  # closing the socket is not enough, since a forked child may hold it open
            self._connection.send_bytes(pack([_LAST, "leave", None]))
        self._connection.close()
        try:
            self._process.wait(_CLOSE_TIMEOUT_S)
        except psutil.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def _exchange(self, request: bytes) -> WorldReply:
        with suppress(OSError):  # the process has ended, but its last reply may still be there to read
            self._connection.send_bytes(request)
        try:
            while True:
                number, reply = unpack(self._connection.recv_bytes())
                if number in (self._number, _LAST):
                    return cast(WorldReply, reply)
        except (EOFError, OSError):
            raise RunFailed("The world's process has ended. Make the environment anew.") from None


def _describe(drafted: Draft) -> bytes:
    try:
        return pack([drafted.name, drafted.tables, str(drafted.folder), list(map(str, sys.path))])
    except TypeError as error:
        raise BadInput(f"The world cannot be described to its process: {error}. Use numbers, text and lists.") from None


class _WorldServer:
    """Answers the caller's requests. For the wall clock's loop, it is both the scheduler and the only input."""

    def __init__(self, connection: Connection, stepper: Stepper, hardware: bool) -> None:
        self.descriptor = connection.fileno()
        self.stopped = False
        self._connection = connection
        self._stepper = stepper
        self._hardware = hardware
        self._number = 0
        self._caller_pid = os.getppid()
        self._caller_suspended = False
        self._check_caller_ns = 0 if hardware else NEVER

    def work(self) -> Nanos:
        if monotonic_ns() >= self._check_caller_ns:
            self._pause_if_caller_suspended()
        due_ns = self._stepper.work()
        if self._stepper.reply is not None:
            self._send(self._stepper.reply)
            self._stepper.reply = None
        if self._hardware:
            _show_notices(self._stepper)
        return min(due_ns, self._check_caller_ns)

    def take(self) -> None:
        if not select([self.descriptor], (), (), 0)[0]:
            return
        try:
            self._number, method, argument = unpack(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            method = "leave"
        if method == "leave":
            self.stopped = True
        else:
            self._stepper.request(method, argument)

    def has_more(self) -> bool:
        return False  # the descriptor stays readable for as long as there is more

    def _send(self, reply: WorldReply) -> None:
        try:
            self._connection.send_bytes(pack([self._number, reply]))
        except ConnectionError:
            self.stopped = True

    def _pause_if_caller_suspended(self) -> None:
        self._check_caller_ns = monotonic_ns() + _CHECK_CALLER_EVERY_NS
        suspended = _is_suspended(self._caller_pid)
        if suspended and not self._caller_suspended:
            self._stepper.pause()
        self._caller_suspended = suspended


class _Shutdown:
    """The scheduler once the caller has gone. It halts the device, and tends it for as long as it needs."""

    def __init__(self, stepper: Stepper, hardware: bool) -> None:
        self.stopped = False
        self._stepper = stepper
        self._hardware = hardware
        stepper.stop()

    def work(self) -> Nanos:
        due_ns = self._stepper.work()
        self.stopped = due_ns >= NEVER or self._stepper.done
        if self._hardware:
            _show_notices(self._stepper)
        return due_ns


def serve(descriptor: int, inherited: Draft | None = None) -> None:
    """The world's process. After an exception it closes the device, and then sends the exception as its last reply."""
    connection = Connection(descriptor)
    description = connection.recv_bytes()
    drafted = inherited or _read_description(description)
    try:
        with set_up(drafted) as setup, claim_cores() as cores, ExitStack() as stack:
            stepper = _open_stepper(setup, stack)
            stepper.reply = stepper.description
            gc.freeze()
            take_role("world", cores)
            period_ns = nanos(setup.problem.period_s)
            server = _WorldServer(connection, stepper, setup.problem.hardware)
            run_on_wall_clock(server, [server], period_ns)
            run_on_wall_clock(_Shutdown(stepper, setup.problem.hardware), [], period_ns)
    except Exception as error:
        reply: WorldReply = {"refusal": explain(error)} if isinstance(error, BadInput) else {"failure": explain(error)}
        with suppress(OSError):
            connection.send_bytes(pack([_LAST, reply]))


def _read_description(description: bytes) -> Draft:
    name, tables, folder, search_path = unpack(description)
    sys.path[:] = search_path
    return Draft(name, tables, Path(folder))


def _open_stepper(setup: Setup, stack: ExitStack) -> Stepper:
    """A stepper that `stack` closes. Hardware gets a janitor, which halts it if this process is killed."""
    if not setup.problem.hardware:
        stepper = Stepper(setup, monotonic_ns)
        stack.callback(stepper.close)
        return stepper
    claim = stack.enter_context(device_janitor(setup.world, _say))
    stepper = Stepper(setup, monotonic_ns, before_opening=claim.take)
    stack.callback(_close_and_release, stepper, claim)
    return stepper


def _close_and_release(stepper: Stepper, claim: Claim) -> None:
    stepper.close()
    if stepper.power is not None:
        claim.release(stepper.power)


def _is_suspended(pid: int) -> bool:
    """Whether Ctrl-Z or SIGSTOP has stopped a process. Looking from outside leaves its signal handlers alone."""
    with suppress(OSError):
        fields_after_name = Path(f"/proc/{pid}/task/{pid}/stat").read_bytes().rpartition(b") ")[2]
        return fields_after_name.startswith(b"T")
    return False


def _show_notices(stepper: Stepper) -> None:
    """Hardware may warn that it is about to lose torque."""
    while stepper.notices:
        _say(stepper.notices.popleft())


def _say(text: str | None) -> None:
    """Print to standard error, unless that would block. The world's loop must not wait."""
    with suppress(OSError):
        if text and select((), [sys.stderr], (), 0)[1]:
            print(text, file=sys.stderr, flush=True)
