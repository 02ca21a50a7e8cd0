"""The gated embedding on GPUs, in the notation of `tsfast.reference.encoder.gated_embedding`."""

# Triton builds tuples by adding to them, which mypy takes for a change of type.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..integers import ceil_div, power_of_two
from .runtime import TENSOR, Launch, Tile, Value, Varying, gpu_of, planned, view
from .tiles import choose


class Args(NamedTuple):
    sources_ptr: Value
    gate_ptr: Value
    weight_ptr: Value
    tokens: Value
    out_ptr: Value  # the tokens, or each program's sums of the parameters' gradients
    share_ptr: Value  # the first source's share, or its gradient
    pos: Value = None
    steps: Value = None
    group_tokens: Value = None
    grad: Value = None
    dsources_ptr: Value = None


class Constants(NamedTuple):
    SOURCES: Value
    SIZE: Value
    BLOCK_T: Value
    BLOCK_D: Value


@triton.jit
def _row(c: tl.constexpr, row_ptr: Value) -> Value:
    """Loaded as a whole tile: a single row's layout would spread each token over all warps."""
    d = tl.broadcast_to(tl.arange(0, c.BLOCK_D)[None, :], (c.BLOCK_T, c.BLOCK_D))
    return tl.load(row_ptr + d, d < c.SIZE, 0.0)


@triton.jit
def _gate_row(a: Value, c: tl.constexpr, m: tl.constexpr, k: tl.constexpr) -> Value:
    return _row(c, a.gate_ptr + (m * (c.SOURCES + 1) + k) * c.SIZE)


@triton.jit
def _blend(a: Value, c: tl.constexpr, token: Value) -> Value:
    """Tuples of each source's values and gates, and the weighted sum `[BLOCK_T, BLOCK_D]`."""
    zeros = tl.zeros((c.BLOCK_T, c.BLOCK_D), tl.float32)
    values, logits, weights, gates = (), (), (), ()
    top, total, blend = zeros, zeros, zeros
    for k in tl.static_range(c.SOURCES):
        values += (tl.load(a.sources_ptr + token * c.SOURCES + k, token < a.tokens, 0.0),)
    for m in tl.static_range(c.SOURCES - 1):
        logit = zeros + _gate_row(a, c, m, c.SOURCES)
        for k in tl.static_range(c.SOURCES):
            logit += values[k] * _gate_row(a, c, m, k)
        logits += (logit,)
        top = tl.maximum(top, logit)
    logits += (zeros,)
    for m in tl.static_range(c.SOURCES):
        weights += (tl.exp(logits[m] - top),)
        total += weights[m]
    inverse = 1 / total
    for m in tl.static_range(c.SOURCES):
        gates += (weights[m] * inverse,)
        blend += gates[m] * values[m]
    return values, gates, blend


