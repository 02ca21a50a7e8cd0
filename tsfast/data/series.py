"""A user's table as series on a regular grid."""

import dataclasses
import hashlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from .dates import find_clock, find_time, read_times
from .files import Sheet, Source, as_array, read_sheet
from .grid import Step, repeated_by_daylight_saving

# A grid may have this many times the given rows, plus a few: more is no gap but a mistake.
_MOST_STRETCH, _SPARE_STEPS = 10, 1000
_JITTER = 0.1  # of a step


@dataclasses.dataclass(frozen=True)
class Schema:
    """How to read a table. What is None is found from the table."""

    time: str | None = None
    target: Sequence[str] | None = None
    id: str | None = None
    holiday: str | None = None
    date_format: str | None = None
    decimal: str | None = None
    step: Step | None = None


@dataclasses.dataclass(frozen=True)
class Series:
    values: np.ndarray  # [T, C], NaN where missing; it may be memory-mapped
    times: pd.Index
    holiday: np.ndarray | None = None
    id: Any = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> "Series":
        holiday = None if self.holiday is None else self.holiday[rows]
        return Series(self.values[rows], self.times[rows], holiday, self.id)

    @property
    def key(self) -> str:
        return "" if self.id is None else label_text(self.id)


@dataclasses.dataclass(frozen=True)
class Table:
    series: list[Series]
    columns: list[str]
    step: Step
    schema: Schema  # with what was found filled in
    notes: list[str]  # what reading had to mend

    def fingerprint(self) -> str:
        """Tells one table from another, from at most 65,536 rows of each series."""
        digest = hashlib.sha256()
        for one in self.series:
            rows = np.asarray(one.values[:: len(one) // 2**16 + 1], np.float32)
            digest.update(
                f"{one.key}/{len(one)}/".encode() + np.nan_to_num(rows, nan=-1.5).tobytes()
            )
        return digest.hexdigest()[:16]


def label_text(value: Any) -> str:
    """So that 2, 2.0 and "2" name the same series or class."""
    return (
        str(int(value)) if isinstance(value, float) and value.is_integer() else str(value).strip()
    )


def require_columns(present: Sequence[str], wanted: Sequence[str | None]) -> None:
    for name in wanted:
        if name is not None and name not in present:
            shown = ", ".join(map(repr, present[:12])) + ", ..." * (len(present) > 12)
            raise ValueError(f"the column {name!r} is missing; the data has {shown}")


def _targets(sheet: Sheet, others: list[str | None], notes: list[str]) -> list[str]:
    names = []
    for name in sheet.frame.columns.drop([name for name in others if name is not None]):
        cells = sheet.frame[name].dropna()
        counter = (
            re.fullmatch(r"(?i)unnamed: 0|index", name) and (sheet.parse(name).diff()[1:] > 0).all()
        )
        if cells.empty or counter or (not sheet.holds_numbers(name) and cells.nunique() == 1):
            notes.append(f"ignored the column {name!r}, which holds no measurements")
        elif sheet.holds_numbers(name):
            names.append(name)
        else:
            raise ValueError(
                f"{sheet.place(cells.index[0], name)}: {str(cells.iloc[0])!r} is not a number; "
                "choose columns with --target, or name this one with --id or --time"
            )
    if not names:
        raise ValueError("the data has no column of numbers")
    return names


def _on_grid(
    sheet: Sheet,
    column: str,
    times: pd.Series,
    values: np.ndarray,
    step: Step,
    notes: dict[str, int],
) -> tuple[pd.Index, np.ndarray]:
    """Takes sorted times, and their rows."""
    axis = pd.Index(times)

    def refuse(wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            at = int(wrong.argmax())
            raise ValueError(f"{sheet.place(times.index[at], column)}: {axis[at]} {problem}")

    twice = repeated_by_daylight_saving(axis)
    positions = step.positions(axis)
    positions = positions - np.median(positions - positions.round())
    slots = positions.round().astype(np.int64)
    slots -= slots[0]
    hint = "; for several series in one file, name their column with --id"
    refuse(axis.duplicated() & ~twice, "is repeated" + hint * bool(axis.duplicated().mean() > 0.3))
    jumps = np.diff(slots, prepend=-1)
    if slots[-1] >= _MOST_STRETCH * len(slots) + _SPARE_STEPS:
        refuse(
            jumps == jumps.max(),
            f"comes {jumps.max():,} steps of {step} after the row before it, too many to fill",
        )
    off = (np.abs(positions - positions.round()) > _JITTER) | ((jumps == 0) & ~twice)
    refuse(off, f"does not fit steps of {step}; resample the series to one step")
    grid = np.full((slots[-1] + 1, values.shape[1]), np.nan)
    grid[slots[~twice]] = values[~twice]
    first, second = grid[slots[twice]], values[twice]
    grid[slots[twice]] = (np.fmin(first, second) + np.fmax(first, second)) / 2
    notes["rows that daylight saving repeats were averaged with their twins"] += int(twice.sum())
    notes["steps had no row"] += len(grid) - int((~twice).sum())
    if (jumps == 1).all():
        return (axis if step.dated else step.axis(axis[0], slots)), grid
    return step.axis(axis[-1], np.arange(1 - len(grid), 1)), grid


def _from_array(array: np.ndarray, schema: Schema) -> Table:
    names = [str(n) for n in range(array.shape[1])]
    require_columns(names, [schema.time, schema.id, schema.holiday, *(schema.target or ())])
    if schema.target is not None and list(schema.target) != names:
        names = list(schema.target)
        array = array[:, [int(name) for name in names]]
    step = Step("units", 1)
    schema = dataclasses.replace(schema, target=names, step=step)
    return Table([Series(array, pd.RangeIndex(len(array)))], names, step, schema, [])


def read_table(source: Source, schema: Schema) -> Table:
    """Sorted, with NaN for blank cells and for steps that have no row."""
    if (array := as_array(source)) is not None:
        return _from_array(array, schema)
    sheet, notes = read_sheet(source, schema.decimal, schema.id), list[str]()
    frame, chosen = sheet.frame, [schema.id, schema.holiday, *(schema.target or ())]
    if frame.empty:
        raise ValueError("the data has no rows")
    require_columns(list(frame.columns), chosen)
    time = schema.time
    # A trained model's schema has a step. Its time column may since have been given another name.
    if (time is None) if schema.step is None else (time is not None and time not in frame):
        time = (
            find_time(sheet, [name for name in chosen if name], schema.id, schema.date_format)
            or time
        )
    require_columns(list(frame.columns), [time])
    clock = None if time is None else find_clock(sheet, time)
    columns = list(schema.target or _targets(sheet, [time, clock, *chosen], notes))
    values = np.stack(
        [sheet.numbers(name) for name in columns + [schema.holiday or ""] * bool(schema.holiday)], 1
    )
    times = (
        pd.Series(np.arange(len(frame)), frame.index)
        if time is None
        else read_times(sheet, time, clock, schema.date_format)
    )
    groups: dict[Any, Any] = {None: np.arange(len(frame))}
    if schema.id is not None:
        if (blank := frame[schema.id].isna()).any():
            raise ValueError(
                f"{sheet.place(blank.idxmax(), schema.id)}: the series' name is missing"
            )
        groups = dict(
            sorted(
                frame.groupby(schema.id, observed=True).indices.items(),
                key=lambda group: label_text(group[0]),
            )
        )
    counts = dict.fromkeys(
        [
            "rows came after a later one, and were sorted",
            "rows that daylight saving repeats were averaged with their twins",
            "steps had no row",
        ],
        0,
    )
    for name, rows in groups.items():
        groups[name] = rows[times.iloc[rows].argsort(kind="stable")]
        counts["rows came after a later one, and were sorted"] += int(
            (times.iloc[rows].drop_duplicates().rank().diff() < 0).sum()
        )
    step = _step(
        schema.step,
        None if time is None else [pd.Index(times.iloc[rows]) for rows in groups.values()],
    )
    series = []
    for name, rows in groups.items():
        axis, grid = pd.RangeIndex(len(rows)), values[rows]
        if time is not None:
            axis, grid = _on_grid(sheet, time, times.iloc[rows], grid, step, counts)  # type: ignore[assignment]
        holiday = np.nan_to_num(grid[:, -1]) != 0 if schema.holiday else None
        series.append(Series(grid[:, : len(columns)], axis, holiday, name))
    missing = sum(int(np.isnan(one.values).sum()) for one in series)
    counts["missing values are filled from the past and left out of loss and metrics"] = missing
    notes += [f"{count:,} {what}" for what, count in counts.items() if count]
    return Table(
        series,
        columns,
        step,
        dataclasses.replace(schema, time=time, target=columns, step=step),
        notes,
    )


def _step(expected: Step | None, axes: list[pd.Index] | None) -> Step:
    if axes is None:
        return Step("units", 1)
    if expected is not None and max(map(len, axes)) == 1:
        return expected
    found = Step.of(axes)
    if expected is None:
        return found
    # A few rows may not show a weekend, or a month's end; they must only fill the expected grid.
    if found.dated == expected.dated:
        jumps = np.concatenate([np.diff(expected.positions(axis)) for axis in axes])
        if np.isclose(jumps, 1, atol=2 * _JITTER).mean() > 0.3:
            return (
                found
                if found.unit.startswith("month") and expected.unit.startswith("month")
                else expected
            )
    raise ValueError(
        f"the data has steps of {found}, but the model was trained on steps of {expected}"
    )
