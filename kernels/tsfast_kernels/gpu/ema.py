"""The EMA on GPUs: a scan over tiles of `[rows, steps, columns]`."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import ema
from ..ema import Gradients, Layout, Scan, geometry, layout_of
from ..integers import ceil_div, power_of_two, round_up
from .runtime import Tile, Value, View, gpu_of, launch
from .tiles import choose

_FADED = tl.constexpr(ema.FADED)


class Args(NamedTuple):
    """Strides are along time, the two inner axes, and then the outer ones, innermost first."""

    out: Value  # y, or dx; all results share its strides
    x: Value
    alpha: Value
    rate: Value
    initial_ptr: Value
    summaries_ptr: Value  # [rows, 3, chunks, columns]: rate, value, first valid input
    outer: Value  # the sizes of those axes
    rows: Value
    steps: Value
    columns: Value
    narrow: Value  # the size of the last inner axis, where there are two
    chunk_steps: Value
    chunks: Value
    grad: Value = None
    y_ptr: Value = None
    dalpha_ptr: Value = None
    dinitial_ptr: Value = None


class Constants(NamedTuple):
    BLOCK_R: Value
    BLOCK_T: Value
    BLOCK_C: Value
    OUTER: Value
    VARIES: Value
    SKIP: Value
    REPAIR: Value  # the second pass over chunks


class Place(NamedTuple):
    """A program's series, each as `[BLOCK_R, 1, BLOCK_C]` or broadcastable to it."""

    row: Value
    column: Value
    ok: Value
    chunk: Value


@triton.jit
def _place(a: Value, c: tl.constexpr) -> Place:
    blocks, chunks = tl.cdiv(a.columns, c.BLOCK_C), a.chunks - c.REPAIR
    rest = tl.program_id(0).to(tl.int64) // blocks
    row = rest // chunks * c.BLOCK_R + tl.arange(0, c.BLOCK_R)[:, None, None]
    column = (tl.program_id(0) % blocks).to(tl.int64) * c.BLOCK_C
    column += tl.arange(0, c.BLOCK_C)[None, None, :]
    return Place(row, column, (row < a.rows) & (column < a.columns), rest % chunks)


@triton.jit
def _offsets(a: Value, c: tl.constexpr, strides: Value, at: Place, t: Value) -> Value:
    if a.narrow is None:
        offsets = at.column * strides[2]
    else:
        offsets = at.column // a.narrow * strides[1] + at.column % a.narrow * strides[2]
    rest = at.row
    for axis in tl.static_range(c.OUTER - 1):
        offsets += rest % a.outer[axis] * strides[3 + axis]
        rest //= a.outer[axis]
    return offsets + rest * strides[2 + c.OUTER] + t * strides[0]


@triton.jit
def _result_offsets(a: Value, c: tl.constexpr, at: Place, t: Value) -> Value:
    """Spelt apart so that the compiler sees that columns are contiguous."""
    first = Place(at.row, tl.zeros((1, 1, 1), tl.int64), at.ok, at.chunk)
    return _offsets(a, c, a.out.strides, first, t) + at.column


@triton.jit
def _load(a: Value, c: tl.constexpr, x: Value, at: Place, t: Value, ok: Value) -> Value:
    return tl.load(x.ptr + _offsets(a, c, x.strides, at, t), ok, 0.0).to(tl.float32)


@triton.jit
def _rates(a: Value, c: tl.constexpr, at: Place, t: Value) -> Value:
    """Zero past the end, so that those steps change nothing."""
    if a.alpha is None:
        rate = a.rate
    elif c.VARIES:
        rate = _load(a, c, a.alpha, at, t, at.ok & (t < a.steps))
    else:
        rate = _load(a, c, a.alpha, at, 0, at.ok)
    return tl.where(at.ok & (t < a.steps), rate, 0.0)


@triton.jit
def _advance(y: Value, rate: Value, value: Value) -> Value:
    return (y - rate * y) + value


@triton.jit
def _or_else(x: Value, fallback: Value) -> Value:
    return tl.where(x == x, x, fallback)


