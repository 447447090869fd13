"""Parses the text of command-line options."""

import tomllib
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from midstride.config.spelling import dotted_key
from midstride.config.toml_text import parse_toml
from midstride.runtime.errors import BadInput

Value = TypeVar("Value")


def parse_assignments(assignments: Iterable[str] | None) -> dict[str, object]:
    """`KEY=VALUE`."""
    return {key: _value(text) for key, text in _split(assignments, "--set", "agent.step_size=0.001")}


def parse_lists(assignments: Iterable[str] | None) -> dict[str, list[object]]:
    """`KEY=A,B,C`, where a value may itself be a TOML list."""
    lists: dict[str, list[object]] = {}
    for key, text in _split(assignments, "--vary", "agent.step_size=0.1,0.2"):
        values = _value(f"[{text}]")
        if not isinstance(values, list):  # as with words that have no quotes
            values = [_value(part) for part in text.split(",") if part.strip()]
        lists.setdefault(key, []).extend(values)
    return lists


def parse_pairs(options: Iterable[str] | None, convert: Callable[[str], Value]) -> dict[str, Value]:
    """`NAME=VALUE`, or several with commas between."""
    found = {}
    for pair in (pair for option in options or () for pair in option.split(",")):
        try:
            name, value = map(str.strip, pair.split("="))
            found[name] = convert(value)
        except ValueError:
            raise BadInput(f"Cannot read {pair!r}. Write it as in --label role=trainer or --resource GPU=1.") from None
    return found


def parse_count(text: str) -> int:
    """`10000`, `10_000` or `1e4`."""
    with suppress(ValueError):
        number = float(text)
        if number.is_integer():
            return int(number)
    raise BadInput(f"{text!r} is not a whole number. Write it as in 10000 or 1e4.")


def _split(assignments: Iterable[str] | None, option: str, example: str) -> Iterable[tuple[str, str]]:
    for assignment in assignments or ():
        key, equals, text = assignment.partition("=")
        if not equals:
            raise BadInput(f"{option} {assignment} has no value. Write it without spaces, as in {option} {example}.")
        yield dotted_key(key), text


def _value(text: str) -> object:
    """TOML, a truth value in any letter case, a number such as .5, or else text."""
    text = text.strip()
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    with suppress(tomllib.TOMLDecodeError):
        return parse_toml(f"value = {text}")["value"]
    with suppress(ValueError):
        return float(text) if "." in text else text
    return text
