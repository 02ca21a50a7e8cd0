"""Batches of windows, gathered from the one series and never stored."""

import copy
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .grid import calendar_of
from .series import Series
from .splits import Scaler, check_finite

MAX_LOADED = 2**28  # numbers; a larger memory-mapped series stays on disk

Range = tuple[int, int, int]  # a series' number, a first row and an end
Rows = tuple[Tensor, Tensor | None, Tensor | None]  # values, whether observed, and the calendar


class Batch(NamedTuple):
    x: Tensor  # [B, lookback, C], scaled, with missing values filled
    y: Tensor  # [B, horizon, C]; or for classification [B]
    observed: Tensor | None  # [B, lookback + horizon, C]; None if nothing is missing
    calendar: Tensor | None
    series: Tensor  # [B]: the number of each window's series
    origin: Tensor | None = None  # [B]: the row of that series that follows the input

    def part(self, rows: slice) -> "Batch":
        return Batch._make(None if field is None else field[rows] for field in self)


def _fill(values: Tensor, firsts: Sequence[int] = ()) -> tuple[Tensor, Tensor | None]:
    """Along dimension -2, from the past only; before a series' first value, with its mean."""
    observed = ~values.isnan()
    if observed.all():
        return values, None
    sources = torch.arange(values.shape[-2])[:, None] * observed
    starts = torch.tensor(firsts, dtype=torch.int64)
    sources[..., starts, :] = starts[:, None]
    return values.gather(-2, sources.cummax(-2).values).nan_to_num(0.0), observed


def stays_on_disk(series: Series) -> bool:
    return isinstance(series.values, np.memmap) and series.values.size > MAX_LOADED


def calendars(axes: Sequence[pd.Index], holidays: Sequence[np.ndarray | None]) -> Tensor:
    """EMAformer's calendar for dated axes, end to end."""
    fields = [calendar_of(pd.DatetimeIndex(axes[0].append(list(axes[1:]))))]
    if flags := [own for own in holidays if own is not None]:
        fields.append(np.concatenate(flags)[:, None])
    return torch.from_numpy(np.hstack(fields))


class Store:
    """Series, scaled and end to end on a device."""

    def __init__(
        self,
        series: Sequence[Series],
        scalers: Sequence[Scaler],
        device: torch.device,
        calendar: bool = False,
    ) -> None:
        self.series, self.scalers, self.device = series, scalers, device
        self.starts = [0, *itertools.accumulate(map(len, series))]
        self.firsts = torch.tensor(self.starts[:-1])
        self.calendar = self.observed = self.values = None
        if stays_on_disk(series[0]):
            return
        for one in series:
            check_finite(one.values, 0)
        scaled = [scaler.apply(one.values) for one, scaler in zip(series, scalers, strict=True)]
        joined = torch.from_numpy(np.concatenate(scaled)).contiguous()
        values, observed = _fill(joined, self.starts[:-1])
        self.values = values.to(device)
        self.observed = None if observed is None else observed.to(device)
        if calendar:
            axes, holidays = [one.times for one in series], [one.holiday for one in series]
            self.calendar = calendars(axes, holidays).to(device)

    def take(self, rows: Tensor) -> Rows:
        """The rows `[B, length]` of the store."""
        if self.values is None:
            raw = self.series[0].values[rows.cpu().numpy()]
            for first, window in zip(rows[:, 0].tolist(), raw, strict=True):
                check_finite(window, first)
            values, observed = _fill(torch.from_numpy(self.scalers[0].apply(raw)).contiguous())
            observed = None if observed is None else observed.to(self.device)
            return values.to(self.device), observed, None
        rows = rows.to(self.device, non_blocking=True)
        observed = None if self.observed is None else self.observed[rows]
        return self.values[rows], observed, None if self.calendar is None else self.calendar[rows]

    def gather(self, starts: Tensor, length: int) -> Rows:
        """That many rows from each start."""
        starts = starts.to(self.device, non_blocking=True)
        return self.take(starts[:, None] + torch.arange(length, device=self.device))


class Windows:
    """All windows, at stride 1, whose last `max(horizon, 1)` steps lie in some ranges of rows.

    Inputs reach back before a range. With `least`, a window needs only one row of input, and that
    many of its targets in the range, or the whole of a shorter range; the rest is not observed.
    """

    def __init__(
        self,
        store: Store,
        ranges: Sequence[Range],
        lookback: int,
        horizon: int,
        labels: Tensor | None = None,
        least: int | None = None,
    ) -> None:
        self.store, self.lookback, self.horizon, self._labels = store, lookback, horizon, labels
        self.ragged = least is not None
        self._series, start, self._stops = torch.tensor(ranges, dtype=torch.int64).view(-1, 3).T
        if least is None:
            first = (start + (horizon == 0)).clamp(min=lookback)
            counts = (self._stops - horizon + 1 - first).clamp(min=0)
        else:
            first = start.clamp(min=1)
            rows = self._stops - first
            counts = (rows - least + 1).clamp(min=1) * (rows > 0)
        self._ends = counts.cumsum(0)
        self._shifts = first - (self._ends - counts)
        self._count = self._distinct = int(counts.sum())

    def __len__(self) -> int:
        return self._count

    def resized(self, count: int) -> Self:
        """That many of the windows, evenly spread; some repeat if there are fewer."""
        other = copy.copy(self)
        other._count = count if self._distinct else 0
        return other

    def with_lookback(self, lookback: int) -> Self:
        """From the same origins. Only windows with a `least` can read further back."""
        other = copy.copy(self)
        other.lookback = lookback
        return other

    def at_most(self, count: int) -> Self:
        return self.resized(min(count, len(self)))

    def _spans(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """The range of each window, and its origin."""
        if self._count != self._distinct:  # the last window is always among them
            numbers = ((numbers + 1) * self._distinct - 1) // self._count
        span = torch.searchsorted(self._ends, numbers, right=True)
        return span, numbers + self._shifts[span]

    def locate(self, numbers: Tensor) -> tuple[Tensor, Tensor]:
        """Each window's series, and its first row in the store."""
        span, origins = self._spans(numbers)
        series = self._series[span]
        return series, self.store.firsts[series] + origins - self.lookback

    def __getitem__(self, numbers: Tensor) -> Batch:
        store, (span, origins) = self.store, self._spans(numbers)
        series = self._series[span]
        firsts = store.firsts[series]
        if self.ragged:
            wanted = origins[:, None] + torch.arange(-self.lookback, self.horizon)
            rows = torch.minimum(wanted.clamp(min=0), self._stops[span, None] - 1)
            values, observed, calendar = store.take(firsts[:, None] + rows)
            inside = (rows == wanted)[..., None].to(store.device).expand_as(values)
            observed = inside if observed is None else observed & inside
        else:
            starts = firsts + origins - self.lookback
            values, observed, calendar = store.gather(starts, self.lookback + self.horizon)
        x, y = values.split([self.lookback, self.horizon], 1)
        series, origins = (own.to(store.device, non_blocking=True) for own in (series, origins))
        y = y if self._labels is None else self._labels[series]
        calendar = None if calendar is None else calendar[:, : self.lookback]
        return Batch(x, y, observed, calendar, series, origins)

    def spread(self, most: int) -> Tensor:
        """The numbers of at most that many windows, evenly spread."""
        return torch.linspace(0, len(self) - 1, min(most, len(self)), dtype=torch.float64).long()
