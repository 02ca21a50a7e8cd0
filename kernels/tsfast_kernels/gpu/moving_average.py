"""The moving average on GPUs, on tiles of `[runs, steps of a run, columns]`.

A run is shorter than the window, so the windows of its steps share a middle. Each adds a suffix of
the run of inputs before that middle and a prefix of the one after it. That takes two scans whatever
the size, and subtracts nothing, so a NaN or a huge value touches only the windows that hold it.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..integers import ceil_div, power_of_two
from ..smoothing import Average, extent_of, laid_out_like
from .runtime import TENSOR, Launch, Tile, Value, Varying, gpu_of, planned
from .tiles import choose


class Args(NamedTuple):
    x_ptr: Value
    out_ptr: Value
    runs: Value  # of all rows
    steps: Value
    columns: Value
    radius: Value
    factor: Value


class Constants(NamedTuple):
    BLOCK_R: Value
    BLOCK_T: Value
    BLOCK_C: Value
    BACKWARD: Value


@triton.jit
def _load(a: Value, c: tl.constexpr, series: Value, t: Value, ok: Value) -> Value:
    """Beyond the ends lie their copies, or zeros for a gradient."""
    if c.BACKWARD:
        ok &= (t >= 0) & (t < a.steps)
    else:
        t = tl.minimum(tl.maximum(t, 0), a.steps - 1)
    return tl.load(a.x_ptr + series + t * a.columns, ok, 0.0).to(tl.float32)


@triton.jit
def moving_average(args: Value, c: tl.constexpr) -> None:
    a = args
    blocks, row_runs = tl.cdiv(a.columns, c.BLOCK_C), tl.cdiv(a.steps, c.BLOCK_T)
    run = (tl.program_id(0) // blocks).to(tl.int64) * c.BLOCK_R
    run += tl.arange(0, c.BLOCK_R)[:, None, None]
    column = tl.program_id(0) % blocks * c.BLOCK_C + tl.arange(0, c.BLOCK_C)[None, None, :]
    step = tl.arange(0, c.BLOCK_T)[None, :, None]
    row, ok = run // row_runs, (run < a.runs) & (column < a.columns)
    series, start = row * a.steps * a.columns + column, (run - row * row_runs) * c.BLOCK_T
    t = start + step
    # Loaded backwards and flipped, which is cheaper than a reversed scan.
    before = _load(a, c, series, start - a.radius + (c.BLOCK_T - 1 - step), ok)
    total = tl.flip(tl.cumsum(before, 1), 1) + tl.cumsum(_load(a, c, series, t + a.radius, ok), 1)
    middle = tl.zeros(total.shape, tl.float32)
    for offset in range(-a.radius + c.BLOCK_T, a.radius, c.BLOCK_T):
        middle += _load(a, c, series, t + offset, ok & (offset + step < a.radius))
    total += tl.sum(middle, 1, True)
    if c.BACKWARD:  # an end stands in for the steps beyond it
        first, last = ok & (start == 0), ok & (start + c.BLOCK_T >= a.steps)
        early, late = tl.zeros(total.shape, tl.float32), tl.zeros(total.shape, tl.float32)
        for offset in range(0, a.radius, c.BLOCK_T):
            inward = (offset + step).to(tl.int64)
            copies = (a.radius - offset - step).to(tl.float32)
            early += copies * _load(a, c, series, inward, first & (copies > 0))
            late += copies * _load(a, c, series, a.steps - 1 - inward, last & (copies > 0))
        total += tl.where(t == 0, tl.sum(early, 1, True), 0.0)
        total += tl.where(t == a.steps - 1, tl.sum(late, 1, True), 0.0)
    tl.store(a.out_ptr + series + t * a.columns, total * a.factor, ok & (t < a.steps))


@planned
def _plan(out: Tensor, size: int, dim: int, backward: bool) -> Launch:
    """A tile holds `rows` numbers in all, of at most `columns` columns."""
    rows, steps, columns = extent_of(out, dim)
    kind = "rows" if columns == 1 else "columns"
    tile = choose(gpu_of(out), f"moving_average/{kind}", Tile(1024, 32, 4, 1))
    block_c = min(tile.columns, power_of_two(columns))
    block_t = max(2, min(tile.rows // block_c, power_of_two(size) // 2))
    c = Constants(max(1, tile.rows // (block_t * block_c)), block_t, block_c, backward)
    runs = rows * ceil_div(steps, block_t)
    args = Args(
        TENSOR, TENSOR, Varying(runs), Varying(steps), columns, Varying(size // 2), 1 / size
    )
    programs = ceil_div(runs, c.BLOCK_R) * ceil_div(columns, block_c)
    return Launch(moving_average, programs, tile, args, c)


def forward(call: Average, out: Tensor) -> None:
    _plan(out, call.size, call.dim, False)(x=laid_out_like(call.x, out), out=out)


def backward(call: Average, grad: Tensor, dx: Tensor) -> None:
    _plan(dx, call.size, call.dim, True)(x=laid_out_like(grad, dx), out=dx)
