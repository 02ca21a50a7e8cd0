"""Named columns of cells, whose rows an error can point to."""

import contextlib
import functools
import re
import weakref
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias, cast

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from . import numerals
from .options import Spelling

# Text is Arrow's, with null for an empty cell. Numbers and dates that have a type are pandas'.
Cells: TypeAlias = pa.ChunkedArray | pd.Series

# Where a column is sampled. Even steps could meet the same date in every series of a long file.
_SPREAD = np.arange(32) * (5**0.5 - 1) / 2 % 1
_MONTH = r"\d\d?\.(19|20)\d\d|(19|20)\d\d\.\d\d"  # whose point is no decimal point
_THREADS_FROM = 10**4  # rows


def require_columns(present: Collection[str], wanted: Iterable[str]) -> None:
    for name in wanted:
        if name not in present:
            shown = ", ".join(map(repr, list(present)[:12])) + ", ..." * (len(present) > 12)
            raise ValueError(f"the column {name!r} is missing; the data has {shown}")


def as_text(cells: pd.Series) -> pa.ChunkedArray:
    return pa.table({"text": cells.astype("string").array})["text"].cast(pa.large_string())


def _nulled(text: pa.Array, flags: pa.Array) -> pa.Array:
    return pc.if_else(flags, None, text) if pc.any(flags).as_py() else text


class Sheet:
    def __init__(
        self,
        cells: dict[str, Cells],
        rows: np.ndarray,
        spelling: Spelling,
        separator: str | None = None,
    ) -> None:
        """`rows` numbers them as the user counts them. Only a text file has a separator."""
        self.rows, self.spelling, self.separator = rows, spelling, separator
        self.columns = {name: Column(name, own, self) for name, own in cells.items()}
        self.markers = numerals.MISSING.union(spelling.missing)
        self.levels: tuple[str, ...] = ()  # the columns that were a frame's MultiIndex
        self.notes: tuple[str, ...] = ()

    def adopt(self, names: Iterable[str]) -> None:
        """Gives each of these names to the one column that differs from it only in case."""
        names = list(names)
        for name in names:
            if name not in self.columns:
                twins = [one for one in self.others(names) if one.name.lower() == name.lower()]
                if len(twins) == 1:
                    twins[0].name = name
        self.columns = {column.name: column for column in self.columns.values()}

    def pick(self, names: Sequence[str]) -> list["Column"]:
        require_columns(self.columns, names)
        return [self.columns[name] for name in names]

    def others(self, taken: Iterable[str]) -> list["Column"]:
        taken = set(taken)
        return [column for name, column in self.columns.items() if name not in taken]

    def numbers(self, names: Sequence[str]) -> np.ndarray:
        """`[rows, names]`, as `Column.numbers` gives them."""
        columns = self.pick(names)
        if len(self.rows) < _THREADS_FROM:
            return np.stack(list(map(Column.numbers, columns)), 1)
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            return np.stack(list(pool.map(Column.numbers, columns)), 1)

    @functools.cached_property
    def points_are_decimal(self) -> bool:
        """Beside semicolons, tabs, or numbers with commas, a point may as well group thousands."""
        if self.spelling.decimal:
            return self.spelling.decimal == "."
        if self.separator not in (",", " "):
            return self.separator is None
        return not any(one.holds_numbers and "," in "".join(one.sample) for one in self.others([]))

    @functools.cached_property
    def decimal_marks(self) -> set[str]:
        """Those that some column leaves no doubt about."""
        texts = [one for one in self.columns.values() if one.typed is None and one.holds_numbers]
        fits = [numerals.marks_that_fit(one.text()) for one in texts if not one.mostly(_MONTH)]
        return {marks.pop() for marks in fits if len(marks) == 1}