@triton.jit
def _compose(rate: Value, value: Value, next_rate: Value, next_value: Value) -> Value:
    return _advance(rate, next_rate, next_rate), _advance(value, next_rate, next_value)


@triton.jit
def _last(tile: Value, REVERSE: tl.constexpr) -> Value:
    """The step at which a scan of the tile ends."""
    step = tl.arange(0, tile.shape[1])[None, :, None]
    return tl.sum(tl.where(step == (0 if REVERSE else tile.shape[1] - 1), tile, 0.0), 1, True)


@triton.jit
def _summary_ptr(a: Value, at: Place, field: tl.constexpr, chunk: Value) -> Value:
    return a.summaries_ptr + ((at.row * 3 + field) * a.chunks + chunk) * a.columns + at.column


@triton.jit
def _fold_chunks(
    a: Value, c: tl.constexpr, at: Place, carry: Value, count: Value, REVERSE: tl.constexpr
) -> Value:
    """Takes `carry` through the first, or last, `count` chunks."""
    for start in range(0, count, c.BLOCK_T):
        turn = start + tl.arange(0, c.BLOCK_T)[None, :, None]
        chunk, ok = a.chunks - 1 - turn if REVERSE else turn, at.ok & (turn < count)
        if c.SKIP and not REVERSE:
            firsts = tl.load(_summary_ptr(a, at, 2, chunk), ok, float("nan"))
            carry = _or_else(carry, _last(tl.associative_scan(firsts, 1, _or_else), False))
        rates = tl.load(_summary_ptr(a, at, 0, chunk), ok, 0.0)
        values = tl.load(_summary_ptr(a, at, 1, chunk), ok, 0.0)
        rates, values = tl.associative_scan((rates, values), 1, _compose)
        carry = _advance(carry, _last(rates, False), _last(values, False))
    return carry


@triton.jit
def _is_felt(remaining: Value, at: Place) -> Value:
    return tl.max((at.ok & ~(remaining < _FADED)).to(tl.int32)) > 0


@triton.jit
def ema_forward(args: Value, c: tl.constexpr) -> None:
    a = args
    at = _place(a, c)
    zeros = tl.zeros((c.BLOCK_R, 1, c.BLOCK_C), tl.float32)
    carry = zeros + (float("nan") if c.SKIP else 0.0)
    earliest, total_rate, total_value = carry, zeros, zeros
    if a.initial_ptr is not None:
        carry = tl.load(a.initial_ptr + at.row * a.columns + at.column, at.ok, 0.0)
    chunk = at.chunk + c.REPAIR
    if c.REPAIR:
        carry = _fold_chunks(a, c, at, carry, chunk, False)
    elif a.summaries_ptr is not None:
        carry = tl.where(chunk == 0, carry, 0.0)
    remaining = carry * 0.0 + 1.0  # a carry that is not finite never fades
    start = chunk * a.chunk_steps
    stop = tl.minimum(start + a.chunk_steps, a.steps)
    while start < stop:
        t = tl.multiple_of(start, c.BLOCK_T) + tl.arange(0, c.BLOCK_T)[None, :, None]
        ok = at.ok & (t < a.steps)
        x, rate = _load(a, c, a.x, at, t, ok), _rates(a, c, at, t)
        if c.SKIP:
            valid = ok & (tl.abs(x) < float("inf"))
            first = tl.associative_scan(tl.where(valid, x, float("nan")), 1, _or_else)
            earliest = _or_else(earliest, _last(first, False))
            x, rate = tl.where(valid, x, 0.0), tl.where(valid, rate, 0.0)
        elif a.initial_ptr is None:
            rate = tl.where(t == 0, 1.0, rate)
        rate, value = tl.associative_scan((rate, rate * x), 1, _compose)
        y = _advance(_or_else(carry, first) if c.SKIP else carry, rate, value)
        tl.store(a.out.ptr + _result_offsets(a, c, at, t), y, ok)
        carry = _last(y, False)
        start += c.BLOCK_T
        if c.REPAIR:
            remaining *= 1 - _last(rate, False)
            start = tl.where(_is_felt(remaining, at), start, stop)
        elif a.summaries_ptr is not None:
            tile_rate, tile_value = _last(rate, False), _last(value, False)
            total_rate, total_value = _compose(total_rate, total_value, tile_rate, tile_value)
    if a.summaries_ptr is not None and not c.REPAIR:
        tl.store(_summary_ptr(a, at, 0, chunk), total_rate, at.ok)
        tl.store(_summary_ptr(a, at, 1, chunk), total_value, at.ok)
        tl.store(_summary_ptr(a, at, 2, chunk), earliest, at.ok)


