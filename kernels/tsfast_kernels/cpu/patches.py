"""Unfolding, embedding and scoring patches on the CPU."""

from typing import Any

import torch
from torch import Tensor

from ..integers import round_up
from ..patches import Patches
from .compiler import inline
from .matrix import clear, matmul, pack, unpack
from .runtime import Address, Kernel, Struct, View, parts_for, scratch, share, vectors
from .simd import (
    LANES,
    Mask,
    Pointer,
    Vec,
    absolute,
    bytes_at,
    first_lanes,
    floats_at,
    gather_first,
    lane_numbers,
    lane_sum,
    load,
    load_first,
    load_flags,
    longs_at,
    splat,
    stack_longs,
    store,
    store_first,
    where,
)

BLOCK = 48  # patches per matrix product


class Args(Struct):
    series: View
    selection: View
    hidden: Address  # [rows, total] bool
    valid: View  # like series
    per_patch: View  # [rows * selected, n]: a gradient or a prediction
    out: Address
    weight: Address  # transposed, and padded to whole vectors
    bias: Address
    pos: View
    dweight: Address  # one per thread, as are the next two
    dbias: Address
    dpos: Address
    memory: View
    rows: int
    channels: int
    steps: int
    length: int
    stride: int
    start: int
    total: int
    selected: int
    size: int  # of an embedding
    value: float  # the fill, or a factor


@inline
def _row_offset(a: Args, view: View, row: int) -> int:
    outer = row // a.channels
    return outer * view.s0 + (row - outer * a.channels) * view.s1


@inline
def _number(a: Args, index_offset: int, k: int) -> int:
    return (
        longs_at(a.selection.address)[index_offset + k * a.selection.s2]
        if a.selection.address
        else k
    )


@inline
def _lane_offsets(offsets: Pointer, stride: int) -> Pointer:
    for lane in range(LANES):
        offsets[lane] = lane * stride
    return offsets


@inline
def _read(at: Pointer, stride: int, offsets: Pointer, count: int) -> Vec:
    return load_first(at, count) if stride == 1 else gather_first(at, offsets, count)


@inline
def _stretch(a: Args, at: int, stop: int) -> tuple[int, int, int]:
    """The row of patch `at`, and the range in it of the patches from there to `stop`."""
    row = at // a.selected
    first = at - row * a.selected
    return row, first, min(a.selected, first + stop - at)


@inline
def _collect(
    a: Args, offsets: Pointer, target: Pointer, ld: int, numbers: Pointer, at: int, stop: int
) -> None:
    """Copies up to BLOCK patches, and notes their numbers."""
    length, step, done = a.length, a.series.s2, 0
    while at + done < stop:
        row, first, last = _stretch(a, at + done, stop)
        series = floats_at(a.series.address) + (_row_offset(a, a.series, row) + a.start * step)
        index = _row_offset(a, a.selection, row)
        for k in range(first, last):
            numbers[done] = n = _number(a, index, k)
            hidden = a.hidden and bytes_at(a.hidden)[row * a.total + n]
            for p in range(0, length, LANES):
                value = _read(series + (n * a.stride + p) * step, step, offsets, length - p)
                store_first(
                    target + (done * ld + p), splat(a.value) if hidden else value, length - p
                )
            done += 1


@Kernel
def _unfold(a: Args, part: int, parts: int) -> None:
    offsets, numbers = _lane_offsets(stack_longs(LANES), a.series.s2), stack_longs(BLOCK)
    start, stop = share(a.rows * a.selected, part, parts)
    for at in range(start, stop, BLOCK):
        target = floats_at(a.out) + at * a.length
        _collect(a, offsets, target, a.length, numbers, at, min(at + BLOCK, stop))


@Kernel
def _fold(a: Args, part: int, parts: int) -> None:
    """`series` is the target. A row is summed in scratch memory, patch after patch."""
    sums, length = floats_at(a.memory.address) + part * a.memory.s0, a.length
    offsets = _lane_offsets(stack_longs(LANES), a.per_patch.s1)
    for row in range(*share(a.rows, part, parts)):
        clear(sums, a.steps)
        index = _row_offset(a, a.selection, row)
        for k in range(a.selected):
            n = _number(a, index, k)
            if a.hidden and bytes_at(a.hidden)[row * a.total + n]:
                continue
            grad = floats_at(a.per_patch.address) + (row * a.selected + k) * a.per_patch.s0
            for p in range(0, length, LANES):
                value = _read(grad + p * a.per_patch.s1, a.per_patch.s1, offsets, length - p)
                at = sums + (a.start + n * a.stride + p)
                store(at, load(at) + value * a.value)
        target, step = floats_at(a.series.address) + _row_offset(a, a.series, row), a.series.s2
        if step == 1:
            unpack(target, 0, sums, 0, 1, a.steps)
        else:
            for t in range(a.steps):
                target[t * step] = sums[t]


