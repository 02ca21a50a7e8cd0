"""Delimited text as columns: its separator, its header, and the remarks around the data."""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from .numerals import MISSING, looks_like_number
from .sheet import as_text

MAX_PREAMBLE = 2000  # lines
_SAMPLE = 40  # lines that show what the data looks like
_TIME_WORD = re.compile(r"(?i)date|datum|time|zeit|period|month|year|\bday\b")
_UNIT = re.compile(r"[\[(].*[\])]|.*[/%°].*|(?i:utc|deg.?[cfk]|[kmg]?wh?|[ckm]?m|k?g|h?pa|usd|eur)")


class Row(NamedTuple):
    cells: list[str]
    line: int  # the number of its last line
    block: int  # how many empty rows stand above it


class Parsed(NamedTuple):
    names: list[str]
    columns: list[pa.Array]
    lines: np.ndarray
    separator: str
    notes: tuple[str, ...]


def _separator(lines: list[str], decimal: str | None) -> str:
    """The first mark that most lines hold."""
    lines = [re.sub(r'"[^"]*"', "x", line) for line in lines]
    if decimal == ",":
        lines = [
            re.sub(r"(?<![^ \t;|])(-?[\d.]+),(\d+)(?![^\s;|])", r"\1\2", line) for line in lines
        ]
    for mark in "\t;|,":
        if 2 * sum(mark in line for line in lines) > len(lines):
            return mark
    fields = [line.split() for line in lines]
    spaced = sum(len(cells) > 1 and _kind(cells[-1]) in ("number", None) for cells in fields)
    return " " if 2 * spaced > len(lines) else "\x1f"


def _rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    reader, block = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if any(cells):
            yield Row(cells, reader.line_num, block)
        else:
            block += 1


def _kind(cell: str) -> str | None:
    if cell in MISSING:
        return None
    if looks_like_number(cell):
        return "number"
    return "date" if re.search(r"\d\D+\d|\d{4}|^[A-Za-z]{3}\W\d\d$", cell) else "text"


class _Shape:
    """What the rows of data have in common."""

    def __init__(self, sample: list[Row]) -> None:
        self.width = collections.Counter(len(row.cells) for row in sample).most_common(1)[0][0]
        body = [row.cells for row in sample if len(row.cells) == self.width]
        # Wide tables need few rows to tell.
        body = body[-max(5, 2000 // self.width) :]
        self.kinds = [
            max(kinds, key=kinds.count)
            if (kinds := list(filter(None, map(_kind, cells))))
            else None
            for cells in zip(*body, strict=True)
        ]
        # Separators may end the data's lines and not the header's.
        self.least = max((n + 1 for n, kind in enumerate(self.kinds) if kind), default=1)

    def compare(self, cells: list[str]) -> tuple[int, int]:
        """How many of the cells in columns of numbers and dates are like the data, and unlike."""
        verdicts = [
            kind == usual
            for kind, usual in zip(map(_kind, cells), self.kinds, strict=False)
            if kind and usual in ("number", "date")
        ]
        return sum(verdicts), len(verdicts) - sum(verdicts)


def merge_names(header: list[list[str]], main: int) -> list[str]:
    """The names in the row `main`; where they are blank or repeat, with the other rows' help."""
    names = list(header[main])
    if len(header) > 1 and header[-1][0] and not any(header[-1][1:]):
        names[0] = header[-1][0]  # pandas gives the index's name a row of its own
    for number, row in enumerate(header):
        counts = collections.Counter(filter(None, names))
        repeats = max(counts.values(), default=0) > 1
        if number == main or not any(row[1:]):
            continue
        # A heading over several columns is written once.
        spanned = itertools.accumulate(row, lambda left, cell: cell or left)
        for n, (name, cell, heading) in enumerate(zip(names, row, spanned, strict=False)):
            if not name:
                names[n] = cell
            elif repeats and (counts[name] > 1):
                names[n] = (
                    f"{heading} {name}".strip() if number < main else f"{name} {cell}".strip()
                )
    return names


def _header(rows: Iterator[Row], shape: _Shape) -> tuple[list[str], int]:
    """The names, and the number of lines above the data."""
    above: list[tuple[Row, int, int]] = []
    for row in rows:
        like, unlike = shape.compare(row.cells)
        named = [cell for cell in row.cells if cell]
        if not above and len(named) > 1 and named == list(map(str, range(len(named)))):
            like, unlike = 0, len(named)  # pandas' names for an array's columns
        fits = len(row.cells) >= shape.least and not any(row.cells[shape.width + 1 :])
        if fits and like and not unlike:
            break
        above.append((row, like, unlike if fits else -1))
    candidates = [n for n, (_, _, unlike) in enumerate(above) if unlike > 0]
    if not candidates:
        return _no_header([row for row, _, _ in above], shape)

    def merit(n: int) -> tuple[float, ...]:
        row, _, unlike = above[n]
        units = sum(bool(_UNIT.fullmatch(cell)) for cell in row.cells)
        timed = any(_TIME_WORD.search(cell) for cell in row.cells)
        # Notes above a header often have two cells, and seldom more.
        order = n if shape.least <= 2 else -n
        return unlike, not row.cells[0].startswith("#"), timed, row.block, -units, order

    def is_header(n: int) -> bool:
        row, like, unlike = above[n]
        return unlike >= 0 and not like and row.block == above[main][0].block

    main = max(candidates, key=merit)
    before = list(itertools.takewhile(is_header, range(main - 1, -1, -1)))[::-1]
    after = list(
        itertools.takewhile(lambda n: not above[n][1] and above[n][2], range(main + 1, len(above)))
    )
    block = [*before, main, *filter(is_header, after)]
    width = max(shape.width, len(above[main][0].cells))
    header = [(above[n][0].cells + [""] * width)[:width] for n in block]
    return merge_names(header, len(before)), above[max([main, *after])][0].line


def _no_header(above: list[Row], shape: _Shape) -> tuple[list[str], int]:
    remarks = list(itertools.takewhile(lambda row: row.cells[0].startswith("#"), above))
    for row in above[len(remarks) :]:
        if len(row.cells) < shape.least or len(row.cells) > shape.width:
            raise ValueError(
                f"line {row.line} has {len(row.cells)} fields and the data has {shape.width}; "
                "if the numbers have decimal commas, pass --decimal ,"
            )
    return [str(n) for n in range(shape.width)], remarks[-1].line if remarks else 0


def _body(data: pa.Buffer, separator: str, width: int, skipped: int) -> tuple[pa.Table, np.ndarray]:
    """Every cell as text, and each row's line."""
    ragged: dict[int, str] = {}

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        ragged[skipped + row.number] = row.text
        return "skip"

    names = list(map(str, range(width)))
    table = arrow_csv.read_csv(
        pa.BufferReader(data),
        arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=2**25),
        arrow_csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False
        ),
    )
    lines = skipped + 1 + np.arange(len(table) + len(ragged))
    if not ragged:
        return table, lines
    mended = {}
    for line, text in ragged.items():
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])
        if text.lstrip().startswith("#"):
            cells = []
        if any(cell.strip() for cell in cells[width:]):
            raise ValueError(f"line {line} has more than {width} fields")
        mended[line] = (cells + [""] * width)[:width]
    extra = pa.table(list(map(list, zip(*mended.values(), strict=True))), schema=table.schema)
    order = np.append(np.delete(lines, np.array(list(mended)) - lines[0]), list(mended)).argsort()
    return pa.concat_tables([table, extra]).take(order), lines


