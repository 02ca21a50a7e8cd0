"""Small dense matrices in cache: products, copies and transposes. `ld` is a row stride."""

import itertools
from typing import Any

from numba import types
from numba.core import cgutils

from . import simd
from .compiler import inline, subroutine
from .simd import FLOATS, I64, INDEX, IR_INTS, IR_VEC, LANES, Pointer, load_first, store, where

# The register tile: 24 accumulators of 32 registers with AVX-512, else 12 of 16.
TILE_ROWS = 8 if LANES == 16 else 4
TILE_VECTORS = 3
FEW = 8  # columns of `dot_rows`
_ROWS_AHEAD = 16


def _emit_tile(builder: Any, rows: int, width: int, operands: tuple[Any, ...]) -> None:
    c, ldc, addend, lda, a, a_row, a_step, b, ldb, depth = operands

    def at(pointer: Any, index: Any, stride: Any, offset: int = 0) -> Any:
        return builder.gep(pointer, [builder.add(builder.mul(index, stride), I64(offset))])

    cells = [(row, vector) for row in range(rows) for vector in range(width)]
    sums = {cell: cgutils.alloca_once_value(builder, IR_VEC(None)) for cell in cells}
    with cgutils.for_range(builder, depth) as loop:
        right = [simd.emit_load(builder, at(b, loop.index, ldb, v * LANES)) for v in range(width)]
        column = at(a, loop.index, a_step)
        for row in range(rows):
            left = simd.emit_splat(builder, builder.load(at(column, I64(row), a_row)))
            for vector in range(width):
                total = sums[row, vector]
                builder.store(
                    simd.emit_fma(builder, left, right[vector], builder.load(total)), total
                )
    with builder.if_then(builder.icmp_signed("!=", lda, I64(0))):
        for (row, vector), total in sums.items():
            before = simd.emit_load(builder, at(addend, I64(row), lda, vector * LANES))
            builder.store(builder.fadd(builder.load(total), before), total)
    for (row, vector), total in sums.items():
        simd.emit_store(builder, at(c, I64(row), ldc, vector * LANES), builder.load(total))


@simd.primitive(types.void(INDEX, INDEX, *[FLOATS, INDEX] * 3, INDEX, FLOATS, INDEX, INDEX))
def _panel(builder: Any, rows: Any, width: Any, *operands: Any) -> None:
    """All rows of a product that is `width` vectors wide."""
    matrices, rest = list(zip(operands[0:6:2], operands[1:6:2], strict=True)), operands[6:]
    whole = builder.and_(rows, I64(-TILE_ROWS))
    for vectors in range(1, TILE_VECTORS + 1):
        with builder.if_then(builder.icmp_signed("==", width, I64(vectors))):
            for start, stop, step in ((I64(0), whole, TILE_ROWS), (whole, rows, 1)):
                with cgutils.for_range_slice(builder, start, stop, I64(step)) as (row, _):
                    moved = [(builder.gep(m, [builder.mul(row, ld)]), ld) for m, ld in matrices]
                    _emit_tile(builder, step, vectors, (*itertools.chain(*moved), *rest))


@subroutine
def matmul_onto(
    c: Pointer,
    ldc: int,
    addend: Pointer,
    lda: int,
    a: Pointer,
    a_row: int,
    a_step: int,
    b: Pointer,
    ldb: int,
    rows: int,
    width: int,
    depth: int,
) -> None:
    """`c = addend + a @ b`: `[rows, depth]` times `[depth, width vectors]`.

    An `lda` of 0 adds nothing. `a` has any strides. Rows past a multiple of TILE_ROWS are slower.
    """
    done = 0
    while done < width:
        step = 2 if width - done == 4 else min(width - done, TILE_VECTORS)
        at = done * LANES
        _panel(rows, step, c + at, ldc, addend + at, lda, a, a_row, a_step, b + at, ldb, depth)
        done += step


@inline
def matmul(
    c: Pointer,
    ldc: int,
    a: Pointer,
    a_row: int,
    a_step: int,
    b: Pointer,
    ldb: int,
    rows: int,
    width: int,
    depth: int,
    accumulate: bool,
) -> None:
    """`c = a @ b`, or `c += a @ b`."""
    matmul_onto(c, ldc, c, ldc if accumulate else 0, a, a_row, a_step, b, ldb, rows, width, depth)


def _emit_swap(builder: Any, x: Any, y: Any, bit: int) -> list[Any]:
    """Trades the lanes of `x` whose number has that bit for the lanes of `y` that lack it."""
    orders = (
        [LANES + lane - bit + own if lane & bit else lane + own for lane in range(LANES)]
        for own in (0, bit)
    )
    return [builder.shuffle_vector(x, y, IR_INTS(order)) for order in orders]


