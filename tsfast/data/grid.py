"""The regular grid that a series' times lie on."""

import dataclasses
from typing import Any, Literal

import numpy as np
import pandas as pd

_DAY = 86_400


def _numbers(times: pd.Index) -> np.ndarray:
    """Dates as seconds since the first."""
    if isinstance(times, pd.DatetimeIndex):
        return np.asarray((times - times[0]).total_seconds())
    return np.asarray(times - times[0], dtype=float)


@dataclasses.dataclass(frozen=True)
class Step:
    unit: Literal["seconds", "business days", "months", "month ends", "units"]
    size: float

    def __str__(self) -> str:
        if self.unit != "seconds":
            return f"{self.size:g} {self.unit}"
        sizes = {"days": _DAY, "hours": 3600, "minutes": 60}
        unit = next((unit for unit, size in sizes.items() if self.size % size == 0), self.unit)
        return f"{self.size / sizes.get(unit, 1):g} {unit}"

    @classmethod
    def of(cls, axes: list[pd.Index]) -> "Step":
        """The commonest step of sorted axes."""
        gaps = np.concatenate([np.diff(_numbers(times)) for times in axes])
        if getattr(axes[0], "tz", None) and len(gaps) and np.median(gaps) >= _DAY:
            return cls.of([pd.DatetimeIndex(times).tz_localize(None) for times in axes])
        gaps = gaps[gaps > 0]
        if not len(gaps):
            raise ValueError(
                "at least two different times are needed to tell the step between rows"
            )
        # Rounding gathers steps that differ only by a clock's jitter.
        digits = np.floor(np.log10(gaps)) - 1
        coarse, counts = np.unique(np.round(gaps / 10**digits) * 10**digits, return_counts=True)
        near = gaps[np.abs(gaps / coarse[counts.argmax()] - 1) < 0.1]
        size = float(f"{np.median(near):.9g}")
        dates: Any = axes[0].append(axes[1:])
        if not isinstance(dates, pd.DatetimeIndex):
            return cls("units", size)
        if np.mean(near == np.median(near)) < 0.5 and size > 5:
            size = next(
                round(size / u) * u
                for u in (3600, 60, 1)
                if abs(size / u - round(size / u)) < 0.02 * size / u or u == 1
            )
        months = size / (30.44 * _DAY)
        if (
            months > 0.9
            and abs(months - round(months)) < 0.1
            and not (len(gaps) > 2 and (gaps % (7 * _DAY) == 0).all())
        ):
            return cls("month ends" if dates.is_month_end.all() else "months", round(months))
        if size == _DAY and (dates.day_of_week < 5).all() and gaps.max() > 2.5 * _DAY:
            return cls("business days", 1)
        return cls("seconds", size)

    @property
    def dated(self) -> bool:
        return self.unit != "units"

    @property
    def season(self) -> int:
        """Steps in a day; for coarser steps, in a week or a year. 1 with no such cycle."""
        if self.unit == "seconds":
            cycles = (_DAY, 7 * _DAY, 364 * _DAY)
            return next((round(cycle / self.size) for cycle in cycles if cycle > self.size), 1)
        return {"business days": 5, "units": 1}.get(self.unit, max(1, round(12 / self.size)))

    def _by_wall_clock(self, times: Any) -> bool:
        return getattr(times, "tz", None) is not None and (
            self.unit != "seconds" or self.size % _DAY == 0
        )

    def positions(self, times: Any) -> np.ndarray:
        """Steps since the first of sorted `times`: whole numbers for those on the grid."""
        if self._by_wall_clock(times):
            times = times.tz_localize(None)
        if self.unit == "business days":
            days = times.to_numpy().astype("datetime64[D]")
            return np.busday_count(days[0], days) + 0.5 * ~np.is_busday(days)
        if self.unit in ("months", "month ends"):
            months = np.asarray(times.year * 12 + times.month)
            return (months - months[0]) / self.size
        return _numbers(times) / self.size

    def axis(self, origin: Any, steps: np.ndarray) -> pd.Index:
        """The times that many steps after `origin`."""
        if self._by_wall_clock(origin):
            naive: Any = self.axis(origin.tz_localize(None), steps)
            return naive.tz_localize(
                origin.tz, ambiguous=np.ones(len(steps), bool), nonexistent="shift_forward"
            )
        if self.unit == "units":
            whole = float(origin).is_integer() and float(self.size).is_integer()
            return pd.Index((origin + steps * self.size).astype(int if whole else float))
        if self.unit == "seconds":
            return origin + pd.TimedeltaIndex(
                np.round(steps * self.size * 1e6).astype("timedelta64[us]")
            )
        if self.unit == "business days":
            day = np.datetime64(origin.date())
            return origin + pd.TimedeltaIndex(np.busday_offset(day, steps) - day)
        last: Any = {"day": 31} if self.unit == "month ends" else {}
        return pd.DatetimeIndex(
            [origin + pd.DateOffset(months=int(n * self.size), **last) for n in steps]
        )


def repeated_by_daylight_saving(times: Any) -> np.ndarray:
    """Marks the second copies that a local clock writes in the hour in which it is set back."""
    again = times.duplicated()
    if not again.any() or not isinstance(times, pd.DatetimeIndex) or times.tz is not None:
        return np.zeros(len(times), bool)
    # Clocks go back early on a Sunday in autumn, of either hemisphere, for one hour a year.
    possible = (times.day_of_week == 6) & (times.hour <= 3) & times.month.isin([3, 4, 9, 10, 11])
    hours = pd.Series(times[again & possible].floor("h"))
    alone = hours[hours.groupby(hours.dt.year).transform("nunique") == 1]
    copies = pd.Series(times).groupby(times).transform("size").to_numpy()
    return again & (copies == 2) & times.floor("h").isin(alone)


def calendar_of(times: pd.DatetimeIndex) -> np.ndarray:
    """`[T, 4]`: hour, weekday, weekend and month, each from 0."""
    fields = (times.hour, times.day_of_week, times.day_of_week >= 5, times.month - 1)
    return np.stack([np.asarray(field, dtype=np.uint8) for field in fields], 1)
