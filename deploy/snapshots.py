"""Copies of the calling program's objects, made with the serialiser by which Ray carries objects to its workers.

The bytes stay in memory, or travel within Ray. They never reach a file or one of our sockets. Importing this module
imports Ray, which is slow, so import it only where there is an object to copy.
"""

import io
import logging
from collections.abc import Iterable
from pickle import Unpickler  # noqa: TID251 - it reads only what `Snapshot` has just written to memory
from types import ModuleType
from typing import Any

from gymnasium.utils import EzPickle

from midstride.deploy.ray_environment import SETTINGS, environment

logging.getLogger("ray.widgets.util").setLevel(logging.WARNING)  # or it asks every notebook to install ipywidgets
with environment(SETTINGS):  # Ray reads some of its settings on import
    from ray.cloudpickle import cloudpickle

_serialiser: Any = cloudpickle  # it has no type hints


class Snapshot:
    """An object's state at one moment. Raises whatever the serialiser does, if the object cannot be copied.

    Unlike `copy.deepcopy`, it also copies what the object's lambdas refer to, which may be the object itself.
    """

    def __init__(self, value: object) -> None:
        buffer = io.BytesIO()
        writer = _SnapshotWriter(buffer)
        writer.dump(value)
        self._state = buffer.getvalue()
        self._shared = writer.shared

    def restore(self) -> object:
        """A new copy."""
        return _SnapshotReader(self._state, self._shared).load()


def check_portable(value: object, unimportable: Iterable[ModuleType]) -> None:
    """Raises whatever Ray would on sending the value to a worker.

    From now on Ray sends the code of the `unimportable` modules whole, and not by name.
    """
    for module in unimportable:
        _serialiser.register_pickle_by_value(module)
    _serialiser.dumps(value)


class StateWriter(_serialiser.CloudPickler):  # type: ignore[misc]
    """Keeps the attributes of an `EzPickle` environment, such as MuJoCo's.

    By itself that keeps only its constructor's arguments, and so loses a mass or a gravity that was set afterwards.
    """

    def reducer_override(self, value: object) -> object:
        if not isinstance(value, EzPickle):
            return super().reducer_override(value)
        attributes = {name: item for name, item in vars(value).items() if _can_copy(item, owner=value)}
        whole = len(attributes) == len(vars(value))
        # The constructor makes anew what cannot be copied, such as a Box2D world.
        constructor_arguments = None if whole else value.__getstate__()
        return _blank, (type(value), constructor_arguments), attributes, None, None, _set_attributes


class _SnapshotWriter(StateWriter):
    """Classes and modules are shared. Reading back a class from a script would replace the methods of the original."""

    def __init__(self, buffer: io.BytesIO, owner: object = None) -> None:
        super().__init__(buffer)
        self.shared: list[object] = []
        self._owner = owner

    def persistent_id(self, value: object) -> int | None:
        is_owner = value is self._owner and value is not None
        is_class = isinstance(value, type) and value.__module__ != "builtins"
        if not (is_owner or is_class or isinstance(value, ModuleType)):
            return None
        self.shared.append(value)
        return len(self.shared) - 1


class _SnapshotReader(Unpickler):
    def __init__(self, state: bytes, shared: list[object]) -> None:
        super().__init__(io.BytesIO(state))
        self._shared = shared

    def persistent_load(self, position: int) -> object:
        return self._shared[position]


def _can_copy(attribute: object, owner: object) -> bool:
    try:
        _SnapshotWriter(io.BytesIO(), owner).dump(attribute)
    except Exception:
        return False
    return True


def _blank(kind: type[EzPickle], constructor_arguments: dict[str, object] | None) -> EzPickle:
    made = kind.__new__(kind)
    if constructor_arguments is not None:
        made.__setstate__(constructor_arguments)
    return made


def _set_attributes(made: object, attributes: dict[str, object]) -> None:
    vars(made).update(attributes)
