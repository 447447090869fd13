"""The binary form of recordings: msgpack, in which an array is extension 1, holding [dtype, shape, bytes].

Unlike a frame on a link, this is a stored format.
"""

from typing import Any

import msgpack
import numpy as np

_ARRAY = 1
_pack_fields = msgpack.Packer().pack  # a new packer would cost more than a small array does


def _pack_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return msgpack.ExtType._make((_ARRAY, _pack_fields((value.dtype.str, value.shape, value.tobytes()))))
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a {type(value).__name__} cannot be packed")


def _unpack_array(_: int, data: bytes) -> Any:
    dtype, shape, contents = msgpack.unpackb(data)
    return np.frombuffer(bytearray(contents), dtype).reshape(shape)


def pack(value: Any) -> bytes:
    packed: bytes = msgpack.packb(value, default=_pack_numpy)
    return packed


def unpack(packed: bytes) -> Any:
    """Tuples come back as lists, and arrays are writable."""
    return msgpack.unpackb(packed, ext_hook=_unpack_array, strict_map_key=False)
