"""`head` and `join`: a host of a cluster, with the settings that a run needs from Ray."""

import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil

from midstride.deploy.cleanup import janitor
from midstride.deploy.cluster.connect import PORT, TOKEN_ADVICE, answers, join_address, split_address
from midstride.deploy.embedded import (
    SETTINGS,
    alive,
    environment,
    kill_all,
    node_environment,
    token_loader,
    with_descendants,
)
from midstride.runtime.errors import BadInput, RunFailed
from midstride.runtime.storage.files import scratch_folder

CUT_OFF_S = 8.0
"""After this long without its head, a host starts afresh. Its old connections would take as long again to recover."""
HEALTH = {  # a silent host is given up after 20 s, and one that refuses connections after 5 s
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
    "RAY_health_check_failure_threshold": "5",
}
_LOOK_EVERY_S, _PROBE_S, _HALT_S = 0.25, 0.9, 1.0
_OWN_OPTIONS = {"CPU": "--num-cpus", "GPU": "--num-gpus", "memory": "--memory"}
_LABEL = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)
_FAMILIES = (socket.AF_INET, socket.AF_INET6)


def head(
    ip: str,
    *,
    port: int = PORT,
    labels: Mapping[str, str] | None = None,
    resources: Mapping[str, float] | None = None,
    cpus: int | None = None,
) -> None:
    """Be the head of a cluster until Ctrl-C. `ip` is this host's address on the network that the others are on.

    Makes Ray's token, ~/.ray/auth_token, if there is none. Raises BadInput or RunFailed.
    """
    address = join_address(*split_address(join_address(_own(ip), port)))
    if answers(ip, port):
        raise BadInput(f"Something already listens at {address}. Stop it, or give another --port.")
    options = ["--head", f"--port={port}", "--include-dashboard=false", *_options(labels, resources, cpus)]
    with environment(SETTINGS), _until_signal() as stop:
        token_loader().create_token_if_missing()
        with _started(options) as node:
            if node.bring_up(ip, stop):
                _say(
                    f"The head is up at {address}. To each other host, copy ~/.ray/auth_token, and run there\n"
                    f"  midstride join {address} --label role=trainer\n"
                    f"Then run here\n  midstride run TARGET --address {address}"
                )
            while not stop.wait(_LOOK_EVERY_S):
                if node.ended:
                    raise RunFailed(f"Ray stopped: {node.last_words()}")


def join(
    address: str,
    *,
    ip: str | None = None,
    labels: Mapping[str, str] | None = None,
    resources: Mapping[str, float] | None = None,
    cpus: int | None = None,
) -> None:
    """Be a host of the cluster with this head until Ctrl-C, and join it again whenever it is back after a loss.

    `ip` defaults to this host's address on the way to the head. Raises BadInput or RunFailed.
    """
    host, port = split_address(address)
    address, ip = join_address(host, port), ip and _own(ip)
    options = [f"--address={address}", *_options(labels, resources, cpus)]
    with environment(SETTINGS), _until_signal() as stop:
        if not token_loader().has_token(ignore_auth_mode=True):
            raise BadInput(f"This host has no token for the cluster. {TOKEN_ADVICE}")
        first = True
        while not stop.is_set():
            with _started(options) as node:
                if not (toward := _await_head(host, port, stop)):
                    return
                hears_head = _listening_for(host, port)
                try:
                    up = node.bring_up(ip or toward, stop, hears_head)
                except RunFailed as error:
                    if first or "token" in str(error).lower():
                        raise
                    up = False
                    _say(str(error))
                if up:
                    first = False
                    _say(f"Joined {address} as {ip or toward}.")
                while up and not stop.wait(_LOOK_EVERY_S) and not node.ended and hears_head():
                    pass
                if up and not stop.is_set():
                    _say(f"Ray stopped: {node.last_words()}" if node.ended else "Lost the head.")


