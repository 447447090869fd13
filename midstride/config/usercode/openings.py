"""Reports the files that this process opens, through an audit hook."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple


class Opening(NamedTuple):
    path: str
    """As it was given."""
    flags: int
    """As for `os.open`."""


_watches: dict[int, list[Opening]] = {}


@contextmanager
def watching_openings() -> Iterator[list[Opening]]:
    """The list grows while the block lasts."""
    _install_audit_hook()
    openings: list[Opening] = []
    _watches[id(openings)] = openings
    try:
        yield openings
    finally:
        del _watches[id(openings)]


@cache
def _install_audit_hook() -> None:
    """An audit hook cannot be removed, so there is only ever one."""
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and not isinstance(arguments[0], int):
        for openings in list(_watches.values()):  # copied, since another thread may be leaving its block
            openings.append(Opening(os.fsdecode(arguments[0]), arguments[2]))
