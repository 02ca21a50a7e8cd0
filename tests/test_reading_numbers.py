"""Numbers as people spell them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tsfast.data.reading import read_table
from tsfast.data.series import Schema

from .reading import DAYS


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


def test_a_decimal_comma_in_one_column_settles_the_points_of_another(read):
    assert read('a,b\n1.146,"2,5"\n848,"3,5"\n').series[0].values[0].tolist() == [1146, 2.5]


def test_the_point_in_a_month_settles_no_number(read):
    with pytest.raises(ValueError, match="pass --decimal"):
        read("Monat;y\n01.2024;848\n02.2024;1.146\n03.2024;990\n")
