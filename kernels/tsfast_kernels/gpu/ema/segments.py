"""How the EMA's kernels reach memory.

A thread owns a segment: `c.STEPS` steps in a row of one series. In a kernel, segments are a tuple
with one tensor `[ROWS, SEGMENTS, COLUMNS, 1]` for each step, so a scan inside them is plain
arithmetic on registers. Series are numbered through, and fill the first and third axes.
"""

# Triton builds tuples by adding to them, which mypy takes for a change of type.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl

from ..runtime import Value


class Stream(NamedTuple):
    """A tensor of the result's shape.

    No `step` means that whole, aligned segments lie end to end. `strides` then count segments.
    """

    ptr: Value
    step: Value
    strides: Value  # along the axes of `sizes`


class Place(NamedTuple):
    series: Value
    exists: Value
    chunk: Value


class Segments(NamedTuple):
    number: Value  # along time
    length: Value  # steps from their start to the end of the series


@triton.jit
def place_of(a: Value, c: tl.constexpr) -> Place:
    program = tl.program_id(0).to(tl.int64 if c.HUGE else tl.int32)
    chunk = program * 0
    if a.summaries_ptr is not None:
        program, chunk = program % a.blocks, program // a.blocks
    rows = program * c.ROWS + tl.arange(0, c.ROWS)[:, None, None, None]
    series = rows * c.COLUMNS + tl.arange(0, c.COLUMNS)[None, None, :, None]
    return Place(series, series < a.series, chunk)


@triton.jit
def turns(c: tl.constexpr) -> Value:
    """The order of a tile's segments in its scan."""
    return tl.arange(0, c.SEGMENTS)[None, :, None, None]


@triton.jit
def segments_of(a: Value, c: tl.constexpr, at: Place, tile: Value, REVERSE: tl.constexpr) -> Value:
    number = tile * c.SEGMENTS + (c.SEGMENTS - 1 - turns(c) if REVERSE else turns(c))
    return Segments(number, tl.where(at.exists, a.steps, 0) - number * c.STEPS)


@triton.jit
def series_offsets(a: Value, c: tl.constexpr, x: Value, at: Place) -> Value:
    rest, offsets = at.series, tl.zeros(at.series.shape, tl.int64)
    for axis in tl.static_range(c.AXES - 1):
        offsets += (rest % a.sizes[axis]).to(tl.int64) * x.strides[axis]
        rest //= a.sizes[axis]
    return offsets + rest.to(tl.int64) * x.strides[c.AXES - 1]


@triton.jit
def first_steps(a: Value, c: tl.constexpr, x: Value, at: Place, segments: Segments) -> Value:
    """Pointers to the start of each segment."""
    if x.step is None:
        offsets = (series_offsets(a, c, x, at) + segments.number) * c.STEPS
    else:
        offsets = series_offsets(a, c, x, at) + (segments.number * c.STEPS).to(tl.int64) * x.step
    return x.ptr + offsets


@triton.jit
def _unstacked(tile: Value) -> Value:
    """The tuple of slices along the last axis, whose size is a power of two."""
    R: tl.constexpr = tile.shape[0]
    S: tl.constexpr = tile.shape[1]
    C: tl.constexpr = tile.shape[2]
    parts = (tile,)
    for level in tl.static_range(4):
        if tile.shape[3] >> level > 1:
            evens, odds = (), ()
            for n in tl.static_range(1 << level):
                even, odd = tl.split(tl.reshape(parts[n], (R, S, C, parts[n].shape[3] // 2, 2)))
                evens, odds = evens + (even,), odds + (odd,)  # noqa: RUF005 - Triton has no star
            parts = evens + odds
    return parts


@triton.jit
def _stacked(c: tl.constexpr, parts: Value) -> Value:
    for level in tl.static_range(1, 8):
        if c.STEPS >> level > 0:
            pairs = ()
            for n in tl.static_range(c.STEPS >> level):
                pair = tl.join(parts[n], parts[n + (c.STEPS >> level)])
                pairs += (tl.reshape(pair, (c.ROWS, c.SEGMENTS, c.COLUMNS, 1 << level)),)
            parts = pairs
    return parts[0]


@triton.jit
def load(a: Value, c: tl.constexpr, x: Value, at: Place, segments: Segments) -> Value:
    """In `x`'s own type, with zeros past the end."""
    pointers, steps = first_steps(a, c, x, at, segments), ()
    if x.step is None:
        WIDTH: tl.constexpr = min(c.STEPS, 128 // x.ptr.dtype.element_ty.primitive_bitwidth)
        for first in tl.static_range(0, c.STEPS, WIDTH):
            vector = first + tl.arange(0, WIDTH)[None, None, None, :]
            steps += _unstacked(tl.load(pointers + vector, segments.length > 0, 0.0))
    else:
        for k in tl.static_range(c.STEPS):
            steps += (tl.load(pointers, k < segments.length, 0.0),)
            pointers += x.step
    return steps


@triton.jit
def load_before(a: Value, c: tl.constexpr, x: Value, at: Place, segments: Segments) -> Value:
    """The step before each segment, or NaN."""
    pointers = first_steps(a, c, x, at, segments) - (1 if x.step is None else x.step)
    return tl.load(pointers, (segments.length > 0) & (segments.number > 0), float("nan"))


@triton.jit
def store(a: Value, c: tl.constexpr, x: Value, at: Place, segments: Segments, steps: Value) -> None:
    """Where a step is under a sector of memory, threads trade values so as to fill sectors."""
    pointers, k = first_steps(a, c, x, at, segments), tl.arange(0, c.STEPS)[None, None, None, :]
    if x.step is None:
        tl.store(pointers + k, _stacked(c, steps), segments.length > 0)
    elif c.NARROW:
        tl.store(pointers + k * x.step, _stacked(c, steps), k < segments.length)
    else:
        for n in tl.static_range(c.STEPS):
            tl.store(pointers, steps[n], n < segments.length)
            pointers += x.step
