"""Holt's smoothing on GPUs: a scan of 2x2 affine maps over tiles of `[rows, steps, columns]`.

A map takes the state s = (level, slope) to `s - loss @ s + gain`. As with the EMA, holding the loss
rather than `1 - loss` keeps small rates exact. The backward pass scans the transposed maps.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..integers import ceil_div, power_of_two
from ..smoothing import Holt, extent_of, launch_holt, launch_holt_backward, rates_vary
from .runtime import TENSOR, Launch, Tile, Value, Varying, gpu_of, planned
from .tiles import choose


class Args(NamedTuple):
    rows: Value
    steps: Value
    columns: Value
    fixed_alpha: Value
    fixed_beta: Value
    damping: Value
    x_ptr: Value = None
    alpha_ptr: Value = None
    beta_ptr: Value = None
    first_level_ptr: Value = None
    first_slope_ptr: Value = None
    level_ptr: Value = None
    slope_ptr: Value = None
    level_grad_ptr: Value = None
    slope_grad_ptr: Value = None
    dx_ptr: Value = None
    dalpha_ptr: Value = None
    dbeta_ptr: Value = None
    dlevel_ptr: Value = None
    dslope_ptr: Value = None


class Constants(NamedTuple):
    BLOCK_R: Value
    BLOCK_T: Value
    BLOCK_C: Value
    VARIES: Value


class Place(NamedTuple):
    """A program's series, each as `[BLOCK_R, 1, BLOCK_C]`."""

    series: Value  # the offset of its first step
    state: Value  # its offset among one number a series
    ok: Value


