"""The user's code that no other process can import: objects of a script or a notebook, and ids that it registered."""

import sys
import warnings
from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import gymnasium
from gymnasium.envs import registration
from gymnasium.envs.registration import EnvSpec

from midstride.config.usercode.imports import FILE_MODULE
from midstride.config.usercode.libraries import is_library
from midstride.runtime.errors import BadInput


def callers_registration(gym_id: str) -> EnvSpec | None:
    """The id's registration in a form that Ray can carry, or None if a new process has no need of it."""
    spec = gymnasium.registry.get(gym_id)
    if spec is None:
        return None
    entry_point = spec.entry_point
    if not isinstance(entry_point, str):
        return spec
    if entry_point.startswith("gymnasium.") and f'"{gym_id}"' in _gymnasiums_own_registrations():
        return None
    if entry_point.startswith("__main__:") and hasattr(sys.modules["__main__"], entry_point.partition(":")[2]):
        creator = getattr(sys.modules["__main__"], entry_point.partition(":")[2])
        return replace(spec, entry_point=creator)  # a worker has another `__main__`
    return spec


@contextmanager
def carrying(registrations: dict[str, EnvSpec]) -> Iterator[None]:
    """For a block that makes the caller's environment, which may itself call `gymnasium.make`.

    Gymnasium is given the `registrations`, and they gain each of the caller's ids that the block asks it for. So once
    the driver has made a copy, they hold all that a worker needs.
    """
    for gym_id, spec in registrations.items():
        gymnasium.registry.setdefault(gym_id, spec)
    before = registration.registry
    watched = _WatchedRegistry()
    watched.data = before
    registration.registry = watched  # type: ignore[assignment]
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Overriding environment")  # once the id's package is imported
            yield
    finally:
        registration.registry = before
    registrations |= {gym_id: found for gym_id in sorted(watched.asked) if (found := callers_registration(gym_id))}


class _WatchedRegistry(UserDict[str, EnvSpec]):
    def __init__(self) -> None:
        super().__init__()
        self.asked: set[str] = set()

    def get(self, key: str, default: None = None) -> EnvSpec | None:  # type: ignore[override]
        self.asked.add(key)
        return self.data.get(key, default)


def make_portable(world: object) -> None:
    """See that Ray can carry this description of a world to a worker. Raises BadInput."""
    from midstride.deploy.snapshots import check_portable

    imported_by_path = [module for name, module in sys.modules.copy().items() if name.startswith(FILE_MODULE)]
    try:
        check_portable(world, imported_by_path)
    except Exception as error:
        raise BadInput(
            f"The environment cannot be sent to a worker's process ({type(error).__name__}: {error}). Its code uses a "
            "global or a class attribute that cannot be copied. Make that in `__init__`, or move the code to a module "
            "that you import."
        ) from error


def hash_of(value: object) -> str:
    """It changes with the value's state, and with the user's code behind it."""
    from midstride.deploy.object_hash import object_hash

    return object_hash(value, is_library)


@cache
def _gymnasiums_own_registrations() -> str:
    """Its registry does not say who registered an id, so the file that registers its own is consulted."""
    return Path(gymnasium.envs.__file__).read_text("utf-8")
