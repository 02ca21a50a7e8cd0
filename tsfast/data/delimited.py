"""Delimited text as columns of text, without the remarks around the data."""

import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from .header import Row, Shape, find_header, kind_of

_MOST_REMARKS = 2000  # lines above the data, and below it
_SAMPLE = 40  # lines that show what the data looks like
_ONE_COLUMN = "\x1f"  # as the separator
_TOTAL = re.compile(r"(?i)(grand )?totals?:?|sum(me)?|gesamt")


class Parsed(NamedTuple):
    names: list[str]
    columns: list[pa.ChunkedArray]
    lines: np.ndarray
    separator: str
    notes: tuple[str, ...]


def _head(data: bytes) -> Iterator[str]:
    return map(bytes.decode, itertools.islice(io.BytesIO(data), _MOST_REMARKS + _SAMPLE))


def _sample(data: bytes) -> list[str]:
    """Lines that are data, whatever stands above the header."""
    filled = [line for line in _head(data) if line.strip(" \t\n;,|")]
    filled = [line for line in filled if not line.startswith("#")] or filled
    if len(filled) < 2:
        raise ValueError("it holds no rows of data")
    return filled[max(len(filled) // 2, len(filled) - _SAMPLE) :]


def _separator(sample: list[str], decimal: str | None) -> str:
    """The first mark that most lines hold."""
    lines = [re.sub(r'"[^"]*"', "x", line) for line in sample]
    if decimal == ",":
        lines = [re.sub(r"(?<!\S)(-?[\d.]+),(\d+)(?!\S)", r"\1\2", line) for line in lines]
    for mark in "\t;|,":
        if 2 * sum(mark in line for line in lines) > len(lines):
            return mark
    words = [line.split() for line in lines]
    spaced = sum(len(cells) > 1 and kind_of(cells[-1]) in ("number", None) for cells in words)
    return " " if 2 * spaced > len(lines) else _ONE_COLUMN


def _unpadded(data: bytes, separator: str) -> bytes:
    """Arrow takes each space for a separator, and a quote after a space for text."""
    if separator == " ":
        text = pc.replace_substring_regex(pa.array([data], pa.large_binary()), r"[ \t]+", " ")
        return pc.replace_substring_regex(text, r"(?m)^ | $", "")[0].as_py()
    if f'{separator} "' in "".join(_sample(data)):
        return re.sub(rf'(?<={re.escape(separator)}) +"'.encode(), b'"', data)
    return data


def _rows(lines: Iterable[str], separator: str) -> Iterator[Row]:
    reader, block = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if any(cells):
            yield Row(cells, reader.line_num, block)
        else:
            block += 1


def _table(data: pa.Buffer, separator: str, width: int, first_line: int) -> pa.Table:
    """A row for each line. Short ones are filled up with blanks."""
    names, ragged = list(map(str, range(width))), dict[int, str]()

    def set_aside(row: arrow_csv.InvalidRow) -> str:
        ragged[row.number - 1] = row.text
        return "skip"

    def read(evenly: bool) -> pa.Table:
        # Arrow numbers the rows that it cannot take only when it reads with one thread.
        reading = arrow_csv.ReadOptions(column_names=names, use_threads=evenly, block_size=2**22)
        parsing = arrow_csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=None if evenly else set_aside,
        )
        types = dict.fromkeys(names, pa.large_string())
        converting = arrow_csv.ConvertOptions(
            column_types=types, check_utf8=False, null_values=[""], strings_can_be_null=True
        )
        return arrow_csv.read_csv(pa.BufferReader(data), reading, parsing, converting)

    try:
        return read(evenly=True)
    except pa.ArrowInvalid:
        table = read(evenly=False)
    mended = []
    for number, text in ragged.items():
        remark = text.lstrip().startswith("#")
        cells = [] if remark else next(csv.reader([text], delimiter=separator), [])
        if any(cell.strip() for cell in cells[width:]):
            raise ValueError(f"line {first_line + number} has more than {width} fields")
        mended.append(dict(zip(names, (cell or None for cell in cells), strict=False)))
    table = pa.concat_tables([table, pa.Table.from_pylist(mended, table.schema)])
    numbers = np.append(np.delete(np.arange(len(table)), list(ragged)), list(ragged))
    return table.take(numbers.argsort())


def _filled_rows(table: pa.Table) -> np.ndarray:
    filled = np.zeros(len(table), bool)
    for column in table.columns:
        blank = pc.utf8_is_space(column).fill_null(True)
        filled |= ~blank.to_numpy()
        if filled.all():
            break
    return np.flatnonzero(filled)


def _is_footer(cells: list[str], shape: Shape) -> bool:
    """A sum without a date, or words that no number or date follows."""
    if "date" in shape.kinds and _TOTAL.fullmatch(cells[0]):
        return kind_of(cells[shape.kinds.index("date")]) != "date"
    words, *usual = (len(re.findall(r"[^\W\d]{4,}", row[0])) for row in (cells, *shape.sample))
    wordy = kind_of(cells[0]) == "text" or words > statistics.median(usual) + 1
    return shape.used > 1 and wordy and not shape.compare(["", *cells[1:]])[0]


def parse(text: str, decimal: str | None, separator: str | None = None) -> Parsed:
    data = text.encode()
    separator = separator or _separator(_sample(data), decimal)
    data = _unpadded(data, separator)
    shape = Shape([row.cells for line in _sample(data) for row in _rows([line], separator)])
    names, skipped = find_header(_rows(_head(data), separator), shape)
    start = sum(map(len, itertools.islice(io.BytesIO(data), skipped)))
    if start == len(data):
        raise ValueError("it holds no rows of data")
    table = _table(pa.py_buffer(data)[start:], separator, len(names), skipped + 1)

    def cells_of(row: int) -> list[str]:
        return [(column[row].as_py() or "").strip() for column in table.columns]

    def is_footer(row: int) -> bool:
        return _is_footer(cells_of(row), shape)

    if "\n" in "".join(cells_of(-1)) and b'"' not in data.rstrip().rpartition(b"\n")[2]:
        raise ValueError(f"line {skipped + len(table)} opens a quote that is never closed")
    rows, notes = _filled_rows(table), list[str]()
    if footer := list(itertools.takewhile(is_footer, rows[: -_MOST_REMARKS - 1 : -1])):
        rows = rows[: -len(footer)]
        notes.append(f"ignored the rows below the data, from line {skipped + 1 + footer[-1]}")
    contiguous = not len(rows) or rows[-1] == len(rows) - 1
    table = table[: len(rows)] if contiguous else table.take(rows)
    return Parsed(names, table.columns, skipped + 1 + rows, separator, tuple(notes))
