"""The steps between a block's matrix products, on a run of rows that is in the cache.

`ld` is a row stride. Rows are read and written up to their size, never beyond.
"""

import math

from torch import Tensor

from .. import dropout
from ..dropout import GELU, RELU
from .compiler import inline, subroutine
from .functions import dropout_keeps, dropout_keys, normal_cdf_pdf
from .runtime import Address, Struct
from .simd import (
    LANES,
    Ints,
    Pointer,
    Vec,
    as_floats,
    as_ints,
    first_lanes,
    floats_at,
    fma,
    ints_at,
    lane_sum,
    load,
    load_first,
    permute,
    prefetch,
    splat,
    stack_vectors,
    store,
    store_first,
    where,
)

_AHEAD = 1024  # numbers to prefetch ahead


class Dropout(Struct):
    seed: Address  # 0 for no dropout
    threshold: int
    gain: float


class Norm(Struct):
    weight: Address  # 0 for no norm
    bias: Address
    centres: int  # LayerNorm does, RMSNorm does not
    eps: float


def dropout_of(seed: Tensor | None, p: float) -> bytes | None:
    if seed is None:
        return None
    return Dropout.pack(seed=seed, threshold=dropout.threshold(p), gain=dropout.gain(p))


@subroutine
def draw_column_keys(keys: Pointer, drop: Dropout, size: int) -> None:
    if drop.seed:
        for d in range(0, size, LANES):
            store(keys + d, as_floats(dropout_keys(d, ints_at(drop.seed)[1])))


@inline
def _row_key(seed: int, row: int) -> Ints:
    if not seed:
        return as_ints(splat(0.0))
    return as_ints(permute(as_floats(dropout_keys(row, ints_at(seed)[0])), 0))


@inline
def _drop(value: Vec, row_key: Ints, keys: Pointer, threshold: int, gain: float) -> Vec:
    return where(dropout_keeps(row_key, as_ints(load(keys)), threshold), value * gain, 0.0)


@inline
def _fetch(at: Pointer, count: int) -> Vec:
    prefetch(at + _AHEAD)
    return load_first(at, count)


@inline
def _put(at: Pointer, value: Vec, count: int) -> None:
    prefetch(at + _AHEAD)
    store_first(at, value, count)


@inline
def _activated(function: int, x: Vec) -> tuple[Vec, Vec]:
    """The value and the slope."""
    if function == GELU:
        cdf, pdf = normal_cdf_pdf(x)
        return x * cdf, fma(x, pdf, cdf)
    if function == RELU:
        return where(x <= 0.0, 0.0, x), where(x <= 0.0, 0.0, 1.0)
    return x, splat(1.0)


@subroutine
def activate(
    out: Pointer,
    ldo: int,
    x: Pointer,
    ldx: int,
    bias: int,
    kept: int,
    residual: int,
    function: int,
    drop: Dropout,
    keys: Pointer,
    first: int,
    rows: int,
    size: int,
) -> None:
    """`out = residual + dropout(f(x + bias))`, for the rows from number `first` on.

    `kept` receives `x + bias`. It, `bias` and `residual` are addresses of whole tensors, or 0.
    """
    seed, threshold, gain = drop.seed, drop.threshold, drop.gain
    for i in range(rows):
        key, at = _row_key(seed, first + i), (first + i) * size
        for d in range(0, size, LANES):
            value = _fetch(x + (i * ldx + d), size - d)
            if bias:
                value += load_first(floats_at(bias) + d, size - d)
            if kept:
                _put(floats_at(kept) + (at + d), value, size - d)
            value = _activated(function, value)[0]
            if seed:
                value = _drop(value, key, keys + d, threshold, gain)
            if residual:
                value += _fetch(floats_at(residual) + (at + d), size - d)
            _put(out + (i * ldo + d), value, size - d)


@subroutine
def activate_backward(
    dx: Pointer,
    grad: Pointer,
    out: Pointer,
    ld: int,
    x: Pointer,
    ldx: int,
    bias: int,
    gives_out: bool,
    function: int,
    drop: Dropout,
    keys: Pointer,
    first: int,
    rows: int,
    size: int,
) -> None:
    """The gradient of `out = dropout(f(x + bias))`, and perhaps `out` itself."""
    seed, threshold, gain = drop.seed, drop.threshold, drop.gain
    for i in range(rows):
        key = _row_key(seed, first + i)
        for d in range(0, size, LANES):
            at = i * ld + d
            value = _fetch(x + (i * ldx + d), size - d)
            if bias:
                value += load_first(floats_at(bias) + d, size - d)
            value, slope = _activated(function, value)
            slope *= _fetch(grad + at, size - d)
            if seed:
                value = _drop(value, key, keys + d, threshold, gain)
                slope = _drop(slope, key, keys + d, threshold, gain)
            _put(dx + at, slope, size - d)
            if gives_out:
                store_first(out + at, value, size - d)


