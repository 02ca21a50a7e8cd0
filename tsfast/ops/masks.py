"""Drawing which patches to hide."""

import torch
from torch import Tensor

from .. import reference
from . import checks


def sample_mask(
    rows: int,
    num_patches: int,
    ratio: float = 0.75,
    *,
    block: int = 1,
    generator: torch.Generator | None = None,
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor]:
    """Sorted patch numbers `(keep, hide)` that partition each row's patches, drawn row by row.

    Exactly `round(ratio * num_patches)` are hidden, in runs of `block` on a grid with a random
    offset. Runs at the two ends, and one more, may be shorter. The default `device` is the
    generator's.
    """
    checks.check_int("rows", rows, 0)
    checks.check_int("num_patches", num_patches, 0)
    checks.check_int("block", block, 1)
    checks.check_fraction("ratio", ratio)
    return reference.sample_mask(
        rows, num_patches, ratio, block=block, generator=generator, device=device
    )
