"""A recording's records, decoded, and in the present format whichever release wrote them."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from midstride.runtime.durations import Nanos
from midstride.runtime.messages import Fields
from midstride.runtime.recording.mcap_files import RUN, TRACES, Record
from midstride.runtime.recording.reading import old_formats
from midstride.runtime.transport.packing import unpack

_PACKED = (TRACES, "/reactions")


def decoded(records: Iterable[Record]) -> Iterator[tuple[str, Nanos, Any]]:
    """The topic, world time and value of each: BatchContents on TRACES, an array on `/reactions`, or else JSON."""
    run: Fields = {}
    for topic, world_ns, data in records:
        if topic == RUN:
            run = json.loads(data)
            if run["format"] < 3:
                run = old_formats.convert_run(run)
            yield RUN, world_ns, run
        elif topic == old_formats.TRACES:
            yield TRACES, world_ns, old_formats.convert_batch(unpack(data), run)
        else:
            yield topic, world_ns, unpack(data) if topic in _PACKED else json.loads(data)
