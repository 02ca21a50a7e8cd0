"""From rows to series: their ids, their spans and their future."""

import numpy as np
import pandas as pd
import pytest

from tsfast.data.reading import read_table
from tsfast.data.series import Schema

from .reading import CLEAN, DAYS, Y, csv


def panel(**spans):
    parts = [pd.DataFrame({"id": id, "date": DAYS, "y": Y})[rows] for id, rows in spans.items()]
    return pd.concat(parts)


@pytest.mark.parametrize("names", [None, ["site", "day"]])
def test_a_multiindex_names_the_series(names):
    index = pd.MultiIndex.from_product([["a", "b"], DAYS], names=names)
    table = read_table(pd.DataFrame({"y": np.r_[Y, Y + 99]}, index), Schema())
    assert [(one.id, one.values[0, 0]) for one in table.series] == [("a", 40), ("b", 139)]
    assert table.index(table.futures(1))[1] == ("b", pd.Timestamp("2024-01-31"))


def test_ids_are_trimmed(read):
    frame = panel(a=slice(None)).assign(id=["North", "North ", " North"] * 10)
    for table in read(csv(frame), id="id"), read_table(frame, Schema(id="id")):
        assert [(one.id, len(one)) for one in table.series] == [("North", 30)]


def test_several_id_columns():
    ids = [("a/b", "c", 1), ("a", "b/c", 1), ("a", "b/c", 2)]
    frame = pd.concat(
        pd.DataFrame({"p": p, "q": q, "r": r, "date": DAYS, "y": Y + n})
        for n, (p, q, r) in enumerate(ids)
    )
    table = read_table(frame.sample(frac=1, random_state=0), Schema(id=["p", "q", "r"]))
    assert {one.id: one.values[0, 0] for one in table.series} == {
        id: 40 + n for n, id in enumerate(ids)
    }
    assert len({one.key for one in table.series}) == 3
    index = table.index(table.futures(2))
    assert index.names == ["p", "q", "r", "date"]
    assert index[1] == (*table.series[0].id, pd.Timestamp("2024-02-01"))


def test_short_late_and_empty_series_are_named_and_stop_nothing():
    frame = panel(full=slice(None), one=slice(29, 30), old=slice(20), late=slice(None), no=slice(5))
    frame["y"] = frame["y"].mask(
        (frame["id"] == "no") | (frame["id"] == "late") & (frame.index < 9)
    )
    table = read_table(frame, Schema(id="id"))
    assert {one.key: len(one) for one in table.series} == {
        "full": 30,
        "late": 21,
        "old": 20,
        "one": 1,
    }
    assert table.keep([len(one) > 1 for one in table.series], "with one row").notes == [
        "left out 1 series without any value: 'no'",
        "the rows of 1 series end before 2024-01-30: 'old'",
        "left out 1 series with one row: 'one'",
    ]
    assert [axis[0].day for axis in table.futures(1)] == [31, 31, 21, 31]


def test_last_rows_without_targets_are_the_future(read):
    frame = pd.DataFrame({"date": DAYS, "y": Y, "price": -Y, "feast": ""})
    frame.loc[[3, 26, 27, 28, 29], "y"] = np.nan
    frame.loc[[1, 28], "feast"] = "New Year"
    table = read(csv(frame), known="price", holiday="feast")
    (series,) = table.series
    assert (table.columns, len(series)) == (["y"], 26)
    assert list(series.future.times) == list(DAYS[26:]) == list(table.futures(4)[0])
    assert series.future.holiday.tolist() == [False, False, True, False]
    np.testing.assert_array_equal(np.r_[series.known, series.future.known][:, 0], -Y)
    assert table.notes == [
        "1 missing value is filled from the past and left out of loss and metrics"
    ]
    assert table.summary() == (
        "time 'date', steps of 1 day, 2024-01-01 to 2024-01-26; 1 series, 26 rows and 4 more "
        "without targets; column 'y'; known 'price'; holiday 'feast'"
    )


def test_ids_without_a_time():
    table = read_table(pd.DataFrame({"id": [1, 2] * 3, "y": range(6)}), Schema(id="id"))
    assert [one.values[:, 0].tolist() for one in table.series] == [[0, 2, 4], [1, 3, 5]]
    assert [list(axis) for axis in table.futures(1)] == [[3], [3]]
    assert table.summary().startswith("no time column: rows are steps; 2 series by 'id'")


def test_a_holiday_column_that_names_every_day(read):
    with pytest.raises(ValueError, match="'work' names a holiday, as most rows do"):
        read(csv(CLEAN.assign(kind=["work"] * 89 + ["feast"])), holiday="kind")


@pytest.mark.parametrize("series", [31, 32, 33])
def test_dates_in_digits_among_many_series(series):
    frame = pd.concat(panel(**{f"s{n}": slice(None)}) for n in range(series))
    frame = frame.assign(d=frame.pop("date").dt.strftime("%Y%m%d").astype(int))
    assert read_table(frame, Schema(id="id")).columns == ["y"]


@pytest.mark.parametrize("dated", [True, False])
@pytest.mark.parametrize("id", [(), "id"])
def test_concatenated_frames(dated, id):
    frame = pd.concat({name: panel(**{name: slice(None)}) for name in "ab"})
    frame = frame.drop(columns=["id"] * (not id) + ["date"] * (not dated))
    table = read_table(frame, Schema(id=id))
    assert table.columns == ["y"]
    assert [(one.id, len(one)) for one in table.series] == [("a", 30), ("b", 30)]
