"""Dates as people write them.

A cell is cut into its day and its clock, since a large file has few different ones of either. A day
is reduced to plain words, such as "31 jan 2024", and those go to pandas under a short list of
formats.
"""

import contextlib
import datetime
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .clocks import NAT, DateError, Distinct, in_zones, read_clocks, require
from .times import Times

_CLOCK = r"\d\d?:\d\d(?::\d\d)?"
_DAY = r"\S+[./-]\S+[./-]\d+"
# Whole cells, into the form "day clock zone". RE2 applies these.
_CELL_REWRITES = (
    # An interval is named by its start.
    (
        r"^(.*\d.*\d.*?)(?: +(?:-|to) +| *\x{2013} *)"
        r"(?:.*\d.*\d.*[./-]|\d\d?:|.*\d{4}).*?( \(.*\))?$",
        r"\1\2",
    ),
    (r"^(\d{4}-\d\d-\d\d[^/]*)/\d{4}-.*$", r"\1"),
    (rf"^(.*?) ({_CLOCK}(?: \S+)?) ((?:19|20)\d\d)$", r"\1 \3 \2"),  # Mon Jan 1 10:00:00 2024
    (rf"^({_CLOCK}(?: ?[AaPp][Mm])?),? +(.*\d.*)$", r"\2 \1"),  # 10:00 1/31/2024
    (rf"^(.*\d{{4}}):({_CLOCK}.*)$", r"\1 \2"),  # 31JAN2024:10:00:00
    (r"^(\d{8})[T _:-]?(\d\d)(\d\d)(\d\d)?(\D.*)?$", r"\1 \2:\3:0\4\5"),  # 20240131T1000Z
    (r"^(\d{8})[T _:-]?(\d\d)$", r"\1 \2:00"),
    (rf"^({_DAY})[T ](\d\d?)(Z| ?[AaPp][Mm])?$", r"\1 \2:00\3"),  # 1/31/2024 10 AM
    (rf"^({_DAY})[T _](\d\d?)[.h-](\d\d)(?:[.-](\d\d))?$", r"\1 \2:\3:0\4"),  # 31.1.2024 10.30
)

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_ENDINGS = "uary|ruary|ch|il|e|y|ust|t|tember|ober|ember"


def _first_month(months: int) -> Callable[[re.Match[str]], str]:
    return lambda found: MONTHS[months * (int(found[1]) - 1)]


# Days, one a line and in lower case, into words that single spaces separate.
_DAY_REWRITES: tuple[tuple[str, str | Callable[[re.Match[str]], str]], ...] = (
    (r"(?<=\d)(st|nd|rd|th|t)\b|\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|\b(of|at)\b", " "),
    (r"^(\d{4})(\d\d)(\d\d)?\b", r"\1 \2 \3"),
    (r"(?<=\d)(?=[a-z])|(?<=[a-z])(?=\d)|[^\w\n]+|[_年月日]", " "),
    (r"\b(quarter|qtr)\b", "q"),
    (r"\b(week|wk|cw|kw)\b", "w"),
    (r"\bm\b", ""),
    (rf"\b({'|'.join(MONTHS)})({_MONTH_ENDINGS})\b", r"\1"),
    (r"^ +| +$|(?<= ) +", ""),
    (r"^(\d{4} )?(\d) q\b", r"\1q \2"),
    (r"\bq 0?([1-4])\b", _first_month(3)),
    (r"\b[hs] ([12])\b", _first_month(6)),
    (r"^(\d{4} w \d\d?|w \d\d? \d{4})$", r"\1 1"),  # a week's Monday
)
_CLEAR = (
    *("%Y %m %d", "%Y %b %d", "%d %b %Y", "%b %d %Y", "%Y %m", "%m %Y", "%b %Y", "%Y %b", "%Y"),
    *("%G w %V %u", "w %V %G %u"),
)
_SHORT = ("%d %b %y", "%b %d %y", "%b %y", "%y %b", "%m %y")
# A column keeps to one order.
_ORDERS = {
    "month": (*_CLEAR, "%m %d %Y", "%m %d %y", *_SHORT),
    "day": (*_CLEAR, "%d %m %Y", "%d %m %y", *_SHORT),
    "year": (*_CLEAR, "%y %m %d", "%y %b %d", "%y %m", "%y %b"),
}
_SHAPES = (
    (r"\b[a-z]{3}\b", "b"),
    (r"\b\d{4}\b|%[YG]", "Y"),
    (r"\b\d\d?\b|%[dmyVu]", "n"),
    ("%", ""),
)