@Kernel
def _embed(a: Args, part: int, parts: int) -> None:
    offsets, numbers = _lane_offsets(stack_longs(LANES), a.series.s2), stack_longs(BLOCK)
    size, wide = a.size, vectors(a.size)
    ld, width = vectors(a.length) * LANES, wide * LANES
    patches = floats_at(a.memory.address) + part * a.memory.s0
    tile, bias, pos = patches + BLOCK * ld, floats_at(a.bias), floats_at(a.pos.address)
    start, stop = share(a.rows * a.selected, part, parts)
    for at in range(start, stop, BLOCK):
        count = min(BLOCK, stop - at)
        _collect(a, offsets, patches, ld, numbers, at, at + count)
        matmul(
            tile, width, patches, ld, 1, floats_at(a.weight), width, count, wide, a.length, False
        )
        for i in range(count):
            out, own_pos = floats_at(a.out) + (at + i) * size, pos + numbers[i] * a.pos.s0
            for d in range(0, size, LANES):
                value = load(tile + (i * width + d))
                if a.bias:
                    value += load_first(bias + d, size - d)
                if a.pos.address:
                    value += load_first(own_pos + d, size - d)
                store_first(out + d, value, size - d)


@Kernel
def _embed_backward(a: Args, part: int, parts: int) -> None:
    offsets, numbers = _lane_offsets(stack_longs(LANES), a.series.s2), stack_longs(BLOCK)
    length, wide, grad = a.length, vectors(a.size), a.per_patch
    ld, width = vectors(length) * LANES, wide * LANES
    patches = floats_at(a.memory.address) + part * a.memory.s0
    tile = patches + BLOCK * ld
    start, stop = share(a.rows * a.selected, part, parts)
    for at in range(start, stop, BLOCK):
        count = min(BLOCK, stop - at)
        _collect(a, offsets, patches, ld, numbers, at, at + count)
        pack(
            tile,
            width,
            floats_at(grad.address) + at * grad.s0,
            grad.s0,
            grad.s1,
            count,
            a.size,
            1.0,
        )
        if a.dweight:
            sums = floats_at(a.dweight) + part * ld * width
            matmul(
                sums, width, patches, 1, ld, tile, width, (length + 7) // 8 * 8, wide, count, True
            )
        for d in range(0, width if a.dbias else 0, LANES):
            total, sums = splat(0.0), floats_at(a.dbias) + (part * width + d)
            for i in range(count):
                total += load(tile + (i * width + d))
            store(sums, load(sums) + total)
        for i in range(count if a.dpos else 0):
            sums = floats_at(a.dpos) + (part * a.total + numbers[i]) * width
            for d in range(0, width, LANES):
                store(sums + d, load(sums + d) + load(tile + (i * width + d)))


@inline
def _valid_steps(a: Args, offset: int, count: int) -> Mask:
    flags, step = bytes_at(a.valid.address) + offset, a.valid.s2
    if not a.valid.address:
        return first_lanes(count)
    if step == 1:
        return load_flags(flags, count)
    bits = 0
    for lane in range(min(count, LANES)):
        bits |= flags[lane * step] << lane
    return bits << (31 - lane_numbers()) < 0


