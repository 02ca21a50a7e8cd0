"""A file or DataFrame as a frame of named columns, whose rows an error can point to."""

import collections
import csv
import functools
import io
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

Source = str | os.PathLike[str] | pd.DataFrame | pd.Series | np.ndarray

MAX_TEXT = 2**31  # characters; a larger series belongs in a .npy file, which is memory-mapped
_HEAD = 60  # lines that show the separator and the header
_NUMBER = r"[+-]?(?:\d[\d.,' ]*|[.,]\d+)(?:[eE][+-]?\d+)?"
_MISSING = [
    "",
    "-",
    "?",
    "na",
    "NA",
    "n/a",
    "N/A",
    "#N/A",
    "nan",
    "NaN",
    "NAN",
    "null",
    "NULL",
    "None",
]
# What a whole column of numbers looks like, by its decimal mark.
_SPELLINGS = {
    mark: rf"[+-]?(?:[1-9]\d{{0,2}}(?:\{group}\d{{3}})+|\d*)(?:\{mark}\d*)?(?:[eE][+-]?\d+)?"
    for mark, group in (".,", ",.")
}


class Sheet(NamedTuple):
    frame: pd.DataFrame  # its index numbers the rows as the user counts them
    row_word: str = "row"
    decimal: str = "."  # of the numbers that are still text

    def place(self, row: Any, column: str) -> str:
        return f"{self.row_word} {row}, column {column!r}"

    def parse(self, column: str) -> pd.Series:
        """The column as floats, NaN where it is blank or not a number."""
        cells = self.frame[column]
        if pd.api.types.is_numeric_dtype(cells):
            return cells.astype("float64")
        text, group = _tidy(cells), "," if self.decimal == "." else "."
        spelt = text.where(text.str.fullmatch(_SPELLINGS[self.decimal], na=False))
        plain = spelt.str.replace(group, "", regex=False).str.replace(",", ".", regex=False)
        return pd.to_numeric(plain, errors="coerce").astype("float64")

    def holds_numbers(self, column: str) -> bool:
        cells = self.frame[column].dropna()
        if pd.api.types.is_numeric_dtype(cells):
            return True
        return not len(cells) or _tidy(cells[:1000]).str.fullmatch(_NUMBER).mean() > 0.5

    def numbers(self, column: str) -> np.ndarray:
        """The column as floats, NaN where it is blank. Text and infinity are errors."""
        values, cells = self.parse(column), self.frame[column]
        bad = ~np.isfinite(values) & cells.notna()
        if bad.any():
            row = bad.idxmax()
            raise ValueError(
                f"{self.place(row, column)}: {str(cells[row])!r} is not a finite number"
            )
        return values.to_numpy()


def _tidy(cells: pd.Series) -> pd.Series:
    return (
        cells.astype("string")
        .str.replace("[\\s'\u00a0\u202f\u2019]", "", regex=True)
        .str.replace("\u2212", "-")
    )


