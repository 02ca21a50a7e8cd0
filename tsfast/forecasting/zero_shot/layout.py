"""How steps are grouped into tokens, and how far the network looks back and ahead."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..seasons import Seasons

SLOTS = 8  # steps that a token can hold
TOKEN_COUNTS = (64, 176, 256)  # few, so that training batches can mix kinds of series
_SMALL_PATCHES = {1: 2, 2: 2, 3: 3, 4: 2, 12: 3}  # by season; such series are short
_DISTANCE_TURNS = (1 / 6, 1 / 16, 1 / 48, 1 / 150, 1 / 600, 0)  # for each token


class Layout(NamedTuple):
    seasons: Seasons
    long: int  # a longer lag at which to look for repeats; whole seasons
    patch: int  # steps in a token; where it can, it divides the season
    tokens: int  # at most so many are read
    reach: int  # steps ahead, at most; whole cycles

    @classmethod
    def of(cls, seasons: Seasons) -> Self:
        season, long_season, year = seasons
        divisors = [size for size in range(4, SLOTS + 1) if season % size == 0]
        patch = _SMALL_PATCHES.get(season) or max(divisors, default=SLOTS)
        wanted = 3 * year if year else 7 * long_season if long_season else 4.5 * season
        tokens = next((n for n in TOKEN_COUNTS if n * patch >= wanted), TOKEN_COUNTS[-1])
        long = season * (max(1, round(year / season)) if year else 4 if season <= 12 else 1)
        reach = seasons.longest * max(1, round(tokens * patch * 3 / 8 / seasons.longest))
        return cls(seasons, long_season or long, patch, tokens, reach)

    @property
    def season(self) -> int:
        return self.seasons.season

    def angles(self, positions: Tensor) -> Tensor:
        """`[..., 16]` for rotary attention: the tokens' phases in each cycle, and slow turns."""
        orders = (1, 2, 3), (1, 2, 3), (1, 3, 8, 17)
        turns = [
            order * self.patch / cycle if cycle else 0.0
            for cycle, own in zip(self.seasons, orders, strict=True)
            for order in own
        ]
        rates = torch.tensor([*turns, *_DISTANCE_TURNS], device=positions.device)
        return 2 * math.pi * positions[..., None] * rates

    def traits(self) -> list[float]:
        """What the network is told about the kind of step."""
        season, long_season, year = self.seasons
        kinds = [season in group for group in ((1,), (4,), (5, 7), (12,), (52,))]
        sizes = math.log(season) / 3, self.patch / 4 - 1
        return [*sizes, *map(float, [*kinds, bool(long_season), bool(year)])]
