"""Types for data that is stored as JSON or TOML. Prefer a TypedDict where the keys are known."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

Json: TypeAlias = bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"] | None
"""What `json.dumps` can write."""
JsonObject: TypeAlias = dict[str, Json]
"""An object that is built to be written."""
Parsed: TypeAlias = dict[str, Any]
"""An object as it was read from a file, before its values are checked. Its reader must allow for damage."""
Tables: TypeAlias = dict[str, Any]
"""An experiment's tables, or the keys of one table, as the user wrote them. The settings classes check the values."""
