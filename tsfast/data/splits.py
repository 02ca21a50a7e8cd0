"""Chronological splits, and scaling by the training rows."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .series import Series

_CHUNK = 2**22  # numbers read at once, so that a memory-mapped series is never loaded whole


class TooShortError(ValueError):
    pass


class Split(NamedTuple):
    """Where the training, validation and test rows end."""

    train: int
    validation: int
    test: int


def check_split(split: Sequence[float] | None) -> None:
    if split is None:
        return
    valid = isinstance(split, list | tuple) and len(split) == 3
    valid = valid and all(isinstance(part, int | float) and 0 < part < math.inf for part in split)
    if not (valid and (all(part % 1 == 0 for part in split) or sum(split) < 1 + 1e-9)):
        raise ValueError(
            f"split must be three row counts, or three fractions that sum to at most 1; got {split}"
        )


def split_rows(rows: int, split: Sequence[float] | None, lookback: int, horizon: int) -> Split:
    """By default 70/10/20, with at least one window in each part."""
    least, window = (
        max(horizon, 1),
        f"a lookback of {lookback}" + f" and a horizon of {horizon}" * bool(horizon),
    )
    if split is None:
        if rows < (needed := lookback + horizon + 2 * least):
            raise TooShortError(
                f"{window} need at least {needed} rows to train, validate and test; "
                f"the data has {rows}"
            )
        test = max(least, min(rows // 5, rows - needed + least))
        validation = max(least, min(rows // 10, rows - test - lookback - horizon))
        return Split(rows - test - validation, rows - test, rows)
    ends = np.cumsum(split) * (rows if max(split) < 1 else 1)
    found = Split(*(round(end) for end in ends))
    if found.test > rows:
        raise TooShortError(f"the split needs {found.test} rows; the data has {rows}")
    for name, size, needed in zip(
        Split._fields, np.diff([0, *found]), (lookback + horizon, least, least), strict=True
    ):
        if size < needed:
            raise TooShortError(
                f"{window} need at least {needed} {name} rows; the split gives {size}"
            )
    return found


class Scaler(NamedTuple):
    """In fp64, so that small changes on a large level survive."""

    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, series: Series, columns: Sequence[str]) -> "Scaler":
        step = max(1, _CHUNK // len(columns))
        chunks = [series.values[start : start + step] for start in range(0, len(series), step)]
        count = sum((~np.isnan(chunk)).sum(0) for chunk in chunks)
        for name, present in zip(columns, np.atleast_1d(count), strict=True):
            if not present:
                of = "" if series.id is None else f" of the series {series.key!r}"
                raise ValueError(
                    f"the column {name!r} has no value in the rows{of} that set its scale"
                )
        for number, chunk in enumerate(chunks):
            check_finite(chunk, number * step)
        mean = sum(np.nansum(chunk, 0, np.float64) for chunk in chunks) / count
        deviation = np.sqrt(sum(np.nansum((chunk - mean) ** 2, 0) for chunk in chunks) / count)
        constant = deviation <= 1e-13 * np.abs(mean)
        return cls(
            np.asarray(mean),
            np.where(constant, np.where(mean == 0, 1, np.minimum(np.abs(mean), 1)), deviation),
        )

    def apply(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.mean) / self.scale).astype(np.float32)

    def undo(self, scaled: np.ndarray) -> np.ndarray:
        return scaled * self.scale + self.mean


def check_finite(values: np.ndarray, first_row: int) -> None:
    """Tables are checked as they are read; arrays, as they are used."""
    for row, column in np.argwhere(np.isinf(values))[:1]:
        raise ValueError(
            f"row {first_row + row + 1}, column '{column}': "
            f"{values[row, column]} is not a finite number"
        )
