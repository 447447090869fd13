"""Links by TCP, on loopback."""

import socket
import time
from select import select

import numpy as np
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from midstride.runtime.storage.files import scratch_folder
from midstride.runtime.topics import Topic
from midstride.runtime.transport.discovery import Offset
from midstride.runtime.transport.sockets import Links, Remote, new_keys

QUEUE, NEWEST = Topic("queue", False, 1024), Topic("newest", True, 1024)
HOUR = 3600 * 10**9


class Receiver:
    def __init__(self, folder, name):
        self.keys, self.frames, self.links = new_keys(), [], Links(folder, name, [QUEUE, NEWEST])
        self.key, self.ports = self.links.listen("127.0.0.1", [QUEUE, NEWEST], self.keys.public)

    def remote(self, topic=QUEUE):
        return Remote("127.0.0.1", self.ports[topic.name], self.key, self.keys)

    def serve_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            select([inlet.descriptor for inlet in self.links.inlets], (), (), 0.005)
            for inlet in self.links.inlets:
                inlet.take(lambda frame, _: self.frames.append(frame))


@pytest.fixture
def ends():
    with scratch_folder() as folder:
        sender, receiver, earlier = Links(folder, "sender", [], (), 3), Receiver(folder, "now"), Receiver(folder, "old")
        yield sender, receiver, earlier, folder
        for links in (sender, receiver.links, earlier.links):
            links.close()


@pytest.mark.parametrize("offered", ["no key", "a wrong key", "an earlier run's key", "all of an earlier run's keys"])
def test_only_the_runs_key_is_let_in(ends, offered):
    sender, receiver, earlier, _ = ends
    keys = new_keys() if offered == "a wrong key" else earlier.keys
    with zmq.Context() as context, context.socket(zmq.PUSH) as stranger:
        stranger.linger = 0
        if offered != "no key":
            stranger.curve_serverkey = earlier.key if offered.startswith("all") else receiver.key
            stranger.curve_publickey, stranger.curve_secretkey = keys.public, keys.secret
        with stranger.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED) as events:
            stranger.connect(f"tcp://127.0.0.1:{receiver.ports['queue']}")
            stranger.send(b"from a stranger")
            receiver.serve_until(lambda: events.poll(0))
            assert recv_monitor_message(events)["event"] == zmq.EVENT_DISCONNECTED
            stranger.disable_monitor()
        sender.route("now", QUEUE, receiver.remote())
        sender.send("now", QUEUE, b"from the run")
        receiver.serve_until(lambda: receiver.frames)
    assert receiver.frames == [b"from the run"]


def test_without_its_authenticator_an_inlet_lets_nobody_in(ends):
    _, receiver, _, _ = ends
    receiver.links.inlets.pop()._socket.close()
    time.sleep(0.1)
    with zmq.Context() as context, context.socket(zmq.PUSH) as member:
        member.linger, member.curve_serverkey = 0, receiver.key
        member.curve_publickey, member.curve_secretkey = receiver.keys.public, receiver.keys.secret
        with member.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED) as events:
            member.connect(f"tcp://127.0.0.1:{receiver.ports['queue']}")
            receiver.serve_until(lambda: events.poll(0))
            assert recv_monitor_message(events)["event"] == zmq.EVENT_DISCONNECTED
            member.disable_monitor()


def test_what_passes_between_hosts_is_encrypted(ends):
    sender, receiver, _, _ = ends
    secret, seen = b"a reading of the robot's", bytearray()
    with socket.create_server(("127.0.0.1", 0)) as relay:
        sender.route("now", QUEUE, receiver.remote()._replace(port=relay.getsockname()[1]))
        sender.send("now", QUEUE, secret)
        with relay.accept()[0] as near, socket.create_connection(("127.0.0.1", receiver.ports["queue"])) as far:

            def pass_on():
                for end in select([near, far], (), (), 0)[0]:
                    seen.extend(data := end.recv(4096))
                    (far if end is near else near).sendall(data)
                return receiver.frames

            receiver.serve_until(pass_on)
    assert receiver.frames == [secret]
    assert b"CURVE" in seen
    assert secret not in seen
    assert receiver.keys.secret.decode() not in repr(receiver.remote())


def test_frames_wait_for_a_worker_that_has_no_host_and_follow_it_to_the_next(ends):
    sender, receiver, earlier, folder = ends
    assert [sender.send("old", QUEUE, bytes([number])) for number in range(4)] == [True, True, True, False]
    sender.route("old", QUEUE, folder)
    earlier.serve_until(lambda: len(earlier.frames) == 3)
    sender.route("old", QUEUE, None)
    for topic, frame in ((QUEUE, b"kept"), (NEWEST, b"stale"), (NEWEST, b"fresh")):
        sender.send("old", topic, frame)
    for topic in (QUEUE, NEWEST):
        sender.route("old", topic, receiver.remote(topic))
    receiver.serve_until(lambda: len(receiver.frames) == 2)
    assert (earlier.frames, sorted(receiver.frames)) == ([b"\0", b"\1", b"\2"], [b"fresh", b"kept"])


def test_an_offset_by_hand():
    assert Offset.of(sent_ns=100, replied_ns=HOUR + 130, received_ns=140) == (HOUR + 10, 20, 140)
    assert Offset(HOUR, 20, 0).at(10**9).error_ns == 200_020


@pytest.mark.parametrize("seed", range(5))
def test_the_error_bounds_the_offset_whatever_the_delays_the_drift_and_a_jump(seed):
    rng, best = np.random.default_rng(seed), None
    drift, slow_way_ns = rng.uniform(-190e-6, 190e-6), rng.integers(20_000_000)
    for number in range(400):
        sent = number * 500_000_000
        there, back = (int(rng.exponential(3e6)) + 100_000 + extra for extra in (int(slow_way_ns), 0))
        ahead = (5 if number < 200 else 3) * HOUR
        newer = Offset.of(sent, ahead + round((sent + there) * (1 + drift)), sent + there + back)
        best = best.or_better(newer) if best else newer
        later = best.at(sent + 500_000_000)
        assert abs(later.offset_ns - (ahead + later.measured_ns * drift)) <= later.error_ns + 5000
    assert best.error_ns < slow_way_ns / 2 + 3e6