@triton.jit
def _step(a: Value, c: tl.constexpr, at: Place, t: Value) -> Value:
    """Step t's rate, x[t] - y[t - 1] where alpha set that, and whether y[t] is a number."""
    ok = at.ok & (t < a.steps)
    rate, change, exists = _rates(a, c, at, t), 0.0, ok
    if a.y_ptr is not None:
        x = _load(a, c, a.x, at, t, ok)
        previous = tl.load(a.y_ptr + _result_offsets(a, c, at, t - 1), ok & (t > 0), float("nan"))
        if a.initial_ptr is not None:
            initial = tl.load(a.initial_ptr + at.row * a.columns + at.column, at.ok, 0.0)
            previous = tl.where(t == 0, initial, previous)
        change = tl.where(ok & ((t > 0) | (a.initial_ptr is not None)), x - previous, 0.0)
        if c.SKIP:
            valid, started = ok & (tl.abs(x) < float("inf")), previous == previous
            rate = tl.where(valid, tl.where(started, rate, 1.0), 0.0)
            change, exists = tl.where(valid & started, change, 0.0), ok & (valid | started)
    if a.initial_ptr is None and not c.SKIP:
        rate = tl.where(t == 0, 1.0, rate)
    return rate, change, exists


@triton.jit
def ema_backward(args: Value, c: tl.constexpr) -> None:
    """Scans h[t] = grad[t] + (1 - rate[t + 1]) * h[t + 1] from the end."""
    a = args
    at = _place(a, c)
    SUMMED: tl.constexpr = a.dalpha_ptr is not None and not c.VARIES
    carry = tl.zeros((c.BLOCK_R, 1, c.BLOCK_C), tl.float32)
    total_rate, rate_sums = carry, tl.zeros((c.BLOCK_R, c.BLOCK_T, c.BLOCK_C), tl.float32)
    if c.REPAIR:
        carry = _fold_chunks(a, c, at, carry, a.chunks - 1 - at.chunk, True)
    remaining = carry * 0.0 + 1.0
    stop = at.chunk * a.chunk_steps
    start = (tl.minimum(stop + a.chunk_steps, a.steps) - 1) // c.BLOCK_T * c.BLOCK_T
    while start >= stop:
        t = tl.multiple_of(start, c.BLOCK_T) + tl.arange(0, c.BLOCK_T)[None, :, None]
        ok, offsets = at.ok & (t < a.steps), _result_offsets(a, c, at, t)
        rate, change, exists = _step(a, c, at, t)
        next_rate, _, _ = _step(a, c, at, t + 1)
        grad = tl.where(exists, _load(a, c, a.grad, at, t, ok), 0.0)
        span, value = tl.associative_scan((next_rate, grad), 1, _compose, reverse=True)
        h = _advance(carry, span, value)
        carry = _last(h, True)
        if a.out.ptr is not None:
            tl.store(a.out.ptr + offsets, rate * h, ok)
        if SUMMED:
            rate_sums += h * change
        elif a.dalpha_ptr is not None:
            tl.store(a.dalpha_ptr + offsets, h * change, ok)
        if a.dinitial_ptr is not None:  # noqa: SIM102 - only this test is made at compile time
            if start == 0:
                state_ptr = a.dinitial_ptr + at.row * a.columns + at.column
                tl.store(state_ptr, _last(h - rate * h, True), at.ok)
        start -= c.BLOCK_T
        if c.REPAIR and not SUMMED:
            remaining *= 1 - _last(span, True)
            start = tl.where(_is_felt(remaining, at), start, -c.BLOCK_T)
        elif a.summaries_ptr is not None:
            total_rate = _advance(total_rate, _last(span, True), _last(span, True))
    if SUMMED:
        sums_ptr = a.dalpha_ptr + (at.row * a.chunks + at.chunk) * a.columns + at.column
        tl.store(sums_ptr, tl.sum(rate_sums, 1, True), at.ok)
    if a.summaries_ptr is not None and not c.REPAIR:
        tl.store(_summary_ptr(a, at, 0, at.chunk), total_rate, at.ok)
        tl.store(_summary_ptr(a, at, 1, at.chunk), carry, at.ok)


