"""Which of a text file's first rows name its columns."""

import collections
import itertools
import re
from collections.abc import Iterable
from typing import NamedTuple

from .numerals import MISSING, looks_like_number

_TIME_WORD = re.compile(r"(?i)date|datum|time|zeit|period|month|year|\bday\b")
_UNIT = re.compile(r"[\[(].*[\])]|.*[/%°].*|(?i:utc|deg.?[cfk]|[kmg]?wh?|[ckm]?m|k?g|h?pa|usd|eur)")
_DATE = re.compile(r"\d\D+\d|\d{4}|^[A-Za-z]{3}\W\d\d$")


class Row(NamedTuple):
    cells: list[str]
    line: int  # the number of its last line
    block: int  # how many empty rows stand above it


def kind_of(cell: str) -> str | None:
    if cell in MISSING:
        return None
    if looks_like_number(cell):
        return "number"
    return "date" if _DATE.search(cell) else "text"


def _commonest_kind(cells: Iterable[str]) -> str | None:
    kinds = list(filter(None, map(kind_of, cells)))
    return max(dict.fromkeys(kinds), key=kinds.count, default=None)


class Shape:
    """What the rows of data have in common."""

    def __init__(self, sample: list[list[str]]) -> None:
        self.width = collections.Counter(map(len, sample)).most_common(1)[0][0]
        enough = max(5, 2000 // self.width)  # a wide table tells with few rows
        self.sample = [cells for cells in sample if len(cells) == self.width][-enough:]
        self.kinds = list(map(_commonest_kind, zip(*self.sample, strict=True)))
        # Separators may end the data's lines and not the header's.
        self.used = max((n + 1 for n, kind in enumerate(self.kinds) if kind), default=1)

    def fits(self, cells: list[str]) -> bool:
        return len(cells) >= self.used and not any(cells[self.width + 1 :])

    def compare(self, cells: list[str]) -> tuple[int, int]:
        """How many of the cells in columns of numbers and dates are like the data, and unlike."""
        verdicts = [
            kind == usual
            for kind, usual in zip(map(kind_of, cells), self.kinds, strict=False)
            if kind and usual in ("number", "date")
        ]
        return sum(verdicts), len(verdicts) - sum(verdicts)


class _Above(NamedTuple):
    """A row above the first that is clearly data."""

    row: Row
    fits: bool
    like: int
    unlike: int


def _rows_above_data(rows: Iterable[Row], shape: Shape) -> list[_Above]:
    above, values = list[_Above](), 0
    for row in rows:
        like, unlike = shape.compare(row.cells)
        filled = list(filter(None, row.cells))
        if not above and len(filled) > 1 and filled == list(map(str, range(len(filled)))):
            like, unlike = 0, len(filled)  # pandas' names for an array's columns
        if shape.fits(row.cells) and like and not unlike:
            break
        # Like an empty row, one with values ends a block of remarks.
        row = row._replace(block=row.block + values)
        above.append(_Above(row, shape.fits(row.cells), like, unlike))
        values += bool(like)
    return above


def _merit(one: _Above, shape: Shape) -> tuple[int, ...]:
    """The names are in the row that is least like the data; the rest breaks ties."""
    cells = one.row.cells
    remark = cells[0].startswith("#")
    timed = any(map(_TIME_WORD.search, cells))
    units = sum(bool(_UNIT.fullmatch(cell)) for cell in cells)
    # Remarks above the names often have two cells and seldom more; units stand below them.
    position = one.row.line if shape.used <= 2 else -one.row.line
    return one.unlike, not remark, timed, one.row.block, -units, position


def merge_names(header: list[list[str]], main: int) -> list[str]:
    """The names in the row `main`; where they are blank or repeat, with the other rows' help."""
    names = list(header[main])
    if len(header) > 1 and header[-1][0] and not any(header[-1][1:]):
        names[0] = header[-1][0]  # pandas gives the index's name a row of its own
    for number, row in enumerate(header):
        if number == main or not any(row[1:]):
            continue
        counts = collections.Counter(names)
        # A heading over several columns is written once.
        headings: Iterable[str] = itertools.accumulate(row, lambda left, cell: cell or left)
        for n, (name, cell, heading) in enumerate(zip(names, row, headings, strict=True)):
            if not name:
                names[n] = cell
            elif counts[name] > 1:
                names[n] = (f"{heading} {name}" if number < main else f"{name} {cell}").strip()
    return names


def _without_header(above: list[_Above], shape: Shape) -> tuple[list[str], int]:
    remarks = list(itertools.takewhile(lambda one: one.row.cells[0].startswith("#"), above))
    for row, fits, _, _ in above[len(remarks) :]:
        if not fits:
            raise ValueError(
                f"line {row.line} has {len(row.cells)} fields and the data has {shape.width}; "
                "if the numbers have decimal commas, pass --decimal ,"
            )
    return list(map(str, range(shape.width))), remarks[-1].row.line if remarks else 0


def find_header(rows: Iterable[Row], shape: Shape) -> tuple[list[str], int]:
    """The columns' names, and the number of lines above the data."""
    above = _rows_above_data(rows, shape)
    candidates = [one for one in above if one.fits and one.unlike]
    if not candidates:
        return _without_header(above, shape)
    main = max(candidates, key=lambda one: _merit(one, shape))
    at = above.index(main)

    def heads(one: _Above) -> bool:
        return one.fits and not one.like and one.row.block == main.row.block

    def describes(one: _Above) -> bool:
        """With some cells like the data it is data, and the others are mistakes to report."""
        return not one.like and (one.unlike > 0 or "date" in shape.kinds)

    before = list(itertools.takewhile(heads, reversed(above[:at])))[::-1]
    after = list(itertools.takewhile(describes, above[at + 1 :]))
    width = max(shape.width, len(main.row.cells))
    header = [one.row.cells for one in (*before, main, *filter(heads, after))]
    padded = [(cells + [""] * width)[:width] for cells in header]
    return merge_names(padded, len(before)), [main, *after][-1].row.line
