"""The moving average on CPUs.

Unlike a running sum, neither kernel subtracts anything, so a NaN or a huge value touches only the
windows that hold it. Beyond the ends of a series lie their copies, or zeros for a gradient.
"""

import functools

from torch import Tensor

from ..integers import ceil_div, power_of_two, round_up
from ..smoothing import Average, extent_of, laid_out_like
from .compiler import inline
from .runtime import TENSOR, Address, Kernel, Launch, Struct, View, parts_for, planned, share
from .simd import (
    LANES,
    SLIDES,
    Pointer,
    Vec,
    floats_at,
    fma,
    lane_numbers,
    load,
    load_first,
    permute,
    prefetch,
    splat,
    store,
    store_few,
    store_first,
    where,
)

_BACK_1, _BACK_2, _BACK_4, _BACK_8 = (SLIDES[LANES - lanes] for lanes in (1, 2, 4, 8))
Sums = tuple[Vec, Vec, Vec, Vec]
_AHEAD = 512  # numbers to prefetch
_WIDEST_IN_ROWS = 64 * LANES  # the row kernel's time grows with the size


class Args(Struct):
    x: Address
    out: Address
    memory: View
    rows: int
    steps: int
    columns: int
    size: int
    chunk_steps: int
    chunks: int
    ring: int  # a power of two: the numbers that the row kernel remembers
    backward: int


