"""The binary form of recordings: msgpack, in which an array is extension 1, holding [dtype, shape, bytes].

Extension 2 is a list of like arrays and Nones: [the arrays as one, the places of the Nones].
Unlike a frame on a link, this is a stored format.
"""

from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import msgpack
import numpy as np

_ARRAY, _GAPPED = 1, 2
_FORM = attrgetter("dtype", "shape")
_pack_fields = msgpack.Packer().pack  # a new packer would cost more than a small array does


def _pack_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return msgpack.ExtType._make((_ARRAY, _pack_fields((value.dtype.str, value.shape, value.tobytes()))))
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a {type(value).__name__} cannot be packed")


def column(values: Sequence[Any]) -> Any:
    """For `pack`. Like arrays become one, which packs far faster. With Nones among them, they unpack as a list."""
    if np.ndarray in (type(values[0]), type(values[len(values) > 1])):
        arrays = [value for value in values if value is not None]
        with suppress(AttributeError):
            if len(set(map(_FORM, arrays))) == 1:
                if len(arrays) == len(values):
                    return np.array(arrays)
                gaps = [place for place, value in enumerate(values) if value is None]
                return msgpack.ExtType(_GAPPED, pack((np.array(arrays), gaps)))
    return values


def _unpack_extension(code: int, data: bytes) -> Any:
    if code == _GAPPED:
        arrays, gaps = unpack(data)
        values = list(arrays)
        for place in gaps:
            values.insert(place, None)
        return values
    dtype, shape, contents = msgpack.unpackb(data)
    return np.frombuffer(bytearray(contents), dtype).reshape(shape)


def pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, default=_pack_numpy)
    return packed


def unpack(packed: bytes) -> Any:
    """Tuples come back as lists, and arrays are writable."""
    return msgpack.unpackb(packed, ext_hook=_unpack_extension, strict_map_key=False)
