"""How the workers of a run on several hosts find each other, and how long their links take.

A directory, beside the driver, sends every worker a listing of where all are, twice a second and at each change.
Workers on other hosts reply with their time, which bounds how far their clocks are from the driver's. Only the reports
of delay use that: no node compares two hosts' clocks.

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
from midstride.runtime.node import Plan
from midstride.runtime.topics import MEGABYTE, Topic
from midstride.runtime.transport.codec import Malformed
from midstride.runtime.transport.sockets import Keys, Links, Remote, new_keys
from midstride.runtime.worker import Worker

LISTINGS = Topic("listings", newest_wins=True, limit_bytes=MEGABYTE, supervisory=True)
CLOCK_REPLIES = Topic("clock-replies", newest_wins=False, limit_bytes=1024)
DELAY = "link-delay "
DELAY_ERROR = "link-error "
"""Followed by a link's name, these two name its timings."""
_DIRECTORY = "the directory"  # no worker can have this name
_LISTING_NS = 500 * MILLISECOND
_DRIFT = 200e-6  # two quartz clocks at opposite ends of their tolerance
_REPLIES_TO_SETTLE = 3  # the first has waited for a handshake


class Endpoint(NamedTuple):
    """Where one incarnation of a worker takes its input."""

    host: str
    incarnation: int
    folder: str
    """Of its sockets, for senders on the same host."""
    ip: str
    key: bytes
    """Its public key."""
    ports: dict[str, int]
    """By topic."""

    def route(self, topic: Topic, from_host: str, keys: Keys) -> Path | Remote:
        if self.host == from_host:
            return Path(self.folder)
        return Remote(self.ip, self.ports[topic.name], self.key, keys)


@dataclass(frozen=True)
class Attachment:
    """What a worker needs to join a run on several hosts, before it can hear from the directory."""

    host: str
    """The host's id. Workers with the same one share a clock and a folder of sockets."""
    ip: str
    run_key: bytes
    """The public half of the run's key."""
    roaming: frozenset[str]
    """The workers that may be away from the driver's host. Only their links get a TCP port."""
    announce: Callable[[Endpoint], None] | None = None
    """Is given the worker's endpoint, to pass on to the directory."""


