"""Times as people write them are read right, or refused by name; row numbers never stand in."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tsfast.data.options import ReadOptions
from tsfast.data.reading import read_table

ROWS = 60


@pytest.fixture(params=["file", "frame"])
def read(request, tmp_path):
    def run(columns, **options):
        frame = pd.DataFrame(columns)
        frame["y"] = np.arange(len(frame)) + 0.5
        frame.to_csv(path := tmp_path / "a.csv", index=False)
        return read_table(path if request.param == "file" else frame, ReadOptions(**options))

    return run


def dates(freq, start="2019-01-01", zone=None):
    return pd.date_range(start, periods=ROWS, freq=freq, tz=zone)


def assert_times(table, times):
    (series,) = table.series
    assert table.columns == ["y"]
    assert list(series.times) == list(times)
    assert series.values[:, 0].tolist() == [n + 0.5 for n in range(len(times))]


def spelt(times, spelling):
    """`strftime`, with the quarter, the half-year, and numbers without a leading zero."""
    return [
        time.strftime(spelling.format(t=time, q=time.quarter, h=(time.quarter + 1) // 2))
        for time in times
    ]


WRITTEN = {
    "MS": [
        "%b %Y", "%B %Y", "%b-%y", "%y-%b", "%m/%Y", "%m.%Y", "%YM%m", "%Y%m", "%Y-%m", "%Y %b",
        "%Y.%m", "{t.month}/1/%y", "%d/%m/%Y", "%Y年{t.month}月", "%b. %Y",
    ],
    "QS": [
        "%Y-Q{q}", "%YQ{q}", "Q{q} %Y", "%Y q{q}", "{q}Q%y", "Q{q}-%y", "Quarter {q}, %Y",
    ],
    "6MS": [
        "%Y-H{h}", "%YS{h}",
    ],
    "W-MON": [
        "%G-W%V", "%GW%V", "Week %V %G", "%G-W%V-1",
    ],
    "D": [
        "%Y%m%d", "%d-%b-%y", "%A, %B {t.day}, %Y", "{t.day}th of %B %Y", "%d%b%Y", "%y-%m-%d",
        "%d. %m. %Y", "%y/%m/%d", "%Y-%m-%d %a", "%Y-%m-%d - %Y-%m-%d",
    ],
    "7h": [
        "%Y%m%d%H", "%Y%m%dT%H%M%S", "%Y%m%d:%H%M", "%Y-%m-%d %H", "%a %b %d %H:%M:%S %Y",
        "%d/%b/%Y:%H:%M:%S", "%H:%M %d/%m/%Y", "%m/%d/%y %I %p", "%d.%m.%Y %H.%M",
        "%B %d, %Y at %I:%M%p", "%Y-%m-%d {t.hour}:%M", "%Y-%m-%d %H:%M IST",
        "%d.%m.%Y %H:%M - %H:59", "%d.%m.%Y %H:%M - %d.%m.%Y %H:59 (CET/CEST)",
        "%Y-%m-%dT%H:%M/%Y-%m-%dT%H:59", "%Y-%m-%d %H:%M:%S,000",
    ],
}  # fmt: skip


@pytest.mark.parametrize(
    ("freq", "spelling"), [(freq, one) for freq, own in WRITTEN.items() for one in own]
)
def test_written_times(freq, spelling):
    times = dates(freq, "2019-01-20" if freq in ("D", "7h") else "2011-01-01")
    frame = pd.DataFrame({"when": spelt(times, spelling), "y": np.arange(ROWS) + 0.5})
    assert_times(read_table(frame, ReadOptions()), times)


@given(
    st.datetimes(pd.Timestamp("1930"), pd.Timestamp("2030")),
    st.sampled_from(["D", "B", "W", "MS", "ME", "5h"]),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y%m%d", "%d %b %Y", "%b %d, %Y"]),
    st.integers(3, 50),
    st.booleans(),
)
def test_dates_are_right_or_called_ambiguous(start, freq, spelling, rows, newest_first):
    times = pd.date_range(start.date(), periods=rows, freq=freq)
    frame = pd.DataFrame({"date": times.strftime(spelling + " %H:%M" * (freq == "5h")), "y": 1.5})
    frame = frame[::-1] if newest_first else frame
    try:
        (series,) = read_table(frame, ReadOptions()).series
    except ValueError as error:
        if "day or the month first" not in str(error) or (times.day > 12).any():
            raise
    else:
        assert list(series.times[~np.isnan(series.values[:, 0])]) == list(times)


@pytest.mark.parametrize(
    ("name", "freq", "spelling"),
    [
        ("week", "W-MON", "%G%V"),
        ("quarter", "QS", "%Y{q}"),
        ("day", "D", "%Y%m%d"),
        ("date", "D", "%y%m%d"),
        ("date", "D", "%m%d%Y"),
    ],
)
def test_digits_by_their_name(read, name, freq, spelling):
    assert_times(read({name: list(map(int, spelt(dates(freq), spelling)))}), dates(freq))


def test_measurements_of_a_dates_size_stay_measurements(read):
    random = np.random.default_rng(0)
    columns = {"a": random.integers(190_000, 210_000, ROWS), "b": 1.7e9 + np.arange(ROWS) * 61}
    table = read(columns | {"T": random.normal(size=ROWS)})
    assert (table.schema.time, table.columns) == ((), ["a", "b", "T", "y"])


@pytest.mark.parametrize("start", ["1960", "1966", "1998", "2021"])
@pytest.mark.parametrize("date_format", [None, "%m/%d/%y"])
def test_years_of_two_digits(read, start, date_format):
    times = dates("MS", start)
    table = read({"date": times.strftime("%m/%d/%y")}, date_format=date_format)
    assert_times(table, times)
    assert f"{start}-01-01 to" in table.notes[0]


HOURS, MINUTES, DAYS, MONTHS = dates("h"), dates("30min"), dates("D"), dates("MS")
QUARTERS, WEEKS = dates("QS"), dates("W-MON").isocalendar().astype(int)
ENDING = HOURS - pd.Timedelta(hours=1)
UNIX = HOURS.as_unit("s").astype("int64")
SPLIT = {
    "date and hour": (HOURS, {"date": HOURS.date, "hour": HOURS.hour}),
    "hours 1 to 24": (HOURS, {"date": ENDING.date, "Hour Ending": ENDING.hour + 1}),
    "24:00 apart": (HOURS, {"date": ENDING.date, "at": [f"{n + 1}:00" for n in ENDING.hour]}),
    "24:00": (HOURS, {"date": [f"{time.date()} {time.hour + 1:02}:00" for time in ENDING]}),
    "the clock first": (HOURS, {"time": HOURS.strftime("%I:%M %p"), "day": HOURS.date}),
    "hhmm": (MINUTES, {"date": MINUTES.date, "time": MINUTES.hour * 100 + MINUTES.minute}),
    "one day": (dates("min"), {"date": "2019-01-01", "time": dates("min").time}),
    "five parts": (
        MINUTES,
        {part: getattr(MINUTES, part) for part in ("day", "month", "year", "hour", "minute")},
    ),
    "short years": (DAYS, {"YY": DAYS.year % 100, "MM": DAYS.month, "DD": DAYS.day}),
    "month names": (MONTHS, {"Month": MONTHS.month_name(), "Year": MONTHS.year}),
    "periods": (MONTHS, {"year": MONTHS.year, "period": MONTHS.strftime("M%m")}),
    "quarters": (QUARTERS, {"year": QUARTERS.year, "quarter": QUARTERS.quarter}),
    "weeks": (WEEKS.index, {"year": WEEKS["year"].to_numpy(), "week": WEEKS["week"].to_numpy()}),
    "days of the year": (DAYS, {"YEAR": DAYS.year, "DOY": DAYS.day_of_year}),
    "a date and its parts": (DAYS, {"year": DAYS.year, "month": DAYS.month, "date": DAYS}),
    "a clock that is no part": (DAYS, {"date": DAYS.date, "sunrise": MINUTES.strftime("%H:%M")}),
    "Unix times": (HOURS, {"0": UNIX * 1000, "close_time": UNIX * 1000 + 3_599_999}),
    "a spreadsheet's days": (DAYS, {"Sale Date": 43_466 + np.arange(ROWS)}),
    "a decimal date": (
        MONTHS,
        {"year": MONTHS.year, "month": MONTHS.month, "decimal date": 2019 + np.arange(ROWS) / 12},
    ),
    "a second date": (DAYS, {"exported": "2020-01-01", "from": DAYS, "to": DAYS.shift(1)}),
}


@pytest.mark.parametrize("name", SPLIT)
def test_times_in_several_columns(read, name):
    times, columns = SPLIT[name]
    table = read(columns)
    assert_times(table, times)
    assert_times(read(columns, time=table.schema.time), times)


def test_parts_under_other_names(read):
    columns = {"a": HOURS.year, "b": HOURS.month, "c": HOURS.day, "d": HOURS.hour}
    assert_times(read(columns, time=list("abcd")), HOURS)


def test_a_minimum_is_no_minute(read):
    table = read({"date": HOURS.date, "hour": HOURS.hour, "min": np.arange(ROWS) % 9})
    assert table.columns == ["min", "y"]


def test_a_format_may_cover_two_columns(read):
    columns = {"date": HOURS.strftime("%d/%m/%Y"), "time": HOURS.strftime("%H:%M")}
    for date_format in "%d/%m/%Y", "%d/%m/%Y %H:%M":
        assert_times(read(columns, date_format=date_format), HOURS)


@pytest.mark.parametrize(
    ("zone", "spelling", "date_format"),
    [
        ("UTC", "%Y-%m-%d %H:%M:%S UTC", None),
        ("UTC", "%Y-%m-%dT%H:%M:%SZ", None),
        ("Europe/Berlin", "%Y%m%dT%H%M%S%z", None),
        ("Europe/Berlin", "%Y-%m-%d %H:%M %Z", None),
        ("Europe/Berlin", "%Y-%m-%d %H:%M Europe/Berlin", None),
        ("Europe/Berlin", "%Y-%m-%dT%H:%M%z[Europe/Berlin]", None),
        ("Europe/Berlin", "%a %b %d %H:%M:%S %z %Y", None),
        ("Europe/Berlin", "%d/%m/%Y %H:%M %z", "%d/%m/%Y %H:%M %z"),
        ("Europe/Berlin", "%d/%m/%Y %H:%M %Z", "%d/%m/%Y %H:%M %Z"),
        ("Asia/Kolkata", "%d %b %Y %H:%M GMT%z", None),
    ],
)
def test_zones(read, zone, spelling, date_format):
    times = dates("h", "2024-10-26", zone)
    table = read({"date": times.strftime(spelling)}, date_format=date_format)
    assert_times(table, times)
    assert table.futures(1)[0][0].utcoffset() == times[-1].utcoffset()


def test_elapsed_time_counts_seconds(read):
    assert_times(read({"elapsed": dates("5s").strftime("%H:%M:%S")}), range(0, 300, 5))


def one_wrong(times, spelling, cell):
    cells = spelt(times, spelling)
    return [*cells[:7], cell, *cells[8:]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (
            {"Month": [f"Mär {n}" for n in range(1950, 2010)]},
            "'Month': 'Mär 1950' .* --date-format",
        ),
        ({"x": [f"saison {n}/{n + 1}" for n in range(1950, 2010)]}, "'x': .* --time"),
        ({"Months": MONTHS.month_name()}, "'Months': 'January' is not a date"),
        ({"date": DAYS.strftime("%b-%d")}, "'date': 'Jan-01' has no year"),
        ({"date": MONTHS[:12].strftime("%y-%m-%d")}, "'date': .* --date-format"),
        ({"date": one_wrong(MONTHS, "%Y%m", "201913")}, "'date': '201913' is not a date"),
        ({"x": one_wrong(DAYS, "%Y%m%d", "20190230")}, "'x': '20190230' is not a date"),
        ({"date": one_wrong(HOURS, "%F %R", "2019-01-01 25:00")}, "has no time of day"),
        ({"date": one_wrong(HOURS, "%F %R CET", "2019-01-01 07:00 XYZ")}, "XYZ' has no time zone"),
        ({"date": one_wrong(HOURS, "%F %R+01:00", "2019-01-01 07:00")}, "has no time zone"),
        ({"year": 2019, "month": 2, "day": range(1, 31)}, "'day': 2019-2-29 is no date"),
        ({"date": spelt(DAYS[:30], "%Y%m%d") * 2}, "is repeated; .* --id"),
        ({"week": [*range(30)] * 2}, "'week': 0 is repeated; .* --id"),
    ],
    ids=range(13),
)
@pytest.mark.parametrize("target", [(), "y"])
def test_a_time_that_cannot_be_read_is_an_error(read, columns, message, target):
    with pytest.raises(ValueError, match=message):
        read(columns, target=target)


def test_the_time_can_be_declared_absent(read):
    table = read({"hour": HOURS.hour}, time="none")
    assert (table.columns, list(table.series[0].times)) == (["hour", "y"], list(range(ROWS)))
