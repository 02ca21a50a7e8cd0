"""Launchers of the CPU patch kernels."""

from typing import Any

from torch import Tensor

from ...integers import round_up
from ...patches import Patches
from ..runtime import TENSOR, Kernel, Launch, parts_for, planned
from ..simd import LANES
from .kernels import (
    BLOCK,
    patch_embed,
    patch_embed_backward,
    patch_fold,
    patch_loss,
    patch_unfold,
)


def _launch(kernel: Kernel[Any], patches: Patches, floats: int = 0, **fields: Any) -> Launch:
    (_, channels, steps), rows, selected = patches.series.shape, patches.rows, patches.selected
    work = rows * selected * (2 * patches.length + fields.get("size", 0))
    parts = parts_for(work, rows if kernel is patch_fold else rows * selected)
    sizes = {"rows": rows, "channels": channels, "steps": steps, "selected": selected}
    return Launch(kernel, parts, floats, **patches._asdict(), **sizes, **fields)


@planned
def _plan_unfold(patches: Patches, hidden: Tensor | None, fill: float, out: Tensor) -> Launch:
    return _launch(patch_unfold, patches, hidden=hidden, value=fill, out=out)


def unfold(patches: Patches, hidden: Tensor | None, fill: float, out: Tensor) -> None:
    """Copies the selected patches; those that `hidden` (`[rows, total]`) marks get `fill`."""
    launch = _plan_unfold(patches, hidden, fill, out)
    launch(series=patches.series, selection=patches.selection, hidden=hidden, out=out)


@planned
def _plan_fold(patches: Patches, hidden: Tensor | None, grad: Tensor, factor: float) -> Launch:
    (_, channels, steps), (_, across, along) = patches.series.shape, patches.series.stride()
    size = min(LANES, channels) if across == 1 and along != 1 else 1
    floats = size * (steps + 2 * LANES)
    return _launch(
        patch_fold, patches, floats, size=size, hidden=hidden, per_patch=grad, value=factor
    )


def fold(patches: Patches, hidden: Tensor | None, grad: Tensor, factor: float) -> None:
    """The transpose of `unfold`, times `factor`. It overwrites `patches.series`."""
    launch = _plan_fold(patches, hidden, grad, factor)
    launch(series=patches.series, selection=patches.selection, hidden=hidden, per_patch=grad)


@planned
def _plan_embed(
    patches: Patches, weight: Tensor, bias: Tensor | None, pos: Tensor | None, out: Tensor
) -> Launch:
    size = weight.shape[0]
    floats = (BLOCK + size + LANES) * (BLOCK + patches.length + LANES)
    return _launch(
        patch_embed, patches, floats, size=size, weight=weight, bias=bias, pos=pos, out=out
    )


def embed(
    patches: Patches, weight: Tensor, bias: Tensor | None, pos: Tensor | None, out: Tensor
) -> None:
    pos = None if pos is None else pos.contiguous()
    launch = _plan_embed(patches, weight, bias, pos, out)
    launch(
        series=patches.series,
        selection=patches.selection,
        weight=weight,
        bias=bias,
        pos=pos,
        out=out,
    )


@planned
def _plan_embed_backward(patches: Patches, size: int, grad: Tensor, wanted: list[str]) -> Launch:
    floats = BLOCK * (round_up(patches.length, LANES) + round_up(size, LANES))
    sums = {f"d{name}": TENSOR for name in wanted}
    return _launch(patch_embed_backward, patches, floats, size=size, per_patch=grad, **sums)


def embed_backward(
    patches: Patches, weight: Tensor, grad: Tensor, wanted: list[str]
) -> dict[str, Tensor]:
    """Those of the gradients of `weight`, `bias` and `pos` that are wanted."""
    size, length = weight.shape
    launch = _plan_embed_backward(patches, size, grad, wanted)
    parts, width = launch.parts, round_up(size, LANES)
    rows = {"weight": round_up(length, LANES), "bias": 1, "pos": patches.total}
    sums = {f"d{name}": grad.new_zeros(parts, rows[name], width) for name in wanted}
    launch(series=patches.series, selection=patches.selection, per_patch=grad, **sums)
    # Each gradient's shape, and its strides in a thread's padded sums.
    views = {
        "weight": ((size, length), (1, width)),
        "bias": ((size,), (1,)),
        "pos": ((patches.total, size), (width, 1)),
    }
    totals = (partial if parts == 1 else partial.sum(0) for partial in sums.values())
    return {
        name: total.as_strided(*views[name]) for name, total in zip(wanted, totals, strict=True)
    }


@planned
def _plan_loss(
    patches: Patches, pred: Tensor, valid: Tensor | None, dpred: Tensor | None
) -> Launch:
    results = {"sums": TENSOR} if dpred is None else {"out": dpred, "factor": TENSOR}
    return _launch(patch_loss, patches, per_patch=pred, valid=valid, **results)


def loss(patches: Patches, pred: Tensor, valid: Tensor | None, mean: Tensor, count: Tensor) -> None:
    """Fills the mean absolute error and the number of scored steps, which is at least 1."""
    launch = _plan_loss(patches, pred, valid, None)
    sums = mean.new_empty(2 * launch.parts)
    launch(
        series=patches.series, selection=patches.selection, per_patch=pred, valid=valid, sums=sums
    )
    numbers = sums.tolist()
    scored = max(sum(numbers[1::2]), 1)
    mean.fill_(sum(numbers[::2]) / scored)
    count.fill_(scored)


def loss_backward(
    patches: Patches, pred: Tensor, valid: Tensor | None, factor: Tensor, dpred: Tensor
) -> None:
    """`factor` is an fp32 scalar."""
    inputs = {"series": patches.series, "selection": patches.selection, "per_patch": pred}
    _plan_loss(patches, pred, valid, dpred)(**inputs, valid=valid, factor=factor, out=dpred)
