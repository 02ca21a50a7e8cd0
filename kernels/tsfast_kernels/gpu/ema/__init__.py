"""Launchers of the GPU EMA."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...ema import Axis, Gradients, Layout, Scan, geometry, layout_of
from ...integers import ceil_div, power_of_two, round_up
from ..runtime import TENSOR, Gpu, Launch, Tile, Varying, gpu_of, is_huge, planned
from ..tiles import choose
from .scans import Args, Constants, ema_backward, ema_forward
from .segments import Stream

_TILES = {"rows": Tile(8, 1, 4, 1), "columns": Tile(16, 32, 8, 1)}
_BUSY_THREADS = 512  # on each multiprocessor
# Up to here a stride along time is a constant of the kernel, which spares its address arithmetic.
# It is a number of variables, which seldom changes; a longer one may be a batch.
_COMPILED_STEP = 1024
_REPAIRED_STEPS = 128  # at a time: at a rate of 0.3, a carry has then faded


class _Shape(NamedTuple):
    """Of a program's tile."""

    rows: int
    segments: int
    columns: int
    steps: int  # of a segment

    @property
    def series(self) -> int:
        return self.rows * self.columns

    @property
    def span(self) -> int:
        return self.segments * self.steps

    @property
    def warps(self) -> int:
        return max(1, self.series * self.segments // 32)


def _shape(name: str, layout: Layout, gpu: Gpu) -> _Shape:
    """A tile's `rows` are the steps of a segment, and its `columns` the most series abreast."""
    series, steps = layout.rows * layout.columns, layout.time.size
    kind = "rows" if layout.columns == 1 else "columns"
    tile = choose(gpu, f"{name}/{kind}", _TILES[kind])
    threads = 32 * tile.warps
    abreast = min(tile.columns, power_of_two(layout.columns), threads)
    # A warp reads runs of memory, so narrow series are cut along time; others only to fill the GPU.
    filling = power_of_two(ceil_div(_BUSY_THREADS * gpu.multiprocessors, series))
    segments = min(threads // abreast, max(32 // abreast, filling))
    # A thread takes a few segments, which repay its setting out, and hardly any lie past the end.
    while segments > ceil_div(4, abreast):
        span = segments * tile.rows
        if 3 * span <= round_up(steps, span) <= 1.125 * steps:
            break
        segments //= 2
    block = min(threads // segments, power_of_two(series))
    columns = block if abreast >= 32 else min(abreast, block)
    return _Shape(block // columns, segments, columns, tile.rows)


def _chunk_steps(shape: _Shape, blocks: int, steps: int, gpu: Gpu) -> int:
    """Time is cut only where most of the GPU would idle, since that takes a second launch."""
    spare = _BUSY_THREADS * gpu.multiprocessors // (32 * shape.warps * blocks)
    length = ceil_div(steps, spare) if spare >= 4 else steps
    return round_up(max(length, 4 * shape.span, 8 * _REPAIRED_STEPS), shape.span)


def _for_repair(shape: _Shape) -> _Shape:
    enough = max(1, _REPAIRED_STEPS // shape.steps, 32 // shape.series)
    return shape._replace(segments=min(shape.segments, enough))


def _stream(x: Any, name: str, time: Axis, axes: list[Axis], segment: int) -> Stream:
    step, *strides = (getattr(axis, name) for axis in (time, *axes))
    if step == 1 and math.gcd(time.size, *strides) % segment == 0:
        return Stream(x, None, tuple(Varying(stride // segment) for stride in strides))
    step = tl.constexpr(step) if step <= _COMPILED_STEP else Varying(step)
    return Stream(x, step, tuple(map(Varying, strides)))


class _Passes:
    """The first pass and, where time is cut into chunks, their repair."""

    def __init__(
        self, kernel: Any, scan: Scan, layout: Layout, out: Any, grad: Any = None, **fields: Any
    ) -> None:
        self.layout, gpu = layout, gpu_of(scan.x)
        shape = _shape(kernel.__name__, layout, gpu)
        series, steps = layout.rows * layout.columns, layout.time.size
        blocks = ceil_div(series, shape.series)
        chunk_steps = _chunk_steps(shape, blocks, steps, gpu)
        self.chunks = ceil_div(steps, chunk_steps)
        self._summaries = (3, self.chunks, series) if self.chunks > 1 else None
        outwards = [*reversed(layout.inner), *reversed(layout.outer)]
        axes = [axis for axis in outwards if axis.size > 1] or outwards[:1]
        stream = functools.partial(_stream, time=layout.time, axes=axes, segment=shape.steps)
        args = Args(
            out=stream(out, "out"),
            x=stream(scan.x, "x"),
            alpha=None if scan.alpha is None else stream(scan.alpha, "alpha"),
            rate=scan.rate if scan.alpha is None else None,
            initial_ptr=scan.initial,
            summaries_ptr=TENSOR if self._summaries else None,
            sizes=tuple(Varying(axis.size) for axis in axes),
            series=Varying(series),
            columns=Varying(layout.columns),
            steps=Varying(steps),
            blocks=Varying(blocks),
            chunks=Varying(self.chunks),
            grad=None if grad is None else stream(grad, "grad"),
            **fields,
        )
        self._launches = []
        for repair, own in enumerate([shape, _for_repair(shape)][: self.chunks]):
            constants = Constants(
                ROWS=own.rows,
                SEGMENTS=own.segments,
                COLUMNS=own.columns,
                STEPS=own.steps,
                AXES=len(axes),
                NARROW=layout.columns < 4,
                HUGE=is_huge(max(series, steps)),
                VARIES=layout.rate_varies,
                SKIP=scan.ignore_nan,
                REPAIR=repair,
            )
            own_args = args._replace(chunk_tiles=Varying(chunk_steps // own.span))
            programs, tile = (
                blocks * (self.chunks - repair),
                Tile(own.steps, own.columns, own.warps, 1),
            )
            self._launches.append(Launch(kernel, programs, tile, own_args, constants))

    def __call__(self, scan: Scan, **tensors: Tensor | None) -> None:
        if self._summaries:
            tensors["summaries"] = scan.x.new_empty(self._summaries, dtype=torch.float32)
        initial = self.layout.flatten(scan.initial)
        for launch in self._launches:
            launch(x=scan.x, alpha=scan.alpha, initial=initial, **tensors)


@planned
def _plan_forward(scan: Scan, y: Tensor) -> _Passes:
    return _Passes(ema_forward, scan, layout_of(*geometry(scan, y)), out=y)


def forward(scan: Scan, y: Tensor) -> None:
    _plan_forward(scan, y)(scan, out=y)


@planned
def _plan_backward(
    scan: Scan, y: Tensor | None, grad: Tensor, dx: Tensor, wanted: list[str]
) -> _Passes:
    out, dalpha, dinitial = (
        TENSOR if name in wanted else None for name in ("x", "alpha", "initial")
    )
    results = {"out": out, "dalpha_ptr": dalpha, "dinitial_ptr": dinitial}
    layout = layout_of(*geometry(scan, dx, grad))
    return _Passes(ema_backward, scan, layout, grad=grad, y_ptr=y, **results)


def backward(
    scan: Scan, y: Tensor | None, grad: Tensor, dx: Tensor, wanted: list[str]
) -> dict[str, Tensor]:
    """The `wanted` gradients, in the result's shape. `y` serves `alpha` and `ignore_nan`."""
    passes = _plan_backward(scan, y, grad, dx, wanted)
    grads = Gradients(passes.layout, dx, passes.chunks, wanted)
    passes(scan, grad=grad, y=y, out=grads.x, dalpha=grads.alpha, dinitial=grads.initial)
    return grads.collect(scan.dim)
