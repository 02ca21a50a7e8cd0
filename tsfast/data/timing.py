"""Which columns hold a table's time, and the times that they give together."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .dates import DateError, at_clocks, looks_like_clocks, looks_like_dates, read_dates
from .grid import DAY, HOUR, MINUTE, SECOND
from .sheet import Sheet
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
# Numbers under these names are a time; so is text with digits under any name with `_TIME_WORD`.
_TIME_NAME = re.compile(
    r"(?i)#? ?(date|datum|time|time.?stamp|ts|date.?time|ds|t|step|time.?(step|idx)|epoch"
    r"|unix.?time|year|quarter|month|week|day|hour|period|year.?(month|week|quarter)|yyyy(mm|ww|q))"
    r"( ?[(\[].*|_(m?s|utc))?"
)
_TIME_WORD = re.compile(
    r"(?i)(\b|_)(date|datum|time|timestamp|datetime|ds|period|year|quarter|month|week)(\b|_)"
)
_COUNTER = re.compile(r"(?i)index|unnamed: 0|#")
# Dates that could pass for numbers: 20240131, 2024013112, 202401, 2024.01 and 01.2024.
_DIGIT_DATE = re.compile(
    r"(1[89]|2[01])\d\d(\d\d){1,2}|(19|20)\d\d((\d\d){3,5}|\.(0[1-9]|1[012]))|\d\d\.(19|20)\d\d"
)


def _part(name: str) -> str | None:
    name = re.sub(r"^#\s*|\s*[(\[].*", "", name.lower())
    return next((part for part, names in _PARTS.items() if re.fullmatch(names, name)), None)


def _most(sample: list[str], pattern: re.Pattern[str] | str) -> bool:
    return sum(bool(re.fullmatch(pattern, cell)) for cell in sample) > len(sample) / 2


def holds_dates(sheet: Sheet, column: str) -> bool:
    """Whether the cells are dates, whatever the column's name."""
    cells = sheet.columns[column]
    if isinstance(cells, pd.Series) and cells.dtype.kind in "Mm":
        return True
    sample = sheet.sample(column)
    if not sheet.holds_numbers(column):
        # Sizes like 10-12 and codes like A1-20 are no dates unless their name says so.
        whole = _most(sample, r".*(\d{4}|\d\D+\w+\D+\d|[A-Za-z]{3}|[Qq]).*") or _TIME_WORD.search(
            column
        )
        return bool(whole) and looks_like_dates(sample, _date_format(sheet, column))
    if not _most(sample, _DIGIT_DATE):
        return False
    # Measurements of that size are not all valid dates, and do not fill a calendar.
    return len(set(sample)) > 5 and looks_like_dates(sample) and _fills_calendar(sheet, column)


def _fills_calendar(sheet: Sheet, column: str) -> bool:
    try:
        ticks = read_dates(sheet.text(column).drop_null().unique(), None)[0].wall
    except DateError as error:
        return error.rows.mean() < 0.05
    gaps, rising = np.diff(np.sort(ticks)), np.mean(np.diff(ticks) > 0)
    return bool(max(rising, 1 - rising) > 0.9 or gaps.mean() < 2 * gaps.min())


def holds_clocks(sheet: Sheet, column: str) -> bool:
    return looks_like_clocks(sheet.sample(column))


def is_counter(sheet: Sheet, column: str) -> bool:
    """The row numbers that pandas and R write."""
    return bool(_COUNTER.fullmatch(column)) and _most(sheet.sample(column), r"\d+")


def _varies(sheet: Sheet, column: str) -> bool:
    return len(set(sheet.sample(column))) > 1


def _parts(names: Sequence[str]) -> dict[str, str]:
    """The first column with each part's name. In MM and mm, the second is the minute."""
    found: dict[str, str] = {}
    for name in names:
        part = "minute" if name == "mm" and "month" in found else _part(name)
        if part:
            found.setdefault(part, name)
    return found


def _split_date(names: Sequence[str]) -> tuple[str, ...]:
    parts = _parts(names)
    for wanted in (("month", "day"), ("doy",), ("month",), ("week",), ("quarter",)):
        if all(part in parts for part in ("year", *wanted)):
            return tuple(parts[part] for part in ("year", *wanted))
    return ()


