"""What an encrypted link costs, from which the limits of scale follow. Both ends are in this process, on loopback.

Processor time is that of both ends together, with encoding, so each host pays about half.
"""

import time
from select import select

import numpy as np

from midstride.runtime.experience import Choice, Transition
from midstride.runtime.messages import Publication
from midstride.runtime.storage.files import scratch_folder
from midstride.runtime.topics import TOPICS
from midstride.runtime.transport.codec import Codec
from midstride.runtime.transport.sockets import Links, Remote, new_keys


def cost(message, encrypted, repeats):
    """The frame's bytes, and processor seconds for each."""
    topic = TOPICS["weights" if isinstance(message, Publication) else "transitions"]
    codec = Codec()
    keys = new_keys()
    arrived = []
    with scratch_folder() as folder:
        sender = Links(folder, "sender", [])
        receiver = Links(folder, "receiver", [topic])
        key, ports = receiver.listen("127.0.0.1", [topic], keys.public)
        sender.route("receiver", topic, Remote("127.0.0.1", ports[topic.name], key, keys) if encrypted else folder)
        descriptors = [inlet.descriptor for inlet in receiver.inlets]
        times = []
        for number in range(repeats):
            times.append(time.process_time())
            sender.send("receiver", topic, frame := codec.encode(("sender", 0, number, 0, topic, message)))
            while not arrived:
                if not any(inlet.has_more() for inlet in receiver.inlets):
                    select(descriptors, (), (), 1)
                for inlet in receiver.inlets:
                    inlet.take(lambda *received: arrived.append(codec.decode(*received)))
            arrived.clear()
        sender.close()
        receiver.close()
    return len(frame), float(np.median(np.diff(times)))


if __name__ == "__main__":
    state = np.zeros(17, np.float32)
    choice = Choice(np.zeros(6, np.float32))
    messages = {"a transition": (Transition(state, choice, 0.0, 0.01, state, choice, False, True), 3000)}
    for size in (2**14, 2**18, 2**22):
        messages[f"weights of {size // 256} KiB"] = (
            Publication(0, 0, None, {"w": np.ones(size, np.float32)}, []),
            2**26 // size // 4 + 10,
        )
    for name, (message, repeats) in messages.items():
        (size, plain_s), (_, encrypted_s) = (cost(message, encrypted, repeats) for encrypted in (False, True))
        print(f"{name}, {size} bytes: ipc {plain_s * 1e6:.0f} µs, CURVE {encrypted_s * 1e6:.0f} µs")
