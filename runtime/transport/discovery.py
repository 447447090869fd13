"""How the workers of a run on several hosts find each other, and how long their links take.

A directory, beside the driver, sends every worker a listing of where all are, twice a second and at each change.
Workers on other hosts echo it, which bounds how far their clocks are from the driver's. Only the reports of delay use
that: no node compares two hosts' clocks.

No secret key passes through Ray. Each worker makes its own for its inlets. They let in only the run's key, whose
secret comes in the listing, and so over an encrypted link.
"""

import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from select import select
from time import monotonic_ns
from typing import NamedTuple

import msgpack

from midstride.runtime.durations import MILLISECOND, SECOND, Nanos
from midstride.runtime.messages import MEGABYTE, TOPICS, Topic
from midstride.runtime.node import Plan
from midstride.runtime.transport.codec import Malformed
from midstride.runtime.transport.sockets import Keys, Links, Remote, new_keys
from midstride.runtime.worker import Worker

LISTINGS, ECHOES = Topic("listings", True, MEGABYTE, supervisory=True), Topic("echoes", False, 1024)
DELAY, DELAY_ERROR = "link-delay ", "link-error "
"""Followed by a link's name, these name its timings."""
_DIRECTORY = "the directory"  # no worker can have this name
_LISTING_NS = 500 * MILLISECOND
_DRIFT = 200e-6  # two quartz clocks at opposite ends of their tolerance
_ECHOES_TO_SETTLE = 3  # the first has waited for a handshake


class Endpoint(NamedTuple):
    """Where one incarnation of a worker takes its input."""

    host: str
    incarnation: int
    folder: str
    ip: str
    key: bytes
    ports: dict[str, int]

    def route(self, topic: Topic, from_host: str, keys: Keys) -> Path | Remote:
        if self.host == from_host:
            return Path(self.folder)
        return Remote(self.ip, self.ports[topic.name], self.key, keys)


@dataclass(frozen=True)
class Attachment:
    """What a worker is told before it can hear from the directory."""

    host: str
    """Workers with the same one share a clock and a folder of sockets."""
    ip: str
    run_key: bytes
    """The public half."""
    roaming: frozenset[str]
    """The workers that may be away from the driver's host. Only their links get a TCP port."""
    announce: Callable[[Endpoint], None] | None = None