def find_time(sheet: Sheet, names: Sequence[str]) -> tuple[str, ...]:
    """Of `names`: the first column of dates; else a split date; else one with a name like time."""
    texts = [name for name in names if not sheet.holds_numbers(name)]
    dates = [name for name in texts if holds_dates(sheet, name)]
    # The date of an export, the same in each row, is not the time.
    for name in dates:
        if _varies(sheet, name):
            return (name,)
    for name in names:
        if name not in texts and holds_dates(sheet, name):
            return (name,)
    if split := _split_date(names):
        return split
    named = [name for name in names if _TIME_NAME.fullmatch(name) and sheet.sample(name)]
    # A temperature is also called T: such a letter must at least come in order.
    named = [
        name
        for name in named
        if (name.lower() not in ("t", "ts") and not name.lower().startswith(("t ", "t(")))
        or _mostly_rises(sheet, name)
    ]
    unread = [
        name
        for name in texts
        if holds_clocks(sheet, name)
        or _most(
            sheet.sample(name), r".*\d.*" if _TIME_WORD.search(name) else r".*\b(19|20)\d\d\b.*"
        )
    ]
    counters = [
        name
        for name in names
        if is_counter(sheet, name) and _mostly_rises(sheet, name, always=True)
    ]
    varying = [name for name in (*unread, *named) if _varies(sheet, name)]
    with_clock = (
        dates if any(_part(name) == "hour" or holds_clocks(sheet, name) for name in varying) else []
    )
    return tuple([*with_clock, *varying, *dates, *counters][:1])


def _mostly_rises(sheet: Sheet, column: str, always: bool = False) -> bool:
    steps = np.diff(sheet.parse(column)[0])
    if always:
        return bool((steps > 0).all())
    return bool((steps > 0).mean() > 0.9 or (steps >= 0).all() or (steps < 0).all())


def _repeats(times: Times, series: np.ndarray) -> int:
    if (np.diff(times.real) > 0).all():
        return 0
    codes, distinct = pd.factorize(times.real)
    return len(codes) - len(pd.unique(codes + len(distinct) * series))


def find_clock(
    sheet: Sheet, names: Sequence[str], days: Times, series: np.ndarray
) -> tuple[str, ...]:
    """Of `names`, the columns with the time of day, if the dates repeat without them."""
    parts = _parts(names)
    clock = tuple(name for name in names if holds_clocks(sheet, name))[:1]
    if not clock and "hour" in parts and sheet.holds_numbers(parts["hour"]):
        clock = tuple(parts[part] for part in ("hour", "minute", "second") if part in parts)
    if not clock or not days.dated or (days.wall % DAY).any():
        return ()
    return clock if _repeats(days, series) > len(series) / 4 else ()


def tells_time(sheet: Sheet, column: str, times: Times) -> bool:
    """Whether a further column holds dates or times of day, or gives a part of `times` again."""
    if holds_dates(sheet, column) or holds_clocks(sheet, column):
        return True
    part = {"doy": "day_of_year"}.get(_part(column) or "", _part(column))
    if not part or not times.dated:
        return False
    dates = pd.DatetimeIndex(times.wall.view("datetime64[us]"))
    own = dates.isocalendar().week if part == "week" else getattr(dates, part)
    return np.array_equal(sheet.parse(column)[0], np.asarray(own, float))


def _from_numbers(column: str, values: np.ndarray) -> Times:
    low, high = values.min(), values.max()
    for per_second in (1, 1e3, 1e6, 1e9):  # Unix times
        if low / per_second >= 1e8 and high / per_second < 1e10:
            return Times.plain(np.rint(values * (SECOND / per_second)).astype(np.int64))
    if re.search("(?i)date|datum", column) and low > 15_000 and high < 80_000:
        seconds = np.rint((values - 25_569) * 86_400)  # a spreadsheet counts days from 1899-12-30
        return Times.plain(seconds.astype(np.int64) * SECOND)
    return Times.plain(values)


def _joined(*pieces: pa.Array | str) -> pa.Array:
    texts = [pa.scalar(x, pa.large_string()) if isinstance(x, str) else x for x in (*pieces, "")]
    return pc.binary_join_element_wise(*texts)


def _day_text(sheet: Sheet, columns: Sequence[str]) -> pa.Array:
    """One column's dates, or the parts of a date put together."""
    if len(columns) == 1:
        text, sample, name = sheet.text(columns[0]), sheet.sample(columns[0]), columns[0].lower()
        for words, digits, mark in (("week|ww", 6, "W"), ("quarter|yq", 5, "Q")):
            if re.search(words, name) and _most(sample, rf"(19|20)\d{{{digits - 2}}}"):
                return pc.utf8_replace_slice(text, 4, 4, mark)
        return text
    parts = _parts(columns)
    if len(parts) < len(columns):  # named by the user, from the largest
        parts = dict(zip(("year", "month", "day"), columns, strict=False))
    if "year" not in parts:
        raise ValueError(f"the time columns {', '.join(map(repr, columns))} have no year")
    pieces: list[pa.Array | str] = []
    for part in (part for part in _PARTS if part in parts and part != "doy"):
        mark = {"week": " W", "quarter": " Q"}.get(part, " ")
        text = sheet.text(parts[part])
        pieces += [mark if sheet.holds_numbers(parts[part]) else " ", text]
    return pc.utf8_ltrim_whitespace(_joined(*pieces))


