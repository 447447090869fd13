"""The user's code that no other process can import: objects of a script or a notebook, and ids that it registered."""

import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import gymnasium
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
