"""Reads TOML that a user typed."""

import re
import tomllib

from midstride.runtime.errors import BadInput
from midstride.runtime.json_types import Tables

DEEPEST = 32
TOO_DEEP = f"Tables and lists may be nested at most {DEEPEST} deep. Flatten them, or keep such data in a file."
_KEY = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY}\.){{{DEEPEST}}}", re.MULTILINE)


def parse_toml(text: str) -> Tables:
    """Raises TOMLDecodeError. Very deep nesting raises BadInput, since parsing it takes quadratic time."""
    if _DEEP_KEY.search(text):
        raise BadInput(TOO_DEEP)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise BadInput(TOO_DEEP) from None
