"""Attention over a time axis that is spread across ranks, in the way that sends least."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .. import ops
from ..ops import checks
from ..ops.attention import Options, check_heads
from ..reference.attention import by_distance
from ..reference.dropout import draw_seed, dropout
from .exchange import Group, borrow, even_slices, exchange, gather_sizes, length, slices_of

_FEW_QUERIES = 4  # their scores take no more memory than the keys


class _Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    options: Options
    group: Group
    rank: int
    queries: list[slice]  # each rank's part of the whole sequence
    keys: list[slice]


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
    window: int | None = None,
    segments: Tensor | None = None,
) -> Tensor:
    """This rank's slice of `tsfast.attention`, from its slices `[B, H, n, D]` of q, k and v.

    The mask, the biases and the segments are those of the whole sequence. `q_offset=None` makes the
    queries the last tokens. With a window, ranks exchange only the keys and values that reach over
    the ends of their slices. Without one they trade time for heads, and ranks beyond the number of
    heads sit idle, unless the queries are so few that they can go to the keys.
    """
    check_heads(q, k, v)
    if window is not None:
        checks.check_int("window", window, 0)
    queries, keys = map(slices_of, gather_sizes([q.shape[2], k.shape[2]], q, group))
    if q_offset is None:
        q_offset = keys[-1].stop - queries[-1].stop
    biases = rel_bias, enhance_bias, enhance_rel_bias
    options = Options(attn_mask, dropout_p, is_causal, scale, *biases, q_offset, window, segments)
    call = _Call(q, k, v, options, group, dist.get_rank(group), queries, keys)
    _check_terms(call)
    plain = attn_mask is None and enhance_bias is None and segments is None and not is_causal
    with _own_dropout_seed(call):
        if window is not None and (segments is None or (queries == keys and q_offset == 0)):
            return _by_edges(call, window)
        if plain and queries[-1].stop <= _FEW_QUERIES and keys[-1].stop:
            return _by_moving_queries(call)
        return _by_heads(call)


def _check_terms(call: _Call) -> None:
    """Against the whole sequence: a rank's own part of a wrong term could look right."""
    o, (batch, heads) = call.options, call.q.shape[:2]
    scores = (batch, heads, call.queries[-1].stop, call.keys[-1].stop)
    if o.attn_mask is not None:
        checks.check_broadcasts("attn_mask", o.attn_mask, scores, "[B, H, Nq, Nk] of all ranks")
    if o.enhance_bias is not None:
        checks.check_broadcasts(
            "enhance_bias", o.enhance_bias, scores[1:], "[H, Nq, Nk] of all ranks"
        )
    for name, table in (("rel_bias", o.rel_bias), ("enhance_rel_bias", o.enhance_rel_bias)):
        if table is not None and not (
            table.ndim == 2 and table.shape[0] in (1, heads) and table.shape[1] % 2
        ):
            raise checks.invalid(name, f"of shape [{heads} or 1, 2R + 1]", table)
    if o.segments is not None and o.segments.shape[1:] != scores[3:]:
        raise checks.invalid("segments", f"of shape [B or 1, {scores[3]}]", o.segments)


@contextlib.contextmanager
def _own_dropout_seed(call: _Call) -> Iterator[None]:
    """Ranks that were seeded alike must still drop differently, so each takes a seed in turn."""
    for _ in range(call.rank):
        draw_seed(call.options.dropout_p, call.q.device)
    yield
    for _ in range(call.rank + 1, len(call.keys)):
        draw_seed(call.options.dropout_p, call.q.device)


def _part(term: Tensor | None, dim: int, part: slice) -> Tensor | None:
    """Of a term that may broadcast along `dim`, which counts from the end."""
    if term is None or term.ndim < -dim or term.shape[dim] == 1:
        return term
    return term.narrow(dim, part.start, length(part))