@dataclass(frozen=True)
class _Node:
    """One `ray start`."""

    process: "subprocess.Popen[bytes]"
    log: Path

    @property
    def ended(self) -> bool:
        return self.process.poll() is not None

    def bring_up(self, ip: str, stop: threading.Event, hopeful: Callable[[], bool] = lambda: True) -> bool:
        assert self.process.stdin
        with suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), f"{ip}\n".encode())
        while "Ray runtime started" not in (said := self.log.read_text(errors="replace")):
            if self.ended and "AuthenticationError" in said:
                raise RunFailed(f"The head refused this host's token. {TOKEN_ADVICE}")
            if self.ended:
                raise RunFailed(f"Ray could not start: {self.last_words()}")
            if stop.wait(_LOOK_EVERY_S) or not hopeful():
                return False
        return True

    def last_words(self) -> str:
        return (self.log.read_text(errors="replace").strip() or "it was killed").splitlines()[-1].strip()


@contextmanager
def _started(options: list[str]) -> Iterator[_Node]:
    command = [sys.executable, "-u", "-P", "-m", "midstride.deploy.raystart", *options]
    command += ["--block", "--include-log-monitor=false"]  # what workers print travels in their beats
    with scratch_folder() as home, janitor() as marked, (home / "log").open("wb") as log:
        token = Path.home() / ".ray" / "auth_token"
        found = {"RAY_AUTH_TOKEN_PATH": str(token)} if token.exists() else {}  # Ray gets another home
        settings = HEALTH | found | dict(os.environ) | node_environment(home) | marked
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=settings, start_new_session=True
        ) as process:
            starter = psutil.Process(process.pid)
            try:
                yield _Node(process, home / "log")
            finally:
                everything = with_descendants([starter])
                with suppress(psutil.NoSuchProcess):
                    kill_all([starter, *starter.children()])
                deadline = time.monotonic() + _HALT_S  # workers see their raylet end, and halt their devices
                while any(map(alive, everything)) and time.monotonic() < deadline:
                    time.sleep(0.02)
                kill_all(everything)


def _options(labels: Mapping[str, str] | None, resources: Mapping[str, float] | None, cpus: int | None) -> list[str]:
    amounts: dict[str, float] = {"CPU": len(os.sched_getaffinity(0))} | dict(resources or {})
    amounts |= {} if cpus is None else {"CPU": cpus}
    for name, amount in amounts.items():
        if not 0 <= amount < math.inf or (name in _OWN_OPTIONS and amount % 1):
            raise BadInput(f"{amount:g} is no amount of {name}. Give 0 or more, and whole CPUs and GPUs.")
    for key, value in (labels or {}).items():
        if not (_LABEL.fullmatch(key.rpartition("/")[2]) and _LABEL.fullmatch(value)):
            raise BadInput(f"{key}={value} is no label. Use up to 63 letters, digits and inner dashes on each side.")
    options = [f"{option}={amounts.pop(name):.0f}" for name, option in _OWN_OPTIONS.items() if name in amounts]
    pairs = ",".join(f"{key}={value}" for key, value in (labels or {}).items())
    return [*options, f"--resources={json.dumps(amounts)}", f"--labels={pairs}", f"--object-store-memory={2**28}"]


def _own(ip: str) -> str:
    addresses = [it.address for found in psutil.net_if_addrs().values() for it in found if it.family in _FAMILIES]
    if ip not in addresses:
        raise BadInput(f"{ip} is not an address of this host. It has {', '.join(addresses)}.")
    return ip


def _await_head(host: str, port: int, stop: threading.Event) -> str | None:
    """This host's address on the way to the head, once that answers. None if told to stop."""
    for attempt in count():
        with suppress(OSError, UnicodeError), socket.create_connection((host, port), _PROBE_S) as connection:
            return None if stop.is_set() else str(connection.getsockname()[0])
        if not attempt:
            _say(f"Waiting for a head at {join_address(host, port)}.")
        if stop.wait(_LOOK_EVERY_S):
            break
    return None


def _listening_for(host: str, port: int) -> Callable[[], bool]:
    """A function to call again and again, which says whether the head has answered lately."""
    heard_s = time.monotonic()

    def hears() -> bool:
        nonlocal heard_s
        if time.monotonic() - heard_s > 1 and answers(host, port, _PROBE_S):
            heard_s = time.monotonic()
        return time.monotonic() - heard_s < CUT_OFF_S

    return hears


@contextmanager
def _until_signal() -> Iterator[threading.Event]:
    stop = threading.Event()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
