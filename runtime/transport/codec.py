"""Envelopes as single msgpack frames.

A frame is the list [kind, sender, incarnation, sequence, timestamp, *fields]. An array is an extension whose code
gives its dtype; one that is not flat is wrapped, with its shape, in a second extension.
"""

from types import UnionType
from typing import Any, get_args, get_origin

import msgpack
import numpy as np

from midstride.runtime.errors import BadInput
from midstride.runtime.experience import Choice, Transition
from midstride.runtime.messages import TOPICS, Envelope, Topic, build

_KINDS: list[Any] = list(TOPICS)
_KIND_CODES = {kind: code for code, kind in enumerate(_KINDS)}
_DTYPES = [
    np.dtype(name) for name in ("?", "<i1", "<i2", "<i4", "<i8", "<u1", "<u2", "<u4", "<u8", "<f2", "<f4", "<f8")
]
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_SHAPED = 100
_unpack, _Extension, _from_buffer = msgpack.unpackb, msgpack.ExtType, np.frombuffer
_HEADER = (int, str, int, int, int)


class Malformed(ValueError):
    """A frame that is not a message of its topic."""


def _pack_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray) and (code := _DTYPE_CODES.get(value.dtype)) is not None:
        if value.ndim == 1:
            return build(_Extension, (code, value.tobytes()))
        return msgpack.ExtType(_SHAPED, msgpack.packb((code, value.shape, value.tobytes())))
    if isinstance(value, np.generic):
        return value.item()
    what = f"an array of {value.dtype}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
    raise BadInput(f"A message cannot carry {what}. Use numbers, strings, numeric arrays, lists and dicts.")


def _unpack_array(code: int, data: bytes) -> Any:
    # The copy makes the array writable: numba would compile a second version of each kernel for a read-only one.
    if code != _SHAPED:
        return _from_buffer(bytearray(data), _DTYPES[code])
    code, shape, data = msgpack.unpackb(data)
    return np.frombuffer(bytearray(data), _DTYPES[code]).reshape(shape)


def _fits(actual: Any, declared: Any) -> bool:
    if declared is Any:
        return True
    if get_origin(declared) is UnionType or type(None) in get_args(declared):
        return any(_fits(actual, option) for option in get_args(declared))
    expected = get_origin(declared) or declared
    return actual is (list if expected is Choice else expected) or (actual is int and expected is float)


def _check(kind: Any, topic: Topic, parts: list[Any]) -> list[Any]:
    """Gives the defaults of missing last fields, which a frame recorded by an earlier release does not have."""
    defaults = [kind._field_defaults[name] for name in kind._fields[len(parts) - len(_HEADER) :]]
    pairs = zip([*parts, *defaults], (*_HEADER, *kind.__annotations__.values()), strict=True)
    if TOPICS[kind] != topic or not all(_fits(type(part), declared) for part, declared in pairs):
        raise TypeError(f"not a message of {topic.name}")
    return defaults


class Codec:
    """One for each thread."""

    def __init__(self) -> None:
        self._pack = msgpack.Packer(default=_pack_numpy).pack
        self._checked: dict[tuple[Any, ...], list[Any]] = {}
        """By the types in a good frame: the defaults of the fields that it lacks."""

    def encode(self, envelope: Envelope) -> bytes:
        sender, incarnation, sequence, sent_ns, message = envelope
        kind = type(message)
        frame: bytes = self._pack((_KIND_CODES[kind], sender, incarnation, sequence, sent_ns, *message))
        if len(frame) > (topic := TOPICS[kind]).limit_bytes:
            raise BadInput(
                f"A message of {len(frame) / 2**20:.0f} MiB is over the limit for {topic.name}, "
                f"{topic.limit_bytes / 2**20:.0f} MiB. Make it smaller."
            )
        return frame

    def decode(self, frame: bytes, topic: Topic) -> Envelope:
        if len(frame) > topic.limit_bytes:
            raise Malformed(f"{len(frame)} bytes")
        try:
            parts = _unpack(frame, ext_hook=_unpack_array, strict_map_key=False)
            kind = _KINDS[parts[0]]
            signature = (kind, topic.name, *map(type, parts))
            if (defaults := self._checked.get(signature)) is None:
                defaults = self._checked[signature] = _check(kind, topic, parts)
            if defaults:
                parts += defaults
            if kind is Transition:
                parts[6] = Choice(*parts[6])
                parts[10] = parts[10] and Choice(*parts[10])
        except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
            raise Malformed(str(error)) from error
        return parts[1], parts[2], parts[3], parts[4], build(kind, parts[5:])
