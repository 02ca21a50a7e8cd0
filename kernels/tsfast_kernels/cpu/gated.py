"""The gated embedding on the CPU, in the notation of `tsfast.reference.gated_embedding`."""

import functools
from typing import Any

import torch
from torch import Tensor

from .compiler import inline
from .functions import exp
from .matrix import clear, pack
from .runtime import Address, Kernel, Struct, View, parts_for, scratch, share, vectors
from .simd import (
    LANES,
    Pointer,
    Vec,
    first_lanes,
    floats_at,
    fma,
    lane_sum,
    load,
    load_first,
    maximum,
    splat,
    stack_vectors,
    store,
    store_first,
    where,
)

_RUN = 64  # tokens per inner sum of the parameters' gradients


class Args(Struct):
    sources: Address  # [rows, T, M]
    gate: Address  # [M - 1, M + 1, D]
    weight: Address
    pos: View  # [groups, T, D]
    out: Address
    raw_share: Address
    grad: View  # [rows * T, D]
    share_grad: Address
    dsources: Address
    memory: View  # the gradients of gate and weight, twice, then one row of grad
    tokens: int
    steps: int
    group_rows: int
    size: int


@inline
def _blend(a: Args, values: Pointer, sources: int, d: int, gates: Pointer) -> Vec:
    """Fills `gates` with the softmax over the sources, and returns their weighted sum."""
    top, size = splat(0.0), a.size
    for m in range(sources - 1):
        row = floats_at(a.gate) + (m * (sources + 1) * size + d)
        logit = load_first(row + sources * size, size - d)
        for k in range(sources):
            logit = fma(values[k], load_first(row + k * size, size - d), logit)
        store(gates + m * LANES, logit)
        top = maximum(logit, top)
    store(gates + (sources - 1) * LANES, 0.0)
    total = blend = splat(0.0)
    for m in range(sources):
        store(gates + m * LANES, exp(load(gates + m * LANES) - top))
        total += load(gates + m * LANES)
    inverse = 1.0 / total
    for m in range(sources):
        store(gates + m * LANES, load(gates + m * LANES) * inverse)
        blend = fma(load(gates + m * LANES), values[m], blend)
    return blend


@inline
def _add(at: Pointer, value: Vec) -> None:
    store(at, load(at) + value)


@functools.cache
def _kernels(sources: int) -> tuple[Kernel, Kernel]:
    def gated_forward(a: Args, part: int, parts: int) -> None:
        gates, size = stack_vectors(sources), a.size
        for token in range(*share(a.tokens, part, parts)):
            values, out = floats_at(a.sources) + token * sources, floats_at(a.out) + token * size
            row, raw = token // a.steps, splat(0.0)
            pos = floats_at(a.pos.address) + row // a.group_rows * a.pos.s0
            pos += (token - row * a.steps) * a.pos.s1
            for d in range(0, size, LANES):
                blend = _blend(a, values, sources, d, gates)
                weight = load_first(floats_at(a.weight) + d, size - d)
                store_first(out + d, fma(blend, weight, load_first(pos + d, size - d)), size - d)
                raw += where(first_lanes(size - d), load(gates), 0.0)
            floats_at(a.raw_share)[token] = lane_sum(raw) / size

    def gated_backward(a: Args, part: int, parts: int) -> None:
        gates, dvalues, size = stack_vectors(sources), stack_vectors(sources), a.size
        width = vectors(size) * LANES
        totals = floats_at(a.memory.address) + part * a.memory.s0
        sums = totals + sources * sources * width
        grad = sums + sources * sources * width
        start, stop = share(a.tokens, part, parts)
        for token in range(start, stop):
            values = floats_at(a.sources) + token * sources
            pack(grad, 0, floats_at(a.grad.address) + token * a.grad.s0, 0, a.grad.s1, 1, size, 1.0)
            for k in range(sources):
                store(dvalues + k * LANES, 0.0)
            for d in range(0, size, LANES):
                blend, g = _blend(a, values, sources, d, gates), load(grad + d)
                dblend = g * load_first(floats_at(a.weight) + d, size - d)
                draw = where(
                    first_lanes(size - d), splat(floats_at(a.share_grad)[token]) / size, 0.0
                )
                _add(sums + ((sources * sources - 1) * width + d), g * blend)
                for m in range(sources):
                    _add(dvalues + m * LANES, dblend * load(gates + m * LANES))
                for m in range(sources - 1):
                    pull = dblend * (values[m] - blend) + draw * ((0.0 if m else 1.0) - load(gates))
                    dlogit, first = load(gates + m * LANES) * pull, m * (sources + 1)
                    _add(sums + ((first + sources) * width + d), dlogit)
                    for k in range(sources):
                        _add(sums + ((first + k) * width + d), dlogit * values[k])
                        gate = floats_at(a.gate) + ((first + k) * size + d)
                        _add(dvalues + k * LANES, dlogit * load_first(gate, size - d))
            for k in range(sources if a.dsources else 0):
                floats_at(a.dsources)[token * sources + k] = lane_sum(load(dvalues + k * LANES))
            if token % _RUN == 0 or token == stop - 1:
                for at in range(0, sources * sources * width, LANES):
                    _add(totals + at, load(sums + at))
                clear(sums, sources * sources * width)

    return Kernel(gated_forward), Kernel(gated_backward)


def _plan(sources: Tensor, gate: Tensor, weight: Tensor) -> tuple[int, dict[str, Any]]:
    rows, steps, _ = sources.shape
    tokens, size = rows * steps, weight.shape[0]
    fields = {"sources": sources, "gate": gate, "weight": weight}
    return parts_for(4 * tokens * size, tokens), {**fields, "tokens": tokens, "size": size}


def forward(
    sources: Tensor, gate: Tensor, weight: Tensor, pos: Tensor, out: Tensor, raw_share: Tensor
) -> None:
    """All are contiguous but `pos`, `[groups, T, D]`, which is so along D."""
    parts, fields = _plan(sources, gate, weight)
    rows, steps, count = sources.shape
    fields.update(steps=steps, group_rows=rows // pos.shape[0])
    _kernels(count)[0](parts, **fields, pos=pos, out=out, raw_share=raw_share)


def backward(
    sources: Tensor,
    gate: Tensor,
    weight: Tensor,
    grad: Tensor,
    share_grad: Tensor,
    dsources: Tensor | None,
) -> Tensor:
    """Fills `dsources`. Returns `[M * M, D]`: the rows of gate's gradient, then weight's."""
    parts, fields = _plan(sources, gate, weight)
    count, width = sources.shape[2], weight.shape[0] + -weight.shape[0] % LANES
    memory = scratch(parts, (2 * count * count + 1) * width)
    fields.update(grad=grad, share_grad=share_grad, dsources=dsources, memory=memory)
    _kernels(count)[1](parts, **fields)
    return torch.sum(memory[:, : count * count * width], 0).view(-1, width)[:, : weight.shape[0]]