@triton.jit
def _place(a: Value, c: tl.constexpr) -> Place:
    blocks = tl.cdiv(a.columns, c.BLOCK_C)
    row = (tl.program_id(0) // blocks).to(tl.int64) * c.BLOCK_R
    row += tl.arange(0, c.BLOCK_R)[:, None, None]
    column = tl.program_id(0) % blocks * c.BLOCK_C + tl.arange(0, c.BLOCK_C)[None, None, :]
    ok = (row < a.rows) & (column < a.columns)
    return Place(row * a.steps * a.columns + column, row * a.columns + column, ok)


@triton.jit
def _load(a: Value, ptr: Value, at: Place, t: Value) -> Value:
    ok = at.ok & (t >= 0) & (t < a.steps)
    return tl.load(ptr + at.series + t.to(tl.int64) * a.columns, ok, 0.0).to(tl.float32)


@triton.jit
def _store(a: Value, ptr: Value, at: Place, t: Value, value: Value) -> None:
    tl.store(ptr + at.series + t.to(tl.int64) * a.columns, value, at.ok & (t < a.steps))


@triton.jit
def _rate(a: Value, c: tl.constexpr, ptr: Value, fixed: Value, at: Place, t: Value) -> Value:
    if ptr is None:
        rate = fixed
    elif c.VARIES:
        rate = _load(a, ptr, at, t)
    else:
        rate = tl.load(ptr + at.state, at.ok, 0.0)
    return rate


@triton.jit
def _step(a: Value, c: tl.constexpr, at: Place, t: Value) -> Value:
    """Alpha, beta and the loss by rows. Alpha and the loss are zero where no step is taken."""
    taken = at.ok & (t < a.steps) & ((t > 0) | (a.first_level_ptr is not None))
    alpha = tl.where(taken, _rate(a, c, a.alpha_ptr, a.fixed_alpha, at, t), 0.0)
    beta = _rate(a, c, a.beta_ptr, a.fixed_beta, at, t)
    level_by_slope = tl.where(taken, (alpha - 1) * a.damping, 0.0)
    slope_by_slope = tl.where(taken, (1 - a.damping) + alpha * beta * a.damping, 0.0)
    return alpha, beta, (alpha, level_by_slope, alpha * beta, slope_by_slope)


@triton.jit
def _apply(m: Value, level: Value, slope: Value, level_gain: Value, slope_gain: Value) -> Value:
    """`m` starts with the loss, by rows."""
    next_level = (level - m[0] * level - m[1] * slope) + level_gain
    return next_level, (slope - m[2] * level - m[3] * slope) + slope_gain


@triton.jit
def _compose(
    a: Value,
    b: Value,
    c: Value,
    d: Value,
    level: Value,
    slope: Value,
    next_a: Value,
    next_b: Value,
    next_c: Value,
    next_d: Value,
    next_level: Value,
    next_slope: Value,
) -> Value:
    later = (next_a, next_b, next_c, next_d)
    a, c = _apply(later, a, c, next_a, next_c)
    b, d = _apply(later, b, d, next_b, next_d)
    level, slope = _apply(later, level, slope, next_level, next_slope)
    return a, b, c, d, level, slope


@triton.jit
def _last(tile: Value) -> Value:
    step = tl.arange(0, tile.shape[1])[None, :, None]
    return tl.sum(tl.where(step == tile.shape[1] - 1, tile, 0.0), 1, True)


@triton.jit
def holt_forward(args: Value, c: tl.constexpr) -> None:
    a = args
    at = _place(a, c)
    if a.first_level_ptr is None:
        zero = tl.zeros((1, 1, 1), tl.int32)
        level = _load(a, a.x_ptr, at, zero)
        slope = _load(a, a.x_ptr, at, tl.minimum(zero + 1, a.steps - 1)) - level
    else:
        level = tl.load(a.first_level_ptr + at.state, at.ok, 0.0)
        slope = tl.load(a.first_slope_ptr + at.state, at.ok, 0.0)
    for start in range(0, a.steps, c.BLOCK_T):
        t = start + tl.arange(0, c.BLOCK_T)[None, :, None]
        alpha, beta, loss = _step(a, c, at, t)
        # Levels count from the tile's first, so that a large one does not drown the slope.
        gain = alpha * (_load(a, a.x_ptr, at, t) - level)
        maps = (loss[0], loss[1], loss[2], loss[3], gain, beta * gain)
        maps = tl.associative_scan(maps, 1, _compose)
        levels = level + (maps[4] - maps[1] * slope)
        slopes = (slope - maps[3] * slope) + maps[5]
        if a.first_level_ptr is None:  # whatever x[1] is
            levels = tl.where(t == 0, level, levels)
        _store(a, a.level_ptr, at, t, levels)
        _store(a, a.slope_ptr, at, t, slopes)
        level, slope = _last(levels), _last(slopes)


@triton.jit
def _error(a: Value, at: Place, t: Value) -> Value:
    """`x[t]` minus its forecast; zero where no step is taken."""
    level, slope = _load(a, a.level_ptr, at, t - 1), _load(a, a.slope_ptr, at, t - 1)
    taken = t < a.steps
    if a.first_level_ptr is None:
        taken &= t > 0
    else:
        level = tl.where(t == 0, tl.load(a.first_level_ptr + at.state, at.ok, 0.0), level)
        slope = tl.where(t == 0, tl.load(a.first_slope_ptr + at.state, at.ok, 0.0), slope)
    return tl.where(taken, _load(a, a.x_ptr, at, t) - (level + a.damping * slope), 0.0)


@triton.jit
def holt_backward(args: Value, c: tl.constexpr) -> None:
    """Scans h[t] = grad[t] + (1 - loss[t + 1]).T @ h[t + 1]. A tile holds its steps last first."""
    a = args
    at = _place(a, c)
    dlevel = tl.zeros((c.BLOCK_R, 1, c.BLOCK_C), tl.float32)
    dslope = dlevel
    dalpha = tl.zeros((c.BLOCK_R, c.BLOCK_T, c.BLOCK_C), tl.float32)
    dbeta = dalpha
    tiles = tl.cdiv(a.steps, c.BLOCK_T)
    for done in range(tiles):
        t = (tiles - done) * c.BLOCK_T - 1 - tl.arange(0, c.BLOCK_T)[None, :, None]
        loss = _step(a, c, at, t + 1)[2]
        level_grad = _load(a, a.level_grad_ptr, at, t)
        maps = (loss[0], loss[2], loss[1], loss[3], level_grad, _load(a, a.slope_grad_ptr, at, t))
        maps = tl.associative_scan(maps, 1, _compose)
        dlevels, dslopes = _apply(maps, dlevel, dslope, maps[4], maps[5])
        dlevel, dslope = _last(dlevels), _last(dslopes)
        alpha, beta, _ = _step(a, c, at, t)
        dcorrection = dlevels + beta * dslopes
        dx = alpha * dcorrection
        if a.first_level_ptr is None:  # the first level is x[0], and the slope x[1] - x[0]
            opening = tl.where(a.steps > 1, dslope, 0.0)
            dx = tl.where(t == 0, dlevel - opening, tl.where(t == 1, dx + opening, dx))
        _store(a, a.dx_ptr, at, t, dx)
        if a.dalpha_ptr is not None:
            error = _error(a, at, t)
            if c.VARIES:
                _store(a, a.dalpha_ptr, at, t, error * dcorrection)
                _store(a, a.dbeta_ptr, at, t, error * alpha * dslopes)
            else:
                dalpha += error * dcorrection
                dbeta += error * alpha * dslopes
    if a.dalpha_ptr is not None and not c.VARIES:
        tl.store(a.dalpha_ptr + at.state, tl.sum(dalpha, 1, True), at.ok)
        tl.store(a.dbeta_ptr + at.state, tl.sum(dbeta, 1, True), at.ok)
    if a.dlevel_ptr is not None:
        first = _step(a, c, at, tl.zeros((1, 1, 1), tl.int32))[2]
        dlevel, dslope = _apply((first[0], first[2], first[1], first[3]), dlevel, dslope, 0.0, 0.0)
        tl.store(a.dlevel_ptr + at.state, dlevel, at.ok)
        tl.store(a.dslope_ptr + at.state, dslope, at.ok)


@planned
def _plan(call: Holt, out: Tensor, tensors: tuple[str, ...]) -> Launch:
    """A tile holds `rows` numbers in all, of at most `columns` columns."""
    rows, steps, columns = extent_of(out, call.dim)
    kernel, name = (holt_backward, "backward") if "dx" in tensors else (holt_forward, "forward")
    kind = "rows" if columns == 1 else "columns"
    tile = choose(gpu_of(out), f"holt_{name}/{kind}", Tile(512, 32, 4, 1))
    block_c = min(tile.columns, power_of_two(columns))
    block_t = max(2, min(tile.rows // block_c, max(32, power_of_two(steps))))
    block_r = max(1, tile.rows // (block_t * block_c))
    numbers = call.fixed_alpha, call.fixed_beta, call.damping
    pointers = {f"{tensor}_ptr": TENSOR for tensor in tensors}
    args = Args(Varying(rows), Varying(steps), columns, *numbers, **pointers)
    c = Constants(block_r, block_t, block_c, rates_vary(call, out))
    return Launch(kernel, ceil_div(rows, block_r) * ceil_div(columns, block_c), tile, args, c)


forward = functools.partial(launch_holt, _plan)
backward = functools.partial(launch_holt_backward, _plan)
