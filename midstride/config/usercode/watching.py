"""Watches which files the user's code opens and imports while it runs, which reading it cannot always tell."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from midstride.config.usercode.libraries import imported_user_files
from midstride.config.usercode.project import Project

_watches: list[dict[str, bool]] = []
"""For each `watching_files` block that is open: whether a file was opened for writing, by its path as given."""


@contextmanager
def watching_files(project: Project) -> Iterator[None]:
    """Add to the project what its code opens or imports within the block."""
    if not project.sources:
        yield
        return
    _install_audit_hook()
    modules_before = set(sys.modules)
    opened: dict[str, bool] = {}
    _watches.append(opened)
    try:
        yield
    finally:
        _watches.pop()
    for name in imported_user_files():
        if name not in modules_before:
            project.add_module(name)
    for path, written in opened.copy().items():
        project.add_opened(path, written)


@cache
def _install_audit_hook() -> None:
    """An audit hook cannot be removed, so there is only ever one."""
    sys.addaudithook(_on_audit_event)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open":
        return
    innermost = _watches[-1:]  # taken in one step, since another thread may be leaving the block
    if not innermost or isinstance(arguments[0], int):
        return
    opened = innermost[0]
    path = os.fsdecode(arguments[0])
    written = bool(arguments[2] & (os.O_WRONLY | os.O_RDWR))
    opened[path] = written or opened.get(path, False)
