"""Splits, scaling and windows."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tsfast.data import windows
from tsfast.data.reading import read_table
from tsfast.data.series import Schema, Series
from tsfast.data.splits import Scaler, split_rows


def test_splits():
    assert split_rows(1000, None, 96, 24) == (700, 800, 1000)
    assert split_rows(384, None, 96, 96) == (192, 288, 384)
    assert split_rows(17420, (8640, 2880, 2880), 96, 96) == (8640, 11520, 14400)
    assert split_rows(1000, (0.6, 0.2, 0.2), 96, 24) == (600, 800, 1000)
    with pytest.raises(ValueError, match=r"need at least 384 rows.* has 150"):
        split_rows(150, None, 96, 96)
    with pytest.raises(ValueError, match="at least 24 validation rows; the split gives 10"):
        split_rows(1000, (900, 10, 90), 96, 24)


def test_scaling_keeps_small_changes_on_a_large_level():
    values = np.stack([1e9 + np.arange(100) * 0.01, np.full(100, 7.0)], 1)
    scaler = Scaler.of(Series(values, pd.RangeIndex(100)), ["level", "constant"])
    assert len(np.unique(scaler.apply(values)[:, 0])) == 100
    np.testing.assert_allclose(scaler.undo(scaler.apply(values)), values, rtol=0, atol=1e-6)


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=3),
    st.integers(1, 8),
    st.integers(1, 5),
    st.integers(0, 12),
)
def test_windows_never_cross_series(lengths, lookback, horizon, start):
    series = [
        Series(100.0 * n + np.arange(size)[:, None], pd.RangeIndex(size))
        for n, size in enumerate(lengths)
    ]
    store = windows.Store(
        series, [Scaler(np.zeros(1), np.ones(1))] * len(series), torch.device("cpu")
    )
    found = windows.Windows(
        store, [(n, start, size) for n, size in enumerate(lengths)], lookback, horizon
    )
    batch = found[torch.arange(len(found))]
    expected = [
        list(range(100 * n + t - lookback, 100 * n + t + horizon))
        for n, size in enumerate(lengths)
        for t in range(max(start, lookback), size - horizon + 1)
    ]
    assert torch.cat([batch.x, batch.y], 1)[..., 0].tolist() == expected


@pytest.mark.parametrize("on_disk", [False, True])
def test_blanks_are_filled_from_the_past(tmp_path, monkeypatch, on_disk):
    np.save(tmp_path / "a.npy", [np.nan, 2, np.nan, 4, np.nan, 6])
    monkeypatch.setattr(windows, "MAX_LOADED", 0 if on_disk else 100)
    series = read_table(tmp_path / "a.npy", Schema()).series
    store = windows.Store(series, [Scaler(np.zeros(1), np.ones(1))], torch.device("cpu"))
    values, observed, _ = store.gather(torch.tensor([0]), 5)
    assert (store.values is None) == on_disk
    assert values.flatten().tolist() == [0, 2, 2, 4, 4]
    assert observed.flatten().tolist() == [False, True, False, True, False]