def _by_edges(call: _Call, window: int) -> Tensor:
    q, k, v, o, group, rank, queries, keys = call
    total, ahead = keys[-1].stop, 0 if o.is_causal else window

    def in_reach(own: slice) -> slice:
        start = min(max(own.start + o.q_offset - window, 0), total)
        stop = min(max(own.stop + o.q_offset + ahead, start), total)
        return slice(start, stop if length(own) else start)

    needs = [in_reach(own) for own in queries]
    both = borrow(torch.cat([k, v], 3), 2, keys, needs, group)
    k, v = both.split([k.shape[3], v.shape[3]], 3)
    rows, columns, before = queries[rank], needs[rank], 0
    if o.segments is not None:  # they need a query for each key
        before = rows.start - columns.start if length(rows) else 0
        q, rows = F.pad(q, (0, 0, before, length(columns) - length(rows) - before)), columns
    own = o._replace(
        attn_mask=_part(_part(o.attn_mask, -2, rows), -1, columns),
        enhance_bias=_part(_part(o.enhance_bias, -2, rows), -1, columns),
        q_offset=o.q_offset + rows.start - columns.start,
        segments=None if o.segments is None else o.segments[:, columns],
    )
    return ops.attention(q, k, v, **own._asdict()).narrow(2, before, call.q.shape[2])


def _by_moving_queries(call: _Call) -> Tensor:
    """Each rank attends to its own keys, and the queries' owners merge the partial sums."""
    q, k, v, o, group, rank, queries, keys = call
    count, dtype = queries[-1].stop, torch.promote_types(q.dtype, torch.float32)
    q = borrow(q, 2, queries, [slice(0, count)] * len(keys), group)
    place = count, k.shape[2], o.q_offset - keys[rank].start
    scores = ((q * (q.shape[3] ** -0.5 if o.scale is None else o.scale)) @ k.mT).to(dtype)
    if o.rel_bias is not None:
        scores = scores + by_distance(o.rel_bias, *place)
    top = F.pad(scores.detach(), (0, 1), value=torch.finfo(dtype).min).amax(3, keepdim=True)
    weights = [(scores - top).exp()]
    if o.enhance_rel_bias is not None:
        weights.append(F.softplus(by_distance(o.enhance_rel_bias, *place)).expand_as(scores))
    kept = dropout(torch.ones_like(scores), o.dropout_p)
    sums = [top]
    for weight in weights:
        sums += [weight.sum(3, keepdim=True), (weight * kept).to(v.dtype) @ v]
    packed = torch.cat([x.to(dtype) for x in sums], 3)
    shape = (*packed.shape[:2], length(queries[rank]), packed.shape[3])
    received = exchange([packed[:, :, own] for own in queries], [shape] * len(keys), group)
    tops, totals, outs, *boosts = torch.stack(received).split([x.shape[3] for x in sums], 4)
    shares = (tops - tops.amax(0)).detach().exp()
    out = (shares * outs).sum(0) / (shares * totals).sum(0)
    if boosts:
        out = (out + boosts[1].sum(0)) / (1 + boosts[0].sum(0))
    return out.to(v.dtype)


def _by_heads(call: _Call) -> Tensor:
    """An all-to-all gives each rank some heads of the whole sequence."""
    q, k, v, o, group, rank, queries, keys = call
    batch, shares = q.shape[0], even_slices(q.shape[1], len(keys))
    heads, counts = shares[rank], [length(share) for share in shares]

    def whole(x: Tensor, parts: list[slice]) -> Tensor:
        shapes = [(batch, counts[rank], length(part), x.shape[3]) for part in parts]
        return torch.cat(exchange(list(x.split(counts, 1)), shapes, group), 2)

    own = o._replace(
        attn_mask=_part(o.attn_mask, -3, heads),
        rel_bias=_part(o.rel_bias, -2, heads),
        enhance_bias=_part(o.enhance_bias, -3, heads),
        enhance_rel_bias=_part(o.enhance_rel_bias, -2, heads),
    )
    out = ops.attention(whole(q, queries), whole(k, keys), whole(v, keys), **own._asdict())
    shapes = [(batch, count, q.shape[2], v.shape[3]) for count in counts]
    pieces = out.split([length(part) for part in queries], 2)
    return torch.cat(exchange(list(pieces), shapes, group), 1)
