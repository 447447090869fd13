"""Measures how long a pipeline's activation takes from one process to the next, over the real sockets."""

import statistics
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from select import select
from time import monotonic_ns

import numpy as np

from midstride.runtime.durations import Nanos
from midstride.runtime.errors import RunFailed
from midstride.runtime.messages import Activation
from midstride.runtime.storage.files import scratch_folder
from midstride.runtime.topics import TOPICS, Envelope
from midstride.runtime.transport.codec import Codec
from midstride.runtime.transport.sockets import Links

_TOPIC = TOPICS["layer"]
_ROUND_TRIPS = 300
_TIMEOUT_S = 60


class _ProbeEnd:
    """One of the two processes' sockets."""

    def __init__(self, folder: Path, name: str, other: str) -> None:
        self._links = Links(folder, name, [_TOPIC], [(other, _TOPIC)])
        self._codec = Codec()
        self._other = other

    def close(self) -> None:
        self._links.close()

    def send(self, envelope: Envelope) -> None:
        self._links.send(self._other, _TOPIC, self._codec.encode(envelope))

    def receive(self) -> Envelope:
        inlet = self._links.inlets[0]
        frames: list[bytes] = []
        while not frames:
            if not (inlet.has_more() or select([inlet.descriptor], (), (), _TIMEOUT_S)[0]):
                raise RunFailed(f"A message between two processes got no answer in {_TIMEOUT_S}s.")
            inlet.take(lambda frame, _: frames.append(frame))
        return self._codec.decode(frames[0], _TOPIC)


def link_ns(floats: int) -> Nanos:
    """The one-way time of an activation with this many float32 values: half of the median round trip."""
    values = np.zeros(floats, np.float32)
    round_trips_ns = []
    with (
        scratch_folder() as folder,
        closing(_ProbeEnd(folder, "near", "far")) as near,
        subprocess.Popen([sys.executable, "-P", "-m", __name__, folder]) as far,
    ):
        try:
            for _ in range(_ROUND_TRIPS):
                began_ns = monotonic_ns()
                near.send(("near", 0, 0, began_ns, _TOPIC, Activation(0, began_ns, began_ns, values[:0], values)))
                near.receive()
                round_trips_ns.append(monotonic_ns() - began_ns)
        finally:
            far.kill()
    return statistics.median_low(round_trips_ns) // 2


if __name__ == "__main__":
    far_end = _ProbeEnd(Path(sys.argv[1]), "far", "near")
    while True:
        far_end.send(far_end.receive())
