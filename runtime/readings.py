"""A reading as a dict of typed arrays by name, each with its capture time, whatever the nesting of its space."""

from collections.abc import Mapping

import numpy as np

from midstride.runtime.arrays import Arrays
from midstride.runtime.durations import Nanos

Captured = Nanos | dict[str, Nanos] | None
"""When a reading was captured: one time, or one for each key of a Dict. None: when it was read."""
SOLE_NAME = "observation"
"""The name of a reading that is a single array or number."""


def named_arrays(value: object, path: str = "") -> Arrays:
    """The arrays of a reading, not copied. Keys and tuples' indices are joined by dots, as in "arm.joints.0"."""
    if isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, tuple | list):
        parts = list(enumerate(value))
    else:
        return {path or SOLE_NAME: np.asarray(value)}
    arrays: Arrays = {}
    for key, part in parts:
        arrays |= named_arrays(part, f"{path}.{key}" if path else str(key))
    return arrays


def capture_time_ns(name: str, captured_ns: Captured, read_ns: Nanos) -> Nanos:
    """When the array with this name was captured. It takes the time of the key that it lies under."""
    if not isinstance(captured_ns, dict):
        return read_ns if captured_ns is None else captured_ns
    while name and name not in captured_ns:
        name = name.rpartition(".")[0]
    return captured_ns.get(name, read_ns)
