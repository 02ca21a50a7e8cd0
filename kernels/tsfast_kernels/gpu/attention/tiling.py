"""The default tiles of GPU attention.

They are those with the fewest machine instructions, of the ones that spill nothing and leave eight
warps on a multiprocessor. A warp with 32 rows shares each key and bias between four of a thread's
scores; four warps with 64 rows use Hopper's larger products.
"""

import enum
from typing import NamedTuple

from ...attention import LARGEST_GPU_TILE
from ...integers import power_of_two
from ..runtime import Gpu, Tile
from ..tiles import choose

SMALLEST_SIDE = 16  # of a product on tensor cores
_SHORT = 512  # up to this many tokens, a large tile is mostly padding and set-up


class Load(enum.IntEnum):
    """What a tile holds in registers besides its scores."""

    BARE = 0
    DROPOUT = 1
    BOOST = 2
    CROWDED = 3  # both, or a mask with a row for each query


class Work(NamedTuple):
    queries: int
    keys: int
    width: int  # the larger head size, padded
    arithmetic: str  # "half", or how fp32 is multiplied
    load: Load

    def describe(self) -> str:
        return f"{self.arithmetic}/head {self.width}/{self.load.name.lower()}"


def _is_roomy(gpu: Gpu, work: Work) -> bool:
    """Hopper's products of 64 rows read their factors from shared memory, and spare registers."""
    return gpu.name == "sm_90" and min(work.queries, work.keys) > 32


def piece_of(gpu: Gpu, work: Work) -> int:
    """How much of a head a product takes at once, or 0 if all of it fits in registers."""
    piece = 64 if work.arithmetic == "half" else 32
    if work.arithmetic == "half":
        has_room = _is_roomy(gpu, work)
    else:
        has_room = work.load <= (Load.BOOST if _is_roomy(gpu, work) else Load.BARE)
    return 0 if work.width <= (2 * piece if has_room else piece) else piece


def _half_tile(gpu: Gpu, kernel: str, work: Work, is_long: bool) -> Tile:
    is_crowded = work.load == Load.CROWDED
    if work.width == 16 and not is_long:
        return Tile(32, 32, 2 if is_crowded else 1, 2)
    if work.width == 16 and work.load <= Load.DROPOUT and kernel in ("forward", "dkv"):
        return Tile(128, 64 if kernel == "forward" else 32, 4, 2)
    if work.width == 64 and is_crowded and not _is_roomy(gpu, work):
        return Tile(64, 16, 4, 2)
    if work.width <= 64:
        is_cramped = work.width == 64 and not _is_roomy(gpu, work)
        if kernel == "dkv":  # it holds two sums
            is_tight = is_cramped or (work.width > 16 and work.load == Load.BOOST)
        else:
            is_tight = is_cramped and work.load > Load.BARE
        return Tile(64, 32 if is_crowded or is_tight else 64, 4, 2)
    if work.width == 128:
        return Tile(64, 32 if _is_roomy(gpu, work) and work.load <= Load.DROPOUT else 16, 4, 2)
    return Tile(32, 16, 2, 1) if kernel == "dtable" else Tile(16, 32, 4, 1)


def _single_tile(gpu: Gpu, kernel: str, work: Work, is_long: bool) -> Tile:
    is_tight = work.load == Load.CROWDED
    if work.width == 16:
        rows = 64 if is_long else 32
        return Tile(rows, 16 if is_tight else 32, rows // 16, 2 if is_long else 1)
    if work.width > 64 and (kernel == "dkv" or (kernel == "dq" and work.load > Load.BARE)):
        return Tile(32, 16, 4, 1) if work.width == 128 else Tile(16, 16, 8, 1)
    if work.width > 64:
        return Tile(32, 16, 2, 1) if kernel == "dtable" else Tile(16, 32, 4, 1)
    if not _is_roomy(gpu, work):
        is_tight |= kernel == "dkv" or (work.width == 64 and kernel != "forward")
    elif work.width == 64:
        is_tight |= kernel == "dtable" or work.load == Load.BOOST
    return Tile(64, 16 if is_tight else 32, 4, 1)


def _fitted(side: int, tokens: int) -> int:
    return min(side, LARGEST_GPU_TILE, max(SMALLEST_SIDE, power_of_two(tokens)))


def walking_tile(gpu: Gpu, kernel: str, work: Work) -> Tile:
    """For a kernel that loops over tiles."""
    is_long = min(work.queries, work.keys) > _SHORT
    default = _half_tile if work.arithmetic == "half" else _single_tile
    key = f"attention_{kernel}/{'long' if is_long else 'short'}/{work.describe()}"
    tile = choose(gpu, key, default(gpu, kernel, work, is_long))
    counts = (work.keys, work.queries) if kernel == "dkv" else (work.queries, work.keys)
    rows, columns = map(_fitted, tile[:2], counts)
    return Tile(rows, columns, max(1, tile.warps * rows // tile.rows), tile.stages)


def whole_tile(gpu: Gpu, kernel: str, work: Work) -> Tile:
    """For a kernel whose one tile holds all tokens."""
    side = max(SMALLEST_SIDE, power_of_two(max(work.queries, work.keys)))
    warps = side // SMALLEST_SIDE
    if warps == 1:  # then they share out the head
        warps = min(4, max(1, work.width // (32 if work.arithmetic == "half" else 16)))
    key = f"attention_{kernel}/{side} tokens/{work.describe()}"
    return choose(gpu, key, Tile(side, side, warps, 1))._replace(rows=side, columns=side)