class Offset(NamedTuple):
    """A host's clock minus the driver's, with a bound on the error, and when that held on the driver's clock."""

    offset_ns: Nanos
    error_ns: Nanos
    measured_ns: Nanos

    @classmethod
    def of(cls, sent_ns: Nanos, replied_ns: Nanos, received_ns: Nanos) -> "Offset":
        """From one round trip. The reply was made between the other two times, however unequal the two directions."""
        return cls(replied_ns - (sent_ns + received_ns) // 2, (received_ns - sent_ns + 1) // 2, received_ns)

    def at(self, now_ns: Nanos) -> "Offset":
        """The same estimate later, when the clocks may have drifted."""
        return Offset(self.offset_ns, self.error_ns + round((now_ns - self.measured_ns) * _DRIFT), now_ns)

    def or_better(self, newer: "Offset") -> "Offset":
        """The estimate with the smaller error. If the two cannot both hold, a clock has jumped, and the newer wins."""
        older = self.at(newer.measured_ns)
        agree = abs(older.offset_ns - newer.offset_ns) <= older.error_ns + newer.error_ns
        return older if agree and older.error_ns < newer.error_ns else newer


class _Listing(NamedTuple):
    """The directory's message to every worker."""

    version: int
    """It rises when an endpoint changes."""
    sent_ns: Nanos
    keys: Keys
    endpoints: dict[str, Endpoint]
    """By worker."""
    offsets: dict[str, Offset]
    """By host."""

    def encode(self) -> bytes:
        keys = (self.keys.public, self.keys.secret)
        frame: bytes = msgpack.packb((self.version, self.sent_ns, keys, self.endpoints, self.offsets))
        return frame

    @classmethod
    def decode(cls, frame: bytes) -> "_Listing":
        version, sent_ns, keys, endpoints, offsets = msgpack.unpackb(frame)
        return cls(
            version,
            sent_ns,
            Keys(*keys),
            {worker: Endpoint(*fields) for worker, fields in endpoints.items()},
            {host: Offset(*fields) for host, fields in offsets.items()},
        )


class Member:
    """A worker's side of the directory. It routes the worker's outputs, and times its inputs from other hosts.

    Every frame from the worker's inlets, which must include LISTINGS, goes to `receive`.
    """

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
        self._worker = worker
        self._links = links
        self._host = attachment.host
        self._outputs = [*outputs, (_DIRECTORY, CLOCK_REPLIES)]
        self._listing_version = -1
        self._shifts_ns: dict[tuple[str, int], tuple[Nanos, Nanos]] = {}
        """For each sender on another host, by name and incarnation: what to add to its times, and its error."""
        if worker.name in attachment.roaming:
            exposed = {*plan.inlets(worker.name), LISTINGS}
        else:
            from_afar = [outlet for sender in attachment.roaming for outlet in plan.outlets(sender)]
            exposed = {topic for receiver, topic in from_afar if receiver == worker.name}
        key, ports = links.listen(attachment.ip, exposed, attachment.run_key)
        assert attachment.announce
        attachment.announce(Endpoint(attachment.host, incarnation, str(folder), attachment.ip, key, ports))

    def receive(self, frame: bytes, topic: Topic) -> None:
        worker = self._worker
        if topic is LISTINGS:
            self._on_listing(_Listing.decode(frame))
            return
        try:
            envelope = worker.codec.decode(frame, topic)
        except Malformed:
            worker.counts["frames_refused"] += 1
            return
        sender, incarnation, _, sent_ns, _, _ = envelope
        shift = self._shifts_ns.get((sender, incarnation))
        if shift and not topic.supervisory:
            shift_ns, error_ns = shift
            link = f"{sender} > {worker.name} {topic.name}"
            worker.timings_ns[DELAY + link].append(max(monotonic_ns() - sent_ns - shift_ns, 0))
            errors_ns = worker.timings_ns[DELAY_ERROR + link]
            if not errors_ns or errors_ns[-1] != error_ns:
                errors_ns.append(error_ns)
        worker.receive(envelope)

    def _on_listing(self, listing: _Listing) -> None:
        if listing.version != self._listing_version:
            self._listing_version = listing.version
            for receiver, topic in self._outputs:
                endpoint = listing.endpoints.get(receiver)
                route = endpoint.route(topic, self._host, listing.keys) if endpoint else None
                self._links.route(receiver, topic, route)
        if self._host != listing.endpoints[_DIRECTORY].host:
            self._links.send(_DIRECTORY, CLOCK_REPLIES, msgpack.packb((self._host, listing.sent_ns, monotonic_ns())))
        self._shifts_ns = {}
        ours = listing.offsets.get(self._host)
        for sender, endpoint in listing.endpoints.items():
            theirs = listing.offsets.get(endpoint.host)
            if ours and theirs and endpoint.host != self._host:
                shift = (ours.offset_ns - theirs.offset_ns, ours.error_ns + theirs.error_ns)
                self._shifts_ns[sender, endpoint.incarnation] = shift


class Directory:
    """Tells every worker where the others are, from a thread of its own. Any thread may call `enter`."""

    def __init__(self, folder: Path, host: str, ip: str) -> None:
        self._keys = new_keys()
        self._host = host
        self.run_key = self._keys.public
        self._links = Links(folder, _DIRECTORY, [CLOCK_REPLIES])
        key, ports = self._links.listen(ip, [CLOCK_REPLIES], self.run_key)
        self._endpoints = {_DIRECTORY: Endpoint(host, 0, str(folder), ip, key, ports)}
        self._listed: set[str] = set()
        self._offsets: dict[str, tuple[Offset, int]] = {}
        """By host, with the number of replies so far."""
        self._version = 0
        self._closed = False
        self._lock = threading.Lock()
        self._wake_up = os.eventfd(0)
        self._thread = threading.Thread(target=self._serve, name="directory", daemon=True)
        self._thread.start()

    def enter(self, worker: str, endpoint: Endpoint | None) -> None:
        """Set a worker's endpoint. With None, its senders hold their messages until it has another."""
        with self._lock:
            if self._closed:
                return
            self._version += 1
            self._endpoints.pop(worker, None)
            if endpoint:
                self._endpoints[worker] = endpoint
            os.eventfd_write(self._wake_up, 1)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            os.eventfd_write(self._wake_up, 1)
        self._thread.join()
        self._links.close()
        os.close(self._wake_up)

    def _serve(self) -> None:
        inlets = self._links.inlets
        due_ns = 0
        while not self._closed:
            if monotonic_ns() >= due_ns:
                due_ns = monotonic_ns() + _LISTING_NS
                self._send_listings()
            wait_s = 0 if any(inlet.has_more() for inlet in inlets) else max(due_ns - monotonic_ns(), 0) / SECOND
            if self._wake_up in select([self._wake_up, *(inlet.descriptor for inlet in inlets)], (), (), wait_s)[0]:
                os.eventfd_read(self._wake_up)
                due_ns = 0
            for inlet in inlets:
                inlet.take(self._on_clock_reply)

    def _send_listings(self) -> None:
        with self._lock:
            version = self._version
            endpoints = dict(self._endpoints)
        self._listed |= endpoints.keys() - {_DIRECTORY}
        for worker in self._listed:
            known = endpoints.get(worker)
            self._links.route(worker, LISTINGS, known.route(LISTINGS, self._host, self._keys) if known else None)
        now_ns = monotonic_ns()
        hosts = {endpoint.host for endpoint in endpoints.values()}
        self._offsets = {host: known for host, known in self._offsets.items() if host in hosts}
        offsets = {self._host: Offset(0, 0, now_ns)}
        for host, (offset, replies) in self._offsets.items():
            if replies >= _REPLIES_TO_SETTLE:
                offsets[host] = offset.at(now_ns)
        frame = _Listing(version, now_ns, self._keys, endpoints, offsets).encode()
        for worker in self._listed & endpoints.keys():
            self._links.send(worker, LISTINGS, frame)

    def _on_clock_reply(self, frame: bytes, _: Topic) -> None:
        host, sent_ns, replied_ns = msgpack.unpackb(frame)
        newer = Offset.of(sent_ns, replied_ns, monotonic_ns())
        best, replies = self._offsets.get(host, (newer, 0))
        self._offsets[host] = (best.or_better(newer), replies + 1)