def _since_midnight(sheet: Sheet, columns: Sequence[str]) -> np.ndarray:
    """From numbers: hours, or 930 for 09:30; then minutes and seconds."""
    ticks = np.zeros(len(sheet.rows))
    for column, unit in zip(columns, (HOUR, MINUTE, SECOND), strict=False):
        values = sheet.numbers(column)
        if unit == HOUR and values.max() >= 100:
            values = values // 100 + np.where(values % 100 < 60, values % 100 / 60, np.nan)
        valid = (values >= 0) & (values <= (24 if unit == HOUR else 60))
        sheet.refuse(~valid, column, "is no time of day; name the time's columns with --time")
        ticks += values * unit
    return np.rint(ticks).astype(np.int64)


def _refusing(sheet: Sheet, column: str, error: DateError) -> ValueError:
    row = int(error.rows.argmax())
    cell = sheet.text(column)[row].as_py()
    return ValueError(f"{sheet.place(row, column)}: {cell!r} {error}")


def _date_format(sheet: Sheet, column: str) -> str | None:
    """Without the time of day, if that has a column of its own."""
    spelling = sheet.spelling.date_format
    if spelling and ":" in spelling and not _most(sheet.sample(column), ".*:.*"):
        return re.split("[ T]*%[HI]", spelling)[0] or spelling
    return spelling


def _without_parsing(sheet: Sheet, column: str) -> Times | None:
    """A column's times, unless they are written as dates."""
    cells, sample = sheet.columns[column], sheet.sample(column)
    if isinstance(cells, pd.Series) and cells.dtype.kind == "M":
        return Times.of(pd.DatetimeIndex(cells))
    if isinstance(cells, pd.Series) and cells.dtype.kind == "m":
        return Times.plain(cells.dt.total_seconds().to_numpy())
    if sheet.spelling.date_format:
        return None
    if _most(sample, r"(\d+ days? )?\d+:\d\d(:\d\d(\.\d+)?)?"):  # a stopwatch: seconds
        text = pc.replace_substring_regex(sheet.text(column), r"^(\d+:\d\d)$", r"\1:00")
        seconds = pd.to_timedelta(text.to_pylist(), errors="coerce").total_seconds().to_numpy()
        sheet.refuse(np.isnan(seconds), column, "is not a time like the others")
        return Times.plain(seconds)
    if not sheet.holds_numbers(column):
        return None
    named = re.search("(?i)date|datum|month|week|quarter|period|yyyy", column)
    if named and _most(sample, r"(19|20)\d\d(\d{1,2}|\d{4})"):
        return None
    if _most(sample, _DIGIT_DATE) and looks_like_dates(sample):
        return None
    return _from_numbers(column, sheet.numbers(column))


def add_clock(sheet: Sheet, days: Times, columns: Sequence[str]) -> Times:
    """Dates at the time of day that one column of text, or columns of numbers, give."""
    if not days.dated:
        raise ValueError(f"the time of day in {columns[0]!r} needs a column of dates before it")
    for column in columns:
        sheet.refuse_blanks(column, "the time")
    midnight = days.wall - days.wall % DAY
    if sheet.holds_numbers(columns[0]):
        times = Times.plain(midnight + _since_midnight(sheet, columns))
    else:
        try:
            times = at_clocks(midnight, sheet.text(columns[0]))
        except DateError as error:
            raise _refusing(sheet, columns[0], error) from None
    return Times.local(times.wall, days.zone) if days.zone and not times.zone else times


def read_times(sheet: Sheet, columns: Sequence[str]) -> tuple[Times, str | None]:
    """The times that these columns give together, and a note on what had to be assumed."""
    for column in columns:
        sheet.refuse_blanks(column, "the time")
    clock = [
        name
        for name in columns
        if _part(name) in ("hour", "minute", "second") or holds_clocks(sheet, name)
        if len(columns) > 1 and not holds_dates(sheet, name)
    ]
    day = [name for name in columns if name not in clock] or [clock.pop(0)]
    if len(day) > 1 and holds_dates(sheet, day[0]):
        day, clock = day[:1], list(columns[1:])
    times, note = _without_parsing(sheet, day[0]) if len(day) == 1 else None, None
    if times is None:
        try:
            date_format = _date_format(sheet, day[0]) if len(day) == 1 else None
            times, note = read_dates(_day_text(sheet, day), date_format)
        except DateError as error:
            raise _refusing(sheet, day[-1], error) from None
    if len(day) > 1 and (day_of_year := _parts(day).get("doy")):
        times = Times.plain(times.wall + (sheet.numbers(day_of_year).astype(np.int64) - 1) * DAY)
    return add_clock(sheet, times, clock) if clock else times, note
