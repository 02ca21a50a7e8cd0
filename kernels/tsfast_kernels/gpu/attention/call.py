"""One attention problem as the kernels take it, and the tiles for it."""

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ...attention import Problem, fits_one_gpu_tile, gpu_notes
from ...integers import ceil_div, power_of_two, round_up
from ..dropout import dropout_of
from ..runtime import TENSOR, Tile, Varying, View, gpu_of, view
from .arguments import Args, Band, Constants, Table
from .tiling import SMALLEST_SIDE, Load, Work, piece_of, walking_tile, whole_tile


def _extent(x: Tensor) -> int:
    """The offset of the last element. Offsets past it may wrap, since nothing is read there."""
    return sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


class Call:
    def __init__(
        self, problem: Problem, out: Tensor, softmax_out: Tensor, *grads: Tensor | None
    ) -> None:
        self._out, self._softmax_out = out, softmax_out
        self.problem, self.terms, self.gpu = problem, problem.terms(), gpu_of(problem.q)
        self.batch, self.heads, self.queries, key_size = problem.q.shape
        self.keys, value_size = problem.v.shape[2:]
        self.sizes = key_size, value_size
        self.blocks = [max(SMALLEST_SIDE, power_of_two(size)) for size in self.sizes]
        self.precision = self.gpu.dot_precision(problem.q.dtype)
        self.mask_by_query = "mask" in self.terms and self.terms["mask"].stride(2) != 0
        self.notes = gpu_notes(problem)
        self.one_tile = fits_one_gpu_tile(problem)
        # Samples of up to 8 tokens would leave most of the smallest tile empty, so they share it.
        self.slot = power_of_two(max(self.notes.row, self.keys))
        self.packs = ceil_div(self.batch, ceil_div(SMALLEST_SIDE, self.slot))
        tokens = [
            x for x in (*problem[:3], out, softmax_out, *grads) if x is not None and x.numel()
        ]
        self.align = math.gcd(8, *(stride for x in tokens for stride in x.stride()[:3]))
        self.extent = max(self.notes.size, *map(_extent, (*tokens, *self.terms.values())))
        arithmetic = self.precision if problem.q.dtype == torch.float32 else "half"
        self._work = Work(self.queries, self.keys, max(self.blocks), arithmetic, self._load())

    def _load(self) -> Load:
        has_dropout, is_boosted = self.problem.seed is not None, self.problem.is_boosted()
        if self.mask_by_query or (has_dropout and is_boosted):
            return Load.CROWDED
        if is_boosted:
            return Load.BOOST
        return Load.DROPOUT if has_dropout else Load.BARE

    def tokens(self, x: Tensor | None) -> View | None:
        if x is None or not x.numel():
            return None
        *outer, last = x.stride()
        b, h, n = (stride // self.align for stride in outer)
        return View(x, (Varying(b), Varying(h), n, last))

    def band(self) -> tuple[int, int]:
        """The least and the most that a key may lie ahead of its query."""
        problem = self.problem
        behind, ahead = -self.queries, self.keys
        if problem.window >= 0:
            behind, ahead = problem.q_offset - problem.window, problem.q_offset + problem.window
        if problem.causal:
            ahead = min(ahead, problem.q_offset)
        behind, ahead = (min(max(end, -self.queries), self.keys) for end in (behind, ahead))
        return behind, ahead

    def near(self, side: int) -> range:
        """The first key less the first query, for squares with a distance inside a table."""
        centre, radius = self.problem.q_offset, self.notes.radius
        first = max(centre - radius - side + 2, -self.queries - side)
        stop = min(centre + radius + side - 1, self.keys + side)
        return range(ceil_div(first, side) * side, ceil_div(stop, side) * side, side)

    def diagonals(self, side: int) -> list[int]:
        """The first query less the first key, for the near squares that hold an allowed pair."""
        behind, ahead = self.band()
        behind, ahead = max(behind, 1 - self.queries), min(ahead, self.keys - 1)
        found = [-lead for lead in reversed(self.near(side)) if behind - side < lead < ahead + side]
        return found or [round_up(self.queries, side)]  # which has no square, and gives zeros

    def args(self, c: Constants) -> Args:
        problem = self.problem
        terms: dict[str, Any] = {name: view(x) for name, x in self.terms.items()}
        for name, start in self.notes.tables.items():
            stride = self.notes.width if len(getattr(problem, name)) > 1 else 0
            terms[name] = Table(Varying(start + self.notes.width // 2), Varying(stride))
        segments = None
        if problem.segments is not None:
            strides = problem.segments.expand(self.batch, -1, -1).stride()
            segments = View(problem.segments, tuple(map(Varying, strides[:2])))
        is_additive = problem.mask is not None and problem.mask.is_floating_point()
        is_banded = problem.causal or problem.window >= 0
        return Args(
            q=self.tokens(problem.q),
            k=self.tokens(problem.k),
            v=self.tokens(problem.v),
            out=self.tokens(self._out),
            softmax_out=self.tokens(self._softmax_out),
            stats_ptr=TENSOR,
            mask=terms.get("mask"),
            boost=terms.get("boost"),
            bias=terms.get("bias"),
            boost_table=terms.get("boost_table"),
            segments=segments,
            dropout=dropout_of(problem.seed, problem.dropout_p),
            batch=Varying(self.batch),
            heads=Varying(self.heads),
            queries=Varying(self.queries),
            keys=Varying(self.keys),
            q_offset=Varying(problem.q_offset),
            scale=problem.scale * math.log2(math.e),
            blocked_at=problem.blocked_at if is_additive else None,
            band=Band(*map(Varying, self.band())) if is_banded else None,
            stats_row=Varying(self.notes.row // 4),
            hashes=Varying(self.notes.hashes // 4),
            radius=Varying(self.notes.radius),
            slot_bits=Varying(self.slot.bit_length() - 1) if c.PACKED else None,
        )

    def tile(self, kernel: str) -> Tile:
        if self.one_tile and kernel != "dterm":
            return whole_tile(self.gpu, kernel, self._work)
        return walking_tile(self.gpu, kernel, self._work)

    def constants(self, tile: Tile, *, one_tile: bool = False, **others: bool) -> Constants:
        return Constants(
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            SQUARE=max(tile.rows, tile.columns),
            WARPS=tile.warps,
            KEY_SIZE=self.sizes[0],
            VALUE_SIZE=self.sizes[1],
            KEY_BLOCK=self.blocks[0],
            VALUE_BLOCK=self.blocks[1],
            PIECE=piece_of(self.gpu, self._work),
            ALIGN=self.align,
            INDEX=tl.int64 if self.extent >= 2**31 else tl.int32,
            PRECISION=self.precision,
            NVIDIA=self.gpu.name.startswith("sm_"),
            ONE_TILE=one_tile,
            PACKED=one_tile and self.slot < SMALLEST_SIDE,
            BOOSTED=self.problem.is_boosted(),
            MASK_BY_QUERY=self.mask_by_query,
            **others,
        )