@inline
def _measure(stats: Pointer, x: Pointer, ld: int, norm: Norm, rows: int, size: int) -> None:
    """For up to LANES rows: the means, what rounding left of them, and the inverse deviations.

    Each step is done for all rows in turn, whose sums then overlap in the processor.
    """
    share, centres = 1 / size, norm.centres
    for i in range(rows):
        total = splat(0.0)
        for d in range(0, size if centres else 0, LANES):
            total += _fetch(x + (i * ld + d), size - d)
        stats[i] = lane_sum(total) * share
    for i in range(rows):
        mean, left, squares = splat(stats[i]), splat(0.0), splat(0.0)
        for d in range(0, size, LANES):
            centred = where(first_lanes(size - d), _fetch(x + (i * ld + d), size - d) - mean, 0.0)
            left, squares = left + centred, fma(centred, centred, squares)
        stats[LANES + i] = lane_sum(left) * share if centres else 0.0
        stats[2 * LANES + i] = lane_sum(squares) * share
    for i in range(rows):
        variance = max(stats[2 * LANES + i] - stats[LANES + i] * stats[LANES + i], 0.0)
        stats[2 * LANES + i] = 1 / math.sqrt(variance + norm.eps)


@subroutine
def normalise(out: Pointer, x: Pointer, ld: int, norm: Norm, rows: int, size: int) -> None:
    """`out`, which is contiguous, is `norm(x)`."""
    stats, weight, bias = stack_vectors(3), floats_at(norm.weight), norm.bias
    for first in range(0, rows, LANES):
        count = min(LANES, rows - first)
        _measure(stats, x + first * ld, ld, norm, count, size)
        for i in range(count):
            mean, left, inverse = stats[i], stats[LANES + i], stats[2 * LANES + i]
            row, to = x + (first + i) * ld, out + (first + i) * size
            for d in range(0, size, LANES):
                value = (load_first(row + d, size - d) - mean - left) * inverse
                value *= load_first(weight + d, size - d)
                if bias:
                    value += load_first(floats_at(bias) + d, size - d)
                _put(to + d, value, size - d)


@subroutine
def normalise_backward(
    dx: Pointer,
    ldd: int,
    grad: Pointer,
    x: Pointer,
    ld: int,
    norm: Norm,
    sums: Pointer,
    width: int,
    rows: int,
    size: int,
) -> None:
    """`grad` is contiguous. The weight's and the bias's gradients add to two rows of `sums`."""
    stats, weight, share = stack_vectors(5), floats_at(norm.weight), 1 / size
    for first in range(0, rows, LANES):
        count = min(LANES, rows - first)
        _measure(stats, x + first * ld, ld, norm, count, size)
        for i in range(count):
            mean, left, inverse = stats[i], stats[LANES + i], stats[2 * LANES + i]
            row, given = x + (first + i) * ld, grad + (first + i) * size
            plain = along = splat(0.0)
            for d in range(0, size, LANES):
                g = _fetch(given + d, size - d)
                value = (load_first(row + d, size - d) - mean - left) * inverse
                store(sums + d, fma(g, value, load(sums + d)))
                store(sums + (width + d), load(sums + (width + d)) + g)
                g *= load_first(weight + d, size - d)
                plain, along = plain + g, fma(g, value, along)
            stats[3 * LANES + i] = lane_sum(plain) * share if norm.centres else 0.0
            stats[4 * LANES + i] = lane_sum(along) * share
        for i in range(count):
            mean, left, inverse = stats[i], stats[LANES + i], stats[2 * LANES + i]
            plain, along = splat(stats[3 * LANES + i]), splat(stats[4 * LANES + i])
            row, given = x + (first + i) * ld, grad + (first + i) * size
            for d in range(0, size, LANES):
                g = load_first(given + d, size - d) * load_first(weight + d, size - d)
                value = (load_first(row + d, size - d) - mean - left) * inverse
                _put(
                    dx + ((first + i) * ldd + d), (g - fma(value, along, plain)) * inverse, size - d
                )


@subroutine
def add_columns(sums: Pointer, x: Pointer, ld: int, rows: int, size: int) -> None:
    """`sums += x.sum(0)`."""
    for d in range(0, size, LANES):
        total = splat(0.0)
        for i in range(rows):
            total += load_first(x + (i * ld + d), size - d)
        store(sums + d, load(sums + d) + total)
