"""Drawing which patches to hide. It needs no kernel: every back end runs this."""

from typing import Any

import torch
from torch import Tensor


def sample_mask(
    rows: int,
    num_patches: int,
    ratio: float = 0.75,
    *,
    block: int = 1,
    generator: torch.Generator | None = None,
    device: torch.device | str | None = None,
) -> tuple[Tensor, Tensor]:
    if device is None and generator is not None:
        device = generator.device
    draw: Any = (
        {"device": device} if generator is None else {"device": device, "generator": generator}
    )
    numbers = torch.arange(num_patches, device=device)
    runs = (num_patches + 2 * block - 2) // block
    rank = torch.randint(2**24, (rows, runs), dtype=torch.int32, **draw)
    if block > 1:  # patches are hidden in the order of their run's rank, then of their number
        offset = torch.randint(block, (rows, 1), **draw)
        rank = rank.gather(1, (numbers + offset) // block).long() * num_patches + numbers
    kept = num_patches - round(ratio * num_patches)
    last = rank.topk(kept, sorted=False).indices
    is_kept = torch.zeros_like(rank, dtype=torch.bool).scatter_(1, last, True)
    kept_so_far = is_kept.cumsum(1)
    place = torch.where(is_kept, kept_so_far - 1, numbers + kept - kept_so_far)
    order = torch.empty_like(place).scatter_(1, place, numbers.expand_as(place))
    return order[:, :kept].contiguous(), order[:, kept:].contiguous()