class _Launch:
    """Tiles hold `rows` numbers in all, of at most `columns` columns."""

    def __init__(self, name: str, scan: Scan, layout: Layout) -> None:
        self._scan, self._layout, gpu = scan, layout, gpu_of(scan.x)
        steps, columns = layout.time.size, layout.columns
        kind = "rows" if columns == 1 else "narrow" if columns <= 32 else "wide"
        self._tile = tile = choose(gpu, f"{name}/{kind}", Tile(1024, 32, 4, 1))
        block_c = min(tile.columns, power_of_two(columns))
        block_t = max(2, min(tile.rows // block_c, power_of_two(steps)))
        self._blocks = max(1, tile.rows // (block_c * block_t)), block_t, block_c
        self._programs = ceil_div(layout.rows, self._blocks[0]) * ceil_div(columns, block_c)
        filled = self._programs >= 2 * gpu.multiprocessors
        chunks = 1 if filled else 8 * gpu.multiprocessors // self._programs
        least = max(8 * block_t, tile.rows)  # far longer than most carries take to fade
        self._chunk_steps = round_up(max(ceil_div(steps, chunks), least), block_t)
        self.chunks = ceil_div(steps, self._chunk_steps)

    def _view(self, x: Tensor | None, name: str) -> View:
        layout = self._layout
        axes = (layout.time, *layout.inner, *reversed(layout.outer))
        return View(x, tuple(getattr(axis, name) for axis in axes))

    def run(self, kernel: Any, out: Tensor | None, grad: Tensor | None = None, **more: Any) -> None:
        scan, layout, chunks = self._scan, self._layout, self.chunks
        shape = (layout.rows, 3, chunks, layout.columns)
        args = Args(
            out=self._view(out, "out"),
            x=self._view(scan.x, "x"),
            alpha=None if scan.alpha is None else self._view(scan.alpha, "alpha"),
            rate=scan.rate,
            initial_ptr=layout.flatten(scan.initial),
            summaries_ptr=scan.x.new_empty(shape, dtype=torch.float32) if chunks > 1 else None,
            outer=tuple(axis.size for axis in reversed(layout.outer)),
            rows=layout.rows,
            steps=layout.time.size,
            columns=layout.columns,
            narrow=layout.inner[1].size if layout.inner[0].size > 1 else None,
            chunk_steps=self._chunk_steps,
            chunks=chunks,
            grad=None if grad is None else self._view(grad, "grad"),
            **more,
        )
        flags = len(layout.outer), layout.rate_varies, scan.ignore_nan
        for repair in range(min(chunks, 2)):
            constants = Constants(*self._blocks, *flags, repair)
            launch(kernel, self._programs * (chunks - repair), self._tile, scan.x, args, constants)


def forward(scan: Scan, y: Tensor) -> None:
    _Launch("ema_forward", scan, layout_of(*geometry(scan, y))).run(ema_forward, y)


def backward(
    scan: Scan, y: Tensor | None, grad: Tensor, dx: Tensor, wanted: list[str]
) -> dict[str, Tensor]:
    """The `wanted` gradients, in the result's shape. `y` serves `alpha` and `ignore_nan`."""
    layout = layout_of(*geometry(scan, dx, grad))
    plan = _Launch("ema_backward", scan, layout)
    grads = Gradients(layout, dx, plan.chunks, wanted)
    plan.run(
        ema_backward, grads.x, grad, y_ptr=y, dalpha_ptr=grads.alpha, dinitial_ptr=grads.initial
    )
    return grads.collect(scan.dim)
