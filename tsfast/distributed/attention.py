"""Attention over a time axis that is spread across ranks."""

import torch
import torch.distributed as dist
from torch import Tensor

from .. import ops
from ..ops.attention import check_heads
from ..reference.dropout import draw_seed
from .exchange import Group, even_slices, exchange, gather_sizes


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: Group = None,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    rel_bias: Tensor | None = None,
    enhance_bias: Tensor | None = None,
    enhance_rel_bias: Tensor | None = None,
    q_offset: int | None = 0,
) -> Tensor:
    """This rank's slice of `tsfast.attention`, from its slices `[B, H, n, D]` of q, k and v.

    An all-to-all gives each rank some heads of the whole sequence, so the biases are exact; ranks
    beyond the number of heads sit idle. The mask and biases are those of the whole sequence.
    `q_offset=None` makes the queries the last tokens.
    """
    check_heads(q, k, v)
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    batch, heads = q.shape[:2]
    queries, keys = gather_sizes([q.shape[2], k.shape[2]], q, group)
    shares = even_slices(heads, ranks)
    counts = [share.stop - share.start for share in shares]

    def whole(x: Tensor, lengths: list[int]) -> Tensor:
        shapes = [(batch, counts[rank], length, x.shape[3]) for length in lengths]
        return torch.cat(exchange(list(x.split(counts, 1)), shapes, group), 2)

    def own(name: str, term: Tensor | None, dim: int) -> Tensor | None:
        if term is None or term.ndim < -dim or term.shape[dim] == 1:
            return term
        if term.shape[dim] != heads:
            raise ValueError(f"{name} must have 1 or {heads} heads; got shape {list(term.shape)}")
        return term.narrow(dim, shares[rank].start, counts[rank])

    # Ranks that were seeded alike must still drop differently, so each takes another seed in turn.
    for _ in range(rank):
        draw_seed(dropout_p, q.device)
    out = ops.attention(
        whole(q, queries),
        whole(k, keys),
        whole(v, keys),
        own("attn_mask", attn_mask, -3),
        dropout_p,
        is_causal,
        scale=scale,
        rel_bias=own("rel_bias", rel_bias, -2),
        enhance_bias=own("enhance_bias", enhance_bias, -3),
        enhance_rel_bias=own("enhance_rel_bias", enhance_rel_bias, -2),
        q_offset=sum(keys) - sum(queries) if q_offset is None else q_offset,
    )
    for _ in range(rank + 1, ranks):
        draw_seed(dropout_p, q.device)
    shapes = [(batch, count, queries[rank], v.shape[3]) for count in counts]
    return torch.cat(exchange(list(out.split(queries, 2)), shapes, group), 1)
