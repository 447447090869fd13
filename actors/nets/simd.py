"""Vector instructions for the kernels: pointers, prefetching, a tile of a matrix product, and a transposition.

LLVM does not vectorise the last two well by itself. They are written in its portable vector types, as wide as the
processor that numba compiles for.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

Pointer = Any
"""To float32, within kernels. `pointer[i]` reads and writes. The array behind it must outlive it."""
Intrinsic = tuple[Signature, Callable[..., object]]
"""What numba's `intrinsic` expects of a function: its signature, and a function that emits its code."""

_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")


def _lanes() -> int:
    if "+avx512f" in _FEATURES:
        return 16
    return 8 if "+avx" in _FEATURES else 4


LANES = _lanes()
"""Floats in a register."""
VECTORS = 4 if "+avx512f" in _FEATURES or "+neon" in _FEATURES else 2
"""Registers across a tile of six rows, whose sums and operands must fit in 32 registers or in 16."""
LINE = 16
"""Floats in a cache line."""

_POINTER = types.CPointer(types.float32)
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INDICES = ir.VectorType(_I32, LANES)


def _at(_: Context, base: types.Type, offset: types.Integer) -> Intrinsic | None:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        start = args[0] if base == _POINTER else context.make_array(base)(context, builder, args[0]).data
        return builder.gep(start, [args[1]])

    if base == _POINTER or (isinstance(base, types.Array) and base.dtype == types.float32 and base.layout == "C"):
        return _POINTER(base, types.int64), emit
    return None


at: Callable[[Pointer, int], Pointer] = intrinsic(_at)
"""`at(base, offset)` points `offset` floats into a C-contiguous float32 array, or past another pointer."""


def _prefetch(_: Context, pointer: types.CPointer) -> Intrinsic:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        read, keep_near, data = _I32(0), _I32(3), _I32(1)
        _Vectors(builder).call("llvm.prefetch.p0", ir.VoidType(), args[0], read, keep_near, data)

    return types.void(_POINTER), emit


prefetch: Callable[[Pointer], None] = intrinsic(_prefetch)
"""Begin to load a cache line, without waiting for it."""


class _Vectors:
    """Emits vector instructions. With a `width`, loads and stores touch only that many lanes."""

    def __init__(self, builder: ir.IRBuilder, width: ir.Value | None = None) -> None:
        self.builder = builder
        self.mask = None
        if width is not None:
            self.mask = builder.icmp_signed("<", _INDICES(list(range(LANES))), self.splat(builder.trunc(width, _I32)))

    def call(self, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
        signature = ir.FunctionType(result, [arg.type for arg in args])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), args)

    def splat(self, scalar: ir.Value) -> ir.Value:
        first = self.builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, _I32(0))
        return self.builder.shuffle_vector(first, first, _INDICES(None))

    def offset(self, pointer: ir.Value, row: ir.Value, stride: ir.Value) -> ir.Value:
        return self.builder.gep(pointer, [self.builder.mul(_I64(row) if isinstance(row, int) else row, stride)])

    def address(self, pointer: ir.Value, vector: int) -> ir.Value:
        return self.builder.bitcast(self.builder.gep(pointer, [_I64(vector * LANES)]), _VECTOR.as_pointer())

    def load(self, pointer: ir.Value, vector: int = 0) -> ir.Value:
        address = self.address(pointer, vector)
        if self.mask is None:
            return self.builder.load(address, align=4)
        return self.call(f"llvm.masked.load.v{LANES}f32.p0", _VECTOR, address, _I32(4), self.mask, _VECTOR(None))

    def store(self, value: ir.Value, pointer: ir.Value, vector: int = 0) -> None:
        address = self.address(pointer, vector)
        if self.mask is None:
            self.builder.store(value, address, align=4)
        else:
            self.call(f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, address, _I32(4), self.mask)


def tile(rows: int, vectors: int) -> Callable[[tuple[object, ...], int, int], None]:
    """Make `f(product, row, column)`, which computes one tile of a product with all its sums in registers.

    `product` is the tuple of `matmul`'s arguments. A tile of one vector stops at the product's last column.
    """

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        _, n, k, a, a_row, a_step, b, b_row, c, c_row, bias, biased, floor = cgutils.unpack_tuple(builder, args[0])
        row, column = args[1:]
        ops = _Vectors(builder, builder.sub(n, column) if vectors == 1 else None)
        a = ops.offset(a, row, a_row)
        c = ops.offset(c, row, c_row)
        b, c, bias = (builder.gep(pointer, [column]) for pointer in (b, c, bias))
        cells = [(i, j) for i in range(rows) for j in range(vectors)]
        sums = {cell: cgutils.alloca_once_value(builder, _VECTOR(None)) for cell in cells}
        with builder.if_then(biased):
            for i, j in cells:
                builder.store(ops.load(bias, j), sums[i, j])
        with cgutils.for_range(builder, k) as loop:
            right = [ops.load(ops.offset(b, loop.index, b_row), j) for j in range(vectors)]
            for i in range(rows):
                left = ops.splat(builder.load(ops.offset(ops.offset(a, loop.index, a_step), i, a_row)))
                for j in range(vectors):
                    total = ops.call(f"llvm.fmuladd.v{LANES}f32", _VECTOR, left, right[j], builder.load(sums[i, j]))
                    builder.store(total, sums[i, j])
        floor = ops.splat(floor)
        for i, j in cells:
            total = builder.load(sums[i, j])
            ops.store(builder.select(builder.fcmp_ordered("<", total, floor), floor, total), ops.offset(c, i, c_row), j)

    def typed(_: Context, product: types.BaseTuple, row: types.Integer, column: types.Integer) -> Intrinsic:
        return types.void(product, types.int64, types.int64), emit

    made: Callable[[tuple[object, ...], int, int], None] = intrinsic(typed)
    return made


def _transpose_square(
    _: Context, source: types.CPointer, source_row: types.Integer, target: types.CPointer, target_row: types.Integer
) -> Intrinsic:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> None:
        ops = _Vectors(builder)
        half = LANES // 2
        rows = [ops.load(ops.offset(args[0], i, args[1])) for i in range(LANES)]
        zips = [_INDICES([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half)]
        for _ in range(LANES.bit_length() - 1):  # log2(LANES) perfect shuffles make a transposition
            rows = [builder.shuffle_vector(rows[i], rows[i + half], lanes) for i in range(half) for lanes in zips]
        for i, row in enumerate(rows):
            ops.store(row, ops.offset(args[2], i, args[3]))

    return types.void(_POINTER, types.int64, _POINTER, types.int64), emit


transpose_square: Callable[[Pointer, int, Pointer, int], None] = intrinsic(_transpose_square)
"""`transpose_square(source, source_row, target, target_row)` transposes LANES x LANES floats, given row strides."""