class _Days(NamedTuple):
    ticks: np.ndarray  # NAT where no format fits
    note: str | None


def _split(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Each cell's day, and its clock with what follows."""
    sample = text.take(np.linspace(0, len(text) - 1, 50, dtype=int))
    for pattern, plain in _CELL_REWRITES:
        if pc.any(pc.match_substring_regex(sample, pattern)).as_py():
            text, sample = (pc.replace_substring_regex(x, pattern, plain) for x in (text, sample))
    # New offsets into the same bytes make two strings of each, far faster than captures do.
    _, offsets, characters = text.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
    clock_at = np.asarray(pc.find_substring_regex(text, r"\d\d?:\d"))
    cuts = np.where(clock_at < 0, bounds[1:], bounds[:-1] + clock_at)
    halved = np.append(np.stack([bounds[:-1], cuts], 1), bounds[-1])
    halves = pa.LargeStringArray.from_buffers(2 * len(text), pa.py_buffer(halved), characters)
    return halves.take(np.arange(0, len(halves), 2)), halves.take(np.arange(1, len(halves), 2))


def _rewritten(
    cells: Iterable[str], rewrites: Iterable[tuple[str, str | Callable[[re.Match[str]], str]]]
) -> list[str]:
    lines = "\n".join(cell.replace("\n", " ") for cell in cells)
    for pattern, plain in rewrites:
        lines = re.sub(pattern, plain, lines, flags=re.MULTILINE)
    return lines.split("\n")


def _words(days: Iterable[str]) -> list[str]:
    return _rewritten(map(str.lower, days), _DAY_REWRITES)


def _with_centuries(dates: pd.Series) -> pd.Series:
    """Years of two digits as one stretch of time, which ends at most 20 years from now."""
    years = dates.dt.year % 100
    seen = np.unique(years)
    last = seen[np.diff(seen, append=seen[0] + 100).argmax()]
    limit = datetime.date.today().year + 20
    last_year = limit - (limit - last) % 100
    shifts = last_year - (last - years) % 100 - dates.dt.year
    for shift in set(shifts) - {0}:
        dates = dates.mask(shifts == shift, dates + pd.DateOffset(years=int(shift)))
    return dates


def _parse(cells: Sequence[str], formats: Iterable[str]) -> _Days:
    """Each cell by the first format that fits it."""
    text, ticks, note = pd.Series(cells, dtype=object), np.full(len(cells), NAT), None
    for spelling in formats:
        dates = pd.to_datetime(text[ticks == NAT], format=spelling, errors="coerce", utc=True)
        dates = dates.dropna().dt.tz_localize(None).dt.as_unit("us")
        if "%y" in spelling and len(dates):
            dates = _with_centuries(dates)
            note = f"read dates with short years as {dates.min().date()} to {dates.max().date()}"
        ticks[dates.index] = dates.to_numpy().view(np.int64)
    return _Days(ticks, note)


def _readings(words: list[str], orders: Iterable[str]) -> dict[str, _Days]:
    """By each order that makes a difference. Only formats of a cell's shape are tried."""
    shapes = set(_rewritten(words, _SHAPES))
    tried: dict[tuple[str, ...], str] = {}
    for order in orders:
        own = zip(_ORDERS[order], _rewritten(_ORDERS[order], _SHAPES), strict=True)
        tried.setdefault(tuple(spelling for spelling, shape in own if shape in shapes), order)
    return {order: _parse(words, formats) for formats, order in tried.items()}


def _stretch(ticks: np.ndarray) -> float:
    """How many times longer the times last than they would at their usual step."""
    gaps = np.diff(np.sort(pd.unique(ticks)))
    return gaps.mean() / np.quantile(gaps, 0.4, method="lower") if len(gaps) else 1.0


def _likeliest(readings: dict[str, _Days], days: Distinct, clocks: np.ndarray) -> _Days:
    """The order that fits every cell; of several, that whose steps are clearly the most even."""
    rows, fullest = days.rows, max(readings.values(), key=lambda one: (one.ticks != NAT).sum())
    require(
        (fullest.ticks != NAT)[rows],
        "is not a date that can be read; pass --date-format, or name another column with --time",
    )
    whole = {order: one for order, one in readings.items() if (one.ticks != NAT).all()}
    if len(whole) == 1:
        return fullest
    stretch = {order: _stretch(one.ticks[rows] + clocks) for order, one in whole.items()}
    # But for 24-01-31, a short year seldom comes first: that must be clearly the best order.
    usual = [stretch[order] for order in stretch if order != "year"]
    dashed = re.match(r"\d\d-\d\d-", days.cells[0])
    if not dashed and min(usual) < 2 * stretch.get("year", 0):
        del stretch["year"]
    best, *others = sorted(stretch, key=stretch.__getitem__)
    for order in others:
        if stretch[order] < 2 * stretch[best]:
            require(
                (whole[best].ticks == whole[order].ticks)[rows],
                "may have the day or the month first; pass --date-format, such as %d/%m/%Y",
            )
    return whole[best]


def _require_years(words: list[str], days: _Days, rows: np.ndarray) -> None:
    """Jan-01, Jan-02 ... Feb-01 are days without a year, not months of the years 01 and 02."""
    if days.note and len(words[0].split()) == 2:
        months = days.ticks.view("datetime64[us]").astype("datetime64[M]").astype(int)
        if len(set(months % 12)) > 1 and np.mean(np.abs(np.diff(months)) == 12) > 0.5:
            raise DateError(rows == 0, "has no year; pass --date-format, such as %b-%d")


def _by_format(text: pa.Array, date_format: str) -> tuple[Times, str | None]:
    cells, rows = Distinct.of(text)
    spelling, zones = date_format, Distinct([""], np.zeros_like(rows))
    # pandas would keep either the zones or the local times.
    if zoned := re.fullmatch(r"(.*?) ?%[zZ]", date_format):
        parts = pd.Series(cells).str.extract(r"(.*?\d) ?([+-]\d\d:?\d\d|[A-Z][A-Za-z_/]*)$")
        codes, names = pd.factorize(parts[1].fillna(""))
        spelling, cells, zones = zoned[1], list(parts[0]), Distinct(list(names), codes[rows])
    try:
        days = _parse(cells, [spelling])
    except (ValueError, re.error) as error:
        raise ValueError(f"--date-format {date_format!r} is no format: {error}") from error
    require((days.ticks != NAT)[rows], f"does not fit --date-format {date_format}")
    if re.search("%[zZ]", spelling):
        zones = Distinct(["UTC"], zones.rows)
    return in_zones(days.ticks[rows], zones), days.note


def read_iso(text: pa.ChunkedArray) -> Times | None:
    """ISO 8601, which Arrow reads whole; None if a cell is anything else."""
    if text.null_count:
        return None
    zone = re.search(r"\d:\d\d[\d.]*(Z|[+-]\d\d:?\d\d| UTC)$", text[0].as_py())
    cut = -len(zone[1]) if zone else None

    def local_ticks(cells: pa.ChunkedArray) -> np.ndarray:
        local = pc.utf8_slice_codeunits(cells, 0, cut) if cut else cells
        return local.cast(pa.timestamp("us")).cast(pa.int64()).to_numpy()

    try:
        local_ticks(text[:100])  # Arrow would go through all cells before it fails
        if not cut:
            return Times.plain(local_ticks(text))
        names, rows = Distinct.of(pc.utf8_slice_codeunits(text, cut).combine_chunks())
        return in_zones(local_ticks(text), Distinct([name.strip() for name in names], rows))
    except (pa.ArrowInvalid, DateError):
        return None


def read_dates(
    text: pa.Array, date_format: str | None, year_first: bool = False
) -> tuple[Times, str | None]:
    """Trimmed cells without nulls as times, and a note on what was assumed. Raises `DateError`."""
    if date_format:
        return _by_format(text, date_format)
    if times := read_iso(pa.chunked_array([text])):
        return times, None
    day_text, clock_text = _split(text)
    cells, rows = distinct = Distinct.of(day_text)
    since_midnight, zones = read_clocks(clock_text)
    words = _words(cells)
    days = _likeliest(
        _readings(words, ["year"] if year_first else _ORDERS), distinct, since_midnight
    )
    _require_years(words, days, rows)
    return in_zones(days.ticks[rows] + since_midnight, zones), days.note


def looks_like_dates(sample: list[str], date_format: str | None = None) -> bool:
    """Whether most cells are dates by some reading."""
    if not any(re.search(r"\d", cell) for cell in sample):
        return False
    if all(re.match(r"\d{4}-\d\d-\d\d\b", cell) for cell in sample):
        return True
    text = pa.array(sample, pa.large_string())
    if date_format:
        with contextlib.suppress(DateError):
            return bool(_by_format(text, date_format))
    readings = _readings(_words(_split(text)[0].to_pylist()), _ORDERS).values()
    return any(np.mean(days.ticks != NAT) > 0.5 for days in readings)
