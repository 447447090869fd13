"""Real sockets under abuse, from another process."""

import os
import subprocess
import sys
import time
from pathlib import Path
from select import select

import numpy as np
import psutil
import pytest

from midstride.runtime.messages import Command, Publication
from midstride.runtime.topics import TOPICS
from midstride.runtime.transport.codec import Codec, Malformed
from midstride.runtime.transport.sockets import Links

WEIGHTS, COMMANDS = TOPICS["weights"], TOPICS["commands"]
VERSIONS, RECONNECTS = 10_000, 1000


def publish(links, version, size=25_000):
    message = Publication(0, version, None, {"w": np.zeros(size, np.float32)}, [])
    links.send("reader", WEIGHTS, Codec().encode(("sender", 0, version, 0, WEIGHTS, message)))


def repeat_until_told(links, *weights):
    """ZeroMQ drops a newest-wins message that is written just while the one before is being read."""
    while not select([0], (), (), 0.1)[0]:
        publish(links, *weights)
    os.read(0, 1)


def flood(folder):
    """A gigabyte of weights, a hundred versions for each that is read."""
    links = Links(folder, "sender", [], [("reader", WEIGHTS)])
    for version in range(1, VERSIONS + 1):
        publish(links, version)
        if version % 100 == 0:
            repeat_until_told(links, version)
    repeat_until_told(links, VERSIONS)


def reconnect(folder):
    for version in range(1, RECONNECTS + 1):
        links = Links(folder, "sender", [], [("reader", WEIGHTS)])
        publish(links, version, size=10)
        repeat_until_told(links, version, 10)
        links.close()
    input()


def garble(folder):
    """Each bad frame, and then good ones until one is read."""
    links, codec = Links(folder, "sender", [], [("reader", COMMANDS)]), Codec()
    for line in sys.stdin:
        kind, number = line.split()
        good = codec.encode(("sender", 0, 1, 0, COMMANDS, Command(int(number), 0, 0, 0, True)))
        frames = {"good": good, "cut": good[:-2], "noise": b"\xc1" * 40, "empty": b""}
        links.send("reader", COMMANDS, frames[kind] if kind in frames else bytes(int(kind)))


@pytest.fixture
def start(tmp_path_factory):
    """Starts a sender, and gives it with a function that takes the frames that have come."""
    folder, opened = tmp_path_factory.mktemp("s"), []

    def start(sender, topic):
        links = Links(folder, "reader", [topic], [])
        process = subprocess.Popen([sys.executable, __file__, sender.__name__, folder], 0, stdin=subprocess.PIPE)
        opened.append((links, process))

        def take():
            frames = []
            links.inlets[0].take(lambda frame, _: frames.append(frame))
            time.sleep(0.0005)
            assert process.poll() is None
            return frames

        return process, take

    yield start
    for links, process in opened:
        with process:
            process.kill()
        links.close()


@pytest.mark.parametrize(
    ("sender", "versions"), [(flood, range(100, VERSIONS + 1, 100)), (reconnect, range(1, RECONNECTS + 1))]
)
def test_the_newest_weights_win_and_memory_and_descriptors_stay_flat(start, sender, versions):
    process, take = start(sender, WEIGHTS)
    ends, codec, sizes, descriptors = [psutil.Process(), psutil.Process(process.pid)], Codec(), [], []
    for version in versions:
        time.sleep(0.01 * (sender is flood))
        read = []
        while version not in read:
            read += [codec.decode(frame, WEIGHTS)[-1].version for frame in take()]
        assert read == sorted(read)
        sizes.append(sum(end.memory_info().rss for end in ends))
        descriptors.append(sum(end.num_fds() for end in ends))
        process.stdin.write(b"\n")
    tenth = len(versions) // 10
    assert max(sizes) - sizes[tenth] < 5 * 2**20
    assert max(descriptors[-tenth:]) <= max(descriptors[:tenth]) + 2


def test_weights_that_nobody_reads_do_not_pile_up(start):
    process, take = start(flood, WEIGHTS)
    before, codec = psutil.Process().memory_info().rss, Codec()
    process.stdin.write(b"\n" * (VERSIONS // 100))
    read = []
    while VERSIONS not in read:
        time.sleep(0.2)
        read += [codec.decode(frame, WEIGHTS)[-1].version for frame in take()]
        assert psutil.Process().memory_info().rss - before < 20 * 2**20
    assert len(read) < VERSIONS / 10


def test_a_link_lives_on_after_malformed_and_oversized_frames(start):
    process, take = start(garble, COMMANDS)
    codec, limit = Codec(), COMMANDS.limit_bytes
    for number, kind in enumerate(["cut", "noise", "empty", limit + 1, 5 * limit]):
        process.stdin.write(f"{kind} 0\n".encode())
        if kind == 5 * limit:  # ZeroMQ drops this one unread, and the connection with it
            time.sleep(0.3)
            assert not take()
        else:
            while not (frames := take()):
                pass
            with pytest.raises(Malformed):
                codec.decode(frames[0], COMMANDS)
        process.stdin.write(f"good {number}\n".encode())
        while not (frames := take()):
            pass
        assert codec.decode(frames[0], COMMANDS)[-1].episode == number


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
