"""The steps between an encoder layer's matrix products, each with its dropout, on GPUs.

Tensors are `[rows, size]` and contiguous.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..block import AddNorm
from ..dropout import GELU, RELU
from ..integers import ceil_div, power_of_two
from .dropout import drop, dropout_of
from .runtime import TENSOR, Launch, Tile, Value, Varying, gpu_of, planned
from .tiles import choose


class Args(NamedTuple):
    rows: Value
    dropout: Value
    x_ptr: Value = None
    out_ptr: Value = None
    grad_ptr: Value = None
    residual_ptr: Value = None
    dresidual_ptr: Value = None
    weight_ptr: Value = None
    bias_ptr: Value = None
    sums_ptr: Value = None
    eps: Value = None


class Constants(NamedTuple):
    SIZE: Value
    BLOCK_R: Value
    BLOCK_D: Value
    GELU: Value = False
    RELU: Value = False
    CENTRES: Value = False


@triton.jit
def _tile(a: Value, c: tl.constexpr, block: Value, d: Value) -> Value:
    row = tl.cast(block, tl.int64) * c.BLOCK_R + tl.arange(0, c.BLOCK_R)
    return row, row[:, None] * c.SIZE + d, (row < a.rows)[:, None] & (d < c.SIZE)


@triton.jit
def encoder_activation(args: Value, c: tl.constexpr) -> None:
    """With a gradient, the backward pass."""
    a = args
    BLOCKS: tl.constexpr = (c.SIZE + c.BLOCK_D - 1) // c.BLOCK_D
    d = tl.program_id(0) % BLOCKS * c.BLOCK_D + tl.arange(0, c.BLOCK_D)
    row, offsets, ok = _tile(a, c, tl.program_id(0) // BLOCKS, d)
    x = tl.load(a.x_ptr + offsets, ok, 0.0).to(tl.float32)
    cdf = tl.full(x.shape, 1.0, tl.float32)
    if c.GELU:
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif c.RELU:
        cdf = tl.where(x <= 0, 0.0, 1.0)
    value = x * cdf
    if a.grad_ptr is not None:
        if c.GELU:
            cdf += x * tl.exp(-0.5 * x * x) * 0.3989422804014327
        value = tl.load(a.grad_ptr + offsets, ok, 0.0) * cdf
    tl.store(a.out_ptr + offsets, drop(a.dropout, value, row, d), ok)


@triton.jit
def _normalised(
    a: Value, c: tl.constexpr, row: Value, d: Value, offsets: Value, ok: Value
) -> Value:
    """`residual + dropout(x)` without the norm's weight and bias, and its inverse deviation."""
    value = tl.load(a.residual_ptr + offsets, ok, 0.0).to(tl.float32)
    if a.x_ptr is not None:
        value += drop(a.dropout, tl.load(a.x_ptr + offsets, ok, 0.0).to(tl.float32), row, d)
    if c.CENTRES:
        value = tl.where(ok, value - tl.sum(value, 1, True) / c.SIZE, 0.0)
    inverse = 1 / tl.sqrt_rn(tl.sum(value * value, 1, True) / c.SIZE + a.eps)
    return tl.where(ok, value * inverse, 0.0), inverse


@triton.jit
def encoder_add_norm(args: Value, c: tl.constexpr) -> None:
    a = args
    d = tl.arange(0, c.BLOCK_D)
    row, offsets, ok = _tile(a, c, tl.program_id(0), d)
    value, _ = _normalised(a, c, row, d, offsets, ok)
    value *= tl.load(a.weight_ptr + d, d < c.SIZE, 0.0)
    if a.bias_ptr is not None:
        value += tl.load(a.bias_ptr + d, d < c.SIZE, 0.0)
    tl.store(a.out_ptr + offsets, value, ok)


