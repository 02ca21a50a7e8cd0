"""What the EMA launchers of both devices share: their arguments and the reading of strides.

Both scan pairs (rate, value) that stand for `y -> y - rate * y + value`. Keeping the rate instead
of the decay `1 - rate` matters: in fp32 that decay misses a rate of 1e-4 by up to 3 parts in 1e4.

When there are too few series to fill the device, time is cut into chunks. A first pass scans each
chunk from a zero carry and stores the pair that sums it up. A second pass folds the pairs before a
chunk into its true carry and scans it again, but only until that carry has faded: for most rates
a few hundred steps, so the series is still read once.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

# The share of a carry below which it is far under the rounding of whatever it is added to.
FADED = 2.0**-60


class Scan(NamedTuple):
    """One EMA call. `x` and `alpha` broadcast to the result; `rate` stands in for no `alpha`."""

    x: Tensor
    alpha: Tensor | None
    initial: Tensor | None
    rate: float
    dim: int
    ignore_nan: bool


class Axis(NamedTuple):
    """A size, and each operand's stride along it. Results are all laid out like `out`."""

    size: int
    out: int
    x: int
    alpha: int
    grad: int


class Layout(NamedTuple):
    """The result as `[*outer, time, *inner]`, with neighbouring dimensions merged.

    A row is a place in `outer`; a column is one in `inner`, over which the result is contiguous.
    """

    outer: tuple[Axis, ...]
    time: Axis
    inner: tuple[Axis, Axis]
    rate_varies: bool  # from step to step
    order: tuple[int, ...]  # where the dimensions other than time went

    @property
    def rows(self) -> int:
        return math.prod(axis.size for axis in self.outer)

    @property
    def columns(self) -> int:
        return self.inner[0].size * self.inner[1].size

    def flatten(self, state: Tensor | None) -> Tensor | None:
        """The result's shape without time, to contiguous rows and columns."""
        return None if state is None else state.permute(self.order).float().contiguous()

    def unflatten(self, state: Tensor, out: Tensor, dim: int) -> Tensor:
        """Rows and columns, to the result's shape without time."""
        sizes = out.shape[:dim] + out.shape[dim + 1 :]
        places = [self.order.index(d) for d in range(len(sizes))]
        return state.view([sizes[d] for d in self.order]).permute(places)


_SINGLE = Axis(1, 0, 0, 0, 0)


def geometry(scan: Scan, out: Tensor, grad: Tensor | None = None) -> tuple[object, ...]:
    """All that a layout depends on, as a key for caches."""
    x, alpha = scan.x, scan.alpha
    return (
        scan.dim,
        (out.shape, out.stride()),
        (x.shape, x.stride()),
        ((), ()) if alpha is None else (alpha.shape, alpha.stride()),
        ((), ()) if grad is None else (grad.shape, grad.stride()),
    )


def _merged(axes: list[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for axis in axes:
        if merged and merged[-1][1:] == tuple(stride * axis.size for stride in axis[1:]):
            merged[-1] = axis._replace(size=merged[-1].size * axis.size)
        elif axis.size != 1:
            merged.append(axis)
    return merged


@functools.lru_cache(256)
def layout_of(dim: int, *operands: tuple[torch.Size, tuple[int, ...]]) -> Layout:
    """Takes the items of `geometry`."""
    shape, alpha_shape = operands[0][0], operands[2][0]
    strides = [
        (0,) * (len(shape) - len(sizes))
        + tuple(step if size != 1 else 0 for size, step in zip(sizes, steps, strict=True))
        for sizes, steps in operands
    ]
    axes = [Axis(*values) for values in zip(shape, *strides, strict=True)]
    time = axes.pop(dim)
    order = sorted(range(len(axes)), key=lambda d: -axes[d].out)
    outer = _merged([axes[d] for d in order if axes[d].out > time.out])
    inner = _merged([axes[d] for d in order if axes[d].out <= time.out])
    *_, wide, narrow = _SINGLE, _SINGLE, *inner
    varies = len(shape) - dim <= len(alpha_shape) and alpha_shape[dim - len(shape)] != 1
    return Layout(
        tuple(outer + inner[:-2]) or (_SINGLE,), time, (wide, narrow), varies, tuple(order)
    )


class Gradients:
    """The buffers of one backward pass over `chunks` pieces of time."""

    def __init__(self, layout: Layout, dx: Tensor, chunks: int, wanted: list[str]) -> None:
        self._layout, self._like = layout, dx
        state = functools.partial(dx.new_zeros, dtype=torch.float32)
        self.x = dx if "x" in wanted else None
        self.initial = state(layout.rows, layout.columns) if "initial" in wanted else None
        self.alpha = None
        if "alpha" in wanted and layout.rate_varies:
            self.alpha = torch.empty_like(dx, dtype=torch.float32)
        elif "alpha" in wanted:
            self.alpha = state(layout.rows, chunks, layout.columns)

    def collect(self, dim: int) -> dict[str, Tensor]:
        """The gradients, not yet summed over the dimensions that were broadcast."""
        layout, alpha, initial = self._layout, self.alpha, self.initial
        if alpha is not None and not layout.rate_varies:
            alpha = layout.unflatten(alpha.sum(1), self._like, dim).unsqueeze(dim)
        if initial is not None:
            initial = layout.unflatten(initial, self._like, dim)
        found = {"x": self.x, "alpha": alpha, "initial": initial}
        return {name: grad for name, grad in found.items() if grad is not None}
