"""ZeroMQ sockets. A worker binds one for each topic it takes, and senders connect and reconnect by themselves.

ZeroMQ's CONFLATE keeps one message for a whole socket. So where several nodes send one newest-wins topic, the plan
gives each its own instance of the topic, and so its own socket.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import zmq
from zmq.utils import z85

from midstride.runtime.topics import FRAME_LIMIT_BYTES, QUEUE_LENGTH, Topic

_NO_WAIT, _EVENTS, _READABLE = int(zmq.NOBLOCK), int(zmq.EVENTS), int(zmq.POLLIN)
_RECONNECT_MS = 20
_TCP_RECONNECT_MS = 100
_CONNECT_MS = 1000
_UNACKNOWLEDGED_MS = 4000
_IDLE_S = 30
_NEWEST_BUFFER_BYTES = 2**16
_FRAMES_PER_TAKE = 256
_ZAP = Topic("zeromq.zap.01", False, 1024)
_ZAP_ENFORCE_DOMAIN = 93
# The methods of the backend, without the Python layer's handling of options that we do not use.
_send, _receive, _get = zmq.backend.Socket.send, zmq.backend.Socket.recv, zmq.backend.Socket.get


@dataclass(frozen=True)
class Keys:
    """A CURVE key pair, in Z85."""

    public: bytes = field(repr=False)
    secret: bytes = field(repr=False)


def new_keys() -> Keys:
    return Keys(*zmq.curve_keypair())


class Remote(NamedTuple):
    """An inlet on another host, and what it takes to be let in."""

    ip: str
    port: int
    server_key: bytes
    keys: Keys


class Inlet:
    """A socket on which a worker takes one topic."""

    def __init__(self, socket: "zmq.Socket[bytes]", topic: Topic, room: int = QUEUE_LENGTH) -> None:
        self.descriptor = socket.fileno()
        """Signals only a change: after `take`, ask `has_more` before waiting on it again."""
        self.topic = topic
        self._socket = socket
        self.frames_per_take = 1 if topic.newest_wins else min(_FRAMES_PER_TAKE, room)
        self._takes = range(self.frames_per_take)

    def take(self, receive: Callable[[bytes, Topic], None]) -> None:
        for _ in self._takes:
            try:
                frame = _receive(self._socket, _NO_WAIT)
            except zmq.Again:
                return
            receive(frame, self.topic)

    def has_more(self) -> bool:
        return bool(_get(self._socket, _EVENTS) & _READABLE)  # type: ignore[operator]


class _Authenticator(Inlet):
    """Answers ZeroMQ's question about each peer that completes a handshake. As an inlet, it needs no thread."""

    def __init__(self, socket: "zmq.Socket[bytes]", client_key: bytes) -> None:
        super().__init__(socket, _ZAP)
        self._credentials = [b"CURVE", z85.decode(client_key)]

    def take(self, receive: Callable[[bytes, Topic], None]) -> None:
        if self.has_more():
            version, number, _, _, _, *credentials = self._socket.recv_multipart()
            status = b"200" if credentials == self._credentials else b"400"
            self._socket.send_multipart([version, number, status, b"", b"", b""])


