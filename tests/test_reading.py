"""Files as people save them give the clean file's table, or a message that names the cause."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tsfast.data import windows
from tsfast.data.files import write_csv
from tsfast.data.grid import Clock
from tsfast.data.options import Spelling
from tsfast.data.reading import read_table
from tsfast.data.samples import read_samples
from tsfast.data.series import Schema, Series
from tsfast.data.splits import Scaler, split_rows

DATES = pd.date_range("2024-01-30 20:00", periods=90, freq="h")
CLEAN = pd.DataFrame(
    {"date": DATES, "load": np.arange(90) * 31.25 - 100.5, "price": np.arange(90) % 7}
)


@pytest.fixture
def read(tmp_path):
    def run(text, **schema):
        (path := tmp_path / "data [1].csv").write_bytes(text.encode())
        return read_table(path, Schema(**schema))

    return run


def csv(frame=CLEAN, **options):
    return frame.to_csv(index=False, **options)


def assert_clean(table, dated=True):
    (series,) = table.series
    assert table.columns == ["load", "price"]
    np.testing.assert_array_equal(series.values, CLEAN[["load", "price"]])
    assert list(series.times) == list(DATES if dated else range(90))


SPELLINGS = {
    "clean": csv(),
    "time under another name, last": csv(
        CLEAN.rename(columns={"date": "when"})[["load", "price", "when"]]
    ),
    "semicolons and decimal commas": csv(sep=";", decimal=","),
    "tabs": csv(sep="\t"),
    "byte-order mark and CRLF": "\ufeff" + csv(lineterminator="\r\n"),
    "empty rows": csv().replace("\n", "\n\n,,\n", 3) + ",,\n\n",
    "title": "Plant 7, exported\n\n" + csv(),
    "padded title": "Plant 7;;\n;;\n" + csv(sep=";"),
    "trailing separators": csv().replace("\n", ",\n"),
    "spaces": csv().replace(",", ", "),
    "all quoted": csv(quoting=1),
    "thousands": csv(CLEAN.assign(load=CLEAN["load"].map("{:,.2f}".format))),
    "thousands with dots": csv(
        CLEAN.assign(
            load=CLEAN["load"].map(lambda x: f"{x:_.2f}".replace(".", ",").replace("_", "."))
        ),
        sep=";",
    ),
    "pandas' index": CLEAN.to_csv(),
    "a constant text column": csv(CLEAN.assign(unit="MW")),
    "date and time apart": csv(CLEAN.assign(date=DATES.date, time=DATES.time)),
    "unix seconds": csv(CLEAN.assign(date=DATES.as_unit("s").astype("int64"))),
    "unsorted": csv(CLEAN.sample(frac=1, random_state=0)),
    "midnight without a clock": csv().replace(" 00:00:00", ""),
    **{
        spelling: csv(date_format=spelling)
        for spelling in (
            "%d.%m.%Y %H:%M",
            "%m/%d/%Y %I:%M %p",
            "%d/%m/%y %H:%M",
            "%Y%m%d%H%M",
            "%d %b %Y %H:%M",
            "%Y/%m/%d %H:%M",
            "%Y-%m-%dT%H:%M:%S.000",
        )
    },
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(read, name):
    assert_clean(read(SPELLINGS[name]))


@pytest.mark.parametrize("suffix", [".csv.gz", ".csv.bz2", ".csv.xz", ".csv.zip", ".parquet"])
def test_containers(tmp_path, suffix):
    path = tmp_path / f"data{suffix}"
    (CLEAN.to_parquet if suffix == ".parquet" else CLEAN.to_csv)(path, index=False)
    assert_clean(read_table(path, Schema()))
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="cannot read"):
        read_table(path, Schema())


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


def test_without_time_or_header(read):
    assert_clean(read(csv(CLEAN.drop(columns="date"))), dated=False)
    assert read(csv(header=False)).series[0].values.shape == (90, 2)
    assert read("date,0,1\n" + csv(header=False)).columns == ["0", "1"]
    assert read("0,1\n5,6\n7,8\n").series[0].values.tolist() == [[5, 6], [7, 8]]
    assert read("v\n1,5\n2,5\n3,25\n", decimal=",").series[0].values.tolist() == [
        [1.5],
        [2.5],
        [3.25],
    ]


def changed(row, column, value):
    frame = CLEAN.astype(object)
    frame.loc[row, column] = value
    return csv(frame)


ONE_DAY = CLEAN[:12].assign(date=pd.date_range("2024-02-01", periods=12, freq="h"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (changed(0, "load", "error"), "line 2, column 'load': 'error' is not a finite number"),
        (changed(70, "price", "inf"), "line 72, column 'price': 'inf' is not a finite"),
        (changed(5, "date", DATES[4]), "line 7, column 'date': 2024-01-31 00:00:00 is repeated"),
        (changed(5, "date", "soon"), "line 7, column 'date': 'soon' is not a date"),
        (changed(5, "date", None), "line 7, column 'date': the time is missing"),
        (changed(5, "date", "2024-01-31 01:25:00"), "line 7.* does not fit steps of 1 hour"),
        (changed(89, "date", "2924-01-01 00:00:00"), "line 91.* too many to fill"),
        (changed(89, "price", "1,2").replace('"', ""), "line 91 has more than 3 fields"),
        (csv(pd.concat([CLEAN, CLEAN])), "is repeated; for several series .* --id"),
        (csv(CLEAN.assign(site=["a", "b"] * 45)), "column 'site': 'a' is not a number; .*--target"),
        (csv(ONE_DAY, date_format="%d/%m/%Y %H:%M"), "day or the month first; pass --date-format"),
        ("a;b\n1,234;5\n2,345;6\n", "decimals or thousands; pass --decimal"),
        ("v\n1,5\n2,5\n3,25\n", "pass --decimal ,"),
        ("date,a,a\n" + csv(header=False), "2 columns are named 'a'"),
        ("", "no rows"),
    ],
    ids=range(15),
)
def test_errors_name_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_options_settle_what_is_ambiguous(read):
    table = read(csv(ONE_DAY, date_format="%d/%m/%Y %H:%M"), date_format="%d/%m/%Y %H:%M")
    assert table.series[0].times[0] == pd.Timestamp("2024-02-01")
    assert read("a;b\n1,234;5\n2,345;6\n", decimal=".").series[0].values[0, 0] == 1234
    assert read(csv(CLEAN.assign(site=["a", "b"] * 45)), target=["price"]).columns == ["price"]


def test_gaps_and_blanks_are_counted(read):
    table = read(csv(CLEAN.assign(price=CLEAN["price"].mask(CLEAN.index == 3)).drop([10, 11])))
    assert list(table.series[0].times) == list(DATES)
    assert np.argwhere(np.isnan(table.series[0].values)).tolist() == [
        [3, 1],
        [10, 0],
        [10, 1],
        [11, 0],
        [11, 1],
    ]
    assert [note.split()[0] for note in table.notes] == ["2", "5"]


@pytest.mark.parametrize(
    "frequency", ["250ms", "15min", "h", "D", "B", "W", "MS", "ME", "QS", "YE", "28D"]
)
@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_the_grid_continues(frequency, zone):
    dates = pd.date_range("2024-02-05", periods=70, freq=frequency, tz=zone)
    table = read_table(pd.DataFrame({"v": np.arange(50.0)}, dates[:50]).drop(dates[7]), Schema())
    (series,) = table.series
    assert list(series.times) == list(dates[:50])
    assert list(table.step.axis(series.times[-1], np.arange(1, 21))) == list(dates[50:])


@pytest.mark.parametrize("with_offsets", [False, True])
@pytest.mark.parametrize("start", ["2024-03-30", "2024-10-26"])
def test_daylight_saving(read, with_offsets, start):
    dates = pd.date_range(start, periods=200, freq="30min", tz="Europe/Berlin")
    table = read(
        csv(
            pd.DataFrame(
                {"t": dates if with_offsets else dates.tz_localize(None), "v": np.arange(200)}
            )
        )
    )
    (series,) = table.series
    if with_offsets:
        assert list(series.times) == list(dates)
        assert series.times[-1].utcoffset() == dates[-1].utcoffset()
    elif start == "2024-03-30":
        assert table.notes[0] == "2 steps had no row"
    else:
        assert table.notes[0].startswith("2 rows that daylight saving repeats")
        assert series.values[51:55, 0].tolist() == [51, 53, 54, 56]


def test_a_clocks_jitter_is_no_error():
    jitter = pd.to_timedelta(np.random.default_rng(0).integers(-20, 20, 90), "s")
    table = read_table(CLEAN.assign(date=DATES + jitter), Schema())
    assert table.step == Clock(size=3600)
    np.testing.assert_array_equal(table.series[0].values, CLEAN[["load", "price"]])


def test_long_files(read):
    frame = pd.concat([CLEAN.assign(site="NA"), CLEAN[5:].assign(site="007", load=0)]).sort_values(
        "date"
    )
    first, second = read(csv(frame), id="site").series
    assert (first.id, len(first), first.values[:, 0].any()) == ("007", 85, False)
    np.testing.assert_array_equal(second.values, CLEAN[["load", "price"]])


def test_samples(tmp_path):
    (path := tmp_path / "ucr.txt").write_text(
        "   2.0000000e+00  -6.4e-01   1.0  3\n   1.0000000e+00   5.0e-01  NaN  4\n"
    )
    values, labels, _ = read_samples(path, None, Spelling())
    np.testing.assert_array_equal(values, [[-0.64, 1, 3], [0.5, np.nan, 4]])
    assert labels == ["2", "1"]
    path.write_text("a,b,class\n1,2,up\n3,4,down\n")
    assert read_samples(path, None, Spelling()).labels == ["up", "down"]


def test_formulas_stay_text_and_read_back(read):
    frame = pd.DataFrame(
        {"=SUM(A1)": [1.0, -2], "<b>": [3, 4]}, pd.Index(["@a", "-5"], name="site")
    )
    write_csv(frame, text := io.StringIO())
    assert text.getvalue() == "site,'=SUM(A1),<b>\n'@a,1,3\n-5,-2,4\n"
    assert read(text.getvalue(), id="site").columns == ["=SUM(A1)", "<b>"]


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
