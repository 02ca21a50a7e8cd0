"""The moving average on CPUs, a tile of steps and columns at a time.

Sums of 5, 25, 125... steps are built in the cache, and a window is put together from the digits of
its size in base 5. Unlike a running sum this subtracts nothing, so a NaN or a huge value touches
only the windows that hold it.
"""

from torch import Tensor

from ..integers import ceil_div, round_up
from ..smoothing import Average, extent_of, laid_out_like
from .compiler import inline, subroutine
from .runtime import Address, Kernel, Struct, View, parts_for, scratch, share
from .simd import (
    LANES,
    Pointer,
    floats_at,
    fma,
    load,
    load_first,
    prefetch,
    splat,
    store,
    store_first,
)

_BASE = 5
_LAST_DIGIT = 8  # the leading digit may be this large, which saves a pass
_TILE = 4096  # numbers
_GROUP = 4 * LANES  # numbers that are summed side by side


class Args(Struct):
    x: Address
    out: Address
    memory: View
    rows: int
    steps: int
    columns: int
    size: int
    tile_steps: int
    tile_columns: int
    sums_at: int  # in a thread's memory
    backward: int


@inline
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    """Writes whole vectors, so up to one more than `count` needs."""
    whole = count // LANES * LANES
    for at in range(0, whole, LANES):
        store(target + at, load(source + at))
    if whole < count:
        store(target + whole, load_first(source + whole, count - whole))


@inline
def _pad(target: Pointer, edge: Pointer, steps: int, width: int, zeros: int) -> None:
    if zeros or width == 1:
        value = splat(0.0 if zeros else edge[0])
        for at in range(0, steps * width, LANES):
            store(target + at, value)
    else:
        for step in range(steps):
            _copy(target + step * width, edge, width)


@inline
def _gather(a: Args, tile: Pointer, x: Pointer, start: int, stop: int, width: int) -> None:
    """Steps `start` to `stop`. Beyond the ends lie their copies, or zeros for a gradient."""
    first, last, columns = max(start, 0), min(stop, a.steps), a.columns
    _pad(tile, x, first - start, width, a.backward)
    if width == columns:
        _copy(tile + (first - start) * width, x + first * width, (last - first) * width)
    else:
        for t in range(first, last):
            for at in range(width, 2 * width, 16):
                prefetch(x + (t * columns + at))
            _copy(tile + (t - start) * width, x + t * columns, width)
    _pad(tile + (last - start) * width, x + (last - 1) * columns, stop - last, width, a.backward)


@inline
def _add_taps(
    target: Pointer,
    source: Pointer,
    count: int,
    taps: int,
    gap: int,
    addend: Pointer,
    adds: bool,
    factor: float,
    upcoming: Pointer,
) -> None:
    """`target[i] = factor * (addend[i] + the sum of source[i + n * gap] for n < taps)`."""
    for at in range(0, count, _GROUP):
        for line in range(0, _GROUP, 16):
            prefetch(upcoming + (at + line))
        tap = source + at
        s0, s1 = load(tap), load(tap + LANES)
        s2, s3 = load(tap + 2 * LANES), load(tap + 3 * LANES)
        for n in range(1, taps + adds):
            tap = tap + gap if n < taps else addend + at
            s0, s1 = s0 + load(tap), s1 + load(tap + LANES)
            s2, s3 = s2 + load(tap + 2 * LANES), s3 + load(tap + 3 * LANES)
        to, left = target + at, count - at
        if left >= _GROUP:
            store(to, s0 * factor)
            store(to + LANES, s1 * factor)
            store(to + 2 * LANES, s2 * factor)
            store(to + 3 * LANES, s3 * factor)
        else:
            store_first(to, s0 * factor, left)
            store_first(to + LANES, s1 * factor, left - LANES)
            store_first(to + 2 * LANES, s2 * factor, left - 2 * LANES)
            store_first(to + 3 * LANES, s3 * factor, left - 3 * LANES)


