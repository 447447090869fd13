"""Reads TOML that a user typed."""

import re
import tomllib
from typing import Any

from midstride.runtime.errors import BadInput

DEEPEST = 32
TOO_DEEP = f"Tables and lists may be nested at most {DEEPEST} deep. Flatten them, or keep such data in a file."
_KEY = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY}\.){{{DEEPEST}}}", re.MULTILINE)


def parse_toml(text: str) -> dict[str, Any]:
    """Raises TOMLDecodeError, or BadInput for nesting, on which the parser's time grows with the square."""
    if _DEEP_KEY.search(text):
        raise BadInput(TOO_DEEP)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise BadInput(TOO_DEEP) from None
