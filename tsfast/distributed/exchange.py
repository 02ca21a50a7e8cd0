"""The one collective that the ops need, with its gradient."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Group = dist.ProcessGroup | None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, flat: Tensor, sent: list[int], received: list[int], group: Group
    ) -> Tensor:
        ctx.route = received, sent, group
        result = flat.new_empty(sum(received))
        dist.all_to_all_single(result, flat.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(grad, *ctx.route), None, None, None


def exchange(pieces: list[Tensor], shapes: Sequence[tuple[int, ...]], group: Group) -> list[Tensor]:
    """Sends `pieces[r]` to rank r, and returns what each rank sent here, in its `shapes`."""
    flat, sizes = torch.cat([piece.flatten() for piece in pieces]), list(map(math.prod, shapes))
    received = _Exchange.apply(flat, [piece.numel() for piece in pieces], sizes, group)
    return [piece.view(shape) for piece, shape in zip(received.split(sizes), shapes, strict=True)]


def gather(x: Tensor, group: Group) -> list[Tensor]:
    """Every rank's `x`, all of one shape."""
    ranks = dist.get_world_size(group)
    return exchange([x] * ranks, [tuple(x.shape)] * ranks, group)


def gather_sizes(sizes: list[int], like: Tensor, group: Group) -> list[list[int]]:
    """For each of `sizes`, its value on every rank."""
    return torch.stack(gather(torch.tensor(sizes, device=like.device), group), 1).tolist()


def even_slices(count: int, ranks: int) -> list[slice]:
    return [slice(count * rank // ranks, count * (rank + 1) // ranks) for rank in range(ranks)]
