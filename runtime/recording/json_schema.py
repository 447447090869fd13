"""JSON messages and their schemas, in the forms that Foxglove's parser takes.

It needs `properties` in each object and a type for each array's items. It knows no arrays of arrays, and no NaN.
"""

import json
from math import isfinite

from midstride.runtime.messages import Fields

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", type(None): "number"}
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def encode_message(fields: Fields) -> bytes:
    """Fields that are None are left out, and numbers that are not finite become null."""
    known = {name: value for name, value in fields.items() if value is not None}
    try:
        return _encode(known).encode()
    except ValueError:
        return _encode(_with_nulls(known)).encode()


def encode_schema(example: Fields) -> bytes:
    return _encode(_schema(example)).encode()


def _with_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {name: _with_nulls(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_nulls(item) for item in value]
    return None if isinstance(value, float) and not isfinite(value) else value


def _schema(value: object) -> Fields | None:
    """None for an array that Foxglove cannot describe. It is left out of the schema, but not of the message."""
    if isinstance(value, dict):
        schemas = {name: _schema(item) for name, item in value.items()}
        return {"type": "object", "properties": {name: schema for name, schema in schemas.items() if schema}}
    if isinstance(value, list | tuple):
        item_types = {_TYPES.get(type(item)) for item in value}
        if len(item_types) != 1 or None in item_types:
            return None
        return {"type": "array", "items": {"type": item_types.pop()}}
    return {"type": _TYPES.get(type(value), "number")}
