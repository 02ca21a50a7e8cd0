"""Batches of windows, gathered from the one series and never stored."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .grid import calendar_of
from .series import Series
from .splits import Scaler, check_finite

MAX_LOADED = 2**28  # numbers; a larger memory-mapped series stays on disk


class Batch(NamedTuple):
    x: Tensor  # [B, lookback, C], scaled, with missing values filled
    y: Tensor  # [B, horizon, C]; or for classification [B]
    observed: Tensor | None  # [B, lookback + horizon, C]; None if nothing is missing
    calendar: Tensor | None
    series: Tensor  # [B]: the number of each window's series

    def part(self, rows: slice) -> "Batch":
        return Batch._make(None if field is None else field[rows] for field in self)


def _fill(values: Tensor) -> tuple[Tensor, Tensor | None]:
    """Along dimension -2, from the past only; before the first value, with the training mean."""
    observed = ~values.isnan()
    if observed.all():
        return values, None
    steps = torch.arange(values.shape[-2])[:, None]
    return values.gather(-2, (steps * observed).cummax(-2).values).nan_to_num(0.0), observed


class Store:
    """Series, scaled and end to end on a device."""

    def __init__(
        self, series: Sequence[Series], scalers: Sequence[Scaler], device: torch.device
    ) -> None:
        self.series, self.scalers, self.device = series, scalers, device
        self.starts = [0, *itertools.accumulate(map(len, series))]
        self.calendar = self.observed = self.values = None
        if isinstance(series[0].values, np.memmap) and series[0].values.size > MAX_LOADED:
            return
        for one in series:
            check_finite(one.values, 0)
        filled = [
            _fill(torch.from_numpy(s.apply(one.values)))
            for one, s in zip(series, scalers, strict=True)
        ]
        self.values = torch.cat([values for values, _ in filled]).to(device)
        if any(seen is not None for _, seen in filled):
            flags = [
                torch.ones_like(x, dtype=torch.bool) if seen is None else seen for x, seen in filled
            ]
            self.observed = torch.cat(flags).to(device)
        if isinstance(series[0].times, pd.DatetimeIndex):
            self.calendar = torch.from_numpy(
                np.concatenate(list(map(calendar_with_holiday, series)))
            ).to(device)

    def gather(self, starts: Tensor, length: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Values, whether they were observed, and the calendar, each `[B, length, ...]`."""
        if self.values is None:
            raw = [self.series[0].values[start : start + length] for start in starts.tolist()]
            for start, window in zip(starts.tolist(), raw, strict=True):
                check_finite(window, start)
            values, observed = _fill(
                torch.from_numpy(self.scalers[0].apply(np.stack(raw))).contiguous()
            )
            return (
                values.to(self.device),
                None if observed is None else observed.to(self.device),
                None,
            )
        rows = starts.to(self.device, non_blocking=True)[:, None] + torch.arange(
            length, device=self.device
        )
        observed, calendar = (
            None if x is None else x[rows] for x in (self.observed, self.calendar)
        )
        return self.values[rows], observed, calendar


def calendar_with_holiday(series: Series) -> np.ndarray:
    calendar = calendar_of(pd.DatetimeIndex(series.times))
    return calendar if series.holiday is None else np.column_stack([calendar, series.holiday])


class Windows:
    """All windows, at stride 1, whose last `max(horizon, 1)` steps lie in some ranges of rows."""

    def __init__(
        self,
        store: Store,
        ranges: Sequence[tuple[int, int, int]],
        lookback: int,
        horizon: int,
        labels: Tensor | None = None,
    ) -> None:
        """A range is a series' number, a first row and an end. Inputs reach back before it."""
        self.store, self.lookback, self.horizon, self._labels = store, lookback, horizon, labels
        spans = [
            (n, max(0, start - lookback + (horizon == 0)), stop - lookback - horizon + 1)
            for n, start, stop in ranges
        ]
        table = torch.tensor(
            [(n, store.starts[n] + first, max(0, end - first)) for n, first, end in spans],
            dtype=torch.int64,
        ).view(-1, 3)
        self._series, first, counts = table.T
        self._ends = counts.cumsum(0)
        self._shifts = first - (self._ends - counts)
        self._count = int(counts.sum())

    def __len__(self) -> int:
        return self._count

    def locate(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Each window's series, and its first row in the store."""
        span = torch.searchsorted(self._ends, numbers, right=True)
        return self._series[span], numbers + self._shifts[span]

    def __getitem__(self, numbers: Tensor) -> Batch:
        series, starts = self.locate(numbers)
        values, observed, calendar = self.store.gather(starts, self.lookback + self.horizon)
        x, y = values.split([self.lookback, self.horizon], 1)
        series = series.to(self.store.device, non_blocking=True)
        y = y if self._labels is None else self._labels[series]
        return Batch(
            x, y, observed, None if calendar is None else calendar[:, : self.lookback], series
        )

    def spread(self, most: int) -> Tensor:
        """The numbers of at most that many windows, evenly spread."""
        return torch.linspace(0, len(self) - 1, min(most, len(self)), dtype=torch.float64).long()
