"""Launchers of Holt's smoothing on CPUs."""

import functools

from torch import Tensor

from ...integers import ceil_div, round_up
from ...smoothing import Holt, extent_of, launch_holt, launch_holt_backward, rates_vary
from ..runtime import TENSOR, Launch, parts_for, planned
from ..simd import LANES
from .columns import SLOT, backward_kernel, forward_kernel
from .rows import POWERS, holt_rows_backward, holt_rows_forward

_MOST_COLUMNS = 1024  # of a group
_GROUP_VECTORS = 4  # enough to hide the latency of a step


@planned
def _plan(call: Holt, out: Tensor, tensors: tuple[str, ...]) -> Launch:
    rows, steps, columns = extent_of(out, call.dim)
    varies, is_backward = rates_vary(call, out), "dx" in tensors
    fields = call._asdict() | {"rows": rows, "steps": steps, "columns": columns}
    fields |= dict.fromkeys(("alpha", "beta", "level", "slope")) | dict.fromkeys(tensors, TENSOR)
    fields |= {"dx": out} if is_backward else {"level": out, "slope": out}
    if columns == 1 and not varies:
        kernel = holt_rows_backward if is_backward else holt_rows_forward
        return Launch(kernel, parts_for(out.numel(), rows), POWERS, **fields)
    threads = parts_for(out.numel(), rows * ceil_div(columns, LANES))
    blocks = max(ceil_div(columns, _MOST_COLUMNS), ceil_div(threads, rows))
    span = round_up(ceil_div(columns, blocks), LANES)
    group_rows = min(_GROUP_VECTORS if span <= 8 * LANES else 1, ceil_div(rows, threads))
    parts = min(threads, ceil_div(rows, group_rows) * ceil_div(columns, span))
    kernel = backward_kernel(varies, "dalpha" in tensors) if is_backward else forward_kernel(varies)
    floats = group_rows * span // LANES * SLOT
    return Launch(kernel, parts, floats, **fields, group_rows=group_rows, span=span)


forward = functools.partial(launch_holt, _plan)
backward = functools.partial(launch_holt_backward, _plan)
