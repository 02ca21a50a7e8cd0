"""Files as people save them give the clean file's table, or a message that names the cause."""

import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tsfast.data.files import write_csv
from tsfast.data.options import Spelling
from tsfast.data.reading import read_table
from tsfast.data.samples import read_samples
from tsfast.data.series import Schema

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
        (csv(CLEAN.assign(date=None)), "line 2, column 'date': the time is missing"),
        (changed(40, "price", "Q").replace("Q", '"6'), "line 42 opens a quote that is never"),
    ],
    ids=range(17),
)
def test_errors_name_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_options_settle_what_is_ambiguous(read):
    table = read(csv(ONE_DAY, date_format="%d/%m/%Y %H:%M"), date_format="%d/%m/%Y %H:%M")
    assert table.series[0].times[0] == pd.Timestamp("2024-02-01")
    assert read("a;b\n1,234;5\n2,345;6\n", decimal=".").series[0].values[0, 0] == 1234
    assert read(csv(CLEAN.assign(site=["a", "b"] * 45)), target=["price"]).columns == ["price"]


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


DAYS = pd.date_range("2024-01-01", periods=30)
Y = np.arange(30) * 1.5 + 40
BODY = "".join(f"{day:%Y-%m-%d},{y},{2 * y}\n" for day, y in zip(DAYS, Y, strict=True))
HEADERS = {
    "units": "date,temp,flow\nUTC,degC,m3/s\n",
    "units in words": "date,temp,flow\nlocal,Celsius,litres\n",
    "some units": "date,temp,flow\n,[C],\n",
    "no units": "date,temp,flow\n,-,-\n",
    "column types": "# a gauge\ndate,temp,flow\n20d,14n,14n\n",
    "a logger's four rows": '"TOA5","Mast","CR1000"\ndate,temp,flow\nTS,C,l/s\n,Avg,Tot\n',
    "a long comment": "# remark, with; marks\n" * 500 + "date,temp,flow\n",
    "a comment as wide as the data": "# time,of,export\ndate,temp,flow\n",
    "keys and values": "Station,Berlin\nHeight,34\nFrom,2024-01-01\ndate,temp,flow\n",
    "a table of facts": "site,time zone,height\nA,-7,Berlin\n5,5,5\ndate,temp,flow\n",
    "pandas' levels": "Price,temp,flow\nTicker,ZZZ,ZZZ\ndate,,\n",
    "a heading above": ",Measured,\ndate,temp,flow\n",
    "a name below": ",temp,flow\ndate,,\n",
    "Excel's hint": "sep=,\ndate,temp,flow\n",
}


@pytest.mark.parametrize("name", HEADERS)
def test_headers(read, name):
    table = read(HEADERS[name] + BODY)
    assert (table.schema.time, table.columns) == (("date",), ["temp", "flow"])
    np.testing.assert_array_equal(table.series[0].values, np.stack([Y, 2 * Y], 1))


@pytest.mark.parametrize(
    ("header", "names"),
    [
        (
            "P,Close,Close,Open,Open\nT,A,B,A,B\nDate,,,,\n",
            ["Close A", "Close B", "Open A", "Open B"],
        ),
        (",North,,South,\ndate,lo,hi,lo,hi\n", ["North lo", "North hi", "South lo", "South hi"]),
        ('date,"a\nb",c,d,e\n', ["a\nb", "c", "d", "e"]),
    ],
)
def test_names_from_several_rows(read, header, names):
    assert read(header + BODY.replace("\n", ",1,2\n")).columns == names


@pytest.mark.parametrize(
    "footer", ["Source: an office\n", "\nTotal,1,2\n", "Exported from somewhere on 2024-02-01,,\n"]
)
def test_rows_below_the_data(read, footer):
    table = read("date,temp,flow\n" + BODY + footer)
    assert len(table.series[0]) == 30
    assert table.notes[0].startswith("ignored the rows below the data")


