"""A model of the world, as the search calls it: a C function, so that one compiled search serves every model.

The function works on an array, `exchange`: [state, action, next state, reward, terminated, parameters]. Behind it is
the step function as numba compiled it or, where numba cannot, a call back into Python.
"""

import ctypes
import inspect
import warnings
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import SupportsFloat

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, overload, register_jitable

from midstride.actors.nets.compiled import inner
from midstride.actors.nets.simd import Intrinsic, Pointer
from midstride.runtime.arrays import Array
from midstride.runtime.errors import BadInput, explain

StepResult = tuple[Sequence[float] | Array, SupportsFloat, bool]
Step = Callable[..., StepResult]
"""`step(state, action)` returns the next state, the reward, and whether the episode terminated."""

_LARGEST = float(np.finfo(np.float32).max)
_SIGNATURE = types.int64(types.CPointer(types.float64), types.int64, types.int64)
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class Model:
    """A step function, made callable from the compiled search.

    Args:
        step: see `Step`.
        state_size: the length of a state.
        parameters: only for the models that come with midstride, whose `step` takes them as a third argument.
            Their compiled form is cached on disk.
    """

    def __init__(self, step: Step, state_size: int, parameters: Sequence[float] | None = None) -> None:
        self.exchange = np.concatenate([np.zeros(2 * state_size + 3), parameters or ()])
        self._step = getattr(step, "py_func", step)  # the user may have decorated it with numba.njit
        self._size = state_size
        self._extra_arguments = () if parameters is None else (np.array(parameters, float),)
        self._error: BaseException | None = None
        self.why_slow = "it is not a plain function"
        """Why numba could not compile it, or ""."""
        compiled = None
        if inspect.isfunction(self._step):
            compiled, self.why_slow = _compile(self._step, parameters is not None)
        self.compiled = compiled is not None
        self._function = _CALLBACK(self._call_python) if compiled is None else compiled.ctypes
        self.address = ctypes.cast(self._function, ctypes.c_void_p).value or 0
        """Of the C function. It is valid for as long as this object lives."""

    def explain_failure(self) -> str:
        """A sentence for the user, about the last call."""
        if self.compiled:  # compiled code keeps no exception, so repeat the call in Python
            self._call_python()
        error = self._error
        self._error = None
        if error and not isinstance(error, Exception):  # such as KeyboardInterrupt
            raise error
        state = np.array2string(self.exchange[: self._size], precision=4, threshold=12, separator=", ")
        cause = explain(error) if error else "it returned NaN or infinity"
        return f"The model failed on action {self.exchange[self._size]:.0f} in state {state}: {cause.rstrip('.')}."

    def _call_python(self, *_: object) -> int:
        """Take one step in Python, within `exchange`. Returns 1, or 0 if it failed."""
        size = self._size
        exchange = self.exchange
        try:
            result = self._step(exchange[:size].copy(), int(exchange[size]), *self._extra_arguments)
            if not isinstance(result, tuple | list) or len(result) != 3:
                raise BadInput("it must return (next_state, reward, terminated)")
            if np.size(result[0]) != size:
                raise BadInput(f"its next state must have {size} values, and has {np.size(result[0])}")
            exchange[size + 1 : 2 * size + 1] = result[0]
            exchange[2 * size + 1], exchange[2 * size + 2] = result[1:]
        except BaseException as error:  # an exception cannot pass through the C function
            self._error = error
            return 0
        return 1


@cache
def _compile(step: FunctionType, bundled: bool) -> tuple[CFunc | None, str]:
    """The step function as a C function, or None and the reason why numba refused it."""

    def call_bundled(pointer: Pointer, size: int, length: int) -> int:
        exchange = numba.carray(pointer, length)
        return _store(exchange, size, step(exchange[:size], int(exchange[size]), exchange[2 * size + 3 :]))

    def call_own(pointer: Pointer, size: int, length: int) -> int:
        exchange = numba.carray(pointer, length)
        for i in range(size):  # it may change the state that it is given
            exchange[size + 1 + i] = exchange[i]
        try:
            return _store(exchange, size, step(exchange[size + 1 : 2 * size + 1], int(exchange[size])))
        except Exception:
            return 0

    if bundled:
        register_jitable(step)
        # numba's cache would miss an edit to the step function's file.
        call_bundled.__qualname__ = f"{step.__name__}_{zlib.crc32(Path(inspect.getfile(step)).read_bytes()):08x}"
        return numba.cfunc(_SIGNATURE, cache=True)(call_bundled), ""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _register_with_helpers(step, set())
            return numba.cfunc(_SIGNATURE)(call_own), ""
    except Exception as error:  # of many types, and none says that the function is wrong
        return None, _why_refused(error)


def _why_refused(error: Exception) -> str:
    """The line of numba's long message that tells the user the most."""
    if "scipy" in str(error):
        return "numba needs scipy for matrix products: pip install scipy"
    for line in map(str.strip, str(error).splitlines()):
        if line.startswith(("Untyped", "Unknown", "Use of", "Unsupported")):
            return line[:200]
    return type(error).__name__


def _register_with_helpers(function: FunctionType, seen: set[FunctionType]) -> None:
    """Let numba compile a function of the user's, and the functions of its file that it calls."""
    seen.add(function)
    register_jitable(boundscheck=True)(function)
    for name in function.__code__.co_names:
        called = function.__globals__.get(name)
        if inspect.isfunction(called) and called.__globals__ is function.__globals__ and called not in seen:
            _register_with_helpers(called, seen)


def _store(exchange: Array, size: int, result: object) -> int:
    """Within compiled code, copy a step's result into the exchange. Returns 0 if the next state's length is wrong."""
    raise NotImplementedError


@overload(_store)  # type: ignore[untyped-decorator]
def _typed_store(exchange: types.Array, size: types.Integer, result: types.BaseTuple) -> Callable[..., int]:
    """Choose `_store`'s code by the type of the result. numba requires the same signature in all three functions."""
    mixed = isinstance(result[0], types.Tuple)  # a next state of ints and floats, which numba cannot loop over

    def store(exchange: types.Array, size: types.Integer, result: types.BaseTuple) -> int:
        state, exchange[2 * size + 1], exchange[2 * size + 2] = result
        if len(state) != size:
            return 0
        place = size + 1
        for value in state:
            exchange[place] = value
            place += 1
        return 1

    def store_mixed(exchange: types.Array, size: types.Integer, result: types.BaseTuple) -> int:
        return _store(exchange, size, (np.array(result[0], np.float64), result[1], result[2]))

    return store_mixed if mixed else store


def _typed_call(_: Context, address: types.Integer, exchange: types.Array, size: types.Integer) -> Intrinsic:
    """Within compiled code, call the C function at `address`."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        array = context.make_array(exchange)(context, builder, args[1])
        whole = ir.IntType(64)
        function = builder.inttoptr(args[0], ir.FunctionType(whole, [array.data.type, whole, whole]).as_pointer())
        return builder.call(function, [array.data, args[2], array.nitems])

    return types.int64(types.int64, exchange, types.int64), emit


_call = intrinsic(_typed_call)


@inner
def advance(address: int, exchange: Array, state: Array, action: int) -> bool:
    """Take one step, into the exchange, and say whether it gave finite numbers."""
    size = len(state)
    for i in range(size):
        exchange[i] = state[i]
    exchange[size] = action
    sound = _call(address, exchange, size) != 0
    for i in range(size + 1, 2 * size + 3):
        sound &= abs(exchange[i]) <= _LARGEST
    return bool(sound)
