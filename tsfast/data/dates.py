"""A column as dates, or as a plain numeric axis."""

import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from .files import Sheet

_TIME_NAMES = (
    r"(?i)(date|time|timestamp|ts|date.?time|ds|t|step|year|index|epoch|unix.?time|unnamed: 0)"
)
_OFFSET = r"\d:\d\d(?:\.\d+)?\s*(?:Z|UTC|[+-]\d\d(?::?\d\d)?)$"
_CLOCK = r"\d{1,2}:\d\d(:\d\d(\.\d+)?)?( ?[AaPp][Mm])?"
_MOST_SPELLINGS = 8


def _text(cells: pd.Series) -> pd.Series:
    text = cells.astype("string").str.strip()
    if len(text) and re.match(r"\d{4}", str(text.iloc[0])):
        return text
    # pandas guesses no format with a year of two digits; POSIX puts 69 to 99 in the 1900s.
    for years, century in (("69|[7-9]\\d", "19"), ("\\d\\d", "20")):
        short = rf"^(\d{{1,2}}[/.-](?:\d{{1,2}}|[A-Za-z]{{3}})[/.-])({years})(\s|$)"
        text = text.str.replace(short, rf"\g<1>{century}\2\3", regex=True)
    return text


def _guess(value: str, dayfirst: bool) -> str | None:
    if re.match(r"\d{4}-\d\d(-\d\d|$)", value):
        return "ISO8601"
    with warnings.catch_warnings(action="ignore"):
        # pandas recognises a 12-hour clock only in the morning.
        morning = re.sub(r"\b12(?=(:\d\d)+ ?AM)", "11", re.sub(r"(?i)(?<=[\d ])[AP]M", "AM", value))
        found = guess_datetime_format(morning, dayfirst=dayfirst and not re.match(r"\d{4}", value))
    if found and "%d" in found and "%m" in found and not found.startswith("%Y"):
        return found if (found.index("%d") < found.index("%m")) == dayfirst else None
    return found


def _read(text: pd.Series, dayfirst: bool, date_format: str | None) -> pd.Series:
    """In UTC; NaT where no reading with this order of day and month fits."""
    dates = pd.Series(pd.NaT, text.index, "datetime64[us, UTC]")
    for _ in range(_MOST_SPELLINGS):
        left = text[dates.isna() & text.notna()]
        found = len(left) and (date_format or _guess(left.iloc[0], dayfirst))
        if not found:
            break
        parsed = pd.to_datetime(left, format=found, errors="coerce", utc=True).dt.as_unit("us")
        if parsed.isna().all():
            break
        dates = dates.fillna(parsed)
    return dates


def _unevenness(dates: pd.Series) -> float:
    steps = np.diff(np.unique(dates.astype("int64")))
    return steps.max() / steps.min() if len(steps) else 1.0


def _from_text(sheet: Sheet, column: str, cells: pd.Series, date_format: str | None) -> pd.Series:
    text = cells.astype("string").str.strip() if date_format else _text(cells)
    readings = [_read(text, False, date_format)]
    if not date_format and not re.match(r"\d{4}", text.iloc[0]):
        readings.append(_read(text, True, None))
    whole = [dates for dates in readings if dates.notna().all()]
    if not whole:
        row = cells.index[int(max(readings, key=pd.Series.count).isna().argmax())]
        raise ValueError(
            f"{sheet.place(row, column)}: {cells[row]!r} is not a date like the others"
        )
    if len(whole) > 1:
        whole.sort(key=_unevenness)
    if not whole[0].equals(whole[-1]) and _unevenness(whole[-1]) < 3 * _unevenness(whole[0]):
        row = cells.index[int((whole[0] != whole[1]).argmax())]
        raise ValueError(
            f"{sheet.place(row, column)}: {cells[row]!r} may have the day or the month first; "
            "pass --date-format, such as %d/%m/%Y"
        )
    latest = text.iloc[int(whole[0].argmax())]
    if re.search(_OFFSET, latest):
        return whole[0].dt.tz_convert(pd.Timestamp(latest).tz)
    return whole[0].dt.tz_localize(None)