@triton.jit
def gated_forward(args: Value, c: tl.constexpr) -> None:
    a = args
    token = tl.program_id(0).to(tl.int64) * c.BLOCK_T + tl.arange(0, c.BLOCK_T)[:, None]
    d = tl.arange(0, c.BLOCK_D)[None, :]
    ok = (token < a.tokens) & (d < c.SIZE)
    _, gates, blend = _blend(a, c, token)
    number = token.to(a.tokens.dtype)  # mostly 32 bits, which are quicker to divide
    group, step = (number // a.group_tokens).to(tl.int64), (number % a.steps).to(tl.int64)
    pos = tl.load(a.pos.ptr + group * a.pos.strides[0] + step * a.pos.strides[1] + d, ok, 0.0)
    tl.store(a.out_ptr + token * c.SIZE + d, blend * _row(c, a.weight_ptr) + pos, ok)
    share = tl.sum(tl.where(ok, gates[0], 0.0), 1, True) / c.SIZE
    tl.store(a.share_ptr + token, share, token < a.tokens)


@triton.jit
def gated_backward(args: Value, c: tl.constexpr) -> None:
    a = args
    ROWS: tl.constexpr = c.SOURCES * c.SOURCES
    d = tl.arange(0, c.BLOCK_D)[None, :]
    weight, sums = _row(c, a.weight_ptr), ()
    for _ in tl.static_range(ROWS):
        sums += (tl.zeros((c.BLOCK_T, c.BLOCK_D), tl.float32),)
    for block in range(tl.program_id(0), tl.cdiv(a.tokens, c.BLOCK_T), tl.num_programs(0)):
        token = tl.cast(block, tl.int64) * c.BLOCK_T + tl.arange(0, c.BLOCK_T)[:, None]
        ok = (token < a.tokens) & (d < c.SIZE)
        values, gates, blend = _blend(a, c, token)
        grad = tl.load(a.grad.ptr + token * a.grad.strides[0] + d * a.grad.strides[1], ok, 0.0)
        draw = tl.where(ok, tl.load(a.share_ptr + token, token < a.tokens, 0.0) / c.SIZE, 0.0)
        dblend, dlogits, updated = grad * weight, (), ()
        for m in tl.static_range(c.SOURCES - 1):
            pull = dblend * (values[m] - blend) + draw * ((1.0 if m == 0 else 0.0) - gates[0])
            dlogits += (gates[m] * pull,)
            for k in tl.static_range(c.SOURCES):
                updated += (sums[m * (c.SOURCES + 1) + k] + dlogits[m] * values[k],)
            updated += (sums[m * (c.SOURCES + 1) + c.SOURCES] + dlogits[m],)
        sums = updated + (sums[ROWS - 1] + grad * blend,)  # noqa: RUF005 - Triton has no star
        if a.dsources_ptr is not None:
            for k in tl.static_range(c.SOURCES):
                dvalue = dblend * gates[k]
                for m in tl.static_range(c.SOURCES - 1):
                    dvalue += dlogits[m] * _gate_row(a, c, m, k)
                dvalue_ptr = a.dsources_ptr + token * c.SOURCES + k
                tl.store(dvalue_ptr, tl.sum(dvalue, 1, True), token < a.tokens)
    for row in tl.static_range(ROWS):
        sums_ptr = a.out_ptr + (tl.program_id(0) * ROWS + row) * c.SIZE + d
        tl.store(sums_ptr, tl.sum(sums[row], 0, True), d < c.SIZE)


def _tiling(
    name: str, sources: Tensor, weight: Tensor, numbers: int
) -> tuple[int, Tile, Constants]:
    """Tiles hold `rows` numbers, in whole tokens."""
    rows, steps, count = sources.shape
    tile = choose(gpu_of(weight), f"{name}/{count} sources", Tile(numbers, 1, 4, 1))
    block_d = power_of_two(weight.shape[0])
    c = Constants(count, weight.shape[0], max(1, tile.rows // block_d), block_d)
    return Varying(rows * steps), tile, c


@planned
def _plan_forward(sources: Tensor, weight: Tensor, pos: Tensor) -> Launch:
    tokens, tile, c = _tiling("gated_forward", sources, weight, 1024)
    steps, group_tokens = Varying(sources.shape[1]), Varying(tokens // pos.shape[0])
    args = Args(sources, TENSOR, weight, tokens, TENSOR, TENSOR, view(pos), steps, group_tokens)
    return Launch(gated_forward, ceil_div(tokens, c.BLOCK_T), tile, args, c)


def forward(
    sources: Tensor, gate: Tensor, weight: Tensor, pos: Tensor, out: Tensor, raw_share: Tensor
) -> None:
    """All are contiguous but `pos`, `[groups, T, D]`, which is so along D."""
    launch = _plan_forward(sources, weight, pos)
    launch(sources=sources, gate=gate, weight=weight, pos=pos, out=out, share=raw_share)


@planned
def _plan_backward(
    sources: Tensor, weight: Tensor, grad: Tensor, dsources: Tensor | None
) -> Launch:
    numbers = 1024 if sources.shape[2] == 2 else 512
    tokens, tile, c = _tiling("gated_backward", sources, weight, numbers)
    programs = min(ceil_div(tokens, c.BLOCK_T), 8 * gpu_of(grad).multiprocessors)
    args = Args(
        sources, TENSOR, weight, tokens, TENSOR, TENSOR, grad=view(grad), dsources_ptr=dsources
    )
    return Launch(gated_backward, programs, tile, args, c)


def backward(
    sources: Tensor,
    gate: Tensor,
    weight: Tensor,
    grad: Tensor,
    share_grad: Tensor,
    dsources: Tensor | None,
) -> Tensor:
    """Fills `dsources`. Returns `[M * M, D]`: the rows of gate's gradient, then weight's."""
    launch = _plan_backward(sources, weight, grad, dsources)
    sums = grad.new_empty(launch.programs, sources.shape[2] ** 2, weight.shape[0])
    inputs = {"sources": sources, "gate": gate, "weight": weight}
    launch(**inputs, grad=grad, share=share_grad, out=sums, dsources=dsources)
    return sums.sum(0)