class Offset(NamedTuple):
    """A host's clock, less the driver's."""

    offset_ns: Nanos
    error_ns: Nanos
    measured_ns: Nanos

    @classmethod
    def of(cls, sent_ns: Nanos, echoed_ns: Nanos, received_ns: Nanos) -> "Offset":
        """The echo was made some time between the other two, however unequal the two directions are."""
        return cls(echoed_ns - (sent_ns + received_ns) // 2, (received_ns - sent_ns + 1) // 2, received_ns)

    def at(self, now_ns: Nanos) -> "Offset":
        return Offset(self.offset_ns, self.error_ns + round((now_ns - self.measured_ns) * _DRIFT), now_ns)

    def or_better(self, newer: "Offset") -> "Offset":
        """Where the two cannot both hold, a clock has jumped."""
        older = self.at(newer.measured_ns)
        agree = abs(older.offset_ns - newer.offset_ns) <= older.error_ns + newer.error_ns
        return older if agree and older.error_ns < newer.error_ns else newer


class Member:
    """A worker's side. It stands between the inlets, which must include LISTINGS, and the worker."""

    def __init__(
        self,
        worker: Worker,
        incarnation: int,
        plan: Plan,
        links: Links,
        folder: Path,
        outputs: Iterable[tuple[str, Topic]],
        attachment: Attachment,
    ) -> None:
        self._worker, self._links, self._host = worker, links, attachment.host
        self._outputs = [*outputs, (_DIRECTORY, ECHOES)]
        self._news = -1
        self._shifts_ns: dict[tuple[str, int], tuple[Nanos, Nanos]] = {}
        """For each sender on another host: what to add to its times, and the error of that."""
        away = worker.name in attachment.roaming
        kinds = TOPICS if away else {kind for sender in attachment.roaming for kind in plan.outputs(sender)}
        exposed = {TOPICS[kind] for kind in kinds if worker.name in plan.receivers(kind)}
        key, ports = links.listen(attachment.ip, [*exposed, *[LISTINGS] * away], attachment.run_key)
        assert attachment.announce
        attachment.announce(Endpoint(attachment.host, incarnation, str(folder), attachment.ip, key, ports))

    def receive(self, frame: bytes, topic: Topic) -> None:
        worker = self._worker
        if topic is LISTINGS:
            self._on_listing(frame)
            return
        try:
            envelope = worker.codec.decode(frame, topic)
        except Malformed:
            worker.counts["frames_refused"] += 1
            return
        sender, incarnation, _, sent_ns, _ = envelope
        if not topic.supervisory and (shift := self._shifts_ns.get((sender, incarnation))):
            (shift_ns, error_ns), link = shift, f"{sender} > {worker.name} {topic.name}"
            worker.timings_ns[DELAY + link].append(max(monotonic_ns() - sent_ns - shift_ns, 0))
            if not (errors_ns := worker.timings_ns[DELAY_ERROR + link]) or errors_ns[-1] != error_ns:
                errors_ns.append(error_ns)
        worker.receive(envelope)

    def _on_listing(self, frame: bytes) -> None:
        news, sent_ns, keys, endpoints, offsets = msgpack.unpackb(frame)
        if news != self._news:
            self._news = news
            for receiver, topic in self._outputs:
                known = endpoints.get(receiver)
                self._links.route(receiver, topic, known and Endpoint(*known).route(topic, self._host, Keys(*keys)))
        if self._host != endpoints[_DIRECTORY][0]:
            self._links.send(_DIRECTORY, ECHOES, msgpack.packb((self._host, sent_ns, monotonic_ns())))
        mine = offsets.get(self._host)
        self._shifts_ns = {
            (sender, incarnation): (mine[0] - offsets[host][0], mine[1] + offsets[host][1])
            for sender, (host, incarnation, *_) in endpoints.items()
            if mine and host != self._host and host in offsets
        }


class Directory:
    """It runs in a thread of its own until it is closed. Any thread may call `enter`."""

    def __init__(self, folder: Path, host: str, ip: str) -> None:
        self._keys, self._host = new_keys(), host
        self.run_key = self._keys.public
        self._links = Links(folder, _DIRECTORY, [ECHOES])
        key, ports = self._links.listen(ip, [ECHOES], self.run_key)
        self._endpoints = {_DIRECTORY: Endpoint(host, 0, str(folder), ip, key, ports)}
        self._listed: set[str] = set()
        self._offsets: dict[str, tuple[Offset, int]] = {}
        """By host, with the number of echoes so far."""
        self._news, self._closed = 0, False
        self._lock, self._bell = threading.Lock(), os.eventfd(0)
        self._thread = threading.Thread(target=self._serve, name="directory", daemon=True)
        self._thread.start()

    def enter(self, worker: str, endpoint: Endpoint | None) -> None:
        """With None, its senders hold what they have for it until it has another."""
        with self._lock:
            if self._closed:
                return
            self._news += 1
            self._endpoints.pop(worker, None)
            if endpoint:
                self._endpoints[worker] = endpoint
            os.eventfd_write(self._bell, 1)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            os.eventfd_write(self._bell, 1)
        self._thread.join()
        self._links.close()
        os.close(self._bell)

    def _serve(self) -> None:
        inlets, due_ns = self._links.inlets, 0
        while not self._closed:
            if monotonic_ns() >= due_ns:
                due_ns = monotonic_ns() + _LISTING_NS
                self._send_listings()
            wait_s = 0 if any(inlet.has_more() for inlet in inlets) else max(due_ns - monotonic_ns(), 0) / SECOND
            if self._bell in select([self._bell, *(inlet.descriptor for inlet in inlets)], (), (), wait_s)[0]:
                os.eventfd_read(self._bell)
                due_ns = 0
            for inlet in inlets:
                inlet.take(self._on_echo)

    def _send_listings(self) -> None:
        with self._lock:
            news, endpoints = self._news, dict(self._endpoints)
        self._listed |= endpoints.keys() - {_DIRECTORY}
        for worker in self._listed:
            known = endpoints.get(worker)
            self._links.route(worker, LISTINGS, known.route(LISTINGS, self._host, self._keys) if known else None)
        hosts, now_ns = {endpoint.host for endpoint in endpoints.values()}, monotonic_ns()
        self._offsets = {host: known for host, known in self._offsets.items() if host in hosts}
        offsets = {host: it.at(now_ns) for host, (it, echoes) in self._offsets.items() if echoes >= _ECHOES_TO_SETTLE}
        offsets[self._host] = Offset(0, 0, now_ns)
        frame = msgpack.packb((news, now_ns, (self._keys.public, self._keys.secret), endpoints, offsets))
        for worker in self._listed & endpoints.keys():
            self._links.send(worker, LISTINGS, frame)

    def _on_echo(self, frame: bytes, _: Topic) -> None:
        host, sent_ns, echoed_ns = msgpack.unpackb(frame)
        newer = Offset.of(sent_ns, echoed_ns, monotonic_ns())
        best, echoes = self._offsets.get(host, (newer, 0))
        self._offsets[host] = (best.or_better(newer), echoes + 1)
