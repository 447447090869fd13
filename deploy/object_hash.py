"""A hash of an object's state and of the user's code behind it, which may have no file. Importing it imports Ray."""

import hashlib
import io
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from gymnasium import Space

from midstride.deploy.snapshots import StateWriter

_BOOKKEEPING = ("_abc_impl", "_np_random")
"""Attributes of a class or a space that change with use, and not with what the user wrote."""


def object_hash(value: object, is_library: Callable[[Path], bool]) -> str:
    """Libraries count by their names alone. A value that cannot be read whole gets a hash that nothing else has."""
    buffer = io.BytesIO()
    try:
        _Describer(buffer, is_library).dump(value)
    except Exception:
        return secrets.token_hex(32)
    return hashlib.sha256(buffer.getvalue()).hexdigest()


class _Describer(StateWriter):
    """Writes code as what it does, without its file, its line numbers or its comments. Nothing reads this back."""

    def __init__(self, buffer: io.BytesIO, is_library: Callable[[Path], bool]) -> None:
        super().__init__(buffer)
        self._is_library = is_library
        self._seen: dict[object, int] = {}

    def persistent_id(self, value: object) -> object:
        """What to write in the value's place, or None to write the value."""
        if isinstance(value, str):
            return value.encode(errors="surrogatepass")  # equal strings may or may not be one object
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, Space):
            return [type(value), _attributes(value)]
        if isinstance(value, CodeType):
            return [value.co_code, list(value.co_consts), list(value.co_names)]
        if isinstance(value, cached_property):
            return [value.func]
        if not isinstance(value, type | FunctionType | ModuleType):
            return None
        if value in self._seen:
            return self._seen[value]
        self._seen[value] = len(self._seen)
        return self._describe_code(value)

    def _describe_code(self, code: type | FunctionType | ModuleType) -> list[object]:
        if isinstance(code, ModuleType):
            return [code.__name__, _attributes(code) if self._is_users(code.__name__) else None]
        name = [code.__module__, code.__qualname__]
        is_users = self._is_users(code.__module__)
        if isinstance(code, type):
            return [name, list(code.__bases__), _attributes(code)] if is_users else [name]
        enclosed = []
        for cell in code.__closure__ or ():
            with suppress(ValueError):  # not yet assigned
                enclosed.append(cell.cell_contents)
        if not is_users:
            return [name, enclosed]
        used = {name: code.__globals__[name] for name in _names_in(code.__code__) if name in code.__globals__}
        return [name, enclosed, code.__code__, code.__defaults__, code.__kwdefaults__, used]

    def _is_users(self, module_name: str) -> bool:
        if module_name == "__main__" or module_name not in sys.modules:
            return True
        file = vars(sys.modules[module_name]).get("__file__")
        return isinstance(file, str) and not self._is_library(Path(file))


def _attributes(owner: object) -> dict[str, object]:
    """Without those that Python adds, such as `__doc__`. Methods such as `__init__` stay."""
    return {
        name: value
        for name, value in vars(owner).items()
        if name not in _BOOKKEEPING and (not name.startswith("__") or isinstance(value, FunctionType))
    }


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
