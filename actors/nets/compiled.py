"""Decorators that compile numeric functions with numba, and cache them on disk."""

import sys
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar, cast

import numba
from llvmlite.binding import Linkage
from numba.core.base import BaseContext
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Context
from numba.extending import register_jitable

from midstride.runtime.errors import BadInput

Function = TypeVar("Function", bound=Callable[..., object])

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning, so that divergence shows.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "error_model": "numpy", "no_cfunc_wrapper": True}
_INNER: set[int] = set()
"""The ids of the functions that `inner` has decorated."""


class _Library(JITCodeLibrary):  # type: ignore[misc]
    """Makes the callees that were linked into a kernel private to it."""

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.name.startswith("_ZN") and function.linkage == Linkage.linkonce_odr:
                function.linkage = Linkage.internal
        super()._optimize_final_module()


class _SelfContained(Compiler):  # type: ignore[misc]
    """Gives a kernel private copies of its callees.

    Each copy of a callee may order its sums differently, and a shared name means whichever was loaded first. A seed
    would then give other weights in a process that has just compiled than in one that loads from the cache.
    """

    def __init__(self, typing: Context, target: BaseContext, _: None, *rest: object) -> None:
        library = _Library(target.codegen(), "kernel")
        library.enable_object_caching()
        super().__init__(typing, target, library, *rest)


def kernel(function: Function) -> Function:
    """Compile at the first call, from Python or from another kernel, and cache on disk. Indices are not checked.

    numba's own cache misses an edit to a callee in another file. Here the cache entry is named after the source of
    every module that the function's module imports kernels from, by `from module import name`.
    """
    function.__qualname__ += f"_{_stamp(function.__module__):08x}"
    try:
        dispatcher = numba.njit(cache=True, _nrt=True, pipeline_class=_SelfContained, **_OPTIONS)(function)
    except RuntimeError as error:  # nothing is compiled yet: this is only about the cache
        raise BadInput(
            "Compiled kernels cannot be stored, in the installation or in ~/.cache. "
            "Set the environment variable NUMBA_CACHE_DIR to a folder that you can write to."
        ) from error
    # numba would otherwise compile again for each constant that a caller passes.
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(numba.types.unliteral, args)), kws)
    return cast(Function, dispatcher)


def unchecked(compiled: Function) -> Function:
    """Wrap a kernel that Python always calls with the same types, so that numba works them out only once.

    That saves 0.1 µs for each array in a tuple. Other types would be misread, so pass no array that a user made.
    """
    entry: Callable[..., object] | None = None

    def call(*arguments: object) -> object:
        nonlocal entry
        if entry is None:
            entry = cast(Dispatcher, compiled).compile(tuple(map(numba.typeof, arguments)))
        return entry(*arguments)

    return cast(Function, call)


def inner(function: Function) -> Function:
    """A function that only kernels call. It may take pointers, and may neither allocate nor return an array."""
    _INNER.add(id(function))
    return cast(Function, register_jitable(_nrt=False, **_OPTIONS)(function))


@cache
def _stamp(module: str) -> int:
    """A checksum of a module's source, and of the modules that it imports compiled functions from."""
    names = vars(sys.modules[module])
    compiled = [value for value in names.values() if id(value) in _INNER or type(value).__module__.startswith("numba.")]
    used = {function.__module__ for function in compiled}
    ours = sorted(name for name in used - {module} if name.startswith("midstride."))
    source = Path(names["__file__"]).read_bytes() + Path(__file__).read_bytes()
    return zlib.crc32(source + repr([_stamp(name) for name in ours]).encode())
