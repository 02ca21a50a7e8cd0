"""What each column of a sheet is for, where the user did not say."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from .dates import MONTHS
from .grid import DAY
from .sheet import Column
from .times import Times
from .timing import CLOCK_PARTS, add_clock, by_part, holds_clocks, holds_dates, part_of

# Under these names even plain numbers are a time.
_TIME_NAME = re.compile(
    r"(?i)#? ?(date|datum|time|time.?stamp|date.?time|ds|step|time.?(step|idx)|epoch|unix.?time"
    r"|year|jahr|quarter|month|week|day|hour|period|year.?(month|week|quarter)|yyyy(mm|ww|q))"
    r"( ?[(\[].*|_(m?s|utc))?"
)
# And under these if they come in order: T is also a temperature.
_TIME_LETTER = re.compile(r"(?i)#? ?ts?( ?[(\[].*|_m?s)?")
_TIME_WORD = re.compile(
    r"(?i)(?<![a-z])(date|datum|time(stamp)?|zeit|unix|period|year|quarter|month|week|day)s?"
    r"(?![a-z])|(?-i:Date|Time)"
)
_COUNTER = re.compile(r"(?i)index|unnamed: 0(\.1)?|#")
_SPLITS = (("month", "day"), ("doy",), ("month",), ("week",), ("quarter",))  # beside a year


def _is_counter(column: Column) -> bool:
    """The row numbers that pandas and R write."""
    return bool(_COUNTER.fullmatch(column.name)) and column.mostly(r"\d+") and _in_order(column)


def _varies(column: Column) -> bool:
    return len(set(column.sample)) > 1


def _steps(column: Column) -> np.ndarray:
    values, wrong = column.parse()
    return np.diff(np.where(wrong, np.nan, values))


def _in_order(column: Column) -> bool:
    if not column.holds_numbers:
        return False
    steps = _steps(column)
    return bool((steps < 0).mean() < 0.1 or (steps < 0).all()) if len(steps) else True


def _counts_time(column: Column) -> bool:
    """Numbers that rise evenly, under a name with a word for time or as Unix times in minutes."""
    unix = column.mostly(r"(1[2-9]|20)\d{7}0(000){0,3}")
    if not column.holds_numbers or not (unix or _TIME_WORD.search(column.name)):
        return False
    steps = _steps(column)
    usual = np.median(steps) if len(steps) else 0
    return bool(usual != 0 and np.mean(np.abs(steps / usual - 1) < 0.1) > 0.8)


def _seems_time(column: Column) -> bool:
    """By its name, or by text with a year in it."""
    if _TIME_NAME.fullmatch(column.name):
        return True
    if column.holds_numbers:
        return _in_order(column) if _TIME_LETTER.fullmatch(column.name) else _counts_time(column)
    if _TIME_WORD.search(column.name):
        return column.mostly(rf"(?i).*\d.*|({'|'.join(MONTHS)})[a-z]*")
    return holds_clocks(column) or column.mostly(r".*\b(19|20)\d\d\b.*")


def _split_date(columns: Sequence[Column]) -> list[Column]:
    parts = by_part(columns)
    for split in _SPLITS:
        if all(part in parts for part in ("year", *split)):
            return [parts[part] for part in ("year", *split)]
    return []


def find_time(columns: Sequence[Column]) -> list[Column]:
    """The first column of dates; else a split date; else what seems a time, readable or not."""
    dates = sorted(filter(holds_dates, columns), key=lambda column: column.holds_numbers)
    if varying := list(filter(_varies, dates)):
        return varying[:1]
    if split := _split_date(columns):
        return split
    # One date in every row is that of an export, unless the rows are the hours of that day.
    others = [column for column in columns if _seems_time(column) and _varies(column)]
    if dates and clock_columns(others):
        return dates[:1]
    if len(others) > 1:
        others.sort(key=lambda column: not _in_order(column))
    counters = [one for one in columns if _is_counter(one) and (_steps(one) > 0).all()]
    empty = [one for one in columns if not one.sample and one.name.lower() in ("date", "time")]
    return [*others, *dates, *empty, *counters][:1]


def clock_columns(columns: Sequence[Column]) -> list[Column]:
    if written := list(filter(holds_clocks, columns)):
        return written[:1]
    parts = by_part([column for column in columns if column.holds_numbers])
    found = [parts[part] for part in CLOCK_PARTS if part in parts]
    return found if "hour" in parts else []


def _repeat(times: Times, series: np.ndarray) -> bool:
    codes, distinct = pd.factorize(times.real)
    return len(pd.unique(codes + len(distinct) * series)) < 0.75 * len(codes)


def join_clock(
    columns: Sequence[Column], days: Times, series: np.ndarray
) -> tuple[list[Column], Times]:
    """Adds the time of day, hours before minutes, for as long as a series' times repeat."""
    clock, joined, times = clock_columns(columns), list[Column](), days
    if not clock or not days.dated or (days.wall % DAY).any():
        return joined, times
    for column in clock:
        # Beside an hour, a column named min may still be a minimum.
        minute = joined and column.name.lower() in ("minute", "second")
        if not minute and not _repeat(times, series):
            break
        joined.append(column)
        times = add_clock(days, joined)
    return joined, times


def _tells_time(column: Column, times: Times) -> bool:
    """Whether a further column holds dates or times of day, or gives a part of `times` again."""
    if holds_dates(column) or holds_clocks(column) or (times.dated and _counts_time(column)):
        return True
    part = part_of(column.name)
    if not part or not times.dated or not column.holds_numbers:
        return False
    dates = pd.DatetimeIndex(times.wall.view("datetime64[us]"))
    own = (
        dates.isocalendar().week
        if part == "week"
        else getattr(dates, part.replace("doy", "day_of_year"))
    )
    return np.array_equal(column.parse()[0], np.asarray(own, float))


def find_targets(columns: Sequence[Column], times: Times) -> tuple[tuple[str, ...], list[str]]:
    """The columns of numbers, and notes on the others. Text that varies is an error."""
    targets, notes = [], []
    for column in columns:
        ignored = f"ignored the column {column.name!r}, which holds"
        if not column.sample or _is_counter(column) or column.name in column.sheet.levels:
            notes.append(f"{ignored} no measurements")
        elif _tells_time(column, times):
            notes.append(f"{ignored} times")
        elif column.holds_numbers:
            targets.append(column.name)
        elif pc.count_distinct(column.text()).as_py() == 1:
            notes.append(f"{ignored} no measurements")
        else:
            column.refuse(
                column.parse()[1],
                "is not a number; choose columns with --target, "
                "or name this one with --id or --time",
            )
            targets.append(column.name)  # numbers in a rare spelling
    if not targets:
        raise ValueError("the data has no column of numbers")
    return tuple(targets), notes
