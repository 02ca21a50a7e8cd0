"""Files, frames and arrays as sheets; and results as CSV."""

import collections
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from . import delimited
from .dates import looks_like_dates
from .header import merge_names
from .options import Spelling
from .sheet import Cells, Sheet, as_text


class ArrowFrame(Protocol):
    """Polars' frames, Arrow's tables, DuckDB's results and others."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


Source = str | os.PathLike[str] | pd.DataFrame | pd.Series | np.ndarray | ArrowFrame

MAX_TEXT = 2**31  # characters; a larger series belongs in a .npy file, which is memory-mapped
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def _has_values(cells: Cells) -> bool:
    if isinstance(cells, pd.Series):
        return bool(cells.count())
    return bool(pc.any(pc.match_substring_regex(cells, r"\S")).as_py())


def _named(names: Sequence[object], columns: Sequence[Cells]) -> dict[str, Cells]:
    """Without the columns that have neither a name nor a value."""
    named = []
    for number, (name, cells) in enumerate(zip(names, columns, strict=True)):
        # The apostrophe is the one that `write_csv` puts before what a spreadsheet would evaluate.
        name = re.sub(r"^'(?=[=+\-@])", "", str(name).strip())
        if name or _has_values(cells):
            unnamed = f"Unnamed: {number}"
            named.append((name or unnamed + ".1" * (unnamed in names), cells))
    for name, count in collections.Counter(name for name, _ in named).items():
        if count > 1:
            raise ValueError(f"{count} columns are named {name!r}")
    return dict(named)


def _cells(column: pd.Series) -> Cells:
    """One representation each for numbers, dates and text, whatever backs the column."""
    if isinstance(column.dtype, pd.ArrowDtype):
        column = pa.table({"cells": column.array})["cells"].to_pandas(date_as_object=False)
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = pd.Series(column.cat.categories.array.take(column.cat.codes, allow_fill=True))
    if isinstance(column.dtype, pd.IntervalDtype):
        column = column.map(lambda span: span.left, na_action="ignore").astype(object)
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    column = column.infer_objects()
    if column.dtype.kind in "fiubMm":
        return column
    return as_text(column)


def _holds_times(level: pd.Index) -> bool:
    """Of an index without a name. Text with a year in it counts, readable or not."""
    labels = list(map(str, level[:20]))
    if pd.api.types.is_numeric_dtype(level):
        digits = all(re.fullmatch(r"(19|20)\d\d(\d\d){1,2}", label) for label in labels)
        return digits and not isinstance(level, pd.RangeIndex) and looks_like_dates(labels)
    years = all(re.search(r"\b(19|20)\d\d\b|\d:\d\d", label) for label in labels)
    return years or looks_like_dates(labels)


def _from_frame(frame: pd.DataFrame, spelling: Spelling) -> Sheet:
    names = list(map(str, frame.columns))
    if frame.columns.nlevels > 1:
        header = [list(map(str, level)) for level in zip(*frame.columns, strict=True)]
        names = merge_names(header, 0)
    levels: dict[str, Cells] = {}
    for number, name in enumerate(frame.index.names):
        level = frame.index.get_level_values(number)
        if name is None:
            timed = _holds_times(level)
            innermost = number == frame.index.nlevels - 1
            if not timed and innermost and (number == 0 or level.dtype.kind in "iu"):
                continue  # row labels
            name = "time" if timed else "series"
            while name in (*names, *levels):
                name += "_"
        if str(name) not in names:
            levels[str(name).strip()] = _cells(pd.Series(level))
    columns = [_cells(column) for _, column in frame.items()]
    named = _named([*levels, *names], [*levels.values(), *columns])
    sheet = Sheet(named, np.arange(1, len(frame) + 1), spelling)
    sheet.levels = tuple(levels) if frame.index.nlevels > 1 else ()
    return sheet


def _from_text(text: str, spelling: Spelling, workbook: bool = False) -> Sheet:
    parsed = delimited.parse(text, spelling.decimal, "," if workbook else None)
    columns = _named(parsed.names, parsed.columns)
    sheet = Sheet(columns, parsed.lines, spelling, None if workbook else parsed.separator)
    sheet.notes = parsed.notes
    return sheet


def _from_file(path: Path, spelling: Spelling) -> Sheet:
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".pq"):
        return _from_frame(pd.read_parquet(path.absolute()), spelling)
    if suffix in (".feather", ".arrow"):
        return _from_frame(pd.read_feather(path.absolute()), spelling)
    if suffix in _WORKBOOKS:
        # A sheet has titles and rows of units as a text file has.
        cells = pd.read_excel(
            path.absolute(), spelling.sheet or 0, header=None, engine="calamine", na_filter=False
        )
        text = cells.to_csv(header=False, index=False, lineterminator="\n")
        return _from_text(text, spelling, workbook=True)
    local, encoding = fsspec.filesystem("file"), spelling.encoding or "utf-8"
    with fsspec.core.OpenFile(local, str(path.absolute()), "rt", "infer", encoding) as file:
        text = file.read(MAX_TEXT + 1)
    if len(text) > MAX_TEXT:
        raise ValueError("it holds more than 2 GiB of text; save the series as a .npy file")
    return _from_text(text.removeprefix("\ufeff").removesuffix("\x1a"), spelling)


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


def read_sheet(source: Source, spelling: Spelling) -> Sheet:
    if (array := as_array(source)) is not None:
        return _from_frame(pd.DataFrame(array), spelling)
    if isinstance(source, pd.DataFrame | pd.Series):
        return _from_frame(pd.DataFrame(source), spelling)
    if hasattr(source, "__arrow_c_stream__"):
        return _from_frame(pa.table(source).to_pandas(date_as_object=False), spelling)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(
            "data must be a path, a DataFrame or an array (of pandas, Polars, Arrow or NumPy); "
            f"got {type(source).__name__}"
        )
    try:
        return _from_file(Path(source), spelling)
    except UnicodeError as error:
        raise ValueError(
            f"{source} is not {(spelling.encoding or 'utf-8').upper()} text; "
            "pass --encoding, such as cp1252 or utf-16"
        ) from error
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # each decompressor and reader has exceptions of its own
        raise ValueError(f"cannot read {source}: {error}") from error


def write_csv(frame: pd.DataFrame, file: Any) -> None:
    """Text that a spreadsheet would take for a formula gets an apostrophe before it."""

    def guarded(value: Any) -> Any:
        risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
        return f"'{value}" if risky and not re.fullmatch(r"[+-][\d.]+", value) else value

    frame = frame.reset_index()
    texts: Any = {
        name: frame[name].map(guarded) for name in frame if frame[name].dtype.kind not in "fiubM"
    }
    frame.assign(**texts).rename(columns=guarded).to_csv(
        file, index=False, lineterminator="\n", float_format="%.15g"
    )
