"""The one collective that the ops need, with its gradient."""

import itertools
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


def slices_of(lengths: list[int]) -> list[slice]:
    """Neighbouring parts of those lengths."""
    ends = itertools.accumulate(lengths, initial=0)
    return [slice(start, stop) for start, stop in itertools.pairwise(ends)]


def length(part: slice) -> int:
    return part.stop - part.start


def borrow(x: Tensor, dim: int, held: list[slice], needs: list[slice], group: Group) -> Tensor:
    """The part `needs[rank]` of an axis of which each rank's `x` is the part `held[rank]`.

    Only what another rank needs is sent.
    """
    rank = dist.get_rank(group)

    def shared(holder: int, reader: int) -> tuple[int, int]:
        """Its start within the holder's part, and its length."""
        start = min(max(held[holder].start, needs[reader].start), held[holder].stop)
        stop = max(min(held[holder].stop, needs[reader].stop), start)
        return start - held[holder].start, stop - start

    # A rank's own piece stays out of the exchange. Its empty stand-in keeps `x` in the graph.
    pieces, shapes = [], []
    for other in range(len(held)):
        sent, received = (
            (shared(rank, other), shared(other, rank)) if other != rank else [(0, 0)] * 2
        )
        pieces.append(x.narrow(dim, *sent))
        shapes.append((*x.shape[:dim], received[1], *x.shape[dim + 1 :]))
    parts = exchange(pieces, shapes, group)
    parts.insert(rank, x.narrow(dim, *shared(rank, rank)))
    return torch.cat(parts, dim)


def join(x: Tensor, dim: int, held: list[slice], group: Group) -> Tensor:
    """The whole axis, on every rank."""
    return borrow(x, dim, held, [slice(0, held[-1].stop)] * len(held), group)


def total(x: Tensor, group: Group) -> Tensor:
    """The sum of every rank's `x`."""
    return torch.stack(gather(x, group)).sum(0)
