"""msgpack with numpy arrays, as frames and recordings both use it. Recordings store it, so it may only be added to.

Extension 1       any numeric array: [dtype, shape, bytes]
Extension 2       a list of like arrays and Nones: [the arrays as one, the places of the Nones]
Extension 16 + i  the bytes of a flat array of `_FLAT_DTYPES[i]`, which is the control path's case
"""

from collections.abc import Callable, Sequence
from typing import Any

import msgpack
import numpy as np

from midstride.runtime.errors import BadInput
from midstride.runtime.messages import build

_ARRAY = 1
_GAPPED = 2
_FLAT_DTYPES = ("?", "<i1", "<i2", "<i4", "<i8", "<u1", "<u2", "<u4", "<u8", "<f2", "<f4", "<f8")
_DTYPE_OF_CODE = {code: np.dtype(name) for code, name in enumerate(_FLAT_DTYPES, 16)}
_CODE_OF_DTYPE = {dtype: code for code, dtype in _DTYPE_OF_CODE.items()}
_Extension, _from_buffer = msgpack.ExtType, np.frombuffer


class Unpackable(BadInput, TypeError):
    """A value that is not plain data."""


def _pack_numpy(value: object) -> object:
    if isinstance(value, np.ndarray):
        code = _CODE_OF_DTYPE.get(value.dtype)
        if code and value.ndim == 1:
            return build(_Extension, (code, value.tobytes()))
        if value.dtype.kind in "biuf":
            return build(_Extension, (_ARRAY, msgpack.packb((value.dtype.str, value.shape, value.tobytes()))))
    if isinstance(value, np.generic):
        return value.item()
    what = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
    raise Unpackable(f"A message cannot carry {what}. Use numbers, strings, numeric arrays, lists and dicts.")


def unpack_extension(code: int, data: bytes) -> object:
    """msgpack's `ext_hook`. Arrays are copied to be writable: numba would compile each kernel again otherwise."""
    if code > _GAPPED:
        return _from_buffer(bytearray(data), _DTYPE_OF_CODE[code])
    if code == _ARRAY:
        dtype, shape, contents = msgpack.unpackb(data)
        return _from_buffer(bytearray(contents), dtype).reshape(shape)
    arrays, gaps = unpack(data)
    values = list(arrays)
    for place in gaps:
        values.insert(place, None)
    return values


def new_packer() -> Callable[[object], bytes]:
    """As `pack`, but it reuses its buffer, so each thread needs its own."""
    packer: Callable[[object], bytes] = msgpack.Packer(default=_pack_numpy).pack
    return packer


def pack(value: object) -> bytes:
    packed: bytes = msgpack.packb(value, default=_pack_numpy)
    return packed


def unpack(packed: bytes) -> Any:
    """Tuples come back as lists."""
    return msgpack.unpackb(packed, ext_hook=unpack_extension, strict_map_key=False)


def column(values: Sequence[Any]) -> object:
    """For `pack`. Like arrays become one, which packs far faster. With Nones among them, they unpack as a list."""
    if not any(type(value) is np.ndarray for value in values[:2]):
        return values
    arrays = [value for value in values if value is not None]
    if set(map(type, arrays)) != {np.ndarray} or len({(array.dtype, array.shape) for array in arrays}) != 1:
        return values
    if len(arrays) == len(values):
        return np.array(arrays)
    gaps = [place for place, value in enumerate(values) if value is None]
    return _Extension(_GAPPED, pack((np.array(arrays), gaps)))