@inline
def _chunk_at(a: Args, item: int) -> tuple[Pointer, Pointer, int, int]:
    """The item's row in both tensors, and its range of steps."""
    row, chunk = (item, 0) if a.chunks == 1 else (item // a.chunks, item % a.chunks)
    at, start = row * a.steps * a.columns, chunk * a.chunk_steps
    return floats_at(a.x) + at, floats_at(a.out) + at, start, min(start + a.chunk_steps, a.steps)


@inline
def _add_padding_share(a: Args, x: Pointer, out: Pointer, start: int, stop: int) -> None:
    """The gradient of an end, which also stands in for the steps beyond it."""
    radius, columns = a.size // 2, a.columns
    for wanted, end, step in ((start == 0, 0, columns), (stop == a.steps, a.steps - 1, -columns)):
        for column in range(0, columns if wanted else 0, LANES):
            at, count = end * columns + column, min(columns - column, LANES)
            inward, total = splat(0.0), splat(0.0)
            for t in range(radius):  # step t is counted radius - t times
                inward += load_first(x + (at + t * step), count)
                total += inward
            store_first(out + at, fma(total, 1.0 / a.size, load_first(out + at, count)), count)


@inline
def _steps_from(x: Pointer, t: int, steps: int, first: Vec, last: Vec) -> Vec:
    if 0 <= t <= steps - LANES:
        return load(x + t)
    if t <= -LANES or t >= steps:
        return first if t < 0 else last
    base = max(t, 0)
    count, lanes = min(steps - base, LANES), lane_numbers() + (t - base)
    inside = permute(load_first(x + base, count), lanes)
    return where(lanes < 0, first, where(lanes >= count, last, inside))


@inline
def _advance(
    old: Sums, held: Sums, sum_1: Vec, size: int, ring: Pointer, t: int, wrap: int
) -> tuple[Sums, Sums, Vec]:
    """The sums of the `size` steps up to each lane, and what the next vector needs of this one.

    Sums of 2, 4, 8... steps add up to the size in binary. The ring remembers those of LANES steps.
    """
    sum_2 = sum_1 + _BACK_1(old[0], sum_1)
    sum_4 = sum_2 + _BACK_2(old[1], sum_2)
    sum_8 = sum_4 + _BACK_4(old[2], sum_4)
    high = sum_8 + _BACK_8(old[3], sum_8) if LANES == 16 else sum_8
    if size < LANES:
        high = splat(0.0)
    elif size >= 2 * LANES:
        store(ring + (t & wrap), high)
        for back in range(LANES, size - LANES + 1, LANES):
            high += load(ring + ((t - back) & wrap))
    to_8 = _BACK_8(held[3], high) + sum_8 if LANES == 16 and size & 8 else high
    to_4 = _BACK_4(held[2], to_8) + sum_4 if size & 4 else to_8
    to_2 = _BACK_2(held[1], to_4) + sum_2 if size & 2 else to_4
    total = _BACK_1(held[0], to_2) + sum_1
    return (sum_1, sum_2, sum_4, sum_8), (to_2, to_4, to_8, high), total


@functools.cache
def _row_kernel(low_bits: int) -> Kernel[Args]:
    """A vector holds LANES steps. `low_bits` is the size modulo LANES."""

    def average_rows(a: Args, part: int, parts: int) -> None:
        ring, wrap = floats_at(a.memory.address) + part * a.memory.s0, a.ring - 1
        size, steps, factor = a.size // LANES * LANES | low_bits, a.steps, splat(1.0 / a.size)
        radius, zero = size // 2, splat(0.0)
        for item in range(*share(a.rows * a.chunks, part, parts)):
            x, out, start, stop = _chunk_at(a, item)
            first, last = (zero, zero) if a.backward else (splat(x[0]), splat(x[steps - 1]))
            old = held = zero, zero, zero, zero
            t, inner_stop = start - (size + LANES - 2) // LANES * LANES, min(stop, steps - radius)
            while t < stop:
                value = _steps_from(x, t + radius, steps, first, last)
                old, held, total = _advance(old, held, value, size, ring, t, wrap)
                if t >= start:
                    store_first(out + t, total * factor, min(stop - t, LANES))
                t += LANES
                while start <= t <= inner_stop - LANES:
                    prefetch(x + (t + _AHEAD))
                    prefetch(out + (t + _AHEAD))
                    old, held, total = _advance(
                        old, held, load(x + (t + radius)), size, ring, t, wrap
                    )
                    store(out + t, total * factor)
                    t += LANES
            if a.backward:
                _add_padding_share(a, x, out, start, stop)

    return Kernel(average_rows)


@inline
def _step(
    x: Pointer, t: int, steps: int, columns: int, count: int, zeros: int, inside: bool
) -> Vec:
    if inside or 0 <= t < steps:
        return load_first(x + t * columns, count)
    return splat(0.0) if zeros else load_first(x + (0 if t < 0 else steps - 1) * columns, count)


@inline
def _average_run(
    a: Args, suffixes: Pointer, x: Pointer, out: Pointer, run: int, length: int, inside: bool
) -> None:
    """`length` steps from `run` on. With `inside`, none of their windows passes an end."""
    size, steps, columns, zeros, factor = (
        a.size,
        a.steps,
        a.columns,
        a.backward,
        splat(1.0 / a.size),
    )
    radius = size // 2
    next_x, next_out = x + (run + size + radius) * columns, out + (run + size) * columns
    for column in range(0, columns, LANES):
        series, count = x + column, min(columns - column, LANES)
        total = splat(0.0)
        for k in range(size - 1, -1, -1):
            total += _step(series, run - radius + k, steps, columns, count, zeros, inside)
            store(suffixes + k * LANES, total)
        total = splat(0.0)
        for k in range(length):
            prefetch(next_x)
            prefetch(next_out)
            next_x, next_out = next_x + count, next_out + count
            mean = (load(suffixes + k * LANES) + total) * factor
            store_few(out + ((run + k) * columns + column), mean, count)
            total += _step(series, run + radius + 1 + k, steps, columns, count, zeros, inside)


@Kernel
def average_columns(a: Args, part: int, parts: int) -> None:
    """A vector holds one step. A window is a suffix of a run of `size` and a prefix of the next."""
    suffixes, radius = floats_at(a.memory.address) + part * a.memory.s0, a.size // 2
    for item in range(*share(a.rows * a.chunks, part, parts)):
        x, out, start, stop = _chunk_at(a, item)
        for run in range(start, stop, a.size):
            length = min(a.size, stop - run)
            if (
                radius <= run < a.steps - length - radius
            ):  # a call of its own compiles without tests
                _average_run(a, suffixes, x, out, run, length, True)
            else:
                _average_run(a, suffixes, x, out, run, length, False)
        if a.backward:
            _add_padding_share(a, x, out, start, stop)


@planned
def _plan(out: Tensor, size: int, dim: int, backward: bool) -> Launch:
    rows, steps, columns = extent_of(out, dim)
    in_rows = columns == 1 and size <= _WIDEST_IN_ROWS
    parts = parts_for(out.numel(), rows * ceil_div(steps, size))
    chunk_steps = round_up(ceil_div(steps, 1 if rows >= 4 * parts else parts), LANES)
    ring = power_of_two(size)
    return Launch(
        _row_kernel(size % LANES) if in_rows else average_columns,
        parts,
        ring + LANES if in_rows else size * LANES,
        x=TENSOR,
        out=out,
        rows=rows,
        steps=steps,
        columns=columns,
        size=size,
        chunk_steps=chunk_steps,
        chunks=ceil_div(steps, chunk_steps),
        ring=ring,
        backward=backward,
    )


def forward(call: Average, out: Tensor) -> None:
    _plan(out, call.size, call.dim, False)(x=laid_out_like(call.x, out), out=out)


def backward(call: Average, grad: Tensor, dx: Tensor) -> None:
    _plan(dx, call.size, call.dim, True)(x=laid_out_like(grad, dx), out=dx)
