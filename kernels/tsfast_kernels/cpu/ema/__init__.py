"""Launchers of the CPU EMA."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ema import Gradients, Layout, Scan, geometry, layout_of
from ...integers import ceil_div, round_up
from ..runtime import parts_for, planned
from ..simd import LANES
from .scans import backward_kernel, forward_kernel
from .tiles import BLOCK_VECTORS, DENSE, GATHER, WINDOW, Operand, Plan

_PREFETCH = 768  # numbers


class _Launch(NamedTuple):
    layout: Layout
    plan: bytes
    parts: int
    chunks: int
    levels: int
    dense: bool
    tables: list[Tensor]  # that `plan` points into

    def run(self, kernels: Any, scan: Scan, *flags: bool, **fields: Any) -> None:
        layout, chunked = self.layout, self.chunks > 1
        kernel = kernels(
            self.levels, layout.rate_varies, scan.ignore_nan, self.dense, chunked, *flags
        )
        fields.update(plan=self.plan, x=scan.x, alpha=scan.alpha, rate=scan.rate)
        if scan.initial is not None:
            fields["initial"] = layout.flatten(scan.initial)
        if chunked:
            fields["summaries"] = scan.x.new_empty(layout.rows, self.chunks, 3, layout.columns)
        kernel(self.parts, **fields)
        if chunked:
            kernel(self.parts, **fields, repair=1)


@planned
def _prepare(
    x: Tensor, alpha: Tensor | None, dim: int, out: Tensor, grad: Tensor | None
) -> _Launch:
    layout = layout_of(*geometry(Scan(x, alpha, None, 0.0, dim, False), out, grad))
    (*outer, row), time, (wide, narrow) = layout[:3]
    tile_narrow = min(narrow.size, LANES)
    tile_wide = min(wide.size, LANES // tile_narrow)
    width = tile_wide * tile_narrow
    tile_steps = LANES // width if width == layout.columns == time.out else 1
    narrow_vectors = ceil_div(narrow.size, tile_narrow)
    vectors = ceil_div(wide.size, tile_wide) * narrow_vectors
    block_vectors = ceil_div(vectors, ceil_div(vectors, BLOCK_VECTORS))
    blocks = ceil_div(vectors, block_vectors)
    parts = parts_for(layout.rows * layout.columns * time.size, torch.get_num_threads())
    # Chunks cost a second pass, so time is cut only when rows and columns leave threads idle.
    items = layout.rows * blocks
    chunks = parts if items < 0.7 * round_up(items, parts) else 1
    chunk_steps = round_up(ceil_div(time.size, chunks), tile_steps)
    tables: list[Tensor] = []

    def table(values: list[int]) -> Tensor:
        tables.append(torch.tensor(values + [0] * LANES, dtype=torch.int64, device="cpu"))
        return tables[-1]

    places = list(itertools.product(range(tile_steps), range(tile_wide), range(tile_narrow)))
    operands, modes = {}, {}
    for name in ("out", "x", "alpha", "grad"):
        step, across, along = (getattr(axis, name) for axis in (time, wide, narrow))
        lanes = [t * step + w * across + n * along for t, w, n in places]
        span = max(lanes) + 1
        modes[name] = (
            DENSE if lanes == [*range(len(lanes))] else WINDOW if span <= LANES else GATHER
        )
        operands[name] = Operand.pack(
            outer=table([getattr(axis, name) for axis in reversed(outer)]),
            row=getattr(row, name),
            step=step,
            wide=across,
            narrow=along,
            lanes=table(lanes),
            span=span,
            mode=modes[name],
        )
    chunks = ceil_div(time.size, chunk_steps)
    plan = Plan.pack(
        **operands,
        outer_sizes=table([axis.size for axis in reversed(outer)]),
        outer_axes=len(outer),
        last_outer=row.size,
        steps=time.size,
        wide=wide.size,
        narrow=narrow.size,
        tile_wide=tile_wide,
        tile_narrow=tile_narrow,
        tile_steps=tile_steps,
        column_of_lane=table([lane % width for lane in range(LANES)]),
        narrow_vectors=narrow_vectors,
        vectors=vectors,
        block_vectors=block_vectors,
        blocks=blocks,
        chunk_steps=chunk_steps,
        chunks=chunks,
        rows=layout.rows,
        ahead=round_up(_PREFETCH, max(time.out, 1)),
    )
    streams = ["x"] + ["alpha"] * layout.rate_varies + ["grad"] * (grad is not None)
    dense = all(modes[name] == DENSE for name in streams)
    return _Launch(layout, plan, parts, chunks, (tile_steps - 1).bit_length(), dense, tables)


def forward(scan: Scan, y: Tensor) -> None:
    _prepare(scan.x, scan.alpha, scan.dim, y, None).run(forward_kernel, scan, out=y)


def backward(
    scan: Scan, y: Tensor | None, grad: Tensor, dx: Tensor, wanted: list[str]
) -> dict[str, Tensor]:
    """The `wanted` gradients, in the result's shape. `y` serves `alpha` and `ignore_nan`."""
    launch = _prepare(scan.x, scan.alpha, scan.dim, dx, grad)
    grads = Gradients(launch.layout, dx, launch.chunks, wanted)
    launch.run(
        backward_kernel,
        scan,
        grads.alpha is not None,
        y=y,
        grad=grad,
        out=grads.x,
        dalpha=grads.alpha,
        dinitial=grads.initial,
    )
    return grads.collect(scan.dim)
