"""Chronological splits, and scaling by the training rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .series import Series

_CHUNK = 2**22  # numbers read at once, so that a memory-mapped series is never loaded whole
_SAMPLED_ROWS = 2**14
_WILD = 50


class TooShortError(ValueError):
    pass


class Split(NamedTuple):
    """Where the training, validation and test rows end."""

    train: int
    validation: int
    test: int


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


def split_loosely(rows: int, horizon: int) -> Split:
    """For models that take windows with parts missing: any series splits, some parts empty.

    A fifth tests; a tenth validates, or up to a fifth where that holds few horizons.
    """
    test = max(rows // 5, min(horizon, rows // 4))
    validation = max(rows // 10, min(6 * horizon, rows // 5), min(horizon, rows // 4))
    return Split(rows - test - validation, rows - test, rows)


def fences(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column, the bounds past which a value is wild, as 999999 is among temperatures.

    They lie 50 times the range of the middle 98% outside it. If that range is 0, nothing is wild.
    """
    ranked = np.sort(np.asarray(values[:: len(values) // _SAMPLED_ROWS + 1], np.float64), 0)
    count, columns = (~np.isnan(ranked)).sum(0), np.arange(ranked.shape[1])
    outer = np.minimum(1 + count // 100, np.maximum(count - 1, 0) // 2)
    low, high = ranked[outer, columns], ranked[count - 1 - outer, columns]
    reach = np.where((high > low) & (count >= 10), _WILD * (high - low), np.inf)
    return np.where(count > 0, low, 0) - reach, np.where(count > 0, high, 0) + reach


class Scaler(NamedTuple):
    """In fp64, so that small changes on a large level survive."""

    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, series: Series, columns: Sequence[str]) -> "Scaler":
        scaler = cls.measure(series.values)
        for column in np.flatnonzero(np.isnan(scaler.mean))[:1]:
            of = "" if series.id is None else f" of the series {series.key!r}"
            raise ValueError(
                f"the column {columns[column]!r} has no value in the rows{of} that set its scale"
            )
        return scaler

    @classmethod
    def measure(cls, values: np.ndarray) -> "Scaler":
        """The mean and deviation of all but wild values; a NaN mean for a column that has none."""
        step = max(1, _CHUNK // values.shape[1])
        chunks = [values[start : start + step] for start in range(0, len(values), step)]
        for number, chunk in enumerate(chunks):
            check_finite(chunk, number * step)
        low, high = fences(values)
        count, total, squares = np.zeros((3, values.shape[1]))
        for chunk in chunks:
            tame = (chunk >= low) & (chunk <= high)
            count += tame.sum(0)
            total += chunk.sum(0, np.float64, where=tame)
        mean = total / np.where(count > 0, count, np.nan)
        for chunk in chunks:
            tame = (chunk >= low) & (chunk <= high)
            squares += (np.where(tame, chunk - mean, 0) ** 2).sum(0)
        deviation = np.sqrt(squares / np.maximum(count, 1))
        constant = deviation <= 1e-13 * np.abs(mean)
        unit = np.where(mean == 0, 1, np.minimum(np.abs(mean), 1))
        return cls(mean, np.where(constant, unit, deviation))

    def apply(self, values: np.ndarray) -> np.ndarray:
        return ((values - self.mean) / self.scale).astype(np.float32)

    def undo(self, scaled: np.ndarray) -> np.ndarray:
        return scaled * self.scale + self.mean


def check_finite(values: np.ndarray, first_row: int) -> None:
    """Tables are checked as they are read; arrays, as they are used."""
    if (infinite := np.isinf(values)).any():
        row, column = np.argwhere(infinite)[0]
        raise ValueError(
            f"row {first_row + row + 1}, column '{column}': "
            f"{values[row, column]} is not a finite number"
        )
