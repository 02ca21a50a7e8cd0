"""The calendars that a series' times lie on.

Arithmetic is done on ticks, a whole file at once: microseconds since 1970 for dates, and the
numbers themselves for an axis without dates. A calendar gives the spacing; an origin, which is any
time of a series that lies on it, gives the rest, such as the weekday of weekly data.
"""

import abc
import functools
from datetime import tzinfo
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

SECOND = 10**6
MINUTE, HOUR, DAY, WEEK = (n * SECOND for n in (60, 3600, 86_400, 604_800))
YEAR = 365.25 * DAY
MONTH = YEAR / 12
MONDAY = 4 * DAY  # the first one of 1970
EVERY_DAY, BUSINESS_DAYS = "1111111", "1111100"

_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_MONTHS = np.arange("0001-01", "10000-01", dtype="datetime64[M]")


def counted(count: float | np.integer, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,.12g} {noun}s"


def _duration(seconds: float) -> str:
    for noun, ticks in (("week", WEEK), ("day", DAY), ("hour", HOUR), ("minute", MINUTE)):
        if seconds * SECOND % ticks == 0:
            return counted(seconds * SECOND / ticks, noun)
    return counted(seconds, "second")


class Step(BaseModel, abc.ABC):
    model_config = ConfigDict(frozen=True, extra="forbid")

    size: float = Field(gt=0, allow_inf_nan=False)

    @property
    @abc.abstractmethod
    def length(self) -> float:
        """The ticks that one step lasts."""

    @abc.abstractmethod
    def at(self, origin: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The ticks that many steps after `origin`."""

    @abc.abstractmethod
    def floor(self, origin: np.ndarray, ticks: np.ndarray) -> np.ndarray:
        """The last step, counted from `origin`, that is not after `ticks`."""

    def nearest(self, origin: np.ndarray, ticks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The step nearest to `ticks`, and how far they lie past it."""
        steps = self.floor(origin, ticks)
        delays = ticks - self.at(origin, steps)
        if not delays.any():
            return steps, delays
        early = ticks - self.at(origin, steps + 1)
        nearer = -early < delays
        return steps + nearer, np.where(nearer, early, delays)

    @property
    def dated(self) -> bool:
        return True

    @property
    def by_wall_clock(self) -> bool:
        """Whether ticks count local time, which daylight saving shifts, or real time."""
        return True

    @property
    def seconds(self) -> float:
        """The mean time from one step to the next."""
        return self.length / SECOND

    @property
    def cycles(self) -> tuple[float, ...]:
        """The steps in a day, a week and a year, where these are more than one."""
        counts = (cycle / self.length for cycle in (DAY, WEEK, YEAR))
        return tuple(count for count in counts if count > 1.01)

    @property
    def season(self) -> int:
        """The steps in the shortest cycle; 1 if there is none."""
        return round(self.cycles[0]) if self.cycles else 1

    def ticks(self, times: pd.Index) -> np.ndarray:
        dates = pd.DatetimeIndex(times).as_unit("us")
        if dates.tz is not None:
            dates = dates.tz_localize(None) if self.by_wall_clock else dates.tz_convert(None)
        return dates.to_numpy().view(np.int64)

    def times(self, ticks: np.ndarray, zone: tzinfo | None) -> pd.Index:
        dates = pd.DatetimeIndex(ticks.view("datetime64[us]"))
        if zone is None:
            return dates
        if not self.by_wall_clock:
            return dates.tz_localize("UTC").tz_convert(zone)
        summer = np.ones(len(dates), bool)
        return dates.tz_localize(zone, ambiguous=summer, nonexistent="shift_forward")

    def axis(self, origin: Any, steps: np.ndarray) -> pd.Index:
        """The times that many steps after `origin`, a timestamp or a number."""
        ticks = self.at(self.ticks(pd.Index([origin])), np.asarray(steps))
        return self.times(ticks, getattr(origin, "tz", None))


class Units(Step):
    """Evenly spaced numbers."""

    unit: Literal["units"] = "units"

    def __str__(self) -> str:
        return f"{self.size:.9g}"

    @property
    def length(self) -> float:
        return self.size

    @property
    def dated(self) -> bool:
        return False

    @property
    def cycles(self) -> tuple[float, ...]:
        return ()

    def at(self, origin: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return origin + steps * self.size

    def floor(self, origin: np.ndarray, ticks: np.ndarray) -> np.ndarray:
        return np.floor((ticks - origin) / self.size).astype(np.int64)

    def ticks(self, times: pd.Index) -> np.ndarray:
        return times.to_numpy(float)

    def times(self, ticks: np.ndarray, zone: tzinfo | None) -> pd.Index:
        whole = ticks.astype(np.int64)
        return pd.Index(whole if self.size.is_integer() and (whole == ticks).all() else ticks)


ROWS = Units(size=1)  # the step of a table without a time


class Clock(Step):
    """Every `size` seconds."""

    unit: Literal["seconds"] = "seconds"
    local: bool = False  # hours that follow the wall clock, as days always do

    def __str__(self) -> str:
        return _duration(self.size)

    @property
    def length(self) -> float:
        return self.size * SECOND

    @property
    def by_wall_clock(self) -> bool:
        return self.local or self.length % DAY == 0

    def at(self, origin: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return origin + np.rint(steps * self.length).astype(np.int64)

    def floor(self, origin: np.ndarray, ticks: np.ndarray) -> np.ndarray:
        return np.floor((ticks - origin) / self.length).astype(np.int64)


class _Slots(Step):
    """A calendar of numbered, unevenly spaced slots. A series keeps its origin's delay on them."""

    @abc.abstractmethod
    def _start(self, slots: np.ndarray) -> np.ndarray:
        """The ticks at which slots begin."""

    @abc.abstractmethod
    def _slot(self, ticks: np.ndarray) -> np.ndarray:
        """The last slots that begin no later than `ticks`."""

    @property
    def _lead(self) -> int:
        """How long before its slot an origin may lie."""
        return 0

    def _home(self, origin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The origin's slot and delay."""
        slot = self._slot(origin + self._lead)
        return slot, origin - self._start(slot)

    @property
    def _stride(self) -> int:
        return 1

    def at(self, origin: np.ndarray, steps: np.ndarray) -> np.ndarray:
        home, delay = self._home(origin)
        return self._start(home + steps * self._stride) + delay

    def floor(self, origin: np.ndarray, ticks: np.ndarray) -> np.ndarray:
        home, delay = self._home(origin)
        return (self._slot(ticks - delay) - home) // self._stride


class Opening(_Slots):
    """Every `size` seconds while open: business days, trading hours."""

    unit: Literal["open seconds"] = "open seconds"
    # The open stretches of a week, as ranges of steps since Monday 00:00.
    spans: tuple[tuple[int, int], ...] = Field(min_length=1)

    def __str__(self) -> str:
        a_day = _steps_by_weekday(self)
        days = [day for day, steps in zip(_WEEKDAYS, a_day, strict=True) if steps]
        if self.length == DAY and days == list(_WEEKDAYS[:5]):
            return "1 business day"
        text = _duration(self.size)
        if self.length < DAY:
            text += f" ({self.season:,} a {'day' if self._days_alike else 'week'})"
        return text if len(days) == 7 else f"{text} on {' '.join(days)}"

    @property
    def length(self) -> float:
        return round(self.size * SECOND)

    @property
    def seconds(self) -> float:
        return WEEK / SECOND / len(_open_slots(self))

    @property
    def _days_alike(self) -> bool:
        return len(set(_steps_by_weekday(self)) - {0}) == 1

    @property
    def cycles(self) -> tuple[float, ...]:
        a_week = len(_open_slots(self))
        a_day = max(_steps_by_weekday(self)) if self._days_alike else 0
        counts = dict.fromkeys((a_day, a_week, a_week * YEAR / WEEK))
        return tuple(float(count) for count in counts if count > 1)

    def _start(self, slots: np.ndarray) -> np.ndarray:
        starts = _open_slots(self)
        weeks, within = np.divmod(slots, len(starts))
        return MONDAY + weeks * WEEK + starts[within]

    def _slot(self, ticks: np.ndarray) -> np.ndarray:
        starts = _open_slots(self)
        weeks, within = np.divmod(ticks - MONDAY, WEEK)
        return weeks * len(starts) + starts.searchsorted(within, "right") - 1


@functools.lru_cache(8)
def _open_slots(step: Opening) -> np.ndarray:
    """In ticks since Monday 00:00."""
    return np.concatenate([np.arange(*span) for span in step.spans]) * int(step.length)


def _steps_by_weekday(step: Opening) -> list[int]:
    return np.bincount(_open_slots(step) // DAY, minlength=7).tolist()


class Months(_Slots):
    """Every `size` months on a certain day, or on several days of each month."""

    unit: Literal["months"] = "months"
    days: tuple[int, ...] = Field(default=(1,), min_length=1)  # see `day_of`
    weekdays: str = Field(default=EVERY_DAY, pattern="^[01]{7}$")

    def __str__(self) -> str:
        text = counted(self.size / 12, "year") if self.size % 12 == 0 else None
        text = text or counted(self.size, "month")
        if len(self.days) > 1:
            text = f"1/{len(self.days)} month"
        elif (self.days, self.weekdays) == ((1,), EVERY_DAY):
            return text
        nouns = {EVERY_DAY: "day", BUSINESS_DAYS: "business day"}
        noun = nouns.get(self.weekdays) or _WEEKDAYS[self.weekdays.index("1")]
        days = (f"last {noun}" if day == -1 else f"{noun} {day}" for day in self.days)
        return f"{text} ({' and '.join(days)})"

    @property
    def length(self) -> float:
        return MONTH * self.size / len(self.days)

    @property
    def _stride(self) -> int:
        return int(self.size)

    def _start(self, slots: np.ndarray) -> np.ndarray:
        starts = _month_slots(self)
        if slots.size and slots.max() >= len(starts):
            raise ValueError("the dates would go past the year 9999")
        return starts[slots]

    def _slot(self, ticks: np.ndarray) -> np.ndarray:
        return _month_slots(self).searchsorted(ticks, "right") - 1

    @property
    def _lead(self) -> int:
        # Among series dated on the 1st, one dated on the last day is a day early, not 30 late.
        return int(self.length / self.size / 2)


def day_of(months: np.ndarray, day: int, weekdays: str) -> np.ndarray:
    """The `day`th day of each month, or its last if it has fewer; -1 is the last.

    Only the days in the mask `weekdays`, which starts on Monday, are counted.
    """
    first, following = months.astype("datetime64[D]"), (months + 1).astype("datetime64[D]")
    if day < 0:
        return np.busday_offset(following, day, "forward", weekdays)
    return np.minimum(
        np.busday_offset(first, day - 1, "forward", weekdays),
        np.busday_offset(following, -1, "forward", weekdays),
    )


@functools.lru_cache(8)
def _month_slots(step: Months) -> np.ndarray:
    days = np.stack([day_of(_MONTHS, day, step.weekdays) for day in step.days], 1)
    return days.ravel().astype(np.int64) * DAY


def _from_format_1(stored: Any) -> Any:
    """Runs of format 1 had units of their own for two of the calendars."""
    unit = stored.get("unit") if isinstance(stored, dict) else None
    if unit == "business days":
        return Opening(size=DAY / SECOND, spans=((0, 5),))
    if unit == "month ends":
        return Months(size=stored.get("size"), days=(-1,))
    return stored


StoredStep = Annotated[
    Units | Clock | Opening | Months, Field(discriminator="unit"), BeforeValidator(_from_format_1)
]


def calendar_of(times: pd.DatetimeIndex) -> np.ndarray:
    """`[T, 4]`: hour, weekday, weekend and month, each from 0."""
    fields = (times.hour, times.day_of_week, times.day_of_week >= 5, times.month - 1)
    return np.stack([np.asarray(field, dtype=np.uint8) for field in fields], 1)
