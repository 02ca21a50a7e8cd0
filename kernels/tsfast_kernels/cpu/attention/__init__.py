"""Launchers of CPU attention."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import dropout
from ...attention import PartialSums, Problem, Split
from ...integers import ceil_div, round_up
from ..runtime import TENSOR, Kernel, Launch, parts_for, planned
from ..simd import LANES
from .backward_pass import SKEWED, attention_backward
from .blocks import CHUNK
from .forward_pass import attention_forward
from .ranges import BLOCK, Scratch

# A shared term's gradient loses digits if more heads than this are added to it one by one.
_MOST_IN_A_SUM = 256
_STRETCH = 32 * BLOCK  # the fewest queries of one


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


class _Work(NamedTuple):
    parts: int
    split: Split
    floats: int  # of scratch
    fields: dict[str, Any]  # that both kernels read

    def launch(self, kernel: Kernel[Any], **more: Any) -> Launch:
        return Launch(kernel, self.parts, self.floats, **self.fields, **more)


def _divide(problem: Problem, band: int | None, backward: bool) -> _Work:
    batch, heads, queries, key_size = problem.q.shape
    keys, value_size = problem.v.shape[2:]
    stretch, stretch_keys, reach = queries, keys, keys
    if band is not None:
        stretch = min(queries, max(_STRETCH, round_up(4 * band, BLOCK)))
        stretch_keys, reach = min(keys, stretch + band), min(keys, BLOCK + band)
    blocks = ceil_div(stretch, BLOCK)
    work = batch * heads * max(queries, LANES) * reach * (key_size + value_size) // 8
    parts = parts_for(work, batch * heads * blocks)
    split = _split(batch, heads, blocks, parts)
    if backward and (runs := batch * heads // (parts * _MOST_IN_A_SUM)) > 1:
        split = split._replace(batch=min(batch, runs * split.batch))
    offsets, floats = _layout(stretch, stretch_keys, reach, key_size, value_size, backward)
    fields = problem._asdict() | problem.terms()
    if problem.segments is not None:
        fields["segments"] = problem.segments.expand(batch, -1, -1)
    fields.update(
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
        threshold=dropout.threshold(problem.dropout_p),
        gain=dropout.gain(problem.dropout_p),
    )
    return _Work(parts, split, floats, fields)


@planned
def _plan_forward(problem: Problem, band: int | None, out: Tensor) -> Launch:
    return _divide(problem, band, False).launch(attention_forward, out=out, stats=TENSOR)


def forward(problem: Problem, out: Tensor, stats: Tensor, softmax_out: Tensor) -> None:
    """Fills `out` and `stats`. This backward pass has no use for `softmax_out`."""
    _plan_forward(problem, _band(problem), out)(**problem._asdict(), out=out, stats=stats)


def _key_gradients(dk: Tensor | None, dv: Tensor | None, groups: int) -> dict[str, Tensor]:
    """What the kernel fills: the gradients themselves, or one copy for each group of queries."""
    wanted = {name: x for name, x in (("dk", dk), ("dv", dv)) if x is not None}
    if groups == 1:
        return wanted
    return {name: x.new_empty(groups, *x.shape) for name, x in wanted.items()}


@planned
def _plan_backward(
    problem: Problem, band: int | None, terms: list[str], *gradients: Any
) -> tuple[Launch, Split]:
    grad, dq, dk, dv = gradients
    work = _divide(problem, band, True)
    split = work.split
    copies = _key_gradients(dk, dv, split.queries)
    views = {name: x.expand(split.queries, -1, -1, -1, -1) for name, x in copies.items()}
    views |= {f"d{name}": x for name, x in PartialSums(problem, terms, split).views.items()}
    return work.launch(attention_backward, **views, stats=TENSOR, grad=grad, dq=dq), split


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
    band = _band(problem)
    launch, split = _plan_backward(problem, band, terms, grad, dq, dk, dv)
    copies, sums = _key_gradients(dk, dv, split.queries), PartialSums(problem, terms, split)
    for copy in copies.values() if band is not None else ():
        copy.zero_()
    views = {f"d{name}": view for name, view in sums.views.items()}
    launch(**problem._asdict(), **copies, **views, stats=stats, grad=grad, dq=dq)
    for name, total in (("dk", dk), ("dv", dv)):
        if total is not None and split.queries > 1:
            torch.sum(copies[name], 0, out=total)
    return sums.totals()
