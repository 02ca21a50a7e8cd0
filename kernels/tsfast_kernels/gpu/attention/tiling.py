"""The default tiles of GPU attention.

They are those with the fewest machine instructions, of the ones that spill nothing and leave eight
warps on a multiprocessor. A warp with 32 rows shares each key and bias between four of a thread's
scores; four warps with 64 rows use Hopper's larger products.
"""

from typing import NamedTuple

from ...integers import power_of_two
from ..runtime import Gpu, Tile
from ..tiles import choose

SMALLEST_SIDE = 16  # of a product on tensor cores
_SHORT = 512  # up to this many tokens, a large tile is mostly padding and set-up


class Work(NamedTuple):
    queries: int
    keys: int
    width: int  # the larger head size, padded
    arithmetic: str  # "half", or how fp32 is multiplied
    is_boosted: bool
    is_crowded: bool  # a full mask, or a boost with dropout, takes further tiles of registers

    def describe(self) -> str:
        extra = "/crowded" if self.is_crowded else "/boosted" * self.is_boosted
        return f"{self.arithmetic}/head {self.width}{extra}"


def _half_tile(kernel: str, work: Work, is_long: bool) -> Tile:
    if work.width > 64:
        return (
            Tile(32, 32, 4, 1) if work.width == 128 and not work.is_crowded else Tile(16, 16, 4, 1)
        )
    if work.width == 16 and not is_long:
        return Tile(32, 32, 2 if work.is_crowded else 1, 2)
    if work.is_crowded:
        return Tile(64, 32, 8 if kernel == "dtable" else 4, 1 if kernel == "dtable" else 2)
    if work.width == 16 and not work.is_boosted and kernel in ("forward", "dkv"):
        return Tile(128, 64 if kernel == "forward" else 32, 4, 2)
    return Tile(64, 64, 4, 2)


def _single_tile(kernel: str, work: Work) -> Tile:
    if work.width == 16:
        return Tile(32, 32, 2, 1)
    if work.width == 32:
        return Tile(32, 16 if work.is_crowded else 32, 2, 1)
    return Tile(32, 32, 4, 1) if work.width == 64 else Tile(16, 16, 4, 1)


def _fitted(side: int, tokens: int) -> int:
    return min(side, max(SMALLEST_SIDE, power_of_two(tokens)))


def walking_tile(gpu: Gpu, kernel: str, work: Work) -> Tile:
    """For a kernel that loops over tiles."""
    is_long = min(work.queries, work.keys) > _SHORT
    rule = (
        _half_tile(kernel, work, is_long)
        if work.arithmetic == "half"
        else _single_tile(kernel, work)
    )
    key = f"attention_{kernel}/{'long' if is_long else 'short'}/{work.describe()}"
    tile = choose(gpu, key, rule)
    counts = (work.keys, work.queries) if kernel == "dkv" else (work.queries, work.keys)
    rows, columns = map(_fitted, tile[:2], counts)
    return tile._replace(rows=rows, columns=columns)


def whole_tile(gpu: Gpu, kernel: str, work: Work) -> Tile:
    """For a kernel whose one tile holds all tokens."""
    side = max(SMALLEST_SIDE, power_of_two(max(work.queries, work.keys)))
    numbers = side * max(side, work.width) * (1 if work.arithmetic == "half" else 2)
    warps = min(8, max(1, numbers // (512 if work.is_crowded else 1024)))
    key = f"attention_{kernel}/{side} tokens/{work.describe()}"
    return choose(gpu, key, Tile(side, side, warps, 1))._replace(rows=side, columns=side)
