"""The clean table that the tests of reading spell in many ways."""

import numpy as np
import pandas as pd

DATES = pd.date_range("2024-01-30 20:00", periods=90, freq="h")
CLEAN = pd.DataFrame(
    {"date": DATES, "load": np.arange(90) * 31.25 - 100.5, "price": np.arange(90) % 7}
)
DAYS = pd.date_range("2024-01-01", periods=30)
Y = np.arange(30) * 1.5 + 40


def csv(frame=CLEAN, **options):
    return frame.to_csv(index=False, **options)


def assert_clean(table, dated=True):
    (series,) = table.series
    assert table.columns == ["load", "price"]
    np.testing.assert_array_equal(series.values, CLEAN[["load", "price"]])
    assert list(series.times) == list(DATES if dated else range(90))
