"""Unfolding, embedding and scoring patches on GPUs.

Gradients are gathered, never scattered: a program owns its steps or positions, and looks up which
selected patches lie there. So sums need no atomics and have the same bits on every run.

Forward kernels assert that patch numbers are in range, so that the host need not wait for them.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..integers import ceil_div, power_of_two
from ..patches import Patches
from .runtime import TENSOR, Launch, Tile, Value, Varying, gpu_of, is_huge, planned, view
from .tiles import choose


class Args(NamedTuple):
    series: Value
    index: Value
    rows: Value
    channels: Value  # None where the first dimension has size 1
    steps: Value
    start: Value
    total: Value
    selected: Value
    out_ptr: Value = None
    per_patch: Value = None  # [rows * selected, n]: a gradient or a prediction
    hidden_ptr: Value = None
    slots_ptr: Value = None  # [rows, total, 2], see _slots
    valid: Value = None
    value: Value = None  # the fill, or a factor
    weight: Value = None
    bias: Value = None
    pos: Value = None
    sums: Value = None
    groups: Value = None  # of rows and of positions


class Sums(NamedTuple):
    """Partial gradients."""

    weight_ptr: Value
    bias_ptr: Value
    pos_ptr: Value


class Means(NamedTuple):
    sums_ptr: Value  # [2, blocks]: errors and counts
    blocks: Value
    mean_ptr: Value
    count_ptr: Value


class Constants(NamedTuple):
    LENGTH: Value
    STRIDE: Value
    BLOCK: Value  # patches, or steps
    BLOCK_L: Value  # steps of a patch
    SIZE: Value = 0  # of an embedding
    BLOCK_D: Value = 0
    BLOCK_R: Value = 0  # rows among BLOCK
    PRECISION: Value = "ieee"
    HUGE: Value = False


@triton.jit
def _row_ptr(a: Value, x: Value, row: Value) -> Value:
    if a.channels is None:
        offsets = row.to(tl.int64) * x.strides[1]
    else:
        offsets = (row // a.channels).to(tl.int64) * x.strides[0]
        offsets += (row % a.channels).to(tl.int64) * x.strides[1]
    return x.ptr + offsets


@triton.jit
def _place(c: tl.constexpr, number: Value) -> Value:
    """Rows, patches and steps are numbered in this type. Offsets always have 64 bits."""
    return number.to(tl.int64 if c.HUGE else tl.int32)


@triton.jit
def _selection(a: Value, c: tl.constexpr, block: Value) -> Value:
    """For a block of selected patches: their place, row, number, and whether that is in range."""
    at = _place(c, block) * c.BLOCK + tl.arange(0, c.BLOCK)
    row, n = at // a.selected, (at % a.selected).to(tl.int64)
    ok = row < a.rows
    if a.index is not None:
        n = tl.load(_row_ptr(a, a.index, row) + n * a.index.strides[2], ok, 0)
        tl.device_assert((n >= 0) & (n < a.total), "keep or hide holds a number that no patch has")
    return at.to(tl.int64), row, n, ok & (n >= 0) & (n < a.total)


@triton.jit
def _read(a: Value, c: tl.constexpr, x: Value, row: Value, n: Value, p: Value, ok: Value) -> Value:
    """Steps `p` of patches `n`: `[patches, steps]`."""
    starts = _row_ptr(a, x, row) + (a.start + n.to(tl.int64) * c.STRIDE) * x.strides[2]
    return tl.load(starts[:, None] + p.to(tl.int64) * x.strides[2], ok[:, None] & (p < c.LENGTH), 0)


@triton.jit
def patch_unfold(args: Value, c: tl.constexpr) -> None:
    a = args
    at, row, n, ok = _selection(a, c, tl.program_id(0))
    shown = ok
    if a.hidden_ptr is not None:
        shown &= tl.load(a.hidden_ptr + row * a.total + n, ok, 0) == 0
    for first in range(0, c.LENGTH, c.BLOCK_L):
        p = first + tl.arange(0, c.BLOCK_L)
        patch = tl.where(shown[:, None], _read(a, c, a.series, row, n, p, shown), a.value)
        tl.store(a.out_ptr + at[:, None] * c.LENGTH + p, patch, ok[:, None] & (p < c.LENGTH))


@triton.jit
def patch_slots(args: Value, c: tl.constexpr) -> None:
    """Integer maxima do not depend on the order in which they are taken."""
    a = args
    at, row, n, ok = _selection(a, c, tl.program_id(0))
    k, slots_ptr = (
        (at - row * a.selected).to(tl.int32),
        a.slots_ptr + (row * a.total + n).to(tl.int64) * 2,
    )
    tl.atomic_max(slots_ptr, a.selected - k, ok, sem="relaxed")
    tl.atomic_max(slots_ptr + 1, k + 1, ok, sem="relaxed")


@triton.jit
def _slots(a: Value, row: Value, n: Value, ok: Value) -> Value:
    """The range of places in its row's selection where patch n can stand: mostly one, or none."""
    if a.index is None:
        first = n.to(tl.int32)
        count = ok.to(tl.int32)
    else:
        slots_ptr = a.slots_ptr + (row * a.total + n).to(tl.int64) * 2
        first = a.selected - tl.load(slots_ptr, ok, 0)
        count = tl.load(slots_ptr + 1, ok, 0) - first
    return first, count


