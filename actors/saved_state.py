"""Helpers for the state that policies and learners save: named arrays, with a version and in sections."""

import numpy as np

from midstride.runtime.arrays import Arrays
from midstride.runtime.errors import check_format


def versioned(version: int, arrays: Arrays) -> Arrays:
    """The arrays, with the version of their layout. Raise the version whenever a name or a meaning changes."""
    return {"version": np.array([version]), **arrays}


def check_version(owner: object, saved: Arrays, known: int) -> None:
    """Raises BadInput if a later release than this one saved the state."""
    check_format(f"The saved state of {type(owner).__name__}", int(saved["version"][0]), known)


def as_section(name: str, arrays: Arrays) -> Arrays:
    """The arrays, renamed so that they can be merged with those of other parts."""
    return {f"{name}.{key}": array for key, array in arrays.items()}


def section(name: str, saved: Arrays) -> Arrays:
    """The arrays that `as_section` was given."""
    prefix = f"{name}."
    return {key.removeprefix(prefix): array for key, array in saved.items() if key.startswith(prefix)}
