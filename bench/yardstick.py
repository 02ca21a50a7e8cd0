"""A textbook FlashAttention-2 with no bias, mask or dropout, for counts to stand beside."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tsfast_kernels.gpu.runtime import Launch, Tile, Value
from tsfast_kernels.integers import ceil_div, power_of_two

# A program owns `rows` tokens and walks through the others, `columns` at a time.
TILES = (Tile(32, 32, 2), Tile(64, 64, 4), Tile(128, 32, 4), Tile(128, 64, 4))
_LOG2_E = tl.constexpr(math.log2(math.e))
_INFINITY = tl.constexpr(math.inf)


class Args(NamedTuple):
    """Tensors are contiguous."""

    tokens: Value
    scale: Value
    q_ptr: Value
    k_ptr: Value
    v_ptr: Value
    out_ptr: Value
    grad_ptr: Value
    dq_ptr: Value
    dk_ptr: Value
    dv_ptr: Value
    log_sum_ptr: Value
    delta_ptr: Value


class Constants(NamedTuple):
    SIZE: Value
    BLOCK_D: Value
    OWN: Value
    WALKED: Value
    RAGGED: Value


@triton.jit
def _owned(a: Value, c: tl.constexpr) -> Value:
    """The number of the head's first token among all, and the program's tokens in the head."""
    tiles = tl.cdiv(a.tokens, c.OWN)
    head = (tl.program_id(0) // tiles).to(tl.int64)
    return head * a.tokens, tl.program_id(0) % tiles * c.OWN + tl.arange(0, c.OWN)


@triton.jit
def _tile(a: Value, c: tl.constexpr, x_ptr: Value, first: Value, n: Value) -> Value:
    d = tl.arange(0, c.BLOCK_D)[None, :]
    return x_ptr + first * c.SIZE + (n[:, None] * c.SIZE + d), (n < a.tokens)[:, None] & (
        d < c.SIZE
    )


@triton.jit
def _load(a: Value, c: tl.constexpr, x_ptr: Value, first: Value, n: Value) -> Value:
    pointers, inside = _tile(a, c, x_ptr, first, n)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _store(a: Value, c: tl.constexpr, x_ptr: Value, first: Value, n: Value, x: Value) -> None:
    pointers, inside = _tile(a, c, x_ptr, first, n)
    tl.store(pointers, x, inside)


@triton.jit
def flash_forward(a: Value, c: tl.constexpr) -> None:
    first, i = _owned(a, c)
    q, scale = _load(a, c, a.q_ptr, first, i), a.scale * _LOG2_E
    top, total = tl.full((c.OWN,), -_INFINITY, tl.float32), tl.zeros((c.OWN,), tl.float32)
    out = tl.zeros((c.OWN, c.BLOCK_D), tl.float32)
    for start in range(0, a.tokens, c.WALKED):
        j = start + tl.arange(0, c.WALKED)
        scores = tl.dot(q, tl.trans(_load(a, c, a.k_ptr, first, j)))
        if c.RAGGED:
            scores = tl.where((j < a.tokens)[None, :], scores, -_INFINITY)
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights, shrink = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        out = tl.dot(weights.to(q.dtype), _load(a, c, a.v_ptr, first, j), out * shrink[:, None])
    _store(a, c, a.out_ptr, first, i, out * (1 / total)[:, None])
    tl.store(a.log_sum_ptr + first + i, top + tl.log2(total), i < a.tokens)


@triton.jit
def flash_dq(a: Value, c: tl.constexpr) -> None:
    first, i = _owned(a, c)
    q, grad = _load(a, c, a.q_ptr, first, i), _load(a, c, a.grad_ptr, first, i)
    delta = tl.sum(grad.to(tl.float32) * _load(a, c, a.out_ptr, first, i), 1)
    tl.store(a.delta_ptr + first + i, delta, i < a.tokens)
    log_sum = tl.load(a.log_sum_ptr + first + i, i < a.tokens, _INFINITY)
    dq = tl.zeros((c.OWN, c.BLOCK_D), tl.float32)
    for start in range(0, a.tokens, c.WALKED):
        j = start + tl.arange(0, c.WALKED)
        k, v = _load(a, c, a.k_ptr, first, j), _load(a, c, a.v_ptr, first, j)
        scores = tl.dot(q, tl.trans(k)) * (a.scale * _LOG2_E) - log_sum[:, None]
        if c.RAGGED:
            scores = tl.where((j < a.tokens)[None, :], scores, -_INFINITY)
        dscores = tl.exp2(scores) * (tl.dot(grad, tl.trans(v)) - delta[:, None])
        dq = tl.dot(dscores.to(k.dtype), k, dq)
    _store(a, c, a.dq_ptr, first, i, dq * a.scale)


@triton.jit
def flash_dkv(a: Value, c: tl.constexpr) -> None:
    """Scores are keys by queries, so that both gradients are products of them as they stand."""
    first, j = _owned(a, c)
    k, v = _load(a, c, a.k_ptr, first, j), _load(a, c, a.v_ptr, first, j)
    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    for start in range(0, a.tokens, c.WALKED):
        i = start + tl.arange(0, c.WALKED)
        q, grad = _load(a, c, a.q_ptr, first, i), _load(a, c, a.grad_ptr, first, i)
        log_sum = tl.load(a.log_sum_ptr + first + i, i < a.tokens, _INFINITY)
        delta = tl.load(a.delta_ptr + first + i, i < a.tokens, 0.0)
        weights = tl.exp2(tl.dot(k, tl.trans(q)) * (a.scale * _LOG2_E) - log_sum[None, :])
        dv = tl.dot(weights.to(grad.dtype), grad, dv)
        dscores = weights * (tl.dot(v, tl.trans(grad)) - delta[None, :])
        dk = tl.dot(dscores.to(q.dtype), q, dk)
    _store(a, c, a.dk_ptr, first, j, dk * a.scale)
    _store(a, c, a.dv_ptr, first, j, dv)


def attention(q: Tensor, k: Tensor, v: Tensor, grad: Tensor, tile: Tile) -> list[Tensor]:
    """Both passes, for half types. Returns the output and the gradients of `q`, `k` and `v`."""
    batch, heads, tokens, size = q.shape
    results = {name: torch.empty_like(q) for name in ("out", "dq", "dk", "dv")}
    rows = {name: q.new_empty(q.shape[:3], dtype=torch.float32) for name in ("log_sum", "delta")}
    tensors = {"q": q, "k": k, "v": v, "grad": grad, **results, **rows}
    args = Args(tokens, size**-0.5, **{f"{name}_ptr": x for name, x in tensors.items()})
    ragged = tokens % tile.columns != 0
    c = Constants(size, max(16, power_of_two(size)), tile.rows, tile.columns, ragged)
    for kernel in (flash_forward, flash_dq, flash_dkv):
        Launch(kernel, batch * heads * ceil_div(tokens, tile.rows), tile, args, c)(**tensors)
    return list(results.values())
