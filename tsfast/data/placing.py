"""Rows onto the steps of a calendar."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from . import spacing
from .grid import DAY, HOUR, ROWS, Clock, Months, Opening, Step, counted
from .series import Schema
from .times import Location, Timeline, Times

# A grid may have this many times the given rows, plus a few a series: more is a mistake, not a gap.
_MOST_STRETCH, _SPARE_STEPS = 10, 1000
_AGGREGATE = "--aggregate mean or --aggregate sum"


class Placement(NamedTuple):
    """The steps of all series, end to end."""

    step: Step
    ticks: np.ndarray
    starts: np.ndarray  # [series + 1]
    slots: np.ndarray  # each row's step; rows to combine share one, and one to leave out has -1
    notes: list[str]


def _daylight_saving_twins(line: Timeline, repeated: np.ndarray, step: Step) -> np.ndarray:
    """The second copies that a local clock writes in the hour in which it is set back."""
    twins, rows = np.zeros_like(repeated), np.flatnonzero(repeated)
    if not len(rows) or not step.dated or line.times.zone is not None or step.length > HOUR:
        return twins
    # Clocks go back early on a Sunday in autumn, of either hemisphere, for one hour a year.
    when = pd.DatetimeIndex(line.times.wall[rows].view("datetime64[us]"))
    possible = (when.day_of_week == 6) & (when.hour <= 3) & when.month.isin([3, 4, 9, 10, 11])
    hours = pd.Series(when.floor("h")).groupby([line.series[rows], when.year])
    twins[rows] = possible & (hours.transform("nunique") == 1) & ~repeated[rows - 1]
    return twins


def _one_row_a_period(line: Timeline, step: Step) -> Timeline | None:
    """Readings taken at any time of each day, or on any day of each month, dated by its start."""
    monthly = isinstance(step, Months) and len(step.days) == 1
    if not monthly and not (step.dated and step.length == DAY):
        return None
    periods = spacing.periods_of("MS" if monthly else "D", line.times)
    return None if line.repeats(periods.wall).any() else Timeline(periods, line.series)


def _partial_periods(line: Timeline, periods: Timeline, step: Step) -> np.ndarray:
    """The rows of the first and last period, if they cover less of it than of any other."""
    ticks, labels = line.times.ticks(step), periods.times.ticks(step)
    seen = pd.Series(ticks).groupby(labels).agg(["min", "max"])
    partial = np.zeros(len(ticks), bool)
    if len(seen) < 5:
        return partial
    names = seen.index.to_numpy()
    # Periods differ in length, so each edge is measured from the name that lies next to it.
    if (ticks < labels).any():
        starts, ends = step.at(names, np.array(-1)), names
    else:
        starts, ends = names, step.at(names, np.array(1))
    late, early = seen["min"].to_numpy() - starts, ends - seen["max"].to_numpy()
    if late[0] > late[1:].max():
        partial |= labels == names[0]
    if early[-1] > early[:-1].max():
        partial |= labels == names[-1]
    return partial


def _choose_step(line: Timeline, schema: Schema) -> Step:
    if schema.step is not None:
        step = spacing.on_own_days(schema.step, line)
        if not schema.freq:
            spacing.require_step(step, line)
        return step
    if not schema.freq:
        return spacing.find_step(line)
    step = spacing.on_own_days(spacing.step_of(schema.freq), line)
    if schema.aggregate and isinstance(step, Clock) and step.length < DAY:
        return spacing.with_opening(Clock(size=step.size, local=step.length > HOUR), line)
    return step


def _off_grid_advice(step: Step) -> str:
    advice = f"pass {_AGGREGATE} to put such rows on the grid"
    if isinstance(step, Opening):
        every = "D" if step.length == DAY else f"{step.size:g}s"
        return f"{advice}, or --freq {every} to keep every step"
    return advice + ", and --freq to choose another step" * step.dated


class _Rows(NamedTuple):
    """The rows as they were given, for errors."""

    times: Times
    where: Callable[[int], str]

    def refuse(self, wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            row = int(wrong.argmax())
            raise ValueError(f"{self.where(row)}: {self.times.text(row)} {problem}")


def _off_grid(location: Location, step: Step) -> np.ndarray:
    return np.abs(location.delays) > spacing.TOLERANCE * step.length


def _require_own_steps(rows: _Rows, line: Timeline, step: Step, location: Location) -> None:
    """Each row must have a step to itself, but for the hour that daylight saving repeats."""
    shared, off = line.repeats(location.steps), _off_grid(location, step)
    if shared.any():
        repeated = line.repeats(line.times.real)
        twins = _daylight_saving_twins(line, repeated, step)
        rows.refuse(repeated & ~twins, f"is repeated; to combine such rows, pass {_AGGREGATE}")
        off |= shared & ~twins
    advice = ", and --freq to choose another step" * step.dated
    if isinstance(step, Opening):
        advice = f", or --freq {'D' if step.length == DAY else f'{step.size:g}s'} for every step"
    rows.refuse(off, f"does not fit steps of {step}; pass {_AGGREGATE} to move such rows{advice}")


def _lay_out(rows: _Rows, line: Timeline, step: Step, location: Location) -> Placement:
    """Each series from its first row's step to its last's."""
    origins, steps, _ = location
    firsts = steps[line.firsts]
    lengths = steps[line.lasts] - firsts + 1
    if lengths.sum() > _MOST_STRETCH * len(steps) + _SPARE_STEPS * len(lengths):
        jumps = np.diff(steps, prepend=0) * line.continues
        gap = f"{jumps.max():,} steps of {step}"
        rows.refuse(jumps == jumps.max(), f"comes {gap} after the row before it, too many to fill")
    starts = np.append(0, lengths.cumsum())
    shifts = starts[:-1] - firsts
    slots = steps + line.spread(shifts)
    if starts[-1] == len(slots) and not location.delays.any() and not line.repeats(steps).any():
        return Placement(step, line.times.ticks(step), starts, slots, [])
    counts = np.arange(starts[-1]) - np.repeat(shifts, lengths)
    ticks = step.at(origins if len(origins) == 1 else np.repeat(origins, lengths), counts)
    return Placement(step, ticks, starts, slots, [])


def _mending_notes(placement: Placement, location: Location, how: str | None) -> Iterator[str]:
    rows, filled = len(placement.slots), np.count_nonzero(np.diff(placement.slots)) + 1
    if moved := np.count_nonzero(np.abs(location.delays) > 0.01 * placement.step.length):
        yield f"moved {counted(moved, 'row')} to the nearest step"
    if filled < rows and how:
        yield f"{'summed' if how == 'sum' else 'averaged'} {rows:,} rows into {filled:,} steps"
    elif filled < rows:
        yield f"{rows - filled} rows that daylight saving repeats were averaged with their twins"
    if empty := len(placement.ticks) - filled:
        yield f"{counted(empty, 'step')} had no row"


def place(given: Timeline, schema: Schema, where: Callable[[int], str]) -> Placement:
    """`where` names a row for an error."""
    rows, line, notes = _Rows(given.times, where), given, []
    if schema.freq and not line.times.dated:
        raise ValueError(f"{where(0)}: --freq needs dates, and {line.times.text(0)} is none")
    if schema.freq and schema.aggregate:
        line = Timeline(spacing.periods_of(schema.freq, line.times), line.series)
    elif not schema.aggregate and (repeated := line.repeats(line.times.real)).mean() > 0.3:
        rows.refuse(
            repeated,
            "is repeated; for several series in one file, name their column with --id; "
            "name a column with the time of day by a further --time, "
            f"or combine the rows with {_AGGREGATE}",
        )
    step = _choose_step(line, schema)
    location = line.locate(step)
    if _off_grid(location, step).any() and (periods := _one_row_a_period(line, step)):
        line, step = periods, spacing.on_own_days(step, periods)
        location = line.locate(step)
        notes.append(
            f"dated each row by the start of its {'day' if step.length == DAY else 'month'}"
        )
    if not schema.aggregate:
        _require_own_steps(rows, line, step, location)
    elif (off := _off_grid(location, step)).mean() > 0.3:
        rows.refuse(off, f"does not fit steps of {step}, like many rows; choose a step with --freq")
    placement = _lay_out(rows, line, step, location)
    notes += _mending_notes(placement, location, schema.aggregate)
    if schema.freq and schema.aggregate == "sum":
        partial = _partial_periods(given, line, step)
        if count := np.count_nonzero(partial):
            placement.slots[partial] = -1
            notes.append(f"left out {counted(count, 'row')} of an incomplete first or last step")
    return placement._replace(notes=notes)


def by_rows(line: Timeline, schema: Schema) -> Placement:
    """For a table without a time: each row is the next step of its series."""
    if schema.freq or (schema.aggregate and schema.step is None):
        raise ValueError("--freq and --aggregate need a time column; name it with --time")
    slots = np.arange(len(line.series))
    ticks = (slots - line.spread(line.firsts)).astype(float)
    return Placement(ROWS, ticks, np.append(line.firsts, len(slots)), slots, [])


def in_order(times: Times, series: np.ndarray) -> tuple[Timeline, np.ndarray | slice, int]:
    """Sorted rows, where each was, and how many came after a later one of their series."""
    order: np.ndarray | slice = slice(None)
    if (np.diff(series) < 0).any():
        order = series.astype(np.min_scalar_type(series.max())).argsort(kind="stable")
    line = Timeline(times[order], series[order])
    back = line.continues[1:] & (np.diff(line.times.real) < 0)
    if not back.any():
        return line, order, 0
    within = np.lexsort((line.times.real, line.series))
    order = within if isinstance(order, slice) else order[within]
    line = Timeline(times[order], line.series)
    # A clock that is set back writes times again, but not out of order.
    late = np.append(False, back)[within] & ~line.repeats(line.times.real)
    return line, order, int(late.sum())


def gather(values: np.ndarray, placement: Placement, how: str) -> np.ndarray:
    """Sorted rows `[rows, C]` as `[steps, C]`, with NaN for the steps without one."""
    slots, size = placement.slots, len(placement.ticks)
    if (slots < 0).any():
        values, slots = values[slots >= 0], slots[slots >= 0]
    if (np.diff(slots) <= 0).any():
        groups = pd.DataFrame(values).groupby(slots)
        combined = groups.sum(min_count=1) if how == "sum" else groups.mean()
        values, slots = combined.to_numpy(copy=True), combined.index.to_numpy()
    if len(slots) == size:
        return values
    grid = np.full((size, values.shape[1]), np.nan)
    grid[slots] = values
    return grid