class Links:
    """One worker's sockets. Its I/O thread inherits the core and priority of the thread that makes this."""

    def __init__(
        self,
        folder: Path,
        worker: str,
        inputs: Iterable[Topic],
        outputs: Iterable[tuple[str, Topic]] = (),
        queue_length: int = QUEUE_LENGTH,
    ):
        """The `outputs` go to workers in the same folder. Any others wait for `route`."""
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._queue_length = queue_length
        self._inputs = {topic: self._socket(zmq.PULL, topic) for topic in inputs}
        self._outlets: dict[tuple[str, str], zmq.Socket[bytes]] = {}
        self._routes: dict[tuple[str, str], Path | Remote | None] = {}
        self._held: dict[tuple[str, str], deque[bytes]] = defaultdict(deque)
        for topic, socket in self._inputs.items():
            socket.bind(_ipc(folder, worker, topic))
        self.inlets = [Inlet(socket, topic, self._room(topic)) for topic, socket in self._inputs.items()]
        for receiver, topic in outputs:
            self.route(receiver, topic, folder)

    def listen(self, ip: str, topics: Iterable[Topic], client_key: bytes) -> tuple[bytes, dict[str, int]]:
        """Also take these topics by TCP, from the holder of one key alone. Call it once, before reading `inlets`.

        Gives a new public key, whose secret never leaves the sockets, and each topic's port.
        """
        questions = self._socket(zmq.REP, _ZAP)
        questions.bind(f"inproc://{_ZAP.name}")
        self.inlets.append(_Authenticator(questions, client_key))
        keys = new_keys()
        ports = {}
        for topic in topics:
            socket = self._inputs[topic]  # a listener keeps the options that it was bound with, so ipc stays plain
            socket.curve_secretkey = keys.secret
            socket.curve_server = True
            socket.zap_domain = b"midstride"
            socket.set(_ZAP_ENFORCE_DOMAIN, 1)  # with no authenticator, refuse everyone
            socket.tcp_keepalive = 1  # or lost peers would pile up
            socket.tcp_keepalive_idle = _IDLE_S
            socket.ipv6 = ":" in ip
            socket.bind(_tcp(ip, "*"))
            ports[topic.name] = int(socket.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        return keys.public, ports

    def route(self, worker: str, topic: Topic, where: Path | Remote | None) -> None:
        """Send to a folder of sockets on this host, or to another host. While it is nowhere, frames are held."""
        link = (worker, topic.name)
        if where == self._routes.get(link):
            return
        self._routes[link] = where
        if link in self._outlets:
            self._outlets.pop(link).close()
        if where is None:
            return
        socket = self._outlets[link] = self._socket(zmq.PUSH, topic)
        if isinstance(where, Path):
            socket.connect(_ipc(where, worker, topic))
        else:
            _connect_remote(socket, topic, where)
        for frame in self._held.pop(link, ()):
            self.send(worker, topic, frame)

    def send(self, worker: str, topic: Topic, frame: bytes) -> bool:
        """False if the queue is full, and the frame dropped."""
        try:
            _send(self._outlets[worker, topic.name], frame, _NO_WAIT)
        except zmq.Again:
            return False
        except KeyError:
            held = self._held[worker, topic.name]
            if topic.newest_wins:
                held.clear()
            if len(held) >= self._room(topic):
                return False
            held.append(frame)
        return True

    def close(self, linger_ms: int = 0) -> None:
        """The last reports get this long to leave."""
        for (_, topic), socket in self._outlets.items():
            socket.close(linger_ms if topic in ("reports", "checkpoints") else 0)
        self._context.destroy(0)

    def _room(self, topic: Topic) -> int:
        return QUEUE_LENGTH if topic.supervisory else self._queue_length

    def _socket(self, kind: int, topic: Topic) -> "zmq.Socket[bytes]":
        socket = self._context.socket(kind)
        socket.conflate = topic.newest_wins
        socket.hwm = self._room(topic)
        socket.linger = 0
        socket.reconnect_ivl = _RECONNECT_MS
        socket.maxmsgsize = min(4 * topic.limit_bytes, FRAME_LIMIT_BYTES)  # up to here, oversized frames are counted
        return socket


def _connect_remote(socket: "zmq.Socket[bytes]", topic: Topic, remote: Remote) -> None:
    socket.curve_serverkey = remote.server_key
    socket.curve_publickey, socket.curve_secretkey = remote.keys.public, remote.keys.secret
    socket.ipv6 = ":" in remote.ip
    socket.reconnect_ivl = _TCP_RECONNECT_MS
    socket.connect_timeout = _CONNECT_MS
    if topic.newest_wins:
        socket.sndbuf = _NEWEST_BUFFER_BYTES  # what the kernel has taken can no longer be replaced by something newer
    if topic.newest_wins or not topic.supervisory:
        # After a partition, TCP would wait as long again. Starting afresh loses what was in flight, so not for reports.
        socket.tcp_maxrt = _UNACKNOWLEDGED_MS
    socket.connect(_tcp(remote.ip, remote.port))


def _ipc(folder: Path, worker: str, topic: Topic) -> str:
    return f"ipc://{folder}/{worker}.{topic.name}"


def _tcp(ip: str, port: int | str) -> str:
    return f"tcp://[{ip}]:{port}" if ":" in ip else f"tcp://{ip}:{port}"
