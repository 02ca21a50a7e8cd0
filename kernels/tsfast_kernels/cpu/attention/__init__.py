"""Launchers of CPU attention."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from ... import dropout
from ...attention import PartialSums, Problem, Split
from ...integers import ceil_div, round_up
from ..runtime import parts_for, scratch
from ..simd import LANES
from .backward_pass import SKEWED, attention_backward
from .blocks import CHUNK
from .forward_pass import attention_forward
from .ranges import BLOCK, Scratch

# A shared term's gradient loses digits if more heads than this are added to it one by one.
_MOST_IN_A_SUM = 256
_STRETCH = 32 * BLOCK  # the fewest queries of one


@functools.lru_cache(256)
def _split(batch: int, heads: int, blocks: int, threads: int) -> Split:
    """The split that ends soonest; among equals, the one with the fewest partial sums."""
    most_queries = min(blocks, threads if batch * heads < 4 * threads else 1)
    limits = (min(batch, threads), min(heads, threads), most_queries)

    def cost(split: tuple[int, ...]) -> tuple[int, int, int]:
        b, h, q = split
        each = ceil_div(batch, b) * ceil_div(heads, h) * ceil_div(blocks, q)
        return each * ceil_div(b * h * q, threads), b * h * q, -b

    splits = itertools.product(*(range(1, limit + 1) for limit in limits))
    return Split(*min(splits, key=cost))


@functools.lru_cache(256)
def _layout(
    queries: int, keys: int, reach: int, key_size: int, value_size: int, backward: bool
) -> tuple[bytes, int]:
    """For a stretch of `queries` and `keys`, whose blocks meet at most `reach` keys."""
    key_width, value_width = round_up(key_size, LANES), round_up(value_size, LANES)
    keys, reach = keys + LANES, round_up(reach, LANES)
    chunk, line = min(CHUNK, reach), queries + keys + 2 * LANES
    sizes = {
        "keys": keys * key_width,
        "values": keys * value_width,
        "q_rows": BLOCK * key_width,
        "q_columns": key_width * BLOCK,
        "result": max(key_width, value_width) * BLOCK,
        "scores": reach * BLOCK,
        "staging": BLOCK * CHUNK,
        "tile": chunk * BLOCK,
        "bias_line": line,
        "boost_line": line,
        "column_keys": keys,
        "firsts": BLOCK,
        "stops": BLOCK,
    }
    if backward:
        sizes |= {
            "g_rows": BLOCK * value_width,
            "g_columns": value_width * BLOCK,
            "u": reach * BLOCK,
            "skewed": LANES + chunk * SKEWED,
            "dk": keys * key_width,
            "dv": keys * value_width,
            "dbias_line": line,
            "dboost_line": line,
        }
    starts = [0, *itertools.accumulate(round_up(size, 16) for size in sizes.values())]
    return Scratch.pack(**dict(zip(sizes, starts, strict=False))), starts[-1]


def _band(problem: Problem) -> int | None:
    """How many more keys than queries a run of queries can need; None if there is no limit."""
    widths = [problem.window] if problem.window >= 0 else []
    if problem.segments is not None:
        starts, stops = problem.segments.unbind(1)
        widths.append(int((stops - starts).max()) - 1)
    return 2 * min(widths) if widths else None


def _plan(problem: Problem, backward: bool) -> tuple[int, Split, dict[str, Any]]:
    """The number of threads, the split, and the fields that both kernels read."""
    batch, heads, queries, key_size = problem.q.shape
    keys, value_size = problem.v.shape[2:]
    blocks = ceil_div(queries, BLOCK)
    stretch, stretch_keys, reach = queries, keys, keys
    if (band := _band(problem)) is not None:
        stretch = min(queries, max(_STRETCH, round_up(4 * band, BLOCK)))
        stretch_keys, reach = min(keys, stretch + band), min(keys, BLOCK + band)
    work = batch * heads * max(queries, LANES) * reach * (key_size + value_size) // 8
    parts = parts_for(work, batch * heads * blocks)
    split = _split(batch, heads, blocks, parts)
    if backward and (runs := batch * heads // (parts * _MOST_IN_A_SUM)) > 1:
        split = split._replace(batch=min(batch, runs * split.batch))
    offsets, floats = _layout(stretch, stretch_keys, reach, key_size, value_size, backward)
    fields = problem._asdict() | problem.terms()
    if problem.segments is not None:
        fields["segments"] = problem.segments.expand(batch, -1, -1)
    if problem.seed is not None:
        fields["row_seed"], fields["column_seed"] = problem.seed.tolist()
        fields.update(dropout=1, threshold=dropout.threshold(problem.dropout_p))
    fields.update(
        memory=scratch(parts, floats),
        at=offsets,
        batch=batch,
        heads=heads,
        queries=queries,
        keys=keys,
        banded=band is not None,
        stretch=stretch,
        key_size=key_size,
        value_size=value_size,
        batch_groups=split.batch,
        head_groups=split.heads,
        query_groups=split.queries,
        bias_radius=0 if problem.bias is None else problem.bias.shape[1] // 2,
        boost_radius=0 if problem.boost_table is None else problem.boost_table.shape[1] // 2,
        mask_is_bool=problem.mask is not None and problem.mask.dtype == torch.bool,
        gain=dropout.gain(problem.dropout_p),
    )
    return parts, split, fields


def forward(problem: Problem, out: Tensor, stats: Tensor, softmax_out: Tensor) -> None:
    """Fills `out` and `stats`. This backward pass has no use for `softmax_out`."""
    parts, _, fields = _plan(problem, backward=False)
    attention_forward(parts, **fields, out=out, stats=stats)


def backward(
    problem: Problem,
    out: Tensor,
    stats: Tensor,
    softmax_out: Tensor,
    grad: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    terms: list[str],
) -> dict[str, Tensor]:
    """Fills those of `dq`, `dk` and `dv` that are given, and returns the gradients of `terms`."""
    parts, split, fields = _plan(problem, backward=True)
    sums = PartialSums(problem, terms, split)
    wanted = {name: t for name, t in (("dk", dk), ("dv", dv)) if t is not None}
    alone = split.queries == 1
    copies = {
        name: t[None] if alone else t.new_empty(split.queries, *t.shape)
        for name, t in wanted.items()
    }
    if fields["banded"]:
        for copy in copies.values():
            copy.zero_()
    fields |= {f"d{name}": view for name, view in sums.views.items()}
    attention_backward(parts, **fields, **copies, stats=stats, grad=grad, dq=dq)
    if not alone:
        for name, total in wanted.items():
            torch.sum(copies[name], 0, out=total)
    return sums.totals()
