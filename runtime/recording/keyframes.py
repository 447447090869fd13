"""A keyframe: the whole state of some nodes, from which a replay can start.

A checkpoint holds what is worth keeping of a learner. To repeat a run exactly, traces, noise, history and pending
timers count too, so this walks the nodes' objects and keeps their data, with every alias and view. It holds no
code: classes and functions are looked up by name among the modules that are already imported.
"""

import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from midstride.runtime.arrays import Array

_PLAIN = (type(None), bool, float, str, bytes)
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, set, frozenset)}
_ADDRESSES_FROM = 2**32
_ALIGNMENT, _BLOCK_BYTES = 64, 2**16


class Unkeepable(Exception):
    """The state holds something that is not data, or is too large."""


def fixtures(root: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """What belongs to this process in newly made nodes, by its path: compiled functions, and what may be their
    addresses. A keyframe names these, and the replay puts in its own. `given` is included, and not looked into.
    """
    walk = _Walk(given, finding=True)
    walk.freeze(root, "")
    return {**given, **walk.found}


def freeze(root: Any, fixed: Mapping[str, Any], limit_bytes: int) -> dict[str, Any]:
    """Values for `packing.pack`, which share memory with the nodes until they are packed."""
    walk = _Walk(fixed, finding=False)
    frozen, buffers = walk.freeze(root, ""), []
    for whole in walk.buffers:
        data = whole.reshape(-1, order="A").view(np.uint8)
        used = len(data)
        while used > _BLOCK_BYTES and not data[used - _BLOCK_BYTES : used].view(np.uint64).max():
            used -= _BLOCK_BYTES  # most of a replay memory may be yet unwritten
        if (limit_bytes := limit_bytes - used) < 0:
            raise Unkeepable("its state is too large")
        buffers.append([len(data), whole.ctypes.data % _ALIGNMENT, memoryview(data[:used].data)])
    return {"root": frozen, "buffers": buffers}


def thaw(frozen: dict[str, Any], fixed: Mapping[str, Any]) -> Any:
    buffers = []
    for size, misalignment, data in frozen["buffers"]:
        room = np.zeros(size + _ALIGNMENT, np.uint8)
        buffers.append(room[(misalignment - room.ctypes.data) % _ALIGNMENT :][:size])
        buffers[-1][: len(data)] = np.frombuffer(data, np.uint8)
    return _Thaw(fixed, buffers).thaw(frozen["root"])


def _name(named: Any) -> list[str]:
    return [named.__module__, named.__qualname__]


def _find(module: str, qualified: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, part, None)
    return found


def _attributes(instance: Any) -> dict[str, Any]:
    slots = [name for kind in type(instance).__mro__ for name, member in vars(kind).items() if type(member) is _SLOT]
    return {name: getattr(instance, name) for name in slots if hasattr(instance, name)} | getattr(
        instance, "__dict__", {}
    )


class _Walk:
    """Turns each object into [number, form, ...], and a second sight of it into [number]."""

    __slots__ = ("_finding", "_fixed", "_held", "_numbers", "_wholes", "buffers", "found")

    def __init__(self, fixed: Mapping[str, Any], finding: bool) -> None:
        self._fixed, self._finding = {id(value): path for path, value in fixed.items()}, finding
        self._numbers: dict[int, int] = {}
        self._wholes: dict[int, int] = {}
        self._held: list[Any] = []
        """So that no id is used twice."""
        self.buffers: list[Array] = []
        self.found: dict[str, Any] = {}

    def freeze(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in _PLAIN or (kind is int and abs(value) < _ADDRESSES_FROM):
            return value
        if id(value) in self._numbers:
            return [self._numbers[id(value)]]
        number = self._numbers[id(value)] = len(self._held)
        self._held.append(value)
        if id(value) in self._fixed:
            return [number, "fixed", self._fixed[id(value)]]
        return [number, *self._form(value, path)]

    def _each(self, items: Any, path: str) -> list[Any]:
        return [self.freeze(item, f"{path}[{index}]") for index, item in enumerate(items)]

    def _form(self, value: Any, path: str) -> list[Any]:
        kind = type(value)
        if kind is int:
            self.found[path] = value
            return ["int", str(value)]
        if kind is np.ndarray and not value.dtype.hasobject:
            return self._array(value)
        if isinstance(value, np.generic):
            return ["scalar", self.freeze(np.array(value), path)]
        if isinstance(value, np.dtype):
            return ["dtype", self.freeze(np.lib.format.dtype_to_descr(value), path), value.isalignedstruct]
        if kind is np.random.Generator:
            return ["generator", self.freeze(value.bit_generator.state, path)]
        if kind in _COLLECTIONS.values():
            return [kind.__name__, self._each(value, path)]
        if kind is deque:
            return ["deque", self._each(value, path), value.maxlen]
        if kind is range:
            return ["range", value.start, value.stop, value.step]
        if kind is slice:
            return ["slice", *self._each((value.start, value.stop, value.step), path)]
        if kind is MethodType or (kind is BuiltinMethodType and not isinstance(value.__self__, ModuleType | None)):
            return ["method", self.freeze(value.__self__, f"{path}.self"), value.__name__]
        if isinstance(value, type | FunctionType | BuiltinMethodType) and _find(*_name(value)) is value:
            return ["global", *_name(value)]
        if kind is CellType:
            return ["cell", self.freeze(value.cell_contents, path)]
        if kind is FunctionType and "<locals>" in value.__code__.co_qualname:
            code, parts = value.__code__, [value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())]
            place = [value.__globals__["__name__"], code.co_qualname, code.co_firstlineno, code.co_code]
            return ["closure", place, self._each(parts, path)]
        if _find(*_name(kind)) is kind:
            if isinstance(value, tuple):
                return ["tuple", _name(kind), self._each(value, path)]
            if isinstance(value, dict):
                factory = self.freeze(getattr(value, "default_factory", None), f"{path}.factory")
                return [
                    "dict",
                    _name(kind),
                    factory,
                    self._each(value, f"{path}.keys"),
                    self._each(value.values(), path),
                ]
            if kind.__new__ is object.__new__ and not kind.__module__.startswith("numba"):
                parts_by_name = {name: self.freeze(part, f"{path}.{name}") for name, part in _attributes(value).items()}
                return ["object", _name(kind), parts_by_name]
        if not self._finding:
            raise Unkeepable(f"it holds a {kind.__module__}.{kind.__qualname__}")
        if callable(value) or kind is ModuleType:
            self.found[path] = value
        return []

    def _array(self, array: Array) -> list[Any]:
        whole = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if not whole.flags.forc:
            whole = array = array.copy()
        if id(whole) not in self._wholes:
            self._wholes[id(whole)] = len(self.buffers)
            self.buffers.append(whole)
        offset = array.ctypes.data - whole.ctypes.data if array.size else 0
        return ["array", self._wholes[id(whole)], offset, self.freeze(array.dtype, ""), array.shape, array.strides]


_SLOT = type(vars(_Walk)["found"])


class _Thaw:
    def __init__(self, fixed: Mapping[str, Any], buffers: list[Array]) -> None:
        self._fixed, self._buffers = fixed, buffers
        self._made: dict[int, Any] = {}

    def thaw(self, frozen: Any) -> Any:
        if type(frozen) is not list:
            return frozen
        number, *form = frozen
        if form:
            self._made[number] = self._make(number, form)
        return self._made[number]

    def _each(self, items: list[Any]) -> list[Any]:
        return [self.thaw(item) for item in items]

    def _make(self, number: int, form: list[Any]) -> Any:
        """What can be part of a cycle is noted before its contents are made."""
        made: Any
        match form:
            case ["fixed", path]:
                return self._fixed[path]
            case ["int", digits]:
                return int(digits)
            case ["array", buffer, offset, dtype, shape, strides]:
                return np.ndarray(shape, self.thaw(dtype), self._buffers[buffer], offset, strides)
            case ["scalar", array]:
                return self.thaw(array)[()]
            case ["dtype", description, aligned]:
                dtype = np.lib.format.descr_to_dtype(self.thaw(description))
                return np.dtype([(name, dtype[name]) for name in dtype.names or ()], align=True) if aligned else dtype
            case ["generator", state]:
                state = self.thaw(state)
                made = np.random.Generator(getattr(np.random, state["bit_generator"])())
                made.bit_generator.state = state
            case ["list", items]:
                made = self._made[number] = []
                made += self._each(items)
            case ["deque", items, longest]:
                made = self._made[number] = deque(maxlen=longest)
                made += self._each(items)
            case ["set" | "frozenset" as kind, items]:
                return _COLLECTIONS[kind](self._each(items))
            case ["range" | "slice" as kind, *bounds]:
                return (range if kind == "range" else slice)(*self._each(bounds))
            case ["method", owner, name]:
                return getattr(self.thaw(owner), name)
            case ["global", module, name]:
                return _find(module, name)
            case ["cell", contents]:
                made = self._made[number] = CellType()
                made.cell_contents = self.thaw(contents)
            case ["closure", [module, name, line, instructions], parts]:
                defaults, named_defaults, *cells = self._each(parts)
                outer = _find(module, name.partition(".<locals>")[0])
                alike = [it for it in _nested(outer.__code__) if (it.co_qualname, it.co_code) == (name, instructions)]
                code = sorted(alike, key=lambda it: abs(it.co_firstlineno - line))[0]  # a later release moves lines
                made = FunctionType(code, vars(sys.modules[module]), None, defaults, tuple(cells))
                made.__kwdefaults__ = named_defaults
            case ["tuple", kind, items]:
                return tuple.__new__(_find(*kind), self._each(items))
            case ["dict", kind, factory, keys, values]:
                made = self._made[number] = dict.__new__(_find(*kind))
                if isinstance(made, defaultdict):
                    made.default_factory = self.thaw(factory)
                for key, value in zip(self._each(keys), self._each(values), strict=True):
                    made[key] = value
            case ["object", kind, parts]:
                made = self._made[number] = object.__new__(_find(*kind))
                for name, part in parts.items():
                    object.__setattr__(made, name, self.thaw(part))
            case _:
                raise ValueError(f"unknown form {form[0]!r}")
        return made


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)
