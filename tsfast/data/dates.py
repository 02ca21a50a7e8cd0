"""Dates as people write them.

A cell is cut into its day and its clock. A large file has few different ones of either, and only
those are parsed.
"""

import contextlib
import datetime
import re
import zoneinfo
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .grid import DAY, HOUR, MINUTE, SECOND
from .times import Times

NAT = np.iinfo(np.int64).min

_CLOCK = r"\d{1,2}:\d\d(?::\d\d)?"
# Whole cells, into the form "day clock zone".
_REWRITES = (
    # An interval is named by its start.
    (
        r"^(.*\d.*\d.*?)(?: +(?:-|\x{2013}|to) +|\x{2013})"
        r"(?:.*\d.*\d.*[:/.-]|.*\d:|.*\d{4}).*?( \(.*\))?$",
        r"\1\2",
    ),
    (r"^(\d{4}-\d\d-\d\d[^/]*)/\d{4}-.*$", r"\1"),
    (rf"^(.*?) ({_CLOCK}(?: \S+)?) ((?:19|20)\d\d)$", r"\1 \3 \2"),  # Mon Jan 1 10:00:00 2024
    (rf"^({_CLOCK}(?: ?[AaPp][Mm])?),? +(.*\d.*)$", r"\2 \1"),
    (r"^(\d{8})[T _-]?(\d\d)(\d\d)(\d\d)?(\D.*)?$", r"\1 \2:\3:0\4\5"),
    (r"^(\d{8})[T _-]?(\d\d)$", r"\1 \2:00"),
    (r"^(\S+[./-]\S+[./-]\d+)[T ](\d\d?)(Z| ?[AaPp][Mm])?$", r"\1 \2:00\3"),
    (r"^(\S+[./-]\S+[./-]\d+)[T _](\d\d?)[.h-](\d\d)(?:[.-](\d\d))?$", r"\1 \2:\3:0\4"),
)
_PARTS = r"^(?P<day>.*?)(?:[T _,:]+(?:at )?(?P<clock>\d\d?:\d.*))?$"
_TIME_OF_DAY = re.compile(
    r"(?i)(\d\d?):(\d\d)(?::(\d{1,3}(?:[.,]\d+)?))? ?(?:([ap])\.?m\b\.?|uhr\b)?"
    r"(?: ?(?:-|\u2013|to) \d\d?:\d\d)? *(.*)"
)
_ZONES = {
    **{"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2},
    **{"MEZ": 1, "MESZ": 2, "EET": 2, "EEST": 3, "MSK": 3, "JST": 9, "KST": 9, "AEST": 10},
    **{"AEDT": 11, "NZST": 12, "NZDT": 13, "EST": -5, "EDT": -4, "CST": -6, "CDT": -5},
    **{"MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
}

_MONTHS = "january february march april may june july august september october november december"
# Days, into words that single spaces separate.
_DAY_REWRITES = (
    (r"(?<=\d)(st|nd|rd|th)\b|\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|\bof\b", " "),
    (r"^(\d{4})(\d\d)(\d\d)?$", r"\1 \2 \3"),
    (r"(?<=\d)(?=[a-z])|(?<=[a-z])(?=\d)|[\W_年月日]+", " "),
    (r"\b(quarter|qtr)\b", "q"),
    (r"\b(week|wk|cw|kw)\b", "w"),
    (r"\b(month|m)\b", ""),
    *((rf"\b{name[:3]}(t|{name[3:]})?\b", name[:3]) for name in _MONTHS.split()),
    (r"^ +| +$|(?<= ) +", ""),
    (r"^(\d) q (\d\d|\d{4})$|^(\d{4}) (\d) q$", lambda m: f"q {m[1] or m[4]} {m[2] or m[3]}"),
    (r"\bq 0?([1-4])\b", lambda m: _MONTHS.split()[3 * int(m[1]) - 3][:3]),
    (r"\b[hs] ([12])\b", lambda m: _MONTHS.split()[6 * int(m[1]) - 6][:3]),
    (r"^(\d{4} w \d\d?|w \d\d? \d{4})$", r"\1 1"),
)
_PLAIN = (
    *("%Y %m %d", "%Y %b %d", "%d %b %Y", "%b %d %Y", "%Y %m", "%m %Y", "%b %Y", "%Y %b", "%Y"),
    *("%G w %V %u", "w %V %G %u"),
)
_SHORT = ("%d %b %y", "%b %d %y", "%b %y", "%y %b")
# A column follows one order. The year first is taken only where the others fit far worse.
_ORDERS = {
    "month": (*_PLAIN, "%m %d %Y", "%m %d %y", *_SHORT, "%m %y"),
    "day": (*_PLAIN, "%d %m %Y", "%d %m %y", *_SHORT, "%m %y"),
    "year": (*_PLAIN, "%y %m %d", "%y %b %d", "%y %m"),
}


class DateError(ValueError):
    def __init__(self, rows: np.ndarray, problem: str) -> None:
        super().__init__(problem)
        self.rows = rows


class _Days(NamedTuple):
    ticks: np.ndarray  # NAT where no format fits
    note: str | None = None


def _require(good: np.ndarray, problem: str) -> None:
    if not good.all():
        raise DateError(~good, problem)


def _distinct(text: pa.Array) -> tuple[pd.Series, np.ndarray]:
    """The different cells, and which of them each row has."""
    cells = text.dictionary_encode()
    return pd.Series(cells.dictionary.to_pylist(), dtype=object), np.asarray(cells.indices)


def _split(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    sample = text.take(np.linspace(0, len(text) - 1, 50, dtype=int))
    for pattern, plain in _REWRITES:
        if pc.any(pc.match_substring_regex(sample, pattern)).as_py():
            text, sample = (pc.replace_substring_regex(x, pattern, plain) for x in (text, sample))
    parts = pc.extract_regex(text, "(?s)" + _PARTS)
    return parts.field("day"), parts.field("clock")


def _words(days: pd.Series) -> pd.Series:
    days = days.str.lower()
    for pattern, plain in _DAY_REWRITES:
        days = days.str.replace(pattern, plain, regex=True)  # type: ignore[arg-type]
    return days


def _centuries(dates: pd.Series) -> pd.Series:
    """Years of two digits as one stretch of time, which ends at most 20 years from now."""
    years = dates.dt.year % 100
    seen = np.unique(years)
    last = seen[np.diff(seen, append=seen[0] + 100).argmax()]
    latest = datetime.date.today().year + 20
    meant = latest - (latest - last) % 100 - (last - years) % 100
    for shift in set(meant - dates.dt.year) - {0}:
        dates = dates.mask(meant - dates.dt.year == shift, dates + pd.DateOffset(years=int(shift)))
    return dates


def _parse(text: pd.Series, formats: tuple[str, ...]) -> _Days:
    """Each cell by the first format that fits it."""
    ticks, note = np.full(len(text), NAT), None
    for spelling in formats:
        left = ticks == NAT
        if not left.any():
            break
        dates = pd.to_datetime(text[left], format=spelling, errors="coerce", utc=True).dropna()
        dates = dates.dt.tz_localize(None).dt.as_unit("us")
        if "%y" in spelling and len(dates):
            dates = _centuries(dates)
            note = f"years of two digits were read as {dates.min().year} to {dates.max().year}"
        ticks[dates.index] = dates.to_numpy().view(np.int64)
    return _Days(ticks, note)


def _parse_words(words: pd.Series, order: str) -> _Days:
    """Tries only the formats with a cell's pattern of letters and digits."""
    shapes = set(
        words.str.replace(r"\b[a-z]{3}\b", "b", regex=True)
        .str.replace(r"\b\d{4}\b", "Y", regex=True)
        .str.replace(r"\b\d\d?\b", "n", regex=True)
    )
    formats = tuple(
        f
        for f in _ORDERS[order]
        if re.sub("%[dmyVu]", "n", f).replace("%G", "Y").replace("%", "") in shapes
    )
    return _parse(words, formats)


def _stretch(ticks: np.ndarray) -> float:
    """How many times longer the times last than they would at their usual step."""
    gaps = np.diff(np.sort(pd.unique(ticks)))
    return gaps.mean() / np.quantile(gaps, 0.4, method="lower") if len(gaps) else 1.0


def _days(words: pd.Series, rows: np.ndarray, clocks: np.ndarray) -> _Days:
    """In the order of day, month and year that fits every cell, and gives the most even steps."""
    readings = {"month": _parse_words(words, "month")}
    if words.str.match(r"\d\d? \w+ \d\d|\d\d \d\d?$").any():
        readings |= {order: _parse_words(words, order) for order in ("day", "year")}
    fullest = max(readings.values(), key=lambda days: (days.ticks != NAT).sum())
    _require(fullest.ticks[rows] != NAT, "is not a date like the others; pass --date-format")
    whole = {order: days for order, days in readings.items() if (days.ticks != NAT).all()}
    if all(np.array_equal(days.ticks, fullest.ticks) for days in whole.values()):
        return fullest
    stretch = {order: _stretch(days.ticks[rows] + clocks) for order, days in whole.items()}
    usual = [stretch[order] for order in stretch if order != "year"]
    if usual and min(usual) < 2 * stretch.get("year", 0):
        del stretch["year"]
    best, *others = sorted(stretch, key=stretch.__getitem__)
    for order in others:
        if stretch[order] < 2 * stretch[best]:
            _require(
                (whole[best].ticks == whole[order].ticks)[rows],
                "may have the day or the month first; pass --date-format, such as %d/%m/%Y",
            )
    return whole[best]


def _time_of_day(clock: str) -> tuple[int, str]:
    """Ticks since midnight, or NAT, and the zone's text."""
    found = _TIME_OF_DAY.fullmatch(clock or "0:00")
    if not found:
        return NAT, ""
    hour, minute, second = int(found[1]), int(found[2]), float((found[3] or "0").replace(",", "."))
    if found[4] and hour <= 12:
        hour = hour % 12 + 12 * (found[4].lower() == "p")
    ticks = hour * HOUR + minute * MINUTE + round(second * SECOND)
    return ticks if ticks <= DAY and minute < 60 and second < 61 else NAT, found[5].strip("()[]")


def _zone(text: str) -> datetime.tzinfo | None:
    if named := re.search(r"[A-Za-z]+/[\w/+-]+", text):
        with contextlib.suppress(zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
            return zoneinfo.ZoneInfo(named[0])
    if found := re.match(r"(?:UTC|GMT)? ?([+-])([01]?\d)(?::?([0-5]\d))?(?![\d:])", text):
        offset = datetime.timedelta(hours=int(found[2]), minutes=int(found[3] or 0))
        return datetime.timezone(offset if found[1] == "+" else -offset)
    hours = _ZONES.get(text.upper())
    return None if hours is None else datetime.timezone(datetime.timedelta(hours=hours))


def _in_zones(wall: np.ndarray, texts: pd.Series, rows: np.ndarray) -> Times:
    """`texts[rows]` is each row's zone. The result has that of the latest row."""
    codes, names = pd.factorize(texts)
    zones, codes = [_zone(name) for name in names], codes[rows]
    # One name throughout changes nothing, and IST and CST each stand for several zones.
    if (
        len(names) == 1
        and (names[0] == "CST" or not zones[0])
        and re.fullmatch("[A-Z/]*", names[0])
    ):
        return Times.plain(wall)
    known = np.array([zone is not None for zone in zones])
    if not known.any():
        known = np.asarray(names == "")
    _require(known[codes], "has no time zone that can be read, as the others; pass --date-format")
    real = wall.copy()
    for code, zone in enumerate(zones):
        real[codes == code] = Times.local(wall[codes == code], zone).real
    return Times(wall, real, zones[codes[real.argmax()]])


def _by_format(text: pa.Array, date_format: str) -> tuple[Times, str | None]:
    cells, rows = _distinct(text)
    zones = pd.Series("", cells.index)
    if spelling := re.fullmatch(r"(.*?) ?%[zZ]", date_format):
        parts = cells.str.extract(r"(.*\d) ?([+-]\d\d:?\d\d|[A-Z][\w/]*)$").fillna("")
        cells, zones, date_format = parts[0], parts[1], spelling[1]
    try:
        days = _parse(cells, (date_format,))
    except (ValueError, re.error) as error:
        raise ValueError(f"--date-format {date_format!r} is no format: {error}") from error
    _require(days.ticks[rows] != NAT, f"does not fit --date-format {date_format}")
    wall = days.ticks[rows]
    if re.search("%[zZ]", date_format):
        return Times(wall, wall, datetime.UTC), days.note
    return _in_zones(wall, zones, rows), days.note


def _clocks(text: pa.Array) -> tuple[np.ndarray, pd.Series, np.ndarray]:
    """Each row's ticks since midnight; and the zones, as `_in_zones` takes them."""
    clocks, rows = _distinct(text)
    ticks, zones = zip(*map(_time_of_day, clocks), strict=True)
    since_midnight = np.array(ticks)[rows]
    _require(since_midnight != NAT, "has no time of day that can be read; pass --date-format")
    return since_midnight, pd.Series(zones, dtype=object), rows


def at_clocks(midnights: np.ndarray, text: pa.Array) -> Times:
    since_midnight, zones, rows = _clocks(text.fill_null("?"))
    return _in_zones(midnights + since_midnight, zones, rows)


def read_dates(text: pa.Array, date_format: str | None) -> tuple[Times, str | None]:
    """Cells as times, and a note on what had to be assumed. Raises `DateError`."""
    _require(np.asarray(text.is_valid()), "stands for a missing time")
    if date_format:
        return _by_format(text, date_format)
    with contextlib.suppress(pa.ArrowInvalid):  # ISO 8601 without a zone needs no more
        text[:100].cast(pa.timestamp("us"))
        return Times.plain(np.asarray(text.cast(pa.timestamp("us")).cast(pa.int64()))), None
    day_text, clock_text = _split(text)
    days, day_rows = _distinct(day_text)
    since_midnight, zones, clock_rows = _clocks(clock_text)
    words = _words(days)
    found = _days(words, day_rows, since_midnight)
    if found.note and words.str.fullmatch(r"\w+ \w+").all():
        # Jan-01, Jan-02 ... Feb-01 are days without a year, not months of the years 01 and 02.
        years = np.abs(np.diff(found.ticks)) // (365 * DAY) == 1
        if years.sum() > len(years) / 2 and len(set(words.str.replace(r"\d", "", regex=True))) > 1:
            raise DateError(day_rows == 0, "has no year; pass --date-format, such as %b-%d")
    wall = found.ticks[day_rows] + since_midnight
    return _in_zones(wall, zones, clock_rows), found.note


def looks_like_dates(sample: list[str], date_format: str | None = None) -> bool:
    """Whether most cells are dates by some reading."""
    if not any(re.search(r"\d", cell) for cell in sample):
        return False
    text = pa.array(sample, pa.large_string())
    if date_format:
        with contextlib.suppress(DateError):
            return bool(_by_format(text, date_format))
    words = _words(pd.Series(_split(text)[0].to_pylist(), dtype=object))
    fits = np.zeros(len(words), bool)
    for order in _ORDERS:
        fits |= _parse_words(words, order).ticks != NAT
        if fits.mean() > 0.5:
            return True
    return False


def looks_like_clocks(sample: list[str]) -> bool:
    return bool(sample) and all(
        re.match(r"\d\d?:\d\d", cell) and _time_of_day(cell)[0] != NAT for cell in sample
    )