def test_short_rows_keep_their_place_and_lines_their_number(read):
    lines = ("date,temp,flow\n" + BODY).splitlines()
    lines[3] = "2024-01-03,7"
    lines[10:10] = ["", "# a remark", "  "]
    values = read("\n".join(lines)).series[0].values
    np.testing.assert_array_equal(values[1:4], [[41.5, 83], [7, np.nan], [44.5, 89]])
    lines[20] += "x"
    with pytest.raises(ValueError, match="line 21, column 'flow'"):
        read("\n".join(lines))


def column(*cells, separator=";"):
    rows = (f"{day:%Y-%m-%d}{separator}{cell}\n" for day, cell in zip(DAYS, cells, strict=False))
    return f"date{separator}y\n" + "".join(rows)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["$50.0", "-$3", "$-4", "$1,234.5", "($2.5)"], [50, -3, -4, 1234.5, -2.5]),
        (["50,0 €", "1.234,5 €", "7 €"], [50, 1234.5, 7]),
        (["50%", "2.5 %", "-1%"], [50, 2.5, -1]),
        (["1 234,5", "2\u00a0000", "\u22123,5", "12,5-"], [1234.5, 2000, -3.5, -12.5]),
        (["1'234.5", "12,34,567.5", "1e3"], [1234.5, 1234567.5, 1000]),
        (["848", "1.146", "1.200.000"], [848, 1146, 1200000]),
        (["'-1'", "'1'", "'2'"], [-1, 1, 2]),
        (["848", "1.146", "0.125"], [848, 1.146, 0.125]),
        (["1", ".", "..", "n.a.", "#N/A", ":", "2"], [1, *[np.nan] * 5, 2]),
        (["True", "", "FALSE", "yes", "no"], [1, np.nan, 0, 1, 0]),
    ],
)
def test_numbers(read, cells, numbers):
    np.testing.assert_array_equal(read(column(*cells)).series[0].values[:, 0], numbers)


@pytest.mark.parametrize("separator", [";", "\t"])
def test_a_point_before_three_digits_is_ambiguous(read, separator):
    text = column(848, "1.146", 990, "1.020", separator=separator)
    with pytest.raises(ValueError, match=r"line 3, column 'y': '1.146' .* pass --decimal"):
        read(text)
    assert read(text, decimal=",").series[0].values[1, 0] == 1146
    assert read(text, decimal=".").series[0].values[1, 0] == 1.146
    with_evidence = text.replace("\n", f"{separator}0,5\n").replace("0,5", "z", 1)
    assert read(with_evidence).series[0].values[1].tolist() == [1146, 0.5]


@pytest.mark.parametrize("cells", [("$1", "$2", "3 €"), ("1,5", "2,5", "3.5"), ("1", "2", "3K")])
def test_a_column_keeps_to_one_spelling(read, cells):
    with pytest.raises(ValueError, match=f"line 4, column 'y': '{cells[2]}'".replace("$", r"\$")):
        read(column(*cells))


def test_more_markers_of_missing_values(read):
    table = read(column(1, -999, "-999.0", "closed", 2), missing=[-999, "closed"])
    np.testing.assert_array_equal(table.series[0].values[:, 0], [1, np.nan, np.nan, np.nan, 2])
    assert np.isnan(read_table(np.array([1, -999, 2]), Schema(missing=-999)).series[0].values[1])


@given(
    st.lists(st.integers(-(10**9), 10**9), min_size=3, max_size=30),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.sampled_from(["{}", "${}", "{} €", "{}%"]),
)
def test_any_amounts_read_back(tmp_path_factory, cents, marks, sign):
    spelt = [f"{n / 100:,.2f}".translate(str.maketrans(",.", marks)) for n in cents]
    path = tmp_path_factory.mktemp("amounts") / "a.csv"
    path.write_text(column(*map(sign.format, spelt)), "utf-8")
    assert read_table(path, Schema()).series[0].values[:, 0].tolist() == [n / 100 for n in cents]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encodings(tmp_path, encoding):
    (path := tmp_path / "a.csv").write_text("date,T (°C),b\n" + BODY, encoding)
    with pytest.raises(ValueError, match="not UTF-8 text; pass --encoding"):
        read_table(path, Schema())
    assert read_table(path, Schema(encoding=encoding)).columns == ["T (°C)", "b"]


