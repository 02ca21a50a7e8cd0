"""The EMA over a time axis that is spread across ranks."""

import torch
import torch.distributed as dist
from torch import Tensor

from .. import ops
from ..ops import checks
from .exchange import Group, gather, gather_sizes


def ema(
    x: Tensor,
    alpha: float | Tensor,
    group: Group = None,
    *,
    dim: int = -1,
    initial: Tensor | None = None,
    ignore_nan: bool = False,
) -> Tensor:
    """This rank's slice of `tsfast.ema`. Ranks exchange three numbers per series.

    `x`, and `alpha` if it varies by step, are this rank's slices. `initial` is the same on all.
    """
    checks.check_float("x", x)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if isinstance(alpha, Tensor):
        wide = torch.broadcast_tensors(wide, alpha)[0]
    zeros, steps = wide.new_zeros(wide.movedim(dim, 0).shape[1:]), wide.shape[dim]

    def end(series: Tensor, rate: float | Tensor, start: Tensor | None) -> Tensor:
        y = ops.ema(series, rate, dim=dim, initial=start, ignore_nan=ignore_nan)
        return y.select(dim, -1) if steps else y.sum(dim)

    # The slice maps a carry y to y - rate * y + value. With no carry, its first input stands in.
    ones = torch.where(wide.isfinite(), 1.0, torch.nan) if ignore_nan else wide.new_ones(())
    rate, value = end(ones.to(wide.dtype).expand_as(wide), alpha, zeros), end(wide, alpha, zeros)
    first = end(wide, 0.0, None) if ignore_nan or not steps else wide.select(dim, 0)
    summaries = gather(torch.stack([rate, value, first]), group)
    (lengths,), rank = gather_sizes([steps], x, group), dist.get_rank(group)
    carry = zeros if initial is None else initial.to(wide.dtype)
    started = ~carry.isnan() | (not ignore_nan) if initial is not None else zeros.bool()
    for other, (rate, value, first) in enumerate(summaries[: rank + 1]):
        starts = ~started & (lengths[other] > 0) & (~first.isnan() | (not ignore_nan))
        carry = torch.where(starts, first, torch.where(started, carry, 0.0))
        if other < rank:
            carry, started = carry - rate * carry + value, started | starts
    if ignore_nan:
        carry = torch.where(started, carry, torch.nan)
    return ops.ema(x, alpha, dim=dim, initial=carry, ignore_nan=ignore_nan)
