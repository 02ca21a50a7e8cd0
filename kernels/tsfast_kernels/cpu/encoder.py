"""The steps between an encoder layer's matrix products, each with its dropout, on the CPU.

Tensors are `[rows, size]` and contiguous.
"""

import math
from typing import Any

from torch import Tensor

from .. import dropout
from ..dropout import GELU, RELU
from ..integers import round_up
from .compiler import inline
from .functions import dropout_keeps, dropout_keys, normal_cdf_pdf
from .matrix import clear
from .runtime import Address, Kernel, Struct, View, parts_for, scratch, share, vectors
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
    lane_sum,
    load,
    load_first,
    permute,
    prefetch,
    splat,
    store,
    store_first,
    where,
)

_AHEAD = 1024  # numbers to prefetch ahead
_RUN = 64  # rows per inner sum of the parameters' gradients


class Args(Struct):
    results = ("out", "normalised", "dresidual")
    x: Address
    residual: Address
    weight: Address
    bias: Address
    normalised: Address
    inverse_deviation: Address
    grad: Address
    out: Address
    dresidual: Address
    memory: View  # the column keys, then what the kernel needs
    rows: int
    size: int
    function: int
    dropout: int
    threshold: int
    row_seed: int
    column_seed: int
    gain: float
    eps: float


@inline
def _start(a: Args, part: int) -> Pointer:
    memory = floats_at(a.memory.address) + part * a.memory.s0
    for d in range(0, a.size, LANES):
        store(memory + d, as_floats(dropout_keys(d, a.column_seed)))
    return memory


@inline
def _fetch(address: int, at: int, count: int) -> Vec:
    prefetch(floats_at(address) + (at + _AHEAD))
    return load_first(floats_at(address) + at, count)


@inline
def _put(address: int, at: int, value: Vec, count: int) -> None:
    prefetch(floats_at(address) + (at + _AHEAD))
    store_first(floats_at(address) + at, value, count)


@inline
def _row_key(a: Args, row: int) -> Ints:
    return as_ints(permute(as_floats(dropout_keys(row, a.row_seed)), 0))


@inline
def _drop(a: Args, value: Vec, row_key: Ints, column_keys: Pointer) -> Vec:
    if not a.dropout:
        return value
    return where(
        dropout_keeps(row_key, as_ints(load(column_keys)), a.threshold), value * a.gain, 0.0
    )


@Kernel
def _activation(a: Args, part: int, parts: int) -> None:
    """With `grad`, the backward pass."""
    keys, size = _start(a, part), a.size
    for row in range(*share(a.rows, part, parts)):
        key = _row_key(a, row)
        for d in range(0, size, LANES):
            at = row * size + d
            x = _fetch(a.x, at, size - d)
            cdf, pdf = splat(1.0), splat(0.0)
            if a.function == GELU:
                cdf, pdf = normal_cdf_pdf(x)
            elif a.function == RELU:
                cdf = where(x <= 0.0, 0.0, 1.0)
            value = x * cdf
            if a.grad:
                value = _fetch(a.grad, at, size - d) * fma(x, pdf, cdf)
            _put(a.out, at, _drop(a, value, key, keys + d), size - d)


@Kernel
def _add_norm(a: Args, part: int, parts: int) -> None:
    keys, size, width = _start(a, part), a.size, vectors(a.size) * LANES
    start, stop = share(a.rows, part, parts)
    # Each step is done for a few rows in turn, whose sums then overlap in the processor.
    sums, stats = keys + width, keys + (width + LANES * width)
    for first in range(start, stop, LANES):
        count = min(LANES, stop - first)
        for i in range(count):
            key, total = _row_key(a, first + i), splat(0.0)
            for d in range(0, size, LANES):
                at = (first + i) * size + d
                value = _drop(a, _fetch(a.x, at, size - d), key, keys + d)
                value += _fetch(a.residual, at, size - d)
                store(sums + (i * width + d), value)
                total += value
            stats[i] = lane_sum(total) / size
        for i in range(count):
            mean, left, total = splat(stats[i]), splat(0.0), splat(0.0)
            for d in range(0, size, LANES):
                centred = where(first_lanes(size - d), load(sums + (i * width + d)) - mean, 0.0)
                store(sums + (i * width + d), centred)
                left, total = left + centred, fma(centred, centred, total)
            stats[i] = lane_sum(left) / size  # what rounding left of the mean
            variance = max(lane_sum(total) / size - stats[i] * stats[i], 0.0)
            floats_at(a.inverse_deviation)[first + i] = 1 / math.sqrt(variance + a.eps)
        for i in range(count):
            inverse = splat(floats_at(a.inverse_deviation)[first + i])
            for d in range(0, size, LANES):
                at, value = (
                    (first + i) * size + d,
                    (load(sums + (i * width + d)) - stats[i]) * inverse,
                )
                _put(a.normalised, at, value, size - d)
                value *= load_first(floats_at(a.weight) + d, size - d)
                if a.bias:
                    value += load_first(floats_at(a.bias) + d, size - d)
                _put(a.out, at, value, size - d)