@triton.jit
def _stands_at(a: Value, row: Value, n: Value, slots: Value, turn: Value) -> Value:
    """The place of that turn among all selected patches, and whether patch n stands there."""
    k, there = slots[0] + turn, turn < slots[1]
    if a.index is not None:
        there &= (
            tl.load(_row_ptr(a, a.index, row) + k.to(tl.int64) * a.index.strides[2], there, 0) == n
        )
    return (row * a.selected + k).to(tl.int64), there


@triton.jit
def patch_fold(args: Value, c: tl.constexpr) -> None:
    a = args
    at = _place(c, tl.program_id(0)) * c.BLOCK + tl.arange(0, c.BLOCK)
    row, t = at // a.steps, at % a.steps
    total = tl.zeros((c.BLOCK,), tl.float32)
    for earlier in range((c.LENGTH + c.STRIDE - 1) // c.STRIDE):
        n = (t - a.start) // c.STRIDE - earlier
        p = t - a.start - n * c.STRIDE
        ok = (row < a.rows) & (t >= a.start) & (n >= 0) & (n < a.total) & (p < c.LENGTH)
        if a.hidden_ptr is not None:
            ok &= tl.load(a.hidden_ptr + row * a.total + n, ok, 0) == 0
        slots = _slots(a, row, n, ok)
        for turn in range(tl.max(slots[1])):
            place, there = _stands_at(a, row, n, slots, turn)
            grad_ptr = (
                a.per_patch.ptr
                + place * a.per_patch.strides[0]
                + p.to(tl.int64) * a.per_patch.strides[1]
            )
            total += tl.load(grad_ptr, there, 0.0).to(tl.float32)
    tl.store(
        _row_ptr(a, a.series, row) + t.to(tl.int64) * a.series.strides[2],
        total * a.value,
        row < a.rows,
    )


@triton.jit
def patch_embed(args: Value, c: tl.constexpr) -> None:
    a = args
    BLOCKS: tl.constexpr = (c.SIZE + c.BLOCK_D - 1) // c.BLOCK_D
    at, row, n, ok = _selection(a, c, tl.program_id(0) // BLOCKS)
    d = tl.program_id(0) % BLOCKS * c.BLOCK_D + tl.arange(0, c.BLOCK_D)
    tokens = tl.zeros((c.BLOCK, c.BLOCK_D), tl.float32)
    for first in range(0, c.LENGTH, c.BLOCK_L):
        p = first + tl.arange(0, c.BLOCK_L)
        weight_ptr = a.weight.ptr + p[:, None] * a.weight.strides[1] + d * a.weight.strides[0]
        weight = tl.load(weight_ptr, (p < c.LENGTH)[:, None] & (d < c.SIZE), 0.0)
        patch = _read(a, c, a.series, row, n, p, ok).to(weight.dtype)
        tokens = tl.dot(patch, weight, tokens, input_precision=c.PRECISION)
    inside = ok[:, None] & (d < c.SIZE)
    if a.bias is not None:
        tokens += tl.load(a.bias.ptr + d * a.bias.strides[0], d < c.SIZE, 0.0)
    if a.pos is not None:
        tokens += tl.load(
            a.pos.ptr + n[:, None] * a.pos.strides[0] + d * a.pos.strides[1], inside, 0.0
        )
    tl.store(a.out_ptr + at[:, None] * c.SIZE + d, tokens, inside)


@triton.jit
def patch_embed_backward(args: Value, c: tl.constexpr) -> None:
    """Tiles are BLOCK_R rows at each of a few positions; each gradient is read once."""
    a = args
    POSITIONS: tl.constexpr = c.BLOCK // c.BLOCK_R
    D_BLOCKS: tl.constexpr = (c.SIZE + c.BLOCK_D - 1) // c.BLOCK_D
    L_BLOCKS: tl.constexpr = (c.LENGTH + c.BLOCK_L - 1) // c.BLOCK_L
    d = tl.program_id(0) % D_BLOCKS * c.BLOCK_D + tl.arange(0, c.BLOCK_D)
    first_step = tl.program_id(0) // D_BLOCKS % L_BLOCKS * c.BLOCK_L
    p, lane = first_step + tl.arange(0, c.BLOCK_L), tl.arange(0, c.BLOCK)
    group = (tl.program_id(0) // (D_BLOCKS * L_BLOCKS)).to(tl.int64)
    row_group, owned = group // a.groups[1], d < tl.where(first_step == 0, c.SIZE, 0)
    dweight_ptr, dbias_ptr, dpos_ptr = a.sums
    dweight = tl.zeros((c.BLOCK_D, c.BLOCK_L), tl.float32)
    dbias = tl.zeros((c.BLOCK_D,), tl.float32)
    for position in range(group % a.groups[1] * POSITIONS, a.total, a.groups[1] * POSITIONS):
        n = _place(c, position + lane // c.BLOCK_R)
        total = tl.zeros((c.BLOCK, c.BLOCK_D), tl.float32)
        for first_row in range(row_group * c.BLOCK_R, a.rows, a.groups[0] * c.BLOCK_R):
            row = _place(c, first_row + lane % c.BLOCK_R)
            slots = _slots(a, row, n, (row < a.rows) & (n < a.total))
            for turn in range(tl.max(slots[1])):
                place, there = _stands_at(a, row, n, slots, turn)
                grad_ptr = a.per_patch.ptr + place[:, None] * a.per_patch.strides[0]
                grad_ptr += d * a.per_patch.strides[1]
                grad = tl.load(grad_ptr, there[:, None] & (d < c.SIZE), 0.0)
                total += grad
                if dweight_ptr is not None:
                    patch = _read(a, c, a.series, row, n, p, there).to(grad.dtype)
                    dweight = tl.dot(tl.trans(grad), patch, dweight, input_precision=c.PRECISION)
        by_position = tl.sum(tl.reshape(total, (POSITIONS, c.BLOCK_R, c.BLOCK_D)), 1)
        dbias += tl.sum(by_position, 0)
        if dpos_ptr is not None:
            own = (position + tl.arange(0, POSITIONS))[:, None]
            pointers = dpos_ptr + (row_group * a.total + own) * c.SIZE + d
            tl.store(pointers, by_position, (own < a.total) & owned)
    if dweight_ptr is not None:
        pointers = dweight_ptr + (group * c.SIZE + d[:, None]) * c.LENGTH + p
        tl.store(pointers, dweight, (d < c.SIZE)[:, None] & (p < c.LENGTH))
    if dbias_ptr is not None:
        tl.store(dbias_ptr + group * c.SIZE + d, dbias, owned)


@triton.jit
def patch_loss(args: Value, c: tl.constexpr) -> None:
    """With a factor at `value`, writes it times the errors' signs; else sums errors and counts."""
    a = args
    at, row, n, ok = _selection(a, c, tl.program_id(0))
    errors = tl.zeros((c.BLOCK, c.BLOCK_L), tl.float32)
    counts = tl.zeros((c.BLOCK, c.BLOCK_L), tl.float32)
    for first in range(0, c.LENGTH, c.BLOCK_L):
        p = first + tl.arange(0, c.BLOCK_L)
        inside = ok[:, None] & (p < c.LENGTH)
        pred_ptr = (
            a.per_patch.ptr + at[:, None] * a.per_patch.strides[0] + p * a.per_patch.strides[1]
        )
        error = tl.load(pred_ptr, inside, 0.0).to(tl.float32) - _read(a, c, a.series, row, n, p, ok)
        scored = inside
        if a.valid is not None:
            scored &= _read(a, c, a.valid, row, n, p, ok) != 0
        error = tl.where(scored, error, 0.0)
        if a.value is not None:
            sign = tl.where(error > 0, 1.0, tl.where(error < 0, -1.0, 0.0))
            tl.store(a.out_ptr + at[:, None] * c.LENGTH + p, sign * tl.load(a.value), inside)
        errors, counts = errors + tl.abs(error), counts + scored.to(tl.float32)
    if a.value is None:
        tl.store(a.out_ptr + tl.program_id(0), tl.sum(errors))
        tl.store(a.out_ptr + tl.num_programs(0) + tl.program_id(0), tl.sum(counts))


@triton.jit
def patch_loss_mean(args: Value, c: tl.constexpr) -> None:
    a = args
    errors, counts = tl.zeros((c.BLOCK,), tl.float32), tl.zeros((c.BLOCK,), tl.float32)
    for first in range(0, a.blocks, c.BLOCK):
        block = first + tl.arange(0, c.BLOCK)
        errors += tl.load(a.sums_ptr + block, block < a.blocks, 0.0)
        counts += tl.load(a.sums_ptr + a.blocks + block, block < a.blocks, 0.0)
    count = tl.maximum(tl.sum(counts), 1.0)
    tl.store(a.mean_ptr, tl.div_rn(tl.sum(errors), count))
    tl.store(a.count_ptr, count)


def _args(patches: Patches, **fields: Any) -> Args:
    samples, channels, steps = patches.series.shape
    views = view(patches.series), view(patches.selection)
    sizes = Varying(patches.rows), channels if samples > 1 else None, steps, patches.start
    return Args(*views, *sizes, Varying(patches.total), Varying(patches.selected), **fields)


def _constants(patches: Patches, *blocks: Any) -> Constants:
    places = patches.rows * max(patches.selected, patches.series.shape[2])
    return Constants(patches.length, patches.stride, *blocks)._replace(HUGE=is_huge(places))


def _by_patches(kernel: Any, patches: Patches, **fields: Any) -> Launch:
    """Tiles hold `rows` numbers in all, of at most `columns` steps of a patch."""
    tile = choose(gpu_of(patches.series), kernel.__name__, Tile(1024, 128, 4, 1))
    block_l = min(tile.rows, tile.columns, power_of_two(patches.length))
    c = _constants(patches, tile.rows // block_l, block_l)
    programs = ceil_div(patches.rows * patches.selected, c.BLOCK)
    return Launch(kernel, programs, tile, _args(patches, **fields), c)


def _by_tokens(patches: Patches, weight: Tensor, name: str) -> tuple[Tile, Constants]:
    """Tiles are `rows` patches by at most `columns` of an embedding."""
    size, length = weight.shape
    gpu = gpu_of(weight)
    precision = gpu.dot_precision(weight.dtype)
    key = f"{name}/{precision if weight.dtype == torch.float32 else 'half'}"
    tile = choose(gpu, key, Tile(32, 128, 8, 1))
    block_l, block_d = min(32, max(16, power_of_two(length))), max(16, power_of_two(size))
    block_r = min(tile.rows, power_of_two(patches.rows))
    blocks = tile.rows, block_l, size, min(tile.columns, block_d), block_r
    return tile, _constants(patches, *blocks, precision)


class _Gather:
    """A launch that looks patches up by number, after one that notes where they stand."""

    def __init__(
        self, kernel: Any, programs: int, tile: Tile, patches: Patches, c: Constants, **fields: Any
    ) -> None:
        self._slots_shape = patches.rows, patches.total, 2
        args = _args(patches, slots_ptr=None if patches.selection is None else TENSOR)
        blocks = ceil_div(patches.rows * patches.selected, 256)
        self._note = Launch(
            patch_slots, blocks, Tile(256, 1), args, Constants(0, 0, 256, 0, HUGE=c.HUGE)
        )
        self._gather = Launch(kernel, programs, tile, args._replace(**fields), c)

    def __call__(self, patches: Patches, **tensors: Tensor | None) -> None:
        series, index, slots = patches.series, patches.selection, None
        if index is not None:
            slots = index.new_zeros(self._slots_shape, dtype=torch.int32)
            self._note(series=series, index=index, slots=slots)
        self._gather(series=series, index=index, slots=slots, **tensors)


@planned
def _plan_unfold(patches: Patches, hidden: Tensor | None, fill: float) -> Launch:
    return _by_patches(patch_unfold, patches, hidden_ptr=hidden, value=fill, out_ptr=TENSOR)


def unfold(patches: Patches, hidden: Tensor | None, fill: float, out: Tensor) -> None:
    """Copies the selected patches; those that `hidden` (`[rows, total]`) marks get `fill`."""
    launch = _plan_unfold(patches, hidden, fill)
    launch(series=patches.series, index=patches.selection, hidden=hidden, out=out)


@planned
def _plan_fold(patches: Patches, hidden: Tensor | None, grad: Tensor, factor: float) -> _Gather:
    tile = choose(gpu_of(grad), "patch_fold", Tile(512, 1, 4, 1))
    programs = ceil_div(patches.series.numel(), tile.rows)
    c = _constants(patches, tile.rows, 0)
    fields = {"hidden_ptr": hidden, "per_patch": view(grad), "value": factor}
    return _Gather(patch_fold, programs, tile, patches, c, **fields)


def fold(patches: Patches, hidden: Tensor | None, grad: Tensor, factor: float) -> None:
    """The transpose of `unfold`, times `factor`. It overwrites `patches.series`."""
    _plan_fold(patches, hidden, grad, factor)(patches, hidden=hidden, per_patch=grad)


@planned
def _plan_embed(
    patches: Patches, weight: Tensor, bias: Tensor | None, pos: Tensor | None
) -> Launch:
    tile, c = _by_tokens(patches, weight, "patch_embed")
    programs = ceil_div(patches.rows * patches.selected, c.BLOCK) * ceil_div(c.SIZE, c.BLOCK_D)
    args = _args(patches, weight=view(weight), bias=view(bias), pos=view(pos), out_ptr=TENSOR)
    return Launch(patch_embed, programs, tile, args, c._replace(BLOCK_R=0))


def embed(
    patches: Patches, weight: Tensor, bias: Tensor | None, pos: Tensor | None, out: Tensor
) -> None:
    launch = _plan_embed(patches, weight, bias, pos)
    series, index = patches.series, patches.selection
    launch(series=series, index=index, weight=weight, bias=bias, pos=pos, out=out)


@planned
def _plan_embed_backward(
    patches: Patches, weight: Tensor, grad: Tensor, wanted: list[str]
) -> tuple[_Gather, dict[str, tuple[int, ...]]]:
    """The launch, and the shapes of its partial sums."""
    tile, c = _by_tokens(patches, weight, "patch_embed_backward")
    blocks = ceil_div(c.SIZE, c.BLOCK_D) * ceil_div(c.LENGTH, c.BLOCK_L)
    spare = ceil_div(4 * gpu_of(grad).multiprocessors, blocks)
    position_groups = min(spare, ceil_div(patches.total, c.BLOCK // c.BLOCK_R))
    row_groups = min(ceil_div(spare, position_groups), ceil_div(patches.rows, c.BLOCK_R))
    copies = row_groups * position_groups
    shapes = {
        "weight": (copies, *weight.shape),
        "bias": (copies, c.SIZE),
        "pos": (row_groups, patches.total, c.SIZE),
    }
    fields = {
        "per_patch": view(grad),
        "sums": Sums(*(TENSOR if name in wanted else None for name in shapes)),
        "groups": (Varying(row_groups), Varying(position_groups)),
    }
    launch = _Gather(patch_embed_backward, copies * blocks, tile, patches, c, **fields)
    return launch, {name: shapes[name] for name in wanted}


def embed_backward(
    patches: Patches, weight: Tensor, grad: Tensor, wanted: list[str]
) -> dict[str, Tensor]:
    """Those of the gradients of `weight`, `bias` and `pos` that are wanted."""
    launch, shapes = _plan_embed_backward(patches, weight, grad, wanted)
    sums = {name: grad.new_empty(shape, dtype=torch.float32) for name, shape in shapes.items()}
    launch(patches, per_patch=grad, **{f"sums_{name}": x for name, x in sums.items()})
    return {name: partial.sum(0) for name, partial in sums.items()}


@planned
def _plan_loss(patches: Patches, pred: Tensor, valid: Tensor | None) -> tuple[Launch, Launch]:
    sums = _by_patches(patch_loss, patches, per_patch=view(pred), valid=view(valid), out_ptr=TENSOR)
    means = Means(TENSOR, Varying(sums.programs), TENSOR, TENSOR)
    return sums, Launch(patch_loss_mean, 1, Tile(2048, 1, 8), means, Constants(0, 0, 2048, 0))


def loss(patches: Patches, pred: Tensor, valid: Tensor | None, mean: Tensor, count: Tensor) -> None:
    """Fills the mean absolute error and the number of scored steps, which is at least 1."""
    add_up, divide = _plan_loss(patches, pred, valid)
    sums = mean.new_empty(2, add_up.programs)
    add_up(series=patches.series, index=patches.selection, per_patch=pred, valid=valid, out=sums)
    divide(sums=sums, mean=mean, count=count)


@planned
def _plan_loss_backward(patches: Patches, pred: Tensor, valid: Tensor | None) -> Launch:
    fields = {"per_patch": view(pred), "valid": view(valid), "value": TENSOR, "out_ptr": TENSOR}
    return _by_patches(patch_loss, patches, **fields)


def loss_backward(
    patches: Patches, pred: Tensor, valid: Tensor | None, factor: Tensor, dpred: Tensor
) -> None:
    launch = _plan_loss_backward(patches, pred, valid)
    series, index = patches.series, patches.selection
    launch(series=series, index=index, per_patch=pred, valid=valid, value=factor, out=dpred)
