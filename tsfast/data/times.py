"""The times of a table's rows."""

import dataclasses
import functools
from datetime import timezone, tzinfo
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from .grid import DAY, HOUR, MINUTE, SECOND, Step


@dataclasses.dataclass(frozen=True)
class Times:
    """Ticks, as in `grid`: integers for dates, floats for other axes."""

    wall: np.ndarray  # local time
    real: np.ndarray  # UTC; without a zone, the same as `wall`
    zone: tzinfo | None = None

    @classmethod
    def plain(cls, ticks: np.ndarray) -> Self:
        return cls(ticks, ticks)

    @classmethod
    def of(cls, dates: pd.DatetimeIndex) -> Self:
        dates = dates.as_unit("us")
        wall = dates.tz_localize(None).to_numpy().view(np.int64)
        if dates.tz is None:
            return cls.plain(wall)
        return cls(wall, dates.tz_convert(None).to_numpy().view(np.int64), dates.tz)

    @classmethod
    def local(cls, wall: np.ndarray, zone: tzinfo | None) -> Self:
        dates = pd.DatetimeIndex(wall.view("datetime64[us]"))
        # Of two rows in the hour that is repeated, the first is in summer time.
        summer = "raise" if isinstance(zone, timezone) else ~dates.duplicated()
        return cls.of(dates.tz_localize(zone, summer, "shift_forward"))  # type: ignore[arg-type]

    @property
    def dated(self) -> bool:
        return self.wall.dtype.kind == "i"

    def __getitem__(self, rows: np.ndarray | slice) -> "Times":
        if self.zone is None:
            return Times.plain(self.wall[rows])
        return Times(self.wall[rows], self.real[rows], self.zone)

    def ticks(self, step: Step) -> np.ndarray:
        return self.wall if step.by_wall_clock else self.real

    def text(self, row: int) -> str:
        tick = self.wall[row]
        return str(pd.Timestamp(tick, unit="us")) if self.dated else f"{tick:.15g}"


class Location(NamedTuple):
    """Where rows lie on a calendar."""

    origins: np.ndarray  # the ticks of a step of each series
    steps: np.ndarray  # each row's nearest, counted from there
    delays: np.ndarray  # each row's ticks past that step


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Rows in order of series, and then of time."""

    times: Times
    series: np.ndarray  # each row's, numbered from 0 without gaps

    @functools.cached_property
    def continues(self) -> np.ndarray:
        """Whether each row belongs to the series of the row before it."""
        return np.append(False, self.series[1:] == self.series[:-1])

    def repeats(self, values: np.ndarray) -> np.ndarray:
        """Whether each row has the value of the row before it in its series."""
        return self.continues & np.append(False, values[1:] == values[:-1])

    @functools.cached_property
    def firsts(self) -> np.ndarray:
        return np.flatnonzero(~self.continues)

    @functools.cached_property
    def lasts(self) -> np.ndarray:
        return np.append(self.firsts[1:], len(self.series)) - 1

    def gaps(self, ticks: np.ndarray) -> np.ndarray:
        """Between the different times of a series."""
        gaps = np.diff(ticks)
        return gaps[self.continues[1:] & (gaps > 0)]

    def spread(self, values: np.ndarray) -> np.ndarray:
        """One value a series, in a shape that broadcasts over the rows."""
        return values[:1] if (values == values[0]).all() else values[self.series]

    def locate(self, step: Step) -> Location:
        ticks = self.times.ticks(step)

        def seen_from(origins: np.ndarray) -> Location:
            return Location(origins, *step.nearest(self.spread(origins), ticks))

        location = seen_from(ticks[self.lasts])
        if not location.delays.any():
            return location
        # The last row may itself be late. The one with the median delay is not.
        typical = np.lexsort((location.delays, self.series))[(self.firsts + self.lasts) // 2]
        origins, _, delays = location = seen_from(ticks[typical])
        if step.dated and np.mean(delays != 0) > 0.5:
            return seen_from(_rounded(origins, step, np.median(np.abs(delays))))
        return location


def _rounded(origins: np.ndarray, step: Step, jitter: float) -> np.ndarray:
    """A clock that wavers around 10:00:00 means 10:00:00."""
    for unit in (DAY, HOUR, MINUTE, SECOND):
        rounded = (origins + unit // 2) // unit * unit
        if unit <= step.length and (np.abs(rounded - origins) <= jitter).all():
            return rounded
    return origins
