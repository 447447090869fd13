"""How long an activation takes from one process to the next, over the real sockets and frames."""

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
from midstride.runtime.messages import ACTIVATIONS, TOPICS, Envelope
from midstride.runtime.storage.files import scratch_folder
from midstride.runtime.transport.codec import Codec
from midstride.runtime.transport.sockets import Links

_TOPIC, _TRIPS, _PATIENCE_S = TOPICS[ACTIVATIONS[1]], 300, 60


class _End:
    def __init__(self, folder: Path, name: str, other: str) -> None:
        self._links, self._codec, self._other = Links(folder, name, [_TOPIC], [(other, _TOPIC)]), Codec(), other
        self.close = self._links.close

    def send(self, envelope: Envelope) -> None:
        self._links.send(self._other, _TOPIC, self._codec.encode(envelope))

    def receive(self) -> Envelope:
        inlet = self._links.inlets[0]
        frames: list[bytes] = []
        while not frames:
            if not (inlet.has_more() or select([inlet.descriptor], (), (), _PATIENCE_S)[0]):
                raise RunFailed(f"A message between two processes got no answer in {_PATIENCE_S}s.")
            inlet.take(lambda frame, _: frames.append(frame))
        return self._codec.decode(frames[0], _TOPIC)


def link_ns(floats: int) -> Nanos:
    """Half of the median round trip."""
    values, trips = np.zeros(floats, np.float32), []
    with (
        scratch_folder() as folder,
        closing(_End(folder, "near", "far")) as near,
        subprocess.Popen([sys.executable, "-P", "-m", __name__, folder]) as far,
    ):
        try:
            for _ in range(_TRIPS):
                began = monotonic_ns()
                near.send(("near", 0, 0, began, ACTIVATIONS[1](0, began, began, values[:0], values)))
                near.receive()
                trips.append(monotonic_ns() - began)
        finally:
            far.kill()
    return statistics.median_low(trips) // 2


if __name__ == "__main__":
    far_end = _End(Path(sys.argv[1]), "far", "near")
    while True:
        far_end.send(far_end.receive())