def _from_numbers(sheet: Sheet, column: str) -> pd.Series:
    values = pd.Series(sheet.numbers(column), sheet.frame.index)
    low, high = values.min(), values.max()
    for digits, spelling in (
        (8, "%Y%m%d"),
        (10, "%Y%m%d%H"),
        (12, "%Y%m%d%H%M"),
        (14, "%Y%m%d%H%M%S"),
    ):
        if low / 10 ** (digits - 1) >= 1.9 and high / 10 ** (digits - 1) < 2.2:
            dates = pd.to_datetime(
                values.astype("int64").astype(str), format=spelling, errors="coerce"
            )
            if dates.notna().all():
                return dates
    unit: Any
    for unit, scale in (("s", 1), ("ms", 1e3), ("us", 1e6), ("ns", 1e9)):
        if low / scale >= 1e8 and high / scale < 1e10:
            return pd.to_datetime(values, unit=unit).dt.round("us")
    if "date" in column.lower() and low > 15_000 and high < 80_000:  # a spreadsheet's day numbers
        return pd.to_datetime(values, unit="D", origin=pd.Timestamp("1899-12-30")).dt.round("s")
    return values


def _holds_dates(sheet: Sheet, column: str, date_format: str | None) -> bool:
    cells = sheet.frame[column].dropna()[:20]
    if cells.dtype.kind == "M" or isinstance(cells.dtype, pd.PeriodDtype):
        return True
    if cells.empty or cells.dtype.kind in "fiubm":
        return False
    if date_format:
        return bool(_read(cells.astype("string").str.strip(), False, date_format).notna().any())
    text = _text(cells)
    text = text[~text.str.fullmatch(rf"[+-]?[\d,]*\.?[\d,]*|{_CLOCK}")]
    return 2 * sum(bool(_guess(value, False) or _guess(value, True)) for value in text) > len(cells)


def find_time(
    sheet: Sheet, others: list[str], id: str | None, date_format: str | None
) -> str | None:
    """The first column of dates; failing that, one of distinct numbers with a name like "time"."""
    names = [name for name in sheet.frame.columns if name not in others]
    for name in names:
        if _holds_dates(sheet, name, date_format):
            return name
    named = [name for name in names if re.fullmatch(_TIME_NAMES, name)]
    for name in sorted(named, key=lambda name: name.lower() in ("index", "unnamed: 0")):
        repeats = sheet.frame.duplicated([name] if id is None else [name, id]).mean()
        if sheet.holds_numbers(name) and repeats < 0.1:
            return name
    return None


def find_clock(sheet: Sheet, column: str) -> str | None:
    """A column of times of day that completes a column of dates."""
    for name in sheet.frame.columns.drop(column):
        cells = sheet.frame[name].dropna()[:20]
        if (
            len(cells)
            and cells.dtype.kind not in "fiubM"
            and cells.astype("string").str.fullmatch(_CLOCK).all()
        ):
            return name
    return None


def read_times(sheet: Sheet, column: str, clock: str | None, date_format: str | None) -> pd.Series:
    """Timestamps, or floats for a numeric axis."""
    cells = sheet.frame[column]
    if clock is not None:
        cells = cells.astype("string") + " " + sheet.frame[clock].astype("string")
    if cells.isna().any():
        raise ValueError(f"{sheet.place(cells.isna().idxmax(), column)}: the time is missing")
    if isinstance(cells.dtype, pd.PeriodDtype):
        return cells.dt.to_timestamp()
    if cells.dtype.kind == "M":
        return cells
    if not (date_format or clock or _holds_dates(sheet, column, None)) and sheet.holds_numbers(
        column
    ):
        return _from_numbers(sheet, column)
    return _from_text(sheet, column, cells, date_format)
