"""Watches which files the user's code opens and imports while it runs, which reading it cannot always tell."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from midstride.config.usercode.libraries import imported_user_files
from midstride.config.usercode.openings import watching_openings
from midstride.config.usercode.project import Project


@contextmanager
def watching_files(project: Project) -> Iterator[None]:
    """Add to the project what its code opens or imports within the block."""
    if not project.sources:
        yield
        return
    modules_before = set(sys.modules)
    with watching_openings() as openings:
        yield
    for name in imported_user_files():
        if name not in modules_before:
            project.add_module(name)
    written = {opening.path for opening in openings if opening.flags & (os.O_WRONLY | os.O_RDWR)}
    for path in dict.fromkeys(opening.path for opening in openings):
        project.add_opened(path, path in written)
