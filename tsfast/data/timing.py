"""The times that one column gives, or several together."""

import contextlib
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .clocks import DateError, at_clocks, looks_like_clocks
from .dates import looks_like_dates, read_dates, read_iso
from .grid import DAY, HOUR, MINUTE, SECOND
from .sheet import Column
from .times import Times

# The parts that a time may be split into, from the largest, and their usual names.
_PARTS = {
    "year": "year|yr|yyyy|yy|jahr",
    "quarter": "quarter|qtr",
    "month": "month|mo|mon|mnth|mm|monat|period",
    "week": "week|wk|kw",
    "doy": "doy|day.?of.?year",
    "day": "day|dy|dd|day.?of.?month|tag",
    "hour": "hour|hr|hh|he|hour.?(ending|beginning|of.?day)|stunde|time|hhmm",
    "minute": "minute|min|mi|mn",
    "second": "second|sec|ss",
}
CLOCK_PARTS = ("hour", "minute", "second")
_PART_NAMES = re.compile(
    r"(?i)#?\s*(?:"
    + "|".join(f"(?P<{part}>{names})" for part, names in _PARTS.items())
    + r")( ?[(\[].*)?"
)
_DATE_WORD = re.compile(r"(?i)date|datum|month|week|quarter|period|yyyy")
# Dates that could pass for numbers: 202401, 20240131, 2024013112, 2024.01 and 01.2024.
_DIGIT_DATE = re.compile(
    r"(1[89]|2[01])\d\d(\d\d){1,2}|(19|20)\d\d((\d\d){3,5}|\.(0[1-9]|1[012]))|\d\d\.(19|20)\d\d"
)
# Others that only the column's name shows to be dates: that name, the cell, and its plain form.
_NAMED_DIGITS = (
    ("week|ww", r"((?:19|20)\d\d)(\d\d)", r"\1-W\2"),
    ("quarter|yq", r"((?:19|20)\d\d)(\d)", r"\1-Q\2"),
    ("date|datum|day", r"(\d\d?)(\d\d)((?:19|20)\d\d)", r"\1/\2/\3"),
    ("date|datum|yymm", r"(\d\d)(\d\d)(\d\d)", r"\1-\2-\3"),
    ("date|datum|month|period|yyyy", r"(\d{6}|\d{8})", r"\1"),
)
_STOPWATCH = r"(\d+ days? )?\d+:\d\d(:\d\d(\.\d+)?)?"


def part_of(name: str) -> str | None:
    found = _PART_NAMES.fullmatch(name)
    return found and next(part for part in _PARTS if found[part])


def by_part(columns: Sequence[Column]) -> dict[str, Column]:
    """The first column with each part's name. In MM and mm, the second is the minute."""
    found: dict[str, Column] = {}
    for column in columns:
        if part := "minute" if column.name == "mm" and "month" in found else part_of(column.name):
            found.setdefault(part, column)
    return found


def holds_clocks(column: Column) -> bool:
    return not column.holds_numbers and looks_like_clocks(column.sample)


def holds_dates(column: Column) -> bool:
    if column.kind in ("M", "m"):
        return True
    if column.holds_numbers:
        return column.mostly(_DIGIT_DATE) and _fills_calendar(column)
    # Sizes like 10-12 are no dates unless their name says so.
    doubtful = column.mostly(r"\d\d?\W\d\d?") and not _DATE_WORD.search(column.name)
    return not doubtful and looks_like_dates(column.sample, _date_format(column))


def _fills_calendar(column: Column) -> bool:
    """Measurements of a date's size are not all valid dates, or come in no order, with gaps."""
    if len(set(column.sample)) < 6 or not looks_like_dates(column.sample):
        return False
    try:
        ticks = read_dates(column.text().drop_null().unique(), None)[0].wall
    except DateError as error:
        return error.rows.mean() < 0.05
    gaps, rising = np.diff(np.sort(ticks)), np.mean(np.diff(ticks) > 0)
    return bool(max(rising, 1 - rising) > 0.9 or gaps.mean() < 2 * gaps.min())


def _date_format(column: Column) -> str | None:
    """Without the time of day, if that has a column of its own."""
    spelling = column.sheet.spelling.date_format
    if spelling and ":" in spelling and not column.mostly(".*:.*"):
        return re.split("[ T]*%[HI]", spelling)[0] or spelling
    return spelling


@contextlib.contextmanager
def _blaming(column: Column) -> Iterator[None]:
    try:
        yield
    except DateError as error:
        column.refuse(error.rows, str(error))


def _from_numbers(column: Column) -> Times:
    values = column.numbers()
    column.refuse_blanks(np.isnan(values), "the time")
    low, high = values.min(), values.max()
    for per_second in (1, 1e3, 1e6, 1e9):  # Unix times
        if low / per_second >= 1e8 and high / per_second < 1e10:
            return Times.plain(np.rint(values * (SECOND / per_second)).astype(np.int64))
    if re.search("(?i)date|datum", column.name) and low > 15_000 and high < 80_000:
        seconds = np.rint((values - 25_569) * 86_400)  # a spreadsheet counts days from 1899-12-30
        return Times.plain(seconds.astype(np.int64) * SECOND)
    return Times.plain(values)


