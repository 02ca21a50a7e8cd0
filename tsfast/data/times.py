"""The times of a table's rows."""

import dataclasses
import functools
from datetime import timezone, tzinfo
from typing import Self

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


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Rows in order of series, and then of time."""

    times: Times
    series: np.ndarray  # each row's, numbered from 0 without gaps

    @functools.cached_property
    def continues(self) -> np.ndarray:
        """Whether each row belongs to the series of the row before it."""
        return np.diff(self.series, prepend=-1) == 0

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
        return values if len(values) == 1 else values[self.series]

    def locate(self, step: Step) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each series' origin; each row's nearest step from there, and its ticks past that step."""
        ticks = self.times.ticks(step)

        def from_origins(origins: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            origin = self.spread(origins)
            steps = step.nearest(origin, ticks)
            return origins, steps, ticks - step.at(origin, steps)

        origins, steps, delays = from_origins(ticks[self.lasts])
        if not delays.any():
            return origins, steps, delays
        # The last row may itself be late. The one with the median delay is not.
        typical = np.lexsort((delays, self.series))[(self.firsts + self.lasts) // 2]
        origins, steps, delays = from_origins(ticks[typical])
        if step.dated and np.mean(delays != 0) > 0.5:
            return from_origins(_rounded(origins, step, np.median(np.abs(delays))))
        return origins, steps, delays


def _rounded(origins: np.ndarray, step: Step, jitter: float) -> np.ndarray:
    """A clock that wavers around 10:00:00 means 10:00:00."""
    for unit in (DAY, HOUR, MINUTE, SECOND):
        rounded = (origins + unit // 2) // unit * unit
        if unit <= step.length and (np.abs(rounded - origins) <= jitter).all():
            return rounded
    return origins
