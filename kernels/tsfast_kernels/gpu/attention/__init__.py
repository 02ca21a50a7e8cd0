"""Launchers of GPU attention."""

import math
from typing import Any

import torch
from torch import Tensor

from ...attention import TABLES, PartialSums, Problem, Split, fits_one_gpu_tile
from ...integers import ceil_div, power_of_two
from ..dropout import dropout_of
from ..runtime import Tile, View, dot_precision, gpu_of, launch, view
from ..tiles import choose
from .backward_pass import Grads, attention_dkv, attention_dq, attention_dterm
from .forward_pass import attention_forward
from .scores import Args, Constants, Table

# Programs per multiprocessor, where each one costs a copy of a gradient.
_WAVES = 8


class _Call:
    """One problem, as the kernels take it."""

    def __init__(self, problem: Problem, *others: Tensor | None) -> None:
        """`others` are all further tensors of tokens that the kernels will see."""
        self.problem, self.terms, self.gpu = problem, problem.terms(), gpu_of(problem.q)
        self.batch, self.heads, self.queries, key_size = problem.q.shape
        self.keys, value_size = problem.v.shape[2:]
        self.sizes = key_size, value_size
        self.blocks = max(16, power_of_two(key_size)), max(16, power_of_two(value_size))
        self.boosted = problem.boost is not None or problem.boost_table is not None
        self.precision = dot_precision(problem.q.dtype)
        self.arithmetic = self.precision if problem.q.dtype == torch.float32 else "half"
        self.one_tile = fits_one_gpu_tile(problem.k, problem.v)
        tokens = [x for x in (*problem[:3], *others) if x is not None and x.numel()]
        self.align = math.gcd(8, *(stride for x in tokens for stride in x.stride()[:3]))

    def tokens(self, x: Tensor | None) -> View | None:
        if x is None:
            return None
        b, h, n, d = x.stride()
        return View(x, (b // self.align, h // self.align, n // self.align, d))

    def args(self, out: Tensor, stats: Tensor, softmax_out: Tensor) -> Args:
        problem, terms = self.problem, self.terms
        mask, reach = problem.mask, self.queries + problem.q_offset
        views: dict[str, Any] = {
            name: Table(x, x.stride(), x.shape[1] // 2) if name in TABLES else view(x)
            for name, x in terms.items()
        }
        return Args(
            q=self.tokens(problem.q),
            k=self.tokens(problem.k),
            v=self.tokens(problem.v),
            out=self.tokens(out),
            softmax_out=self.tokens(softmax_out) if softmax_out.numel() else None,
            stats_ptr=stats,
            mask=views.get("mask"),
            boost=views.get("boost"),
            bias=views.get("bias"),
            boost_table=views.get("boost_table"),
            dropout=dropout_of(problem.seed, problem.dropout_p),
            batch=self.batch,
            heads=self.heads,
            queries=self.queries,
            keys=self.keys,
            reach=max(0, min(self.keys, reach)) if problem.causal else self.keys,
            q_offset=problem.q_offset,
            scale=problem.scale,
            blocked_at=problem.blocked_at
            if mask is not None and mask.is_floating_point()
            else None,
        )

    def plan(self, kernel: str) -> tuple[Tile, Constants]:
        """Tiles are `rows` queries by `columns` keys."""
        width, plain = max(self.blocks), self.arithmetic == "ieee"
        one_tile = self.one_tile and kernel != "dterm"
        row_bytes = width * self.problem.q.element_size()
        side = (
            16 if row_bytes >= (512 if plain else 1024) else 32 if plain or row_bytes > 128 else 64
        )
        columns = max(16, power_of_two(self.keys)) if one_tile else side
        warps = 2 if max(side, columns) * width <= 256 else 4
        regime = f"{columns} keys" if one_tile else "long"
        key = f"attention_{kernel}/{regime}/{self.arithmetic}/head {width}"
        tile = choose(self.gpu, key, Tile(min(side, columns), columns, warps, 1 if plain else 2))
        rows = min(tile.rows, max(16, power_of_two(self.queries)))
        if one_tile:
            tile = tile._replace(columns=columns)
        # Up to 8 tokens would leave most of the smallest tile empty.
        slot = power_of_two(max(self.queries, self.keys))
        pack = 16 // slot if one_tile and slot < 16 else 1
        constants = Constants(
            BLOCK_M=rows,
            BLOCK_N=tile.columns,
            KEY_SIZE=self.sizes[0],
            VALUE_SIZE=self.sizes[1],
            BLOCK_K=self.blocks[0],
            BLOCK_V=self.blocks[1],
            PACK=pack,
            ONE_TILE=one_tile,
            RAGGED=self.problem.causal or self.keys % tile.columns != 0,
            CAUSAL=self.problem.causal,
            BOOSTED=self.boosted,
            ALIGN=self.align,
            PRECISION=self.precision,
            MASK_BY_QUERY="mask" in self.terms and self.terms["mask"].stride(2) != 0,
        )
        return tile._replace(rows=rows), constants

    def split(self, samples: int, programs: int, own: tuple[bool, bool]) -> tuple[int, int]:
        """Groups of samples and heads that fill the GPU. `own` asks for one group for each."""
        spare = ceil_div(_WAVES * self.gpu.multiprocessors, programs)
        heads = self.heads if own[1] else min(self.heads, ceil_div(spare, samples if own[0] else 1))
        return samples if own[0] else min(samples, ceil_div(spare, heads)), heads


def forward(problem: Problem, out: Tensor, stats: Tensor, softmax_out: Tensor) -> None:
    """Fills `out` and `stats`, and `softmax_out` where the backward pass will need it."""
    call = _Call(problem, out, softmax_out)
    tile, c = call.plan("forward")
    programs = ceil_div(call.batch, c.PACK) * call.heads * ceil_div(call.queries, tile.rows)
    launch(attention_forward, programs, tile, out, call.args(out, stats, softmax_out), c)


def _query_gradients(call: _Call, args: Args, grads: Grads, tables: list[str]) -> dict[str, Tensor]:
    tile, c = call.plan("dq")
    samples, tiles = ceil_div(call.batch, c.PACK), ceil_div(call.queries, tile.rows)
    if not c.ONE_TILE:
        grads = grads._replace(k=None, v=None)
    elif grads.k is not None or grads.v is not None:
        tiles = 1
    if tables:
        tiles = min(tiles, ceil_div(_WAVES * call.gpu.multiprocessors, call.heads))
    split = Split(*call.split(samples, tiles, (not tables, True)), tiles)
    sums = PartialSums(call.problem, tables, split)
    views = {name: View(x, x.stride()[:5]) for name, x in sums.views.items()}
    args = args._replace(grads=grads._replace(split=tuple(split), **views))
    launch(attention_dq, math.prod(split), tile, call.problem.q, args, c)
    return sums.totals()


def _term_gradient(call: _Call, args: Args, grads: Grads, name: str) -> dict[str, Tensor]:
    tile, c = call.plan("dterm")
    samples, heads, queries, keys = (1, 1, 1, 1, *getattr(call.problem, name).shape)[-4:]
    c = c._replace(SUM_QUERIES=queries == 1, SUM_KEYS=keys == 1)
    tiles = ceil_div(call.queries, tile.rows), ceil_div(keys, tile.columns)
    split = Split(*call.split(call.batch, math.prod(tiles), (samples > 1, heads > 1)), tiles[0])
    sums = PartialSums(call.problem, [name], split)
    term: dict[str, Any] = {name: view(sums.views[name])}
    args = args._replace(grads=Grads(grads.out, grads.row_sums_ptr, (*split, tiles[1]), **term))
    launch(attention_dterm, math.prod(split) * tiles[1], tile, call.problem.q, args, c)
    return sums.totals()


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
    call = _Call(problem, out, softmax_out, grad, dq, dk, dv)
    args, dense = call.args(out, stats, softmax_out), [name for name in terms if name not in TABLES]
    needs_dkv = not call.one_tile and (dk is not None or dv is not None)
    row_sums = stats.new_empty(*stats.shape[:2], 2, call.queries) if dense or needs_dkv else None
    grads = Grads(call.tokens(grad), row_sums, None, *map(call.tokens, (dq, dk, dv)))
    found = _query_gradients(call, args, grads, [name for name in terms if name in TABLES])
    if needs_dkv:
        tile, c = call.plan("dkv")
        programs = call.batch * call.heads * ceil_div(call.keys, tile.columns)
        launch(attention_dkv, programs, tile, out, args._replace(grads=grads._replace(q=None)), c)
    for name in dense:
        found |= _term_gradient(call, args, grads, name)
    return found
