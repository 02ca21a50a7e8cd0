"""The launches that one geometry of attention needs, with their grids and buffer sizes."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from ... import attention, dropout
from ...attention import TABLES, Problem
from ...integers import ceil_div
from ..dropout import dropout_of
from ..runtime import TENSOR, Launch, Tile, Varying, View, planned
from .arguments import Constants, Grads, Split
from .backward_pass import attention_dkv, attention_dq, attention_one_tile
from .call import Call
from .forward_pass import attention_forward
from .prepare import PrepareArgs, PrepareConstants, Source, attention_prepare
from .tables import TableArgs, TableConstants, attention_table
from .terms import attention_dtable, attention_dterm

# Warps for each multiprocessor, where each program costs a copy of a gradient.
_WARPS = 16
_PREPARE_TILE = Tile(1, 256, 4, 1)
_TABLE_TILE = Tile(32, 32, 4, 1)


def _varying(*numbers: int) -> tuple[Varying, ...]:
    return tuple(map(Varying, numbers))


def _prepare(call: Call) -> list[Launch]:
    problem, notes = call.problem, call.notes
    rule = dropout_of(problem.seed, problem.dropout_p) if notes.hash_count else None
    sources, most = {}, notes.hash_count
    for name, start in notes.tables.items():
        table = getattr(problem, name)
        rows, entries = table.shape
        numbers = _varying(rows, entries // 2, start)
        sources[name] = Source(table, _varying(*table.stride()), *numbers)
        most = max(most, rows * notes.width)
    width, hashes, count = _varying(notes.width, notes.hashes, notes.hash_count)
    bias, boost_table = map(sources.get, TABLES)
    args = PrepareArgs(TENSOR, bias, boost_table, width, rule, hashes, count)
    c = PrepareConstants(_PREPARE_TILE.columns)
    programs = ceil_div(most, c.BLOCK)
    return [Launch(attention_prepare, programs, _PREPARE_TILE, args, c)] if programs else []


@planned
def plan_forward(problem: Problem, out: Tensor, softmax_out: Tensor) -> list[Launch]:
    call = Call(problem, out, softmax_out)
    tile = call.tile("forward")
    c = call.constants(tile, one_tile=call.one_tile)
    programs = call.packs * call.heads * ceil_div(call.queries, tile.rows)
    return [*_prepare(call), Launch(attention_forward, programs, tile, call.args(c), c)]


class TablePlan(NamedTuple):
    sums_size: int  # see tables.py
    near: Launch | None  # under ONE_TILE the first kernel does its work
    total: Launch


class DensePlan(NamedTuple):
    copies: int
    launch: Launch


class BackwardPlan(NamedTuple):
    row_sums_size: int
    tokens: list[Launch]  # for dq, dk and dv
    tables: dict[str, TablePlan]
    dense: dict[str, DensePlan]


class _Backward:
    """Makes the launches of a backward pass."""

    def __init__(self, call: Call, grad: Tensor, has_row_sums: bool) -> None:
        problem = call.problem
        self.call, self.gain = call, dropout.gain(problem.dropout_p)
        row_sums, kept_share = TENSOR if has_row_sums else None, 1 - problem.dropout_p
        self._shared = Grads(call.tokens(grad), row_sums, problem.scale * self.gain, kept_share)

    def _launch(self, kernel: Any, programs: int, tile: Tile, c: Constants, **grads: Any) -> Launch:
        args = self.call.args(c)._replace(grads=self._shared._replace(**grads))
        return Launch(kernel, programs, tile, args, c)

    def _spare(self, tile: Tile, programs: int) -> int:
        """Into how many groups each of so many programs can be split before the GPU is full."""
        return ceil_div(_WARPS * self.call.gpu.multiprocessors, tile.warps * programs)

    def one_tile(self, tables: dict[str, Any], **grads: View | None) -> Launch:
        call, tile = self.call, self.call.tile("one_tile")
        groups = min(call.packs, self._spare(tile, call.heads)) if tables else call.packs
        c, split = call.constants(tile, one_tile=True), Split(None, Varying(groups), None, None)
        programs = call.heads * groups
        return self._launch(attention_one_tile, programs, tile, c, split=split, **tables, **grads)

    def by_queries(self, tables: dict[str, Any], dq: View | None) -> Launch:
        call, tile = self.call, self.call.tile("dq")
        c = call.constants(tile)
        keys = call.near(c.SQUARE)
        near = _varying(keys.start, keys.stop) if tables else None
        programs = call.batch * call.heads * ceil_div(call.queries, tile.rows)
        c = c._replace(HAS_NEAR=near is not None)
        return self._launch(attention_dq, programs, tile, c, q=dq, near=near, **tables)

    def by_keys(self, dk: View | None, dv: View | None) -> Launch:
        call, tile = self.call, self.call.tile("dkv")
        c = call.constants(tile, BY_KEY=True)
        programs = call.batch * call.heads * ceil_div(call.keys, tile.rows)
        return self._launch(attention_dkv, programs, tile, c, k=dk, v=dv)

    def _near_squares(self, name: str, side: int, diagonals: list[int], start: int) -> Launch:
        call, tile = self.call, self.call.tile("dtable")
        tile = tile._replace(rows=side, columns=min(side, tile.columns))
        strips = side // tile.columns
        spare = self._spare(tile, call.heads * len(diagonals) * strips)
        steps = min(spare, ceil_div(min(call.queries, call.keys), side))
        samples = min(call.batch, ceil_div(spare, steps))
        split = Split(*_varying(call.heads, samples, steps * strips, len(diagonals)))
        c = call.constants(tile, SUMS=True, OF_BOOST=name == "boost_table")
        grads = {f"{name}_ptr": TENSOR, "split": split, "first_diagonal": Varying(diagonals[0])}
        grads["near_start"] = Varying(start)
        return self._launch(attention_dtable, math.prod(split), tile, c, **grads)

    def table(self, name: str, first: Launch) -> TablePlan:
        """`first` is the launch for dq."""
        call, side = self.call, first.constants.SQUARE
        rows, entries = getattr(call.problem, name).shape
        if call.one_tile:
            diagonals, near = [0], None
            near_programs, far_programs = first.programs, 0
        else:
            diagonals = call.diagonals(side)
            near = self._near_squares(name, side, diagonals, 2 * first.programs)
            near_programs, far_programs = near.programs, first.programs
        args = TableArgs(
            sums_ptr=TENSOR,
            out_ptr=TENSOR,
            near_start=Varying(2 * far_programs),
            groups=Varying(near_programs // (rows * len(diagonals))),
            diagonals=Varying(len(diagonals)),
            far_count=Varying(far_programs // rows),
            side=Varying(side),
            first_distance=Varying(diagonals[0] + call.problem.q_offset - side),
            radius=Varying(entries // 2),
            gain=self.gain,
        )
        c = TableConstants(_TABLE_TILE.rows, _TABLE_TILE.columns)
        blocks = 1 + ceil_div(entries - 1, c.ENTRIES)
        total = Launch(attention_table, rows * blocks, _TABLE_TILE, args, c)
        return TablePlan(2 * far_programs + 2 * side * near_programs, near, total)

    def dense(self, name: str) -> DensePlan:
        call, tile = self.call, self.call.tile("dterm")
        shape = getattr(call.problem, name).shape
        samples, heads, queries, keys = (1, 1, 1, 1, *shape)[-4:]
        tiles = ceil_div(call.queries, tile.rows), ceil_div(keys, tile.columns)
        # A group takes one of the term's own samples or heads, or a share of those that it lacks.
        spare = self._spare(tile, math.prod(tiles) * samples * heads)
        if heads == 1:
            heads = min(call.heads, spare)
            spare = ceil_div(spare, heads)
        if samples == 1:
            samples = min(call.batch, spare)
        groups = attention.Split(samples, heads, tiles[0])
        copies, strides = attention.copies_of(shape, False, groups)
        of_sample, of_head = strides[0] + strides[3], strides[1] + strides[4]
        term = View(TENSOR, _varying(of_sample, of_head, strides[2], strides[5]))
        summed = {"SUM_QUERIES": queries == 1, "SUM_KEYS": keys == 1}
        c = call.constants(tile, SUMS=True, OF_BOOST=name == "boost", **summed)
        split = Split(*_varying(heads, samples, *tiles))
        launch = self._launch(attention_dterm, math.prod(split), tile, c, term=term, split=split)
        return DensePlan(copies, launch)


@planned
def plan_backward(
    problem: Problem,
    out: Tensor,
    softmax_out: Tensor,
    grad: Tensor,
    targets: tuple[Tensor | None, ...],
    terms: list[str],
) -> BackwardPlan:
    call = Call(problem, out, softmax_out, grad, *targets)
    dq, dk, dv = map(call.tokens, targets)
    tables = [name for name in terms if name in TABLES]
    dense = [name for name in terms if name not in TABLES]
    has_row_sums = bool(dense) or not call.one_tile
    make, sums = _Backward(call, grad, has_row_sums), {f"{name}_ptr": TENSOR for name in tables}
    if call.one_tile:
        tokens = [make.one_tile(sums, q=dq, k=dk, v=dv)]
    else:
        tokens = [make.by_queries(sums, dq)]
        if dk or dv:
            tokens.append(make.by_keys(dk, dv))
    return BackwardPlan(
        call.notes.hashes if has_row_sums else 0,  # they are laid out as the stats are
        tokens,
        {name: make.table(name, tokens[0]) for name in tables},
        {name: make.dense(name) for name in dense},
    )
