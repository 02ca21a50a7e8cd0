"""Times of day and time zones as people write them."""

import contextlib
import datetime
import re
import zoneinfo
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from .grid import DAY, HOUR, MINUTE, SECOND
from .times import Times

NAT = np.iinfo(np.int64).min

_TIME_OF_DAY = re.compile(
    r"(?P<hour>\d\d?):(?P<minute>\d\d?)(?::(?P<second>\d{1,3}(?:[.,]\d+)?))?"
    r"\s?(?:(?P<half>[ap])\.? ?m\b\.?|uhr\b)?"
    r"(?: ?(?:- |\u2013|to ) ?\d\d?:\d\d)?"  # an interval's end
    r"\s*(?P<zone>.*)",
    re.IGNORECASE,
)
_ZONES = {
    **{"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2},
    **{"MEZ": 1, "MESZ": 2, "EET": 2, "EEST": 3, "MSK": 3, "JST": 9, "KST": 9, "AEST": 10},
    **{"AEDT": 11, "NZST": 12, "NZDT": 13, "EST": -5, "EDT": -4, "CST": -6, "CDT": -5},
    **{"MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
}


class DateError(ValueError):
    def __init__(self, rows: np.ndarray, problem: str) -> None:
        """`rows` flags those that have the problem."""
        super().__init__(problem)
        self.rows = rows


def require(good: np.ndarray, problem: str) -> None:
    if not good.all():
        raise DateError(~good, problem)


class Distinct(NamedTuple):
    """A column as its different cells, which are all that needs parsing."""

    cells: list[str]
    rows: np.ndarray  # which of them each row has

    @classmethod
    def of(cls, text: pa.Array) -> "Distinct":
        encoded = text.dictionary_encode()
        return cls(encoded.dictionary.to_pylist(), np.asarray(encoded.indices))


def _time_of_day(clock: str) -> tuple[int, str]:
    """Ticks since midnight, or NAT; and the zone's text."""
    found = _TIME_OF_DAY.fullmatch(clock or "0:00")
    if not found:
        return NAT, ""
    hour, minute = int(found["hour"]), int(found["minute"])
    second = float((found["second"] or "0").replace(",", "."))
    if found["half"] and hour <= 12:
        hour = hour % 12 + 12 * (found["half"] in "pP")
    ticks = hour * HOUR + minute * MINUTE + round(second * SECOND)
    valid = ticks <= DAY and minute < 60 and second < 61
    return ticks if valid else NAT, found["zone"].strip("()[]")


def looks_like_clocks(sample: list[str]) -> bool:
    return bool(sample) and all(_time_of_day(cell)[0] != NAT for cell in sample)


def read_clocks(text: pa.Array) -> tuple[np.ndarray, Distinct]:
    """Each row's ticks since midnight, and its zone's text."""
    cells, rows = Distinct.of(text)
    ticks, zones = zip(*map(_time_of_day, cells), strict=True)
    since_midnight = np.array(ticks)[rows]
    require(since_midnight != NAT, "has no time of day that can be read; pass --date-format")
    codes, names = pd.factorize(np.array(zones, object))
    return since_midnight, Distinct(list(names), codes[rows])


def _zone(text: str) -> datetime.tzinfo | None:
    if found := re.match(r"(?:UTC|GMT)? ?([+-])([01]?\d)(?::?([0-5]\d))?(?![\d:])", text):
        offset = datetime.timedelta(hours=int(found[2]), minutes=int(found[3] or 0))
        return datetime.timezone(offset if found[1] == "+" else -offset)
    if text.upper() in _ZONES:
        return datetime.timezone(datetime.timedelta(hours=_ZONES[text.upper()]))
    if re.fullmatch(r"[A-Z][a-zA-Z]+(/[\w+-]+)+", text):
        with contextlib.suppress(zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
            return zoneinfo.ZoneInfo(text)
    return None


def in_zones(wall: np.ndarray, texts: Distinct) -> Times:
    """Local times, each in its row's zone. The result has the zone of the latest."""
    names, rows = texts
    zones = list(map(_zone, names))
    # One name throughout changes no step, so it may be unknown or, like CST, stand for several.
    unclear = names[0] == "CST" or (not zones[0] and re.fullmatch("[A-Z/]*", names[0]))
    if len(names) == 1 and unclear:
        return Times.plain(wall)
    if np.mean(np.array(names)[rows] == "") > 0.5:
        require((np.array(names) == "")[rows], "has more after its time of day than the others")
    known = np.array([zone is not None for zone in zones])
    require(known[rows], "has no time zone that can be read; give offsets such as +01:00")
    real = wall.copy()
    for number, zone in enumerate(zones):
        own = rows == number
        real[own] = Times.local(wall[own], zone).real
    return Times(wall, real, zones[rows[real.argmax()]])


def at_clocks(midnights: np.ndarray, text: pa.Array) -> Times:
    since_midnight, zones = read_clocks(text)
    return in_zones(midnights + since_midnight, zones)
