"""Named columns of cells, whose rows an error can point to."""

import dataclasses
import functools
from collections.abc import Collection, Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from . import numerals
from .options import Spelling

# Text is an Arrow array, trimmed, with null for blank. Numbers and dates with a type are pandas'.
Cells = pa.Array | pd.Series

_SAMPLE = 64


def as_text(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    text = cells.cast(pa.large_string())
    text = pc.utf8_trim_whitespace(
        text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text
    )
    blank = pc.equal(pc.binary_length(text), 0)
    return pc.if_else(blank, None, text) if pc.any(blank).as_py() else text


def require_columns(present: Collection[str], wanted: Iterable[str]) -> None:
    for name in wanted:
        if name not in present:
            shown = ", ".join(map(repr, list(present)[:12])) + ", ..." * (len(present) > 12)
            raise ValueError(f"the column {name!r} is missing; the data has {shown}")


@dataclasses.dataclass(frozen=True)
class Sheet:
    columns: dict[str, Cells]
    rows: np.ndarray  # their numbers, as the user counts them
    spelling: Spelling
    separator: str | None = None  # of a text file
    levels: tuple[str, ...] = ()  # the columns that were a frame's index
    notes: tuple[str, ...] = ()

    def place(self, row: int, column: str) -> str:
        return f"{'line' if self.separator else 'row'} {self.rows[row]}, column {column!r}"

    def refuse(self, wrong: np.ndarray, column: str, problem: str) -> None:
        """Raises for the first row that is flagged, if there is one."""
        if wrong.any():
            row, cells = int(wrong.argmax()), self.columns[column]
            cell = cells.iloc[row] if isinstance(cells, pd.Series) else cells[row].as_py()
            raise ValueError(f"{self.place(row, column)}: {str(cell)!r} {problem}")

    def refuse_blanks(self, column: str, what: str) -> None:
        cells = self.columns[column]
        blank = np.asarray(cells.isna() if isinstance(cells, pd.Series) else cells.is_null())
        if blank.any():
            raise ValueError(f"{self.place(int(blank.argmax()), column)}: {what} is missing")

    @functools.cached_property
    def _markers(self) -> pa.Array:
        return pa.array([*numerals.MISSING, *self.spelling.missing], pa.large_string())

    def _unmarked(self, text: pa.Array) -> pa.Array:
        marked = pc.is_in(text, self._markers)
        return pc.if_else(marked, None, text) if pc.any(marked).as_py() else text

    def text(self, column: str) -> pa.Array:
        """Any column as text, with null for blanks and for markers of missing values."""
        cells = self.columns[column]
        if isinstance(cells, pd.Series):
            whole = cells.dtype.kind == "f" and (cells.dropna() % 1 == 0).all()
            if whole and cells.abs().max() < 2**63:
                cells = cells.astype("Int64")
            cells = as_text(pa.array(cells.astype("string")))
        return self._unmarked(cells)

    def sample(self, column: str) -> list[str]:
        """A few cells that are not missing, from all over the column."""
        cells = self.columns[column]
        if isinstance(cells, pd.Series):
            some = cells.dropna()
            some = some.iloc[:: len(some) // _SAMPLE + 1]
            return [str(cell).removesuffix(".0") for cell in some]
        some = self._unmarked(_spread(cells)).drop_null()
        if len(some) < _SAMPLE // 8:
            some = _spread(self.text(column).drop_null())
        return some.to_pylist()

    def holds_numbers(self, column: str) -> bool:
        cells = self.columns[column]
        if isinstance(cells, pd.Series):
            return pd.api.types.is_numeric_dtype(cells)
        sample = self.sample(column)
        return 2 * sum(map(numerals.looks_like_number, sample)) >= len(sample)

    @functools.cached_property
    def _shown_marks(self) -> set[str]:
        """The decimal marks that some column leaves no doubt about."""
        texts = [name for name, cells in self.columns.items() if isinstance(cells, pa.Array)]
        fits = [
            numerals.marks_that_fit(self.text(name)) for name in texts if self.holds_numbers(name)
        ]
        return {marks.pop() for marks in fits if len(marks) == 1}

    def _decimal(self, column: str, text: pa.Array) -> str:
        if self.spelling.decimal:
            return self.spelling.decimal
        # Where commas separate fields, or there are no fields, a point is a decimal point.
        doubtful = "," if self.separator in (None, ",", " ") else ".,"
        characters = text.buffers()[2].to_pybytes() if text.null_count < len(text) else b""
        if not any(mark.encode() in characters for mark in doubtful):
            return "."
        for cells in (_spread(text), text):
            if len(marks := numerals.marks_that_fit(cells)) == 1:
                return marks.pop()
        if len(self._shown_marks) == 1:
            return next(iter(self._shown_marks))
        marked = pc.match_substring_regex(text, rf"\d[{doubtful}]\d{{3}}\b")
        # A writer that gives each number three decimals would not write 848 beside 1.146.
        if self.separator != ";" and b"," not in characters and pc.all(marked).as_py():
            return "."
        self.refuse(
            np.asarray(marked.fill_null(False)),
            column,
            "may have a mark for decimals or thousands; pass --decimal , or --decimal .",
        )
        return "."

    def parse(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """The column as floats, and which of its cells are neither missing nor finite numbers."""
        cells = self.columns[column]
        if isinstance(cells, pd.Series) and cells.dtype.kind in "fiub":
            values = cells.to_numpy(np.float64, na_value=np.nan)
            return values, np.isinf(values)
        text = self.text(column)
        values = numerals.to_floats(text, self._decimal(column, text))
        return values, ~np.isfinite(values) & np.asarray(text.is_valid())

    def numbers(self, column: str) -> np.ndarray:
        """The column as floats, NaN where it is missing. Text and infinity are errors."""
        values, wrong = self.parse(column)
        self.refuse(wrong, column, "is not a finite number; if it stands for none, pass --missing")
        if self.spelling.missing:  # -999 also marks -999.0
            markers = pd.to_numeric([m.replace(",", ".") for m in self.spelling.missing], "coerce")
            values = np.where(np.isin(values, markers), np.nan, values)
        return values


def _spread(cells: pa.Array) -> pa.Array:
    return cells.take(np.arange(0, len(cells), len(cells) // _SAMPLE + 1))
