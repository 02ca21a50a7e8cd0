"""What the attention launchers of both devices share: their arguments and the partial sums."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

# The numbers that the forward pass stores for each query; each device has its own.
STATS = 3
LARGEST_GPU_TILE = 256
TABLES = ("bias", "boost_table")
TERMS = ("mask", "boost", *TABLES)


class Problem(NamedTuple):
    """One attention call. A boost is an enhancement bias after its softplus."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None  # bool or float; broadcasts to [B, H, Nq, Nk]
    boost: Tensor | None  # broadcasts to [H, Nq, Nk]
    bias: Tensor | None  # [H or 1, 2R + 1]
    boost_table: Tensor | None  # [H or 1, 2R' + 1]
    seed: Tensor | None  # two int32, with dropout
    segments: Tensor | None  # int32 [B or 1, 2, N]: where each token's segment starts and stops
    scale: float
    dropout_p: float
    causal: bool
    q_offset: int
    window: int  # negative for none
    blocked_at: float  # a float mask blocks a key at or below this value

    def is_boosted(self) -> bool:
        return self.boost is not None or self.boost_table is not None

    def terms(self) -> dict[str, Tensor]:
        """The terms that are present, expanded: tables to `[H, 2R + 1]`, others to the scores."""
        batch, heads, queries, _ = self.q.shape
        scores = (batch, heads, queries, self.k.shape[2])
        return {
            name: term.expand((heads, -1) if name in TABLES else scores)
            for name in TERMS
            if (term := getattr(self, name)) is not None
        }


def fits_one_gpu_tile(problem: Problem) -> bool:
    """Whether a GPU program can hold all scores, and the gradients of all tokens, in registers."""
    q, k, v = problem[:3]
    is_half = k.element_size() == 2
    most, numbers = (64, 2048) if is_half else (32, 512)
    if problem.mask is not None or problem.is_boosted():
        most, numbers = most // 2, numbers // 2
    while most > 16 and most * max(k.shape[3], v.shape[3]) > numbers:
        most //= 2
    return q.shape[2] <= most and k.shape[2] <= most


class GpuNotes(NamedTuple):
    """What the GPU's forward pass keeps in `stats`, as places in that one flat tensor.

    First come the stats themselves, then dropout's hashes of the keys, and then a copy of each
    table with its ends repeated.
    """

    row: int  # the queries, rounded up so that rows of stats can be read in vectors
    hashes: int
    hash_count: int
    tables: dict[str, int]
    radius: int  # the larger of the tables'
    width: int  # of their copies
    size: int


def gpu_notes(problem: Problem) -> GpuNotes:
    batch, heads, queries, _ = problem.q.shape
    tables = {name: x for name in TABLES if (x := getattr(problem, name)) is not None}
    radius = 0
    for table in tables.values():
        radius = max(radius, table.shape[1] // 2)
    row, width = (queries + 3) // 4 * 4, 2 * (radius + 2 * LARGEST_GPU_TILE) + 1
    hashes, hash_count = batch * heads * STATS * row, 0
    if problem.seed is not None and not fits_one_gpu_tile(problem):
        hash_count = problem.k.shape[2] + LARGEST_GPU_TILE
    starts, size = {}, hashes + hash_count
    for name, table in tables.items():
        starts[name] = size
        size = size + table.shape[0] * width
    return GpuNotes(row, hashes, hash_count, starts, radius, width, size)


def empty_saved(problem: Problem, out: Tensor, on_gpu: bool) -> tuple[Tensor, Tensor]:
    """`stats` and `softmax_out`, which the forward pass fills for the backward pass."""
    batch, heads, queries, _ = out.shape
    shape = (gpu_notes(problem).size,) if on_gpu else (batch, heads, STATS, queries)
    stats = out.new_empty(shape, dtype=torch.float32)
    # A tiled backward pass takes rowsum(P * u) from the softmax's own share of the output.
    needed = on_gpu and problem.is_boosted() and not fits_one_gpu_tile(problem)
    return stats, stats.new_empty(out.shape if needed else 0)


class Split(NamedTuple):
    """Into how many groups the batch, the heads and the query blocks are dealt.

    One thread or program works through each combination, in a fixed order.
    """

    batch: int
    heads: int
    queries: int


@functools.lru_cache(256)
def copies_of(shape: torch.Size, is_table: bool, split: Split) -> tuple[int, tuple[int, ...]]:
    """The number of copies of a term, and their strides by worker and by score."""
    sizes = (1, shape[0], 1, shape[1]) if is_table else (1, 1, 1, 1, *shape)[-4:]
    copies = [groups if size == 1 else 1 for groups, size in zip(split, sizes, strict=False)]
    full = (*copies, *sizes)
    strides = (math.prod(full[d + 1 :]) * (size != 1) for d, size in enumerate(full))
    return math.prod(copies), tuple(strides)


class PartialSums:
    """The gradients of terms that several workers add to, with the same bits on every run.

    Workers that would meet in an element each get a copy, and the copies are summed at the end.
    """

    def __init__(self, problem: Problem, names: list[str], split: Split) -> None:
        self._buffers: dict[str, Tensor] = {}
        # As [batch group, head group, query group, B, H, Nq, Nk or table index].
        self.views: dict[str, Tensor] = {}
        for name in names:
            shape, is_table = getattr(problem, name).shape, name in TABLES
            copies, strides = copies_of(shape, is_table, split)
            buffer = problem.q.new_zeros(copies, *shape, dtype=torch.float32)
            columns = shape[1] if is_table else problem.k.shape[2]
            self._buffers[name] = buffer
            self.views[name] = buffer.as_strided((*split, *problem.q.shape[:3], columns), strides)

    def totals(self) -> dict[str, Tensor]:
        return {name: sum_leading(buffer) for name, buffer in self._buffers.items()}


def sum_leading(copies: Tensor) -> Tensor:
    return copies[0] if copies.shape[0] == 1 else copies.sum(0)