def _data_rows(columns: list[pa.Array], shape: _Shape) -> tuple[np.ndarray, int]:
    """The rows that are neither empty nor remarks that end the file; and how many remarks."""
    filled = np.zeros(len(columns[0]), bool)
    for column in columns:
        if filled.all():
            break
        filled |= np.asarray(column.is_valid())
    rows, remarks = np.flatnonzero(filled), 0
    for row in rows[:-MAX_PREAMBLE:-1] if shape.least > 1 else ():
        cells = [column[row].as_py() or "" for column in columns]
        wordy = (
            len(re.findall(r"[^\W\d]{4,}", cells[0])) > (shape.kinds[0] == "date")
            or _kind(cells[0]) == "text"
        )
        if not wordy or shape.compare(["", *cells[1:]])[0]:
            break
        remarks += 1
    return rows[: len(rows) - remarks], remarks


def parse(text: str, decimal: str | None, separator: str | None = None) -> Parsed:
    def head() -> list[str]:
        lines = itertools.islice(re.finditer(".*\n?", text), MAX_PREAMBLE + _SAMPLE)
        return [line[0] for line in lines]

    filled = [line for line in head() if line.strip(" \t\n;,|")]
    filled = [line for line in filled if not line.startswith("#")] or filled
    if len(filled) < 2:
        raise ValueError("it holds no rows of data")
    sample = filled[max(len(filled) // 2, len(filled) - _SAMPLE) :]
    separator = separator or _separator(sample, decimal)
    data = pa.array([text], pa.large_string())
    if separator == " ":
        data = pc.replace_substring_regex(data, r"[ \t]+", " ")
        data = pc.replace_substring_regex(data, r"(?m)^ | $", "")
        text, sample = data[0].as_py(), [" ".join(line.split()) for line in sample]
    elif f'{separator} "' in "".join(sample):
        data = pc.replace_substring(data, f'{separator} "', f'{separator}"')
        text = data[0].as_py()
    shape, lines = _Shape([row for line in sample for row in _rows([line], separator)]), head()
    names, skipped = _header(_rows(lines, separator), shape)
    body = data[0].as_buffer()[len("".join(lines[:skipped]).encode()) :]
    if not len(body):
        raise ValueError("it holds no rows of data")
    table, numbers = _body(body, separator, len(names), skipped)
    columns = list(map(as_text, table.columns))
    rows, remarks = _data_rows(columns, shape)
    if len(rows) < len(numbers):
        columns = [column.take(rows) for column in columns]
    notes = (
        (f"ignored the text below the data, after line {numbers[rows[-1]]}",)
        if remarks and len(rows)
        else ()
    )
    return Parsed(names, columns, numbers[rows], separator, notes)
