"""Frames and arrays give the table that their file would."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from tsfast.data.reading import read_table
from tsfast.data.series import Schema

from .reading import CLEAN, DATES, DAYS, Y, assert_clean

FRAMES = {
    "Arrow's types": lambda: CLEAN.convert_dtypes(dtype_backend="pyarrow"),
    "Arrow's types in the index": lambda: (
        CLEAN.convert_dtypes(dtype_backend="pyarrow").set_index("date").rename_axis(None)
    ),
    "intervals": lambda: CLEAN.drop(columns="date").set_axis(
        pd.IntervalIndex.from_arrays(DATES, DATES.shift())
    ),
    "nullable types": CLEAN.convert_dtypes,
    "objects": lambda: CLEAN.astype(object),
    "categories": lambda: CLEAN.astype("category"),
    "text": lambda: CLEAN.astype(str),
    "text in an unnamed index": lambda: CLEAN.set_index(DATES.astype(str)).drop(columns="date"),
    "rows of an earlier frame": lambda: CLEAN.set_axis(np.arange(90) * 3),
    "two levels of names": lambda: pd.concat({"Z": CLEAN.set_index("date")}, axis=1).swaplevel(
        axis=1
    ),
    "an Arrow table": lambda: pa.Table.from_pandas(CLEAN),
    "Polars": lambda: pytest.importorskip("polars").from_pandas(CLEAN),
}


def test_frames_and_arrays(tmp_path):
    for frame in (
        CLEAN,
        CLEAN.set_index("date"),
        CLEAN.set_index(DATES.to_period()).drop(columns="date"),
    ):
        assert_clean(read_table(frame, Schema()))
    np.save(tmp_path / "a.npy", np.arange(5.0))
    (series,) = read_table(tmp_path / "a.npy", Schema()).series
    assert isinstance(series.values, np.memmap)
    assert series.values.shape == (5, 1)
    np.save(tmp_path / "b.npy", np.array([{}]))
    with pytest.raises(ValueError, match="Python objects"):
        read_table(tmp_path / "b.npy", Schema())


@pytest.mark.parametrize("name", FRAMES)
def test_frames(name):
    assert_clean(read_table(FRAMES[name](), Schema()))


def test_a_date_index_wins_over_a_column_named_time():
    table = read_table(pd.DataFrame({"y": Y, "time": Y % 7}, DAYS), Schema())
    assert (table.columns, list(table.series[0].times)) == (["y", "time"], list(DAYS))


def test_truth_with_blanks_in_a_frame():
    frame = pd.DataFrame({"a": [True, None, False], "b": pd.array([True, None, False])})
    np.testing.assert_array_equal(
        read_table(frame, Schema()).series[0].values.T, [[1, np.nan, 0]] * 2
    )


def test_an_index_of_dates_is_never_dropped():
    digits = pd.DataFrame({"y": Y}, DAYS.strftime("%Y%m%d").astype(int))
    assert list(read_table(digits, Schema()).series[0].times) == list(DAYS)
    with pytest.raises(ValueError, match="'Mär 1990' is not a date"):
        read_table(pd.DataFrame({"y": Y}, [f"Mär {1990 + n}" for n in range(30)]), Schema())


def test_an_index_of_dates_and_hours():
    frame = CLEAN.assign(date=DATES.normalize(), hour=DATES.hour).set_index(["date", "hour"])
    assert_clean(read_table(frame, Schema()))