@triton.jit
def encoder_add_norm_backward(args: Value, c: tl.constexpr) -> None:
    a = args
    d = tl.arange(0, c.BLOCK_D)
    weight = tl.load(a.weight_ptr + d, d < c.SIZE, 0.0).to(tl.float32)
    dweight = tl.zeros((c.BLOCK_R, c.BLOCK_D), tl.float32)
    dbias = tl.zeros((c.BLOCK_R, c.BLOCK_D), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(a.rows, c.BLOCK_R), tl.num_programs(0)):
        row, offsets, ok = _tile(a, c, block, d)
        grad = tl.load(a.grad_ptr + offsets, ok, 0.0).to(tl.float32)
        value, inverse = _normalised(a, c, row, d, offsets, ok)
        dweight, dbias = dweight + grad * value, dbias + grad
        grad *= weight
        explained = value * tl.sum(grad * value, 1, True)
        if c.CENTRES:
            explained += tl.sum(grad, 1, True)
        grad = (grad - explained / c.SIZE) * inverse
        tl.store(a.dresidual_ptr + offsets, grad, ok)
        if a.out_ptr is not None:
            tl.store(a.out_ptr + offsets, drop(a.dropout, grad, row, d), ok)
    sums_ptr = a.sums_ptr + tl.program_id(0) * 2 * c.SIZE + d
    tl.store(sums_ptr, tl.sum(dweight, 0), d < c.SIZE)
    tl.store(sums_ptr + c.SIZE, tl.sum(dbias, 0), d < c.SIZE)


def _tiling(name: str, x: Tensor, block_d: int) -> tuple[int, Tile, Constants]:
    """Tiles hold `rows` numbers, or one row."""
    rows, size = x.shape
    tile = choose(gpu_of(x), name, Tile(1024, 1, 4, 1))
    tile = tile._replace(warps=max(tile.warps, min(16, block_d // 256)))
    c = Constants(size, max(1, tile.rows // block_d), block_d)
    return ceil_div(rows, c.BLOCK_R) * ceil_div(size, block_d), tile, c


@planned
def _plan_activation(
    x: Tensor, grad: Tensor | None, seed: Tensor | None, p: float, function: int
) -> Launch:
    programs, tile, c = _tiling("encoder_activation", x, min(128, power_of_two(x.shape[1])))
    args = Args(Varying(x.shape[0]), dropout_of(seed, p), x, TENSOR, grad)
    c = c._replace(GELU=function == GELU, RELU=function == RELU)
    return Launch(encoder_activation, programs, tile, args, c)


def activation(
    x: Tensor, grad: Tensor | None, seed: Tensor | None, p: float, function: int, out: Tensor
) -> None:
    """`out = dropout(f(x))`, or with `grad` the gradient of `x`."""
    _plan_activation(x, grad, seed, p, function)(x=x, grad=grad, dropout_seed=seed, out=out)


def _norm_arguments(given: AddNorm) -> Args:
    return Args(
        rows=Varying(given.residual.shape[0]),
        dropout=dropout_of(given.seed, given.p),
        x_ptr=given.x,
        residual_ptr=given.residual,
        weight_ptr=given.weight,
        eps=given.eps,
    )


@planned
def _plan_add_norm(given: AddNorm) -> Launch:
    like = given.residual
    programs, tile, c = _tiling("encoder_add_norm", like, power_of_two(like.shape[1]))
    args = _norm_arguments(given)._replace(out_ptr=TENSOR, bias_ptr=given.bias)
    return Launch(encoder_add_norm, programs, tile, args, c._replace(CENTRES=given.centres))


def add_norm(given: AddNorm, out: Tensor) -> None:
    _plan_add_norm(given)(**given._asdict(), dropout_seed=given.seed, out=out)


@planned
def _plan_add_norm_backward(given: AddNorm, dx: Tensor | None) -> Launch:
    like = given.residual
    blocks, tile, c = _tiling("encoder_add_norm_backward", like, power_of_two(like.shape[1]))
    args = _norm_arguments(given)._replace(
        out_ptr=dx, grad_ptr=TENSOR, dresidual_ptr=TENSOR, sums_ptr=TENSOR
    )
    programs = min(blocks, 8 * gpu_of(like).multiprocessors)
    return Launch(
        encoder_add_norm_backward, programs, tile, args, c._replace(CENTRES=given.centres)
    )


def add_norm_backward(given: AddNorm, grad: Tensor, dx: Tensor | None, dresidual: Tensor) -> Tensor:
    """Fills `dx` and `dresidual`. Returns `[2, size]`: the gradients of weight and bias."""
    launch = _plan_add_norm_backward(given, dx)
    sums = grad.new_empty(launch.programs, 2, grad.shape[1], dtype=torch.float32)
    outputs = {"out": dx, "dresidual": dresidual, "sums": sums}
    launch(**given._asdict(), dropout_seed=given.seed, grad=grad, **outputs)
    return sums.sum(0)
