"""Envelopes as single msgpack frames: the list [kind, sender, incarnation, sequence, timestamp, *fields].

Frames are never stored, and both ends run the same release. So kinds are numbered, and fields go by position.
"""

from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import msgpack

from midstride.runtime.errors import BadInput
from midstride.runtime.messages import Kind, build, nested_kinds
from midstride.runtime.topics import KINDS, MEGABYTE, Envelope, Topic
from midstride.runtime.transport.packing import new_packer, unpack_extension

_KINDS = list(KINDS.values())
_KIND_CODES = {kind: code for code, kind in enumerate(_KINDS)}
_HEADER = (int, str, int, int, int)
_unpack = msgpack.unpackb


class Malformed(ValueError):
    """A frame that is not a message of its topic."""


def _fits(actual: type, declared: object) -> bool:
    """Whether a value that unpacked as this type may stand in a field with this annotation."""
    origin = get_origin(declared)
    if declared is Any:
        return True
    if isinstance(declared, TypeVar):
        return _fits(actual, declared.__bound__)
    if origin in (UnionType, Union):
        return any(_fits(actual, option) for option in get_args(declared))
    if origin is Literal:
        return actual is str
    expected = origin or declared
    if isinstance(expected, type) and issubclass(expected, tuple):
        return actual is list
    return actual is expected or (actual is int and expected is float)


def _check(kind: Kind, topic: Topic, parts: list[object]) -> list[tuple[int, Kind]]:
    """Raises unless the frame has the kind's fields. Gives the place and class of each that is a named tuple."""
    pairs = zip(parts, (*_HEADER, *kind.__annotations__.values()), strict=True)
    if kind not in topic.kinds or not all(_fits(type(part), declared) for part, declared in pairs):
        raise TypeError(f"not a message of {topic.name}")
    places = {len(_HEADER) + kind._fields.index(name): nested for name, nested in nested_kinds(kind).items()}
    return [(place, nested) for place, nested in places.items() if parts[place] is not None]


class Codec:
    """One for each thread."""

    def __init__(self) -> None:
        self._pack = new_packer()
        self._checked: dict[tuple[object, ...], list[tuple[int, Kind]]] = {}
        """What `_check` gave, by the types in the frame. So each combination of types is checked only once."""

    def encode(self, envelope: Envelope) -> bytes:
        sender, incarnation, sequence, sent_ns, topic, message = envelope
        frame = self._pack((_KIND_CODES[type(message)], sender, incarnation, sequence, sent_ns, *message))
        if len(frame) > topic.limit_bytes:
            raise BadInput(
                f"A message of {len(frame) / MEGABYTE:.0f} MiB is over the limit for {topic.name}, "
                f"{topic.limit_bytes / MEGABYTE:.0f} MiB. Make it smaller."
            )
        return frame

    def decode(self, frame: bytes, topic: Topic) -> Envelope:
        """Raises Malformed."""
        if len(frame) > topic.limit_bytes:
            raise Malformed(f"{len(frame)} bytes")
        try:
            parts = _unpack(frame, ext_hook=unpack_extension, strict_map_key=False)
            kind = _KINDS[parts[0]]
            signature = (kind, topic.name, *map(type, parts))
            nested_fields = self._checked.get(signature)
            if nested_fields is None:
                nested_fields = self._checked[signature] = _check(kind, topic, parts)
            for place, nested in nested_fields:
                parts[place] = nested(*parts[place])
        except (ValueError, TypeError, LookupError, msgpack.UnpackException) as error:
            raise Malformed(str(error)) from error
        return parts[1], parts[2], parts[3], parts[4], topic, build(kind, parts[5:])