def _from_stopwatch(column: Column) -> Times:
    text = pc.replace_substring_regex(column.text(), r"^(\d+:\d\d)$", r"\1:00")
    seconds = pd.to_timedelta(text.to_pylist(), errors="coerce").total_seconds().to_numpy()
    column.refuse(np.isnan(seconds), "is not a time like the others")
    return Times.plain(seconds)


def _from_column(column: Column) -> tuple[Times, str | None]:
    if column.typed is not None and column.kind in "Mm":
        column.refuse_blanks(column.typed.isna(), "the time")
        if column.kind == "M":
            return Times.of(pd.DatetimeIndex(column.typed)), None
        return Times.plain(column.typed.dt.total_seconds().to_numpy()), None
    date_format = _date_format(column)
    if not date_format and column.typed is None and (times := read_iso(column.cells)):
        return times, None
    if not date_format and column.mostly(_STOPWATCH):
        return _from_stopwatch(column), None
    text = column.filled("the time") if date_format or not column.holds_numbers else _digits(column)
    if text is None:
        return _from_numbers(column), None
    with _blaming(column):
        return read_dates(text, date_format)


def _digits(column: Column) -> pa.Array | None:
    """Numbers whose digits spell dates, as text; None for other numbers."""
    in_full = column.mostly(_DIGIT_DATE) and looks_like_dates(column.sample)
    for name, cell, plain in _NAMED_DIGITS:
        fits = re.search(name, column.name, re.IGNORECASE) and column.mostly(cell)
        if fits and (not in_full or "W" in plain):
            return pc.replace_substring_regex(column.filled("the time"), f"^{cell}$", plain)
    return column.filled("the time") if in_full else None


def _from_parts(columns: Sequence[Column]) -> tuple[Times, str | None]:
    """A year with a quarter, a week, a month, a month and a day, or a day of the year."""
    parts = by_part(columns)
    if len(parts) < len(columns):  # they have other names, and were given from the largest
        parts = dict(zip(("year", "month", "day"), columns, strict=False))
    if "year" not in parts or len(parts) < len(columns):
        names = ", ".join(repr(column.name) for column in columns)
        raise ValueError(f"the time columns {names} are not a year and its parts")
    text = parts["year"].filled("the time")
    for part, mark in (("quarter", "-Q"), ("month", "-"), ("week", "-W"), ("day", "-")):
        if part in parts:
            glue = pa.scalar(mark if parts[part].holds_numbers else "-", pa.large_string())
            text = pc.binary_join_element_wise(text, parts[part].filled("the time"), glue)
    try:
        times, note = read_dates(text, None, year_first=True)
    except DateError as error:
        row = int(error.rows.argmax())
        raise ValueError(f"{columns[-1].place(row)}: {text[row]} is no date") from None
    if "doy" in parts:
        days = parts["doy"].numbers()
        parts["doy"].refuse(~((days >= 1) & (days < 367)), "is no day of a year")
        times = Times.plain(times.wall + (days.astype(np.int64) - 1) * DAY)
    return times, note


def _since_midnight(columns: Sequence[Column]) -> np.ndarray:
    """From numbers: hours, or 930 for 09:30; then minutes and seconds."""
    ticks = np.zeros(len(columns[0].cells))
    for column, unit in zip(columns, (HOUR, MINUTE, SECOND), strict=False):
        values = column.numbers()
        if unit == HOUR and values.max() >= 100:
            hours, minutes = np.divmod(values, 100)
            values = np.where(minutes < 60, hours + minutes / 60, np.nan)
        valid = (values >= 0) & (values <= (24 if unit == HOUR else 60))
        column.refuse(~valid, "is no time of day; name the time's columns with --time")
        ticks += values * unit
    return np.rint(ticks).astype(np.int64)


def add_clock(days: Times, columns: Sequence[Column]) -> Times:
    """Dates at the time of day that one column of text, or columns of numbers, give."""
    if not days.dated:
        raise ValueError(f"the time of day in {columns[0].name!r} needs a column of dates")
    midnights = days.wall - days.wall % DAY
    if columns[0].holds_numbers:
        times = Times.plain(midnights + _since_midnight(columns))
    else:
        with _blaming(columns[0]):
            times = at_clocks(midnights, columns[0].filled("the time"))
    return Times.local(times.wall, days.zone) if days.zone and not times.zone else times


def _day_columns(columns: Sequence[Column]) -> list[Column]:
    """Those of a time's columns that give its day."""
    if whole := list(filter(holds_dates, columns)):
        return whole[:1]
    parts = by_part(columns)
    if "year" in parts and ("day" in parts or "doy" in parts):
        return [column for part, column in parts.items() if part not in CLOCK_PARTS]
    hours = [parts.get(part) for part in CLOCK_PARTS]
    return [column for column in columns if column not in hours and not holds_clocks(column)][:3]


def read_times(columns: Sequence[Column]) -> tuple[Times, str | None]:
    """The times that these columns give together, and a note on what had to be assumed."""
    if len(columns) == 1:
        return _from_column(columns[0])
    day = _day_columns(columns)
    clock = [column for column in columns if column not in day]
    if not day:
        raise ValueError(f"the time of day in {clock[0].name!r} needs a column of dates")
    times, note = _from_column(day[0]) if len(day) == 1 else _from_parts(day)
    return add_clock(times, clock) if clock else times, note