def _separator(lines: list[str], decimal: str | None) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = ["\t", ";", "|"] + [","] * (decimal != ",")
    try:  # the later lines are data, whatever stands above the header
        return sniffer.sniff(
            "\n".join(lines[len(lines) // 2 :]), "".join(sniffer.preferred)
        ).delimiter
    except csv.Error:
        last = lines[-1]
        spaced = len(last.split()) > 1 and all(
            re.fullmatch(_NUMBER, cell) or cell in _MISSING for cell in last.split()
        )
        return next(
            (mark for mark in sniffer.preferred if mark in lines[-2:][0]), " " if spaced else ";"
        )


def _header(rows: list[list[str]]) -> tuple[int, list[str]]:
    """The number of rows before the data, and the names: those of the row least like the data."""
    body = rows[len(rows) // 2 :]
    width = collections.Counter(map(len, body)).most_common(1)[0][0]
    patterns = [
        next(
            (
                p
                for p in (_NUMBER, r".*\d.*")
                if 2 * sum(bool(re.fullmatch(p, c)) for c in cells) > len(cells)
            ),
            ".*",
        )
        for cells in (
            [cell for cell in column if cell not in _MISSING]
            for column in zip(*(row for row in body if len(row) == width), strict=True)
        )
    ]
    best, most, above = None, 1, 0
    for number, row in enumerate(rows):
        fits = width - (not body[-1][-1]) <= len(row) <= width
        odd = sum(
            cell not in _MISSING and not re.fullmatch(p, cell)
            for p, cell in zip(patterns, row, strict=False)
        )
        counting = [cell for cell in row if cell] == [str(n) for n in range(sum(map(bool, row)))]
        if number == 0 and counting and width > 1:  # pandas' names for an array's columns
            odd = width
        if fits and odd >= most:
            best, most = number, odd
        if fits and not odd and any(row[1:] or row):
            break
        above += 1
    if best is None and above:
        raise ValueError(
            f"the first line has {len(rows[0])} fields and the data has {width}; "
            "if the numbers have decimal commas, pass --decimal ,"
        )
    return (
        (0, [str(n) for n in range(width)])
        if best is None
        else (best + 1, (rows[best] + [""])[:width])
    )


def _decimal_mark(sheet: Sheet) -> str | None:
    """The mark that explains the numbers that pandas left as text, if any hold a comma."""
    frame = sheet.frame
    columns = [
        name
        for name in frame
        if frame[name].dtype.kind not in "fiub" and sheet.holds_numbers(str(name))
    ]
    cells = pd.concat(
        [_tidy(frame[name].dropna()) for name in columns] or [pd.Series(dtype="string")]
    )
    cells = cells[cells.str.contains(",", regex=False)]
    if cells.empty:
        return None
    fits = {mark: cells.str.fullmatch(spelling).sum() for mark, spelling in _SPELLINGS.items()}
    if fits["."] == fits[","] > 0:
        raise ValueError(
            f"line {cells.index[0]}: the comma in {cells.iloc[0]!r} may mark "
            "decimals or thousands; pass --decimal , or --decimal ."
        )
    return max(fits, key=fits.__getitem__)


def _read_text(path: Path, decimal: str | None, verbatim: str | None) -> Sheet:
    with fsspec.core.OpenFile(
        fsspec.filesystem("file"), str(path.absolute()), "rt", "infer", "utf-8-sig"
    ) as file:
        text = file.read(MAX_TEXT + 1)
    if len(text) > MAX_TEXT:
        raise ValueError("it holds more than 2 GiB of text; save the series as a .npy file")
    every = pc.split_pattern(pa.scalar(text, pa.large_string()), "\n").values
    filled = np.flatnonzero(pc.binary_length(pc.ascii_trim(every, " \t;,|\x1a")))
    if len(filled) < 2:
        raise ValueError("it holds no rows of data")
    lines = pc.ascii_trim(every.take(filled), " ")
    head = lines[:_HEAD].to_pylist()
    separator = _separator(head, decimal)
    split = functools.partial(csv.reader, delimiter=separator, skipinitialspace=True)
    skipped, names = _header([[cell.strip() for cell in row] for row in split(head)])
    lines, numbers = lines[skipped:], filled[skipped:] + 1
    for line in lines[:1].to_pylist():  # pandas would take extra fields for an index
        if len(next(split([line.strip(" " + separator)]))) > len(names):
            raise ValueError(f"line {numbers[0]} has more than {len(names)} fields")
    rows = pa.LargeListArray.from_arrays([0, len(lines)], lines)
    body = pc.binary_join(rows, pa.scalar("\n", pa.large_string()))[0].as_buffer().to_pybytes()

    def read(**options: Any) -> pd.DataFrame:
        common: Any = {
            "header": None,
            "index_col": False,
            "skipinitialspace": True,
            "low_memory": False,
        }
        markers = {n: [""] if name == verbatim else _MISSING for n, name in enumerate(names)}
        missing: Any = {"na_values": markers, "keep_default_na": False}
        try:
            frame = pd.read_csv(
                io.BytesIO(body),
                sep=separator,
                names=range(len(names)),
                **common,
                **missing,
                **options,
            )
        except pd.errors.ParserError as error:
            if found := re.search(r"in line (\d+), saw", str(error)):
                line = numbers[int(found[1]) - 1]
                raise ValueError(f"line {line} has more than {len(names)} fields") from error
            raise
        frame.index = pd.Index(numbers[: len(frame)])
        return _named(frame, names)

    sheet = Sheet(read(dtype={n: str for n, name in enumerate(names) if name == verbatim}), "line")
    if (decimal or _decimal_mark(sheet)) == ",":  # then 1.234 is a thousand and more
        return Sheet(read(dtype=str), "line", ",")
    return sheet


def _named(frame: pd.DataFrame, names: list[Any]) -> pd.DataFrame:
    # The apostrophe is the one that `write_csv` puts before what a spreadsheet would evaluate.
    names = [re.sub(r"^'(?=[=+\-@])", "", str(name).strip()) for name in names]
    used = [n for n, name in enumerate(names) if name or frame.iloc[:, n].notna().any()]
    names = [names[n] or f"Unnamed: {n}" for n in used]
    for name, count in collections.Counter(names).items():
        if count > 1:
            raise ValueError(f"{count} columns are named {name!r}")
    return frame.iloc[:, used].set_axis(names, axis=1)


def _from_frame(frame: pd.DataFrame) -> Sheet:
    index = frame.index
    timed = isinstance(index, pd.DatetimeIndex | pd.PeriodIndex) or index.inferred_type == "date"
    if timed and index.name is None:
        frame = frame.rename_axis("time")
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    return Sheet(_named(frame, list(frame.columns)).set_axis(pd.RangeIndex(1, len(frame) + 1)))


def as_array(source: Source) -> np.ndarray | None:
    """An array or .npy file as `[steps, variables]`, memory-mapped; None for any other source."""
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".npy":
        source = np.lib.format.open_memmap(source, mode="r")
    if not isinstance(source, np.ndarray):
        return None
    if source.ndim not in (1, 2) or source.dtype.kind not in "fiub" or source.size == 0:
        raise ValueError(
            f"an array must be numbers [steps, columns]; got {source.dtype} {list(source.shape)}"
        )
    return source[:, None] if source.ndim == 1 else source


def read_sheet(source: Source, decimal: str | None = None, verbatim: str | None = None) -> Sheet:
    """In a text file, the column `verbatim` holds names: 007 and NA stay as they are."""
    if decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ","; got {decimal!r}')
    if (array := as_array(source)) is not None:
        return _from_frame(pd.DataFrame(array))
    if isinstance(source, pd.DataFrame | pd.Series):
        return _from_frame(pd.DataFrame(source))._replace(decimal=decimal or ".")
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            f"data must be a path, a DataFrame or an array; got {type(source).__name__}"
        )
    path = Path(source)
    try:
        if path.suffix.lower() in (".parquet", ".pq"):
            return _from_frame(pd.read_parquet(path))
        return _read_text(path, decimal, verbatim)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text; save it as CSV in UTF-8") from error
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # each decompressor and reader has exceptions of its own
        raise ValueError(f"cannot read {path}: {error}") from error


def write_csv(frame: pd.DataFrame, file: Any) -> None:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""

    def as_text(value: Any) -> Any:
        risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if risky and not re.fullmatch(_NUMBER, value) else value

    frame = frame.reset_index()
    texts: Any = {
        name: frame[name].map(as_text) for name in frame if frame[name].dtype.kind not in "fiubM"
    }
    frame.assign(**texts).rename(columns=as_text).to_csv(
        file, index=False, lineterminator="\n", float_format="%.15g"
    )
