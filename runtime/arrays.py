"""The array types that all layers share, and the checks made on them."""

import hashlib
from math import isfinite
from typing import Any

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]  # NDArray is an alias from numpy 2.5, which the codec cannot see through
Arrays = dict[str, Array]
Weights = Arrays
Action = Array | int
"""As agents see it: a flat float32 array in the device's units for a Box, or an index from 0 for a Discrete."""


def finite(value: Any) -> bool:
    """Whether a number, an array, or any nesting of them is free of NaN and infinity."""
    if type(value) is np.ndarray:
        if value.ndim == 1 and len(value) <= 16:  # on the control path, several times faster than a ufunc
            return isfinite(sum(value.tolist()))
        return value.dtype.kind != "f" or 0 not in np.isfinite(value).tobytes()  # quicker than all()
    if type(value) is int:
        return True
    if isinstance(value, dict):
        return all(map(finite, value.values()))
    if isinstance(value, (tuple, list)):
        return all(map(finite, value))
    return isinstance(value, str) or isfinite(value)


def free_of_nan(value: Any) -> bool:
    """Whether a reading is usable. Infinity is: a range sensor gives it when there is no echo."""
    if finite(value):
        return True
    if isinstance(value, dict):
        return all(map(free_of_nan, value.values()))
    if isinstance(value, (tuple, list)):
        return all(map(free_of_nan, value))
    return not np.isnan(value).any()


def snapshot(arrays: Arrays) -> Arrays:
    """Copy, so that the owner's later changes are not seen."""
    return {name: np.array(array, order="C") for name, array in arrays.items()}


def raw_bytes(array: Array) -> memoryview:
    """As `tobytes`, but with no copy of an array that is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def sha256(arrays: Arrays) -> str:
    """Of the names, dtypes, shapes and contents, in hexadecimal."""
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name}{array.dtype.str}{array.shape}".encode())
        digest.update(raw_bytes(array))
    return digest.hexdigest()