@inline
def _average_tile(a: Args, tile: Pointer, x: Pointer, out: Pointer, steps: int, width: int) -> None:
    """`x` and `out` point at the first of `steps` steps. The tile holds those, and their halo."""
    sums, adds, count = tile + a.sums_at, False, steps * width
    digits, gap, factor = a.size, width, 1.0 / a.size
    whole_rows = width == a.columns
    while digits > _LAST_DIGIT:
        digit, digits = digits % _BASE, digits // _BASE
        if digit:
            _add_taps(sums, tile, count, digit, gap, sums, adds, 1.0, tile)
            tile, adds = tile + digit * gap, True
        needed = count + (digits - 1) * _BASE * gap
        _add_taps(tile, tile, needed, _BASE, gap, sums, False, 1.0, out if whole_rows else tile)
        gap *= _BASE
    if whole_rows:
        _add_taps(out, tile, count, digits, gap, sums, adds, factor, x + count)
        return
    for t in range(steps):
        at, to = t * width, out + t * a.columns
        _add_taps(to, tile + at, width, digits, gap, sums + at, adds, factor, to + width)


@subroutine
def _add_padding_share(a: Args, grad: Pointer, dx: Pointer, step: int, width: int) -> None:
    """An end stands in for the steps beyond it. `step` leads from that end into the series."""
    radius = a.size // 2
    for column in range(0, width, LANES):
        count, total = min(width - column, LANES), splat(0.0)
        for t in range(radius):
            total = fma(load_first(grad + (t * step + column), count), radius - t, total)
        store_first(dx + column, fma(total, 1.0 / a.size, load_first(dx + column, count)), count)


@Kernel
def moving_average(a: Args, part: int, parts: int) -> None:
    tile, radius = floats_at(a.memory.address) + part * a.memory.s0, a.size // 2
    steps, columns = a.steps, a.columns
    chunks = (steps + a.tile_steps - 1) // a.tile_steps
    first, last = share(a.rows * chunks, part, parts)
    row, start = first // chunks, first % chunks * a.tile_steps
    for _ in range(first, last):
        stop = min(start + a.tile_steps, steps)
        for column in range(0, columns, a.tile_columns):
            at, width = row * steps * columns + column, min(a.tile_columns, columns - column)
            x, out = floats_at(a.x) + at, floats_at(a.out) + at
            _gather(a, tile, x, start - radius, stop + radius, width)
            _average_tile(a, tile, x + start * columns, out + start * columns, stop - start, width)
            if a.backward and start == 0:
                _add_padding_share(a, x, out, columns, width)
            if a.backward and stop == steps:
                end = (steps - 1) * columns
                _add_padding_share(a, x + end, out + end, -columns, width)
        row, start = (row + 1, 0) if stop == steps else (row, stop)


def _run(x: Tensor, out: Tensor, size: int, dim: int, backward: bool) -> None:
    rows, steps, columns = extent_of(out, dim)
    width = columns if columns * size <= 8 * _TILE else max(_GROUP, 2 * _TILE // size // 64 * 64)
    width = min(width, columns)
    tile_steps = min(steps, max(_TILE // width, 4 * size))
    parts = parts_for(out.numel(), rows * ceil_div(steps, tile_steps))
    sums_at = round_up((tile_steps + size) * width + 2 * _GROUP, 16)
    moving_average(
        parts,
        x=laid_out_like(x, out),
        out=out,
        memory=scratch(parts, 2 * sums_at),
        rows=rows,
        steps=steps,
        columns=columns,
        size=size,
        tile_steps=tile_steps,
        tile_columns=width,
        sums_at=sums_at,
        backward=backward,
    )


def forward(call: Average, out: Tensor) -> None:
    _run(call.x, out, call.size, call.dim, backward=False)


def backward(call: Average, grad: Tensor, dx: Tensor) -> None:
    _run(grad, dx, call.size, call.dim, backward=True)
