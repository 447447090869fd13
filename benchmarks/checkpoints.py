"""What a checkpoint costs with an empty and with a full replay buffer, and what loading that buffer costs.

Times are processor time, so they leave out waiting for the disk.

    python benchmarks/checkpoints.py [--rows 1000000] [--state-sizes 3 128]
"""

import argparse
import math
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from midstride.learners.deep.replay import ReplayBuffer
from midstride.runtime.messages import Checkpoint
from midstride.runtime.storage.checkpoints import Checkpoints

STATE = {"all": np.zeros(55_000, np.float32)}  # the size of the default SAC's
NEW_ROWS = 200  # two seconds at 100 Hz


def measure(folder, state_size, capacity):
    buffer = ReplayBuffer(state_size, 1, capacity)
    checkpoints = Checkpoints(folder, print)

    def save_ms(rows):
        buffer.written += rows
        buffer.oldest = max(0, buffer.written - capacity)
        first = max(checkpoints.saved_rows, buffer.oldest)
        began = time.process_time()
        checkpoints.keep(Checkpoint(0, {}, {}, STATE, buffer.oldest, first, buffer.rows(first, buffer.written)), {})
        checkpoints.write()
        return (time.process_time() - began) * 1e3

    empty_ms = statistics.median(save_ms(NEW_ROWS) for _ in range(40))
    block_rows = math.ceil(2**18 / (NEW_ROWS * buffer.table[0].nbytes)) * NEW_ROWS
    while not buffer.oldest:  # a block at a time gives the files that a run would, sooner
        save_ms(block_rows)
    full_ms = statistics.median(save_ms(NEW_ROWS) for _ in range(40))
    began = time.process_time()
    sizes = [path.stat().st_size for path in folder.iterdir()]
    checkpoints.restore()
    print(
        f"state of {state_size}: {empty_ms:.1f} ms when empty, {full_ms:.1f} ms when full; "
        f"{len(sizes)} files, {sum(sizes) / 1e6:.0f} MB; loaded in {time.process_time() - began:.2f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--state-sizes", type=int, nargs="+", default=[3, 128])
    options = parser.parse_args()
    for state_size in options.state_sizes:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), state_size, options.rows)


if __name__ == "__main__":
    main()