@Kernel
def _loss(a: Args, part: int, parts: int) -> None:
    """With `out`, writes the signs of the errors times `value`; else sums errors and counts."""
    length, step, pred = a.length, a.series.s2, a.per_patch
    offsets = _lane_offsets(stack_longs(LANES), step)
    pred_offsets = _lane_offsets(stack_longs(LANES), pred.s1)
    at, stop = share(a.rows * a.selected, part, parts)
    error_sum = count_sum = 0.0
    while at < stop:
        row, first, last = _stretch(a, at, min(stop, at + 256))
        series = floats_at(a.series.address) + _row_offset(a, a.series, row)
        index, valid = _row_offset(a, a.selection, row), _row_offset(a, a.valid, row)
        errors = counts = splat(0.0)
        for k in range(first, last):
            begin = a.start + _number(a, index, k) * a.stride
            for p in range(0, length, LANES):
                guess = floats_at(pred.address) + (at * pred.s0 + p * pred.s1)
                error = _read(guess, pred.s1, pred_offsets, length - p)
                error -= _read(series + (begin + p) * step, step, offsets, length - p)
                scored = _valid_steps(a, valid + (begin + p) * a.valid.s2, length - p)
                error = where(scored, error, 0.0)
                if a.out:
                    sign = where(error > 0.0, a.value, where(error < 0.0, -a.value, 0.0))
                    store_first(floats_at(a.out) + (at * length + p), sign, length - p)
                errors, counts = errors + absolute(error), counts + where(scored, 1.0, 0.0)
            at += 1
        error_sum, count_sum = error_sum + lane_sum(errors), count_sum + lane_sum(counts)
    if not a.out:
        sums = floats_at(a.memory.address) + part * a.memory.s0
        sums[0], sums[1] = error_sum, count_sum


def _plan(patches: Patches, size: int = 0) -> tuple[int, dict[str, Any]]:
    count, (_, channels, steps) = patches.rows * patches.selected, patches.series.shape
    fields = patches._asdict()
    fields.update(rows=patches.rows, channels=channels, steps=steps, selected=patches.selected)
    return parts_for(count * (2 * patches.length + size), count), fields


def unfold(patches: Patches, hidden: Tensor | None, fill: float, out: Tensor) -> None:
    """Copies the selected patches; those that `hidden` (`[rows, total]`) marks get `fill`."""
    parts, fields = _plan(patches)
    _unfold(parts, **fields, hidden=hidden, value=fill, out=out)


def fold(patches: Patches, hidden: Tensor | None, grad: Tensor, factor: float) -> None:
    """The transpose of `unfold`, times `factor`. It overwrites `patches.series`."""
    parts, fields = _plan(patches)
    parts = min(parts, patches.rows)
    memory = scratch(parts, fields["steps"] + LANES)
    _fold(parts, **fields, hidden=hidden, per_patch=grad, value=factor, memory=memory)


def embed(
    patches: Patches, weight: Tensor, bias: Tensor | None, pos: Tensor | None, out: Tensor
) -> None:
    size = weight.shape[0]
    parts, fields = _plan(patches, size)
    _embed(
        parts,
        **fields,
        size=size,
        weight=torch.constant_pad_nd(weight.T, (0, -size % LANES)).contiguous(),
        bias=None if bias is None else bias.contiguous(),
        pos=None if pos is None else pos.contiguous(),
        out=out,
        memory=scratch(parts, BLOCK * (patches.length + size + 2 * LANES)),
    )


def embed_backward(
    patches: Patches, weight: Tensor, grad: Tensor, wanted: list[str]
) -> dict[str, Tensor]:
    """Those of the gradients of `weight`, `bias` and `pos` that are wanted."""
    size, length = weight.shape
    parts, fields = _plan(patches, size)
    ld, width = round_up(length, LANES), round_up(size, LANES)
    shapes = {"weight": (ld, width), "bias": (width,), "pos": (patches.total, width)}
    sums = {name: grad.new_zeros(parts, *shapes[name]) for name in wanted}
    _embed_backward(
        parts,
        **fields,
        **{f"d{name}": partial for name, partial in sums.items()},
        size=size,
        per_patch=grad,
        memory=scratch(parts, BLOCK * (ld + width)),
    )
    found = {name: partial.sum(0)[..., :size] for name, partial in sums.items()}
    if "weight" in found:
        found["weight"] = found["weight"][:length].T
    return found


def loss(patches: Patches, pred: Tensor, valid: Tensor | None, mean: Tensor, count: Tensor) -> None:
    """Fills the mean absolute error and the number of scored steps, which is at least 1."""
    parts, fields = _plan(patches)
    memory = scratch(parts, 2)
    _loss(parts, **fields, per_patch=pred, valid=valid, memory=memory)
    errors, counts, *_ = map(sum, zip(*memory.tolist(), strict=True))
    mean.fill_(errors / max(counts, 1))
    count.fill_(max(counts, 1))


def loss_backward(
    patches: Patches, pred: Tensor, valid: Tensor | None, factor: Tensor, dpred: Tensor
) -> None:
    parts, fields = _plan(patches)
    _loss(parts, **fields, per_patch=pred, valid=valid, value=factor.item(), out=dpred)