@simd.primitive(simd.VEC(FLOATS, FLOATS, INDEX))
def _dots(builder: Any, a: Any, b: Any, ld: Any) -> Any:
    """Lane `FEW * i + j` is `a[i] · b[j]`, over whole rows."""

    def row(pointer: Any, number: int, at: Any) -> Any:
        offset = builder.add(builder.mul(ld, I64(number)), at)
        return simd.emit_load(builder, builder.gep(pointer, [offset]))

    sums = [cgutils.alloca_once_value(builder, IR_VEC(None)) for _ in range(LANES)]
    with cgutils.for_range_slice(builder, I64(0), ld, I64(LANES)) as (at, _):
        for lane, total in enumerate(sums):
            factors = row(a, lane // FEW, at), row(b, lane % FEW, at)
            builder.store(simd.emit_fma(builder, *factors, builder.load(total)), total)
    level = [builder.load(total) for total in sums]
    while half := len(level) // 2:
        pairs = zip(level[:half], level[half:], strict=True)
        level = [builder.fadd(*_emit_swap(builder, x, y, half)) for x, y in pairs]
    return level[0]


@subroutine
def dot_rows(c: Pointer, ldc: int, a: Pointer, b: Pointer, ld: int, rows: int, count: int) -> None:
    """`c = a @ b[:count].T` for an even number of rows and a `count` of at most FEW.

    With so few columns, vectors run along the rows of `a` and `b`, and neither is transposed.
    Zeros fill the rest of each row's vector.
    """
    for i in range(0, rows, LANES // FEW):
        dots = _dots(a + i * ld, b, ld)
        for n in range(LANES // FEW):
            own = simd.permute(dots, simd.lane_numbers() + n * FEW)
            store(c + (i + n) * ldc, where(simd.first_lanes(count), own, 0.0))


@simd.primitive(types.void(FLOATS, INDEX, FLOATS, INDEX))
def _transpose_whole(builder: Any, target: Any, ldt: Any, source: Any, lds: Any) -> None:
    def rows(pointer: Any, ld: Any) -> list[Any]:
        return [builder.gep(pointer, [builder.mul(ld, I64(row))]) for row in range(LANES)]

    block = [simd.emit_load(builder, row) for row in rows(source, lds)]
    for bit in (1 << level for level in range(LANES.bit_length() - 1)):
        for n in (n for n in range(LANES) if not n & bit):
            block[n], block[n + bit] = _emit_swap(builder, block[n], block[n + bit], bit)
    for row, value in zip(rows(target, ldt), block, strict=True):
        simd.emit_store(builder, row, value)


@subroutine
def transpose(
    target: Pointer, ldt: int, source: Pointer, lds: int, rows: int, columns: int, padded: bool
) -> None:
    """`target[j, i] = source[i, j]`. With `padded`, zeros fill each row's last vector."""
    edge = simd.stack_vectors(LANES)
    for i in range(0, rows, LANES):
        for j in range(0, columns, LANES):
            to, start = target + (j * ldt + i), source + (i * lds + j)
            if rows - i >= LANES and columns - j >= LANES:
                _transpose_whole(to, ldt, start, lds)
                continue
            for n in range(LANES):
                lanes = columns - j if n < rows - i else 0
                store(edge + n * LANES, load_first(start + min(n, rows - i - 1) * lds, lanes))
            _transpose_whole(edge, LANES, edge, LANES)
            for n in range(min(LANES, columns - j)):
                value = simd.load(edge + n * LANES)
                simd.store_first(to + n * ldt, value, LANES if padded else rows - i)


@subroutine
def pack(
    target: Pointer,
    ldt: int,
    source: Pointer,
    row_stride: int,
    column_stride: int,
    rows: int,
    columns: int,
    factor: float,
) -> None:
    """`target = factor * source` from any strides. Zeros fill each row's last vector."""
    if column_stride == 1 or columns == 1:
        whole, ahead = columns // LANES * LANES, _ROWS_AHEAD * row_stride
        for i in range(rows):
            row, to = source + i * row_stride, target + i * ldt
            for j in range(0, whole, LANES):
                simd.prefetch(row + (ahead + j))
                store(to + j, simd.load(row + j) * factor)
            if whole < columns:
                simd.prefetch(row + (ahead + whole))
                store(to + whole, load_first(row + whole, columns - whole) * factor)
        return
    if column_stride == 0:  # the gradient of a sum or a mean
        for i in range(rows):
            for j in range(0, columns, LANES):
                store(target + (i * ldt + j), source[i * row_stride])
    elif row_stride == 1:
        transpose(target, ldt, source, column_stride, columns, rows, True)
    else:
        for i in range(rows):
            for j in range(columns):
                target[i * ldt + j] = source[i * row_stride + j * column_stride]
    for i in range(rows):
        for j in range(0, columns, LANES):
            at = target + (i * ldt + j)
            store(at, where(simd.first_lanes(columns - j), simd.load(at) * factor, 0.0))


@subroutine
def unpack(target: Pointer, ldt: int, source: Pointer, lds: int, rows: int, columns: int) -> None:
    """`target = source`, from padded rows to exact ones."""
    for i in range(rows):
        for j in range(0, columns, LANES):
            simd.store_first(target + (i * ldt + j), simd.load(source + (i * lds + j)), columns - j)


@subroutine
def clear(target: Pointer, count: int) -> None:
    """Zeroes `count` numbers, rounded up to whole vectors."""
    for at in range(0, count, LANES):
        store(target + at, 0.0)