@Kernel
def _add_norm_backward(a: Args, part: int, parts: int) -> None:
    keys, size, width = _start(a, part), a.size, vectors(a.size) * LANES
    totals, sums = keys + width, keys + 3 * width
    weight, start_stop = floats_at(a.weight), share(a.rows, part, parts)
    for row in range(*start_stop):
        grad, normalised = floats_at(a.grad) + row * size, floats_at(a.normalised) + row * size
        plain = along = splat(0.0)
        for d in range(0, size, LANES):
            g, value = (
                _fetch(a.grad, row * size + d, size - d),
                _fetch(a.normalised, row * size + d, size - d),
            )
            store(sums + d, fma(g, value, load(sums + d)))
            store(sums + (width + d), load(sums + (width + d)) + g)
            g *= load_first(weight + d, size - d)
            plain, along = plain + g, fma(g, value, along)
        plain, along = splat(lane_sum(plain) / size), splat(lane_sum(along) / size)
        key, inverse = _row_key(a, row), splat(floats_at(a.inverse_deviation)[row])
        for d in range(0, size, LANES):
            g = load_first(grad + d, size - d) * load_first(weight + d, size - d)
            g = (g - fma(load_first(normalised + d, size - d), along, plain)) * inverse
            _put(a.dresidual, row * size + d, g, size - d)
            if a.out:
                _put(a.out, row * size + d, _drop(a, g, key, keys + d), size - d)
        if row % _RUN == 0 or row == start_stop[1] - 1:
            for d in range(0, 2 * width, LANES):
                store(totals + d, load(totals + d) + load(sums + d))
            clear(sums, 2 * width)


def _launch(
    kernel: Kernel, like: Tensor, seed: Tensor | None, p: float, spare_rows: int, **fields: Any
) -> Tensor:
    """Returns the scratch memory: per thread, a row of column keys and `spare_rows` more."""
    rows, size = like.shape
    parts, width = parts_for(2 * rows * size, rows), round_up(size, LANES)
    memory = scratch(parts, (1 + spare_rows) * width)
    if seed is not None:
        fields["row_seed"], fields["column_seed"] = seed.tolist()
        fields.update(dropout=1, threshold=dropout.threshold(p), gain=dropout.gain(p))
    kernel(parts, **fields, rows=rows, size=size, memory=memory)
    return memory


def activation(
    x: Tensor, grad: Tensor | None, seed: Tensor | None, p: float, function: int, out: Tensor
) -> None:
    """`out = dropout(f(x))`, or with `grad` the gradient of `x`."""
    _launch(_activation, x, seed, p, 0, x=x, grad=grad, function=function, out=out)


def add_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    p: float,
    eps: float,
    out: Tensor,
    normalised: Tensor,
    inverse_deviation: Tensor,
) -> None:
    inputs = {"x": x, "residual": residual, "weight": weight, "bias": bias, "eps": eps}
    outputs = {"out": out, "normalised": normalised, "inverse_deviation": inverse_deviation}
    _launch(_add_norm, x, seed, p, LANES + 1, **inputs, **outputs)


def add_norm_backward(
    grad: Tensor,
    weight: Tensor,
    seed: Tensor | None,
    p: float,
    normalised: Tensor,
    inverse_deviation: Tensor,
    dx: Tensor | None,
    dresidual: Tensor,
) -> Tensor:
    """Fills `dx` and `dresidual`. Returns `[2, size]`: the gradients of weight and bias."""
    saved = {"weight": weight, "normalised": normalised, "inverse_deviation": inverse_deviation}
    memory = _launch(
        _add_norm_backward, grad, seed, p, 4, **saved, grad=grad, out=dx, dresidual=dresidual
    )
    size = grad.shape[1]
    width = round_up(size, LANES)
    return memory[:, width : 3 * width].sum(0).view(2, width)[:, :size]
