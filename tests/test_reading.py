"""Files as people save them give the clean file's table, or a message that names the cause."""

import io

import numpy as np
import pandas as pd
import pytest

from tsfast.data.files import write_csv
from tsfast.data.options import Spelling
from tsfast.data.reading import read_table
from tsfast.data.samples import read_samples
from tsfast.data.series import Schema

from .reading import CLEAN, DATES, DAYS, Y, assert_clean, csv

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


def test_names_match_in_any_case(read):
    table = read(csv().replace("date,load", "Date,LOAD"), time="date", target=["load", "price"])
    assert_clean(table)
