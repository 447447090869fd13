"""Frees what earlier runs in this process have left.

Nodes refer to themselves, so only a full collection frees their replay buffers and tables. Python times its
collections by the number of objects, and would let gigabytes pile up. A collection takes as long as a short run, so
one is made only when the process has grown.
"""

import gc
import math

import psutil

_MOST_GARBAGE_BYTES = 2**28
_least_bytes = math.inf
"""The least that this process has held since the last collection."""


def free_earlier_runs() -> None:
    global _least_bytes
    process = psutil.Process()
    if process.memory_info().rss > _least_bytes + _MOST_GARBAGE_BYTES:
        gc.collect()
        _least_bytes = math.inf
    _least_bytes = min(_least_bytes, process.memory_info().rss)
