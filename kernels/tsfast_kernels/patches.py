"""What the patch launchers of both devices share."""

from typing import NamedTuple

from torch import Tensor


class Patches(NamedTuple):
    """Patches of series. Patch n of `total` begins at step `start + n * stride`.

    A row is a place in the two leading dimensions, which may both have any strides. Tensors that
    hold something per selected patch are `[rows * selected, ...]`.
    """

    series: Tensor  # [A, C, T]
    selection: Tensor | None  # [A, C, K] int64 patch numbers; None selects all
    length: int
    stride: int
    start: int
    total: int

    @property
    def rows(self) -> int:
        return self.series.shape[0] * self.series.shape[1]

    @property
    def selected(self) -> int:
        return self.total if self.selection is None else self.selection.shape[2]