def test_workbooks(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        CLEAN.to_excel(book, sheet_name="plain", index=False)
        CLEAN.to_excel(book, sheet_name="titled", index=False, startrow=3, startcol=1)
        book.sheets["titled"]["A1"] = "Plant 7"
        CLEAN.to_excel(book, sheet_name="broken", index=False, startrow=2)
        book.sheets["broken"]["B9"] = "error"
    assert_clean(read_table(path, Schema()))
    assert_clean(read_table(path, Schema(sheet="titled")))
    with pytest.raises(ValueError, match="row 9, column 'load': 'error'"):
        read_table(path, Schema(sheet="broken"))
    with pytest.raises(ValueError, match="'other'"):
        read_table(path, Schema(sheet="other"))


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


@pytest.mark.parametrize("names", [None, ["site", "day"]])
def test_a_multiindex_names_the_series(names):
    index = pd.MultiIndex.from_product([["a", "b"], DAYS], names=names)
    table = read_table(pd.DataFrame({"y": np.r_[Y, Y + 99]}, index), Schema())
    assert [(one.id, one.values[0, 0]) for one in table.series] == [("a", 40), ("b", 139)]
    assert table.index(table.futures(1))[1] == ("b", pd.Timestamp("2024-01-31"))


def panel(**spans):
    parts = [pd.DataFrame({"id": id, "date": DAYS, "y": Y})[rows] for id, rows in spans.items()]
    return pd.concat(parts)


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


def test_a_decimal_comma_in_one_column_settles_the_points_of_another(read):
    assert read('a,b\n1.146,"2,5"\n848,"3,5"\n').series[0].values[0].tolist() == [1146, 2.5]


def test_names_match_in_any_case(read):
    table = read(csv().replace("date,load", "Date,LOAD"), time="date", target=["load", "price"])
    assert_clean(table)


def test_a_holiday_column_that_names_every_day(read):
    with pytest.raises(ValueError, match="'work' names a holiday, as most rows do"):
        read(csv(CLEAN.assign(kind=["work"] * 89 + ["feast"])), holiday="kind")


def test_an_index_of_dates_is_never_dropped():
    digits = pd.DataFrame({"y": Y}, DAYS.strftime("%Y%m%d").astype(int))
    assert list(read_table(digits, Schema()).series[0].times) == list(DAYS)
    with pytest.raises(ValueError, match="'Mär 1990' is not a date"):
        read_table(pd.DataFrame({"y": Y}, [f"Mär {1990 + n}" for n in range(30)]), Schema())


@pytest.mark.parametrize("series", [31, 32, 33])
def test_dates_in_digits_among_many_series(series):
    frame = pd.concat(panel(**{f"s{n}": slice(None)}) for n in range(series))
    frame = frame.assign(d=frame.pop("date").dt.strftime("%Y%m%d").astype(int))
    assert read_table(frame, Schema(id="id")).columns == ["y"]


def test_the_point_in_a_month_settles_no_number(read):
    with pytest.raises(ValueError, match="pass --decimal"):
        read("Monat;y\n01.2024;848\n02.2024;1.146\n03.2024;990\n")


@pytest.mark.parametrize("dated", [True, False])
@pytest.mark.parametrize("id", [(), "id"])
def test_concatenated_frames(dated, id):
    frame = pd.concat({name: panel(**{name: slice(None)}) for name in "ab"})
    frame = frame.drop(columns=["id"] * (not id) + ["date"] * (not dated))
    table = read_table(frame, Schema(id=id))
    assert table.columns == ["y"]
    assert [(one.id, len(one)) for one in table.series] == [("a", 30), ("b", 30)]


def test_an_index_of_dates_and_hours():
    frame = CLEAN.assign(date=DATES.normalize(), hour=DATES.hour).set_index(["date", "hour"])
    assert_clean(read_table(frame, Schema()))
