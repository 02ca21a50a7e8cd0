"""A user's table as series on a calendar."""

import functools
from collections.abc import Sequence
from datetime import tzinfo
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from . import roles
from .clocks import Distinct
from .files import Source, as_array, read_sheet
from .grid import ROWS, counted
from .options import ReadOptions
from .placing import Placement, by_rows, gather, in_order, place
from .series import Schema, Series, Table, key_of, listed, time_text
from .sheet import Column, Sheet, require_columns
from .times import Times
from .timing import read_times

_NO_TIME = ("none",)


class _Groups(NamedTuple):
    ids: list[Any]  # in the order of their text
    numbers: np.ndarray  # of each row's series


def _labels(column: Column) -> tuple[list[Any], np.ndarray]:
    if column.typed is None:
        return Distinct.of(column.filled("the series' name"))
    codes, labels = pd.factorize(column.typed)
    column.refuse_blanks(codes < 0, "the series' name")
    return labels.tolist(), codes


def _groups(columns: Sequence[Column], rows: int) -> _Groups:
    if not columns:
        return _Groups([None], np.zeros(rows, np.int64))
    ids, numbers = _labels(columns[0])
    if len(columns) > 1:
        ids = [(id,) for id in ids]
    for labels, codes in map(_labels, columns[1:]):
        numbers, pairs = pd.factorize(numbers.astype(np.int64) * len(labels) + codes)
        ids = [(*ids[pair // len(labels)], labels[pair % len(labels)]) for pair in pairs]
    order = sorted(range(len(ids)), key=lambda n: key_of(ids[n]))
    return _Groups([ids[n] for n in order], np.argsort(order)[numbers])


def _named(schema: Schema) -> list[str]:
    """The columns that have a role other than the time's."""
    return [*schema.id, *schema.target, *schema.known, *filter(None, [schema.holiday])]


def _time_columns(sheet: Sheet, schema: Schema) -> list[Column]:
    absent = not all(name in sheet.columns for name in schema.time)
    if schema.time == _NO_TIME and absent:
        return []
    # A trained model's time column may since have been given another name.
    search = not schema.time if schema.step is None else absent
    found = roles.find_time(sheet.others(_named(schema))) if search else []
    return found or sheet.pick(schema.time)


def _index_ids(sheet: Sheet, schema: Schema, time: list[Column]) -> tuple[str, ...]:
    """The levels of a MultiIndex that name series."""
    taken = [*_named(schema), *(column.name for column in time)]
    levels = [one for one in sheet.others(taken) if one.name in sheet.levels]
    if len(levels) > 1 and not time:
        levels.pop()  # it counts the rows of each
    clock = roles.clock_columns(levels) if time else []
    return tuple(column.name for column in levels if column not in clock)


def _holidays(column: Column) -> np.ndarray:
    """`[rows, 1]`: above 0 on holidays, which a column may also give by their names."""
    values, named = column.parse()
    if named.mean() > 0.5:
        column.refuse(named, "names a holiday, as most rows do; leave ordinary days blank or 0")
    return np.where(named, 1, np.abs(np.nan_to_num(values)))[:, None]


def _cut(
    ids: list[Any],
    placement: Placement,
    zone: tzinfo | None,
    values: np.ndarray,
    known: np.ndarray | None,
    holiday: np.ndarray | None,
) -> list[Series]:
    """Cuts the steps of all series apart, and each one's blank last rows from it."""
    ticks, starts = placement.ticks, placement.starts.tolist()
    all_times, axes = placement.step.times(ticks, zone), dict[tuple[float, int], pd.Index]()

    def part(id: Any, start: int, stop: int, future: Series | None = None) -> Series:
        # Series with the same times share them: an index takes longer to make than all the rest.
        if (span := (ticks[start], stop - start)) not in axes:
            axes[span] = all_times[start:stop]
        own = [None if rows is None else rows[start:stop] for rows in (holiday, known)]
        return Series(values[start:stop], axes[span], own[0], id, own[1], future)

    filled = np.flatnonzero(~functools.reduce(np.logical_and, np.isnan(values).T))
    bounds, series = filled.searchsorted(starts).tolist(), []
    for n, id in enumerate(ids):
        start, stop, own = starts[n], starts[n + 1], filled[bounds[n] : bounds[n + 1]]
        end = int(own[-1]) + 1 if len(own) else start
        # Among several series, blank first rows only say that this one began later.
        if id is not None and len(own):
            start = int(own[0])
        series.append(part(id, start, end, part(id, end, stop) if end < stop else None))
    return series


def _with_notes(table: Table) -> Table:
    """Without the series that have no value, and with notes on what the others lack."""
    if not any(map(len, table.series)):
        raise ValueError(f"the data has no value in {listed(table.columns)}")
    table = table.keep([len(one) > 0 for one in table.series], "without any value")
    if missing := sum(np.count_nonzero(np.isnan(one.values)) for one in table.series):
        table.notes.append(
            f"{counted(missing, 'missing value')} {'is' if missing == 1 else 'are'} "
            "filled from the past and left out of loss and metrics"
        )
    if table.schema.time and len(table.series) > 1:
        ends = table.ends()
        latest = max(ends)
        before = table.step.axis(latest, np.array([-1]))[0]
        if early := [one.key for one, end in zip(table.series, ends, strict=True) if end <= before]:
            table.notes.append(
                f"the rows of {len(early):,} series end before {time_text(latest)}: {listed(early)}"
            )
    return table


def _from_array(array: np.ndarray, schema: Schema) -> Table:
    """As it is, since it may be too large to load."""
    names = [str(n) for n in range(array.shape[1])]
    if schema.target and list(schema.target) != names:
        require_columns(names, schema.target)
        names = list(schema.target)
        array = array[:, [int(name) for name in names]]
    schema = schema.model_copy(update={"target": tuple(names), "step": ROWS})
    return Table([Series(array, pd.RangeIndex(len(array)))], names, ROWS, schema, [])


def _from_sheet(sheet: Sheet, schema: Schema) -> Table:
    if not len(sheet.rows):
        raise ValueError("the data has no rows")
    sheet.adopt([*schema.time, *_named(schema)])
    require_columns(sheet.columns, _named(schema))
    time, notes = _time_columns(sheet, schema), list(sheet.notes)

    def unused() -> list[Column]:
        return sheet.others([*_named(schema), *(column.name for column in time)])

    if not schema.id and schema.step is None:
        schema = schema.model_copy(update={"id": _index_ids(sheet, schema, time)})
    groups = _groups(sheet.pick(schema.id), len(sheet.rows))
    if time:
        times, note = read_times(time)
        clock, times = roles.join_clock(unused(), times, groups.numbers)
        time += clock
        notes += filter(None, [note])
    else:
        times = Times.plain(np.arange(len(sheet.rows), dtype=float))
    targets, ignored = (schema.target, []) if schema.target else roles.find_targets(unused(), times)

    line, order, unsorted = in_order(times, groups.numbers)
    if unsorted:
        notes.append(f"sorted {counted(unsorted, 'row')} that came after a later one")
    if time:
        rows = np.arange(len(sheet.rows))[order]
        placement = place(line, schema, lambda row: time[0].place(rows[row]))
    else:
        placement = by_rows(line, schema)

    values = gather(sheet.numbers(targets)[order], placement, schema.aggregate or "mean")
    known, holiday = None, None
    if schema.known:
        known = gather(sheet.numbers(schema.known)[order], placement, "mean")
    if schema.holiday:
        flags = _holidays(sheet.columns[schema.holiday])
        holiday = gather(flags[order], placement, "mean")[:, 0] > 0
    found = {"time": tuple(one.name for one in time), "target": targets, "step": placement.step}
    series = _cut(groups.ids, placement, times.zone, values, known, holiday)
    notes += ignored + placement.notes
    return Table(series, list(targets), placement.step, schema.model_copy(update=found), notes)


def read_table(source: Source, options: ReadOptions) -> Table:
    """Sorted, with NaN for blank cells and for steps that have no row.

    With a run's `Schema` as the options, the table must have its columns and its step.
    """
    schema = options if isinstance(options, Schema) else Schema(**dict(options))
    plain = not (schema.time or schema.id or schema.known or schema.holiday or schema.missing)
    if plain and (array := as_array(source)) is not None:
        return _from_array(array, schema)
    return _with_notes(_from_sheet(read_sheet(source, schema), schema))
