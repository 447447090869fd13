"""Products of small float32 matrices, within kernels.

A network's matrices fit in the cache, so these skip the packing and the call overhead of BLAS, and fuse the bias and
the ReLU. Strides count floats.
"""

import numpy as np

from midstride.actors.nets.compiled import inner
from midstride.actors.nets.simd import LANES, VECTORS, Pointer, at, tile, transpose_square

_PANEL = LANES * VECTORS
_wide_6, _wide_4, _wide_1 = tile(6, VECTORS), tile(4, VECTORS), tile(1, VECTORS)
_narrow_8, _narrow_1 = tile(8, 1), tile(1, 1)


@inner
def matmul(
    m: int, n: int, k: int,
    a: Pointer, a_row: int, a_step: int,
    b: Pointer, b_row: int,
    c: Pointer, c_row: int,
    bias: Pointer, biased: bool, floor: np.float32,
) -> None:  # fmt: skip
    """c[m, n] = max(a[m, k] @ b[k, n] + bias[n], floor), with a[i, p] at `i * a_row + p * a_step`.

    `bias` is read only if `biased`.
    """
    if n == 1 and a_step == 1 and b_row == 1:  # a tile would use one lane of each vector
        for i in range(m):
            total = bias[0] if biased else np.float32(0)
            for p in range(k):
                total += a[i * a_row + p] * b[p]
            c[i * c_row] = floor if total < floor else total
        return
    if n == 1 and a_row == 1 and c_row == 1 and not biased:  # the same, so compute cᵀ = bᵀ @ aᵀ
        m, n, a, a_step, b, b_row = n, m, b, b_row, a, a_step
    product = (m, n, k, a, a_row, a_step, b, b_row, c, c_row, bias, biased, floor)
    column = 0
    while column < n:
        row = 0
        if n - column >= _PANEL:
            while m - row >= 6:
                _wide_6(product, row, column)
                row += 6
            if m - row >= 4:
                _wide_4(product, row, column)
                row += 4
            while row < m:
                _wide_1(product, row, column)
                row += 1
            column += _PANEL
        else:
            while m - row >= 8:
                _narrow_8(product, row, column)
                row += 8
            while row < m:
                _narrow_1(product, row, column)
                row += 1
            column += LANES


@inner
def copy(count: int, source: Pointer, target: Pointer) -> None:
    """Through pointers the loop vectorises, which an array's check for negative indices prevents."""
    for i in range(count):
        target[i] = source[i]


@inner
def transpose(m: int, n: int, source: Pointer, target: Pointer) -> None:
    """target[n, m] = source[m, n]ᵀ. Both are contiguous."""
    whole_m, whole_n = m - m % LANES, n - n % LANES
    for i in range(0, whole_m, LANES):
        for j in range(0, whole_n, LANES):
            transpose_square(at(source, i * n + j), n, at(target, j * m + i), m)
    for j in range(n):
        for i in range(whole_m if j < whole_n else 0, m):
            target[j * m + i] = source[i * n + j]
