"""Endless batches of generated series, each with forecasts from many origins."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from tsfast.forecasting.cleaning import Root, filled
from tsfast.forecasting.seasons import Seasons
from tsfast.forecasting.zero_shot.layout import SLOTS, TOKEN_COUNTS, Layout
from tsfast.forecasting.zero_shot.tokens import Tokens, tokens_of
from tsfast.forecasting.zero_shot.tracks import track

from . import patterns
from .series import Kind, generate

# Each kind's share of the series that have its number of tokens.
KINDS = {
    Kind(patterns.of_period, Seasons(1), 8, coarse=True): 2.5,
    Kind(patterns.of_period, Seasons(1), 40): 3.0,
    Kind(patterns.of_period, Seasons(4), 12, coarse=True): 7,
    Kind(patterns.of_months, Seasons(12), 24, coarse=True): 18,
    Kind(patterns.of_weeks, Seasons(52), 52, coarse=True): 8,
    Kind(patterns.of_days, Seasons(5), 40): 1,
    Kind(patterns.of_days, Seasons(7), 56): 5,
    Kind(patterns.of_clock, Seasons(24), 96): 2,
    Kind(patterns.of_clock, Seasons(48), 96): 1,
    Kind(patterns.of_days, Seasons(5, year=260.9), 60): 1.5,
    Kind(patterns.of_days, Seasons(7, year=365.25), 90): 19,
    Kind(patterns.of_clock, Seasons(24, 168), 168): 18,
    Kind(patterns.of_clock, Seasons(144), 288): 1,
    Kind(patterns.of_clock, Seasons(288), 288): 3,
    Kind(patterns.of_clock, Seasons(48, 336), 240): 6,
    Kind(patterns.of_clock, Seasons(96, 672), 288): 2,
    Kind(patterns.of_clock, Seasons(1440), 400): 0.4,
}
_CYCLES = np.unique(np.geomspace(2, 400, 60).round().astype(int)).tolist()
KINDS |= {Kind(patterns.of_cycle, Seasons(n), max(24, n)): 0.06 for n in _CYCLES}

_SERIES = dict(zip(TOKEN_COUNTS, (12, 14, 2), strict=True))  # in a batch
_QUERIES = dict(zip(TOKEN_COUNTS, (40, 80, 112), strict=True))  # for a series
_GROUP, _SHUFFLED = 16, 40  # series of a kind that are made at once; groups that batches mix


class Batch(NamedTuple):
    tokens: Tokens
    targets: Tensor  # [N, Q, SLOTS]: what the network should give
    weights: Tensor  # under which the plain forecast's error is about 1 for each series


def _with_blanks(rng: np.random.Generator, x: Tensor, season: int) -> tuple[Tensor, Tensor]:
    """Some series start late or have gaps. Also returns the first row of each, `[N, 1]`."""
    x, starts, steps = x.clone(), [], x.shape[1]
    for row in x:
        start = int(rng.random() < 0.25) * int(0.7 * rng.random() ** 2 * (steps - 2 * season))
        row[:start] = torch.nan
        if rng.random() < 0.12:
            for first in rng.integers(start + season + 1, steps, size=rng.integers(1, 12)):
                row[first : first + int((2 * season + 2) ** rng.random())] = torch.nan
        starts.append([start])
    return x, torch.tensor(starts)


def _group(rng: np.random.Generator, kind: Kind) -> list[Tensor]:
    """The fields of a `Batch`, flat."""

    def uniform(columns: int) -> Tensor:
        return torch.from_numpy(rng.random((_GROUP, columns)))

    layout = Layout.of(kind.seasons)
    season, patch, queries = layout.season, layout.patch, _QUERIES[layout.tokens]
    steps, spare = max(layout.tokens * patch, 4 * season), kind.horizon + patch
    values = torch.from_numpy(np.stack([generate(rng, kind, steps + spare) for _ in range(_GROUP)]))
    mean, scale = values.mean(1, keepdim=True), values.std(1, keepdim=True) + 1e-9
    floor = torch.where(values.amin(1, keepdim=True) >= 0, -mean / scale - 1e-5, -torch.inf)
    scaled = ((values - mean) / scale).float()
    root = Root.of(scaled, floor.float())
    truth = root.apply(scaled)
    seen, starts = _with_blanks(rng, truth[:, :steps], season)
    tracks = track(filled(seen, season), (~seen.isnan()).float(), layout)

    horizons = kind.horizon * (2.5 * uniform(1) - 2.3).exp().clamp(max=1)
    horizons = torch.where(uniform(1) < 0.05, layout.reach, horizons.clamp(min=2))
    skips = (uniform(queries) * horizons / patch).long()
    oldest = ((steps - starts - 1.3 * season - 2) / patch).clamp(max=layout.tokens - 1)
    origins = (oldest * (1 - uniform(queries) ** 0.5)).long()
    skips = torch.minimum(skips, origins + kind.horizon // patch)  # the series ends there
    tokens, plain = tokens_of(tracks, root.floor, layout, origins, skips)

    targets = (
        truth.gather(1, plain.steps.flatten(1)).view_as(plain.steps) - plain.forecast
    ) / plain.unit
    # Errors count in the data's units. A slope taken at the truth would shift the median.
    slope = (1 - plain.forecast / root.floor[..., None]).clamp(min=0.3)
    weights = plain.unit * slope * (torch.arange(SLOTS) < patch)
    weights = weights / (weights * (targets.abs() + 0.05)).mean((1, 2), keepdim=True)
    return [*tokens, targets, weights]


def _batches(rng: np.random.Generator, tokens: int) -> Iterator[Batch]:
    kinds = [kind for kind in KINDS if Layout.of(kind.seasons).tokens == tokens]
    shares, size = np.array([KINDS[kind] for kind in kinds]), _SERIES[tokens]
    waiting: list[tuple[Tensor, ...]] = []
    while True:
        while len(waiting) < _SHUFFLED * _GROUP:
            kind = kinds[rng.choice(len(kinds), p=shares / shares.sum())]
            waiting += zip(
                *([row.clone() for row in part] for part in _group(rng, kind)), strict=True
            )
        series = [waiting.pop(rng.integers(len(waiting))) for _ in range(size)]
        *parts, targets, weights = map(torch.stack, zip(*series, strict=True))
        yield Batch(Tokens(*parts), targets, weights)


class Steps(IterableDataset[tuple[Batch, ...]]):
    """For each step of training, a batch of each number of tokens."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __iter__(self) -> Iterator[tuple[Batch, ...]]:
        rng = np.random.default_rng(self._seed)
        return zip(*(_batches(rng, tokens) for tokens in TOKEN_COUNTS), strict=True)
