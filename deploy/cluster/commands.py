"""`midstride head` and `midstride join`, which make this machine a host of a cluster."""

import json
import math
import os
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil

from midstride.deploy.cluster.connect import PORT, TOKEN_ADVICE, answers, join_address, split_address
from midstride.deploy.cluster.ray_process import POLL_S, RayProcess, ray_process
from midstride.deploy.embedded import OBJECT_STORE_BYTES
from midstride.deploy.ray_environment import SETTINGS, environment
from midstride.deploy.ray_internals import create_token_if_missing, has_token
from midstride.runtime.errors import BadInput, RunFailed

CUT_OFF_S = 8.0
"""After this long without its head, a host starts afresh. Its old connections would take as long again to recover."""
_PROBE_EVERY_S = 1.0
_PROBE_TIMEOUT_S = 0.9
_RESOURCE_OPTIONS = {"CPU": "--num-cpus", "GPU": "--num-gpus", "memory": "--memory"}
_LABEL = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)


def head(
    ip: str,
    *,
    port: int = PORT,
    labels: Mapping[str, str] | None = None,
    resources: Mapping[str, float] | None = None,
    cpus: int | None = None,
) -> None:
    """Be the head of a cluster until Ctrl-C. `ip` is this host's address as the other hosts reach it.

    Makes Ray's token, ~/.ray/auth_token, if there is none. Raises BadInput or RunFailed.
    """
    _check_own_address(ip)
    address = join_address(ip, port)
    split_address(address)  # refuses a port that is out of range
    if answers(ip, port):
        raise BadInput(f"Something already listens at {address}. Stop it, or give another --port.")
    options = ["--head", f"--port={port}", "--include-dashboard=false", *_options(labels, resources, cpus)]
    with environment(SETTINGS), _until_signal() as stop:
        create_token_if_missing()
        with ray_process(options) as ray:
            if ray.bring_up(ip, stop):
                _say(
                    f"The head is up at {address}. To each other host, copy ~/.ray/auth_token, and run there\n"
                    f"  midstride join {address} --label role=trainer\n"
                    f"Then run here\n  midstride run TARGET --address {address}"
                )
            while not stop.wait(POLL_S):
                if ray.ended:
                    raise RunFailed(f"Ray stopped: {ray.last_log_line()}")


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
    address = join_address(host, port)
    if ip:
        _check_own_address(ip)
    options = [f"--address={address}", *_options(labels, resources, cpus)]
    with environment(SETTINGS), _until_signal() as stop:
        if not has_token():
            raise BadInput(f"This host has no token for the cluster. {TOKEN_ADVICE}")
        has_joined = False
        while not stop.is_set():
            with ray_process(options) as ray:
                ip_toward_head = _await_head(host, port, stop)
                if ip_toward_head is None:
                    return
                own_ip = ip or ip_toward_head
                head_watch = _HeadWatch(host, port)
                try:
                    if not ray.bring_up(own_ip, stop, head_watch.answered_lately):
                        continue
                except RunFailed as error:
                    if not has_joined or "token" in str(error).lower():
                        raise
                    _say(str(error))
                    continue
                has_joined = True
                _say(f"Joined {address} as {own_ip}.")
                _stay_joined(ray, head_watch, stop)


class _HeadWatch:
    """Probes the head about once a second, for as long as `answered_lately` is called."""

    def __init__(self, host: str, port: int) -> None:
        self._host = host
        self._port = port
        self._answered_s = time.monotonic()

    def answered_lately(self) -> bool:
        probe_due = time.monotonic() - self._answered_s > _PROBE_EVERY_S
        if probe_due and answers(self._host, self._port, _PROBE_TIMEOUT_S):
            self._answered_s = time.monotonic()
        return time.monotonic() - self._answered_s < CUT_OFF_S


def _stay_joined(ray: RayProcess, head_watch: _HeadWatch, stop: threading.Event) -> None:
    """Return when told to stop, or when Ray or the head is lost."""
    while not stop.wait(POLL_S):
        if ray.ended:
            _say(f"Ray stopped: {ray.last_log_line()}")
            return
        if not head_watch.answered_lately():
            _say("Lost the head.")
            return


def _options(labels: Mapping[str, str] | None, resources: Mapping[str, float] | None, cpus: int | None) -> list[str]:
    """The options of `ray start` for what this host offers. Raises BadInput."""
    if sys.platform != "linux":
        raise BadInput("A host of a cluster needs Linux. Sweeps on the virtual clock work here without one.")
    labels = labels or {}
    amounts: dict[str, float] = {"CPU": len(os.sched_getaffinity(0)), **(resources or {})}
    if cpus is not None:
        amounts["CPU"] = cpus
    for name, amount in amounts.items():
        if not 0 <= amount < math.inf or (name in _RESOURCE_OPTIONS and amount % 1):
            raise BadInput(f"{amount:g} is no amount of {name}. Give 0 or more, and whole CPUs and GPUs.")
    for key, value in labels.items():
        if not (_LABEL.fullmatch(key.rpartition("/")[2]) and _LABEL.fullmatch(value)):
            raise BadInput(f"{key}={value} is no label. Use up to 63 letters, digits and inner dashes on each side.")
    custom = {name: amount for name, amount in amounts.items() if name not in _RESOURCE_OPTIONS}
    return [
        *(f"{option}={amounts[name]:.0f}" for name, option in _RESOURCE_OPTIONS.items() if name in amounts),
        f"--resources={json.dumps(custom)}",
        "--labels=" + ",".join(f"{key}={value}" for key, value in labels.items()),
        f"--object-store-memory={OBJECT_STORE_BYTES}",
    ]


def _check_own_address(ip: str) -> None:
    addresses = [
        entry.address
        for interface in psutil.net_if_addrs().values()
        for entry in interface
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
    if ip not in addresses:
        raise BadInput(f"{ip} is not an address of this host. It has {', '.join(addresses)}.")


def _await_head(host: str, port: int, stop: threading.Event) -> str | None:
    """This host's address on the way to the head, once that answers. None if told to stop."""
    told_user = False
    while True:
        with suppress(OSError, UnicodeError), socket.create_connection((host, port), _PROBE_TIMEOUT_S) as connection:
            return None if stop.is_set() else str(connection.getsockname()[0])
        if not told_user:
            _say(f"Waiting for a head at {join_address(host, port)}.")
            told_user = True
        if stop.wait(POLL_S):
            return None


@contextmanager
def _until_signal() -> Iterator[threading.Event]:
    """An event that Ctrl-C or SIGTERM sets."""
    stop = threading.Event()
    before = {number: signal.signal(number, lambda *_: stop.set()) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
