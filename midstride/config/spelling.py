"""Names as people type them: letter case, dashes and underscores do not matter."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from midstride.runtime.errors import BadInput
from midstride.runtime.json_types import Tables

Value = TypeVar("Value")


def word(typed: str) -> str:
    """A kind or another choice, such as `q-learning`."""
    return typed.strip().lower().replace("_", "-")


def key(typed: str) -> str:
    """A table or a key, such as `step_size`."""
    return typed.strip().lower().replace("-", "_")


def dotted_key(typed: str) -> str:
    """Below a table's own keys come the user's names, which are kept: `world.options.maxSpeed`."""
    return ".".join(key(part) if depth < 2 else part.strip() for depth, part in enumerate(typed.split(".")))


def respelled(table: Mapping[str, Value], spell: Callable[[str], str]) -> dict[str, Value]:
    """A copy with `spell` applied to each key. Raises BadInput if two keys become one."""
    copy = {spell(str(name)): value for name, value in table.items()}
    if len(copy) < len(table):
        raise BadInput(f"One of {', '.join(table)} is given twice, in different spellings. Keep one.")
    return copy


def dotted(changes: Mapping[str, object] | None) -> Tables:
    """Changes by dotted key, in one spelling. A whole table counts as changes to its keys, and None as no change."""
    flat: Tables = {}
    for name, value in (changes or {}).items():
        if isinstance(value, Mapping) and "." not in name:
            flat |= {f"{name}.{inner}": item for inner, item in value.items()}
        else:
            flat[name] = value
    return {dotted_key(name): value for name, value in flat.items() if value is not None}


def guess(wrong: str, known: Iterable[str]) -> str:
    """A question that names what was probably meant, or nothing."""
    by_word = {word(name): name for name in known}
    close = difflib.get_close_matches(word(wrong)[:100], by_word, n=1, cutoff=0.65)
    return f"Did you mean {by_word[close[0]]!r}?" if close else ""


def advice(wrong: str, known: Iterable[str]) -> str:
    """A guess at what was meant, or else the list of known names."""
    names = list(known)
    return guess(wrong, names) or f"Use one of: {', '.join(names)}."