class Column:
    def __init__(self, name: str, cells: Cells, sheet: Sheet) -> None:
        # A cycle would keep a large file's text until the garbage collector comes by.
        self.name, self.cells, self.sheet = name, cells, cast(Sheet, weakref.proxy(sheet))
        self.typed = cells if isinstance(cells, pd.Series) else None
        self.kind = "text" if self.typed is None else self.typed.dtype.kind

    def place(self, row: int) -> str:
        word = "line" if self.sheet.separator else "row"
        return f"{word} {self.sheet.rows[row]}, column {self.name!r}"

    def refuse(self, wrong: np.ndarray, problem: str) -> None:
        """Raises for the first row that is flagged, if there is one."""
        if wrong.any():
            row = int(wrong.argmax())
            raise ValueError(f"{self.place(row)}: {self.verbatim()[row].as_py()!r:.100} {problem}")

    def refuse_blanks(self, blank: np.ndarray | pd.Series, what: str) -> None:
        if blank.any():
            raise ValueError(f"{self.place(int(blank.argmax()))}: {what} is missing")

    def filled(self, what: str) -> pa.Array:
        """As `verbatim`, where a blank is an error."""
        text = self.verbatim()
        self.refuse_blanks(np.asarray(text.is_null()), what)
        return text

    def verbatim(self) -> pa.Array:
        """As trimmed text, with null for blanks: in a column of names, NA is one."""
        cells = self.cells
        if isinstance(cells, pd.Series):
            whole = self.kind == "f" and (cells.dropna() % 1 == 0).all()
            cells = as_text(cells.astype("Int64") if whole and cells.abs().max() < 2**63 else cells)
        text = pc.utf8_trim_whitespace(cells.combine_chunks())
        return _nulled(text, pc.equal(pc.binary_length(text), 0))

    def text(self) -> pa.Array:
        """As trimmed text, with null for every missing value."""
        return self._unmarked(self.verbatim())

    def _unmarked(self, text: pa.Array) -> pa.Array:
        return _nulled(text, pc.is_in(text, pa.array(self.sheet.markers, text.type)))

    @functools.cached_property
    def sample(self) -> list[str]:
        """A few cells that are not missing, from all over the column."""

        def spread(cells: Cells | np.ndarray) -> list[str]:
            rows = np.unique((_SPREAD * len(cells)).astype(int)).tolist() if len(cells) else []
            return [str(cells[row]).strip() for row in rows]

        if self.typed is not None:
            return [cell.removesuffix(".0") for cell in spread(self.typed.dropna().to_numpy())]
        some = [cell for cell in spread(self.cells) if cell not in self.sheet.markers]
        return some if len(some) >= len(_SPREAD) // 4 else spread(self.text().drop_null())

    def mostly(self, pattern: re.Pattern[str] | str) -> bool:
        matches = filter(re.compile(pattern).fullmatch, self.sample)
        return 2 * len(list(matches)) > len(self.sample)

    @functools.cached_property
    def holds_numbers(self) -> bool:
        if self.typed is not None:
            return self.kind in "fiub"
        return 2 * sum(map(numerals.looks_like_number, self.sample)) >= len(self.sample)

    def _decimal_mark(self, text: pa.Array) -> str:
        """The one that was given; else that which this column shows, or the others."""
        if self.sheet.spelling.decimal:
            return self.sheet.spelling.decimal
        if len(marks := numerals.marks_that_fit(pa.array(self.sample, pa.large_string()))) == 1:
            return marks.pop()
        comma, point = (pc.match_substring(text, mark).fill_null(False) for mark in ",.")
        commas, points = (pc.sum(flags).as_py() for flags in (comma, point))
        if not commas and (not points or self.sheet.points_are_decimal):
            return "."
        if len(marks := numerals.marks_that_fit(text)) == 1:
            return marks.pop()
        if len(self.sheet.decimal_marks) == 1:
            return min(self.sheet.decimal_marks)
        # Three decimals in every cell are a format; 848 beside 1.146 is none.
        if points == len(text) - text.null_count and self.sheet.separator != ";":
            return "."
        self.refuse(
            np.asarray(pc.or_(comma, point)),
            "may have a mark for decimals or thousands; pass --decimal , or --decimal .",
        )
        return "."

    def parse(self) -> tuple[np.ndarray, np.ndarray]:
        """As floats, and which cells are neither missing nor finite numbers."""
        if self.typed is not None and self.holds_numbers:
            values = self.typed.to_numpy(np.float64, na_value=np.nan)
            return values, np.isinf(values)
        if self.typed is None and self.sheet.points_are_decimal:
            # Most columns need no more than this, with or without markers of missing values.
            for prepare in (lambda cells: cells, self._unmarked):
                with contextlib.suppress(pa.ArrowInvalid):
                    values = numerals.plain_floats(prepare(self.cells))
                    return values, np.isinf(values)
        text = self.text()
        values = numerals.to_floats(text, self._decimal_mark(text))
        return values, ~np.isfinite(values) & np.asarray(text.is_valid())

    def numbers(self) -> np.ndarray:
        """As floats, with NaN for missing values. Text and infinity are errors."""
        values, wrong = self.parse()
        if missing := self.sheet.spelling.missing:  # -999 also marks -999.0
            markers = pd.to_numeric([marker.replace(",", ".") for marker in missing], "coerce")
            marked = np.isin(values, markers)
            values, wrong = np.where(marked, np.nan, values), wrong & ~marked
        self.refuse(wrong, "is not a finite number; if it marks a missing one, pass --missing")
        return values
