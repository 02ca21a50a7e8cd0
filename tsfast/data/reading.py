"""A user's table as series on a calendar: the role of each column, and the rows of each series."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from . import timing
from .files import Source, as_array, read_sheet
from .grid import Units, counted
from .options import ReadOptions
from .placing import Placement, gather, in_order, place
from .series import Schema, Series, Table, key_of, listed, time_text
from .sheet import Sheet, require_columns
from .times import Times

_NO_TIME = ("none",)


class _Groups(NamedTuple):
    ids: list[Any]  # in the order of their text
    numbers: np.ndarray  # of each row's series


def _groups(sheet: Sheet, columns: tuple[str, ...]) -> _Groups:
    numbers = np.zeros(len(sheet.rows), np.int64)
    if not columns:
        return _Groups([None], numbers)
    labels = []
    for column in columns:
        sheet.refuse_blanks(column, "the series' name")
        cells = sheet.columns[column]
        if isinstance(cells, pd.Series):
            codes, names = pd.factorize(cells)
            labels.append((codes, names.tolist()))
        else:
            encoded = cells.dictionary_encode()
            labels.append((np.asarray(encoded.indices), encoded.dictionary.to_pylist()))
        numbers = pd.factorize(numbers * len(labels[-1][1]) + labels[-1][0])[0]
    examples = np.empty(numbers.max() + 1, np.int64)
    examples[numbers] = np.arange(len(numbers))
    parts = [[names[code] for code in codes[examples]] for codes, names in labels]
    ids = parts[0] if len(parts) == 1 else list(zip(*parts, strict=True))
    order = sorted(range(len(ids)), key=lambda n: key_of(ids[n]))
    return _Groups([ids[n] for n in order], np.argsort(order)[numbers])


def _named(schema: Schema) -> list[str]:
    """The columns that have a role other than the time's."""
    return [*schema.id, *schema.target, *schema.known, *filter(None, [schema.holiday])]


def _time_columns(sheet: Sheet, schema: Schema) -> tuple[str, ...]:
    free = [name for name in sheet.columns if name not in _named(schema)]
    absent = not all(name in sheet.columns for name in schema.time)
    if schema.step is None:
        if schema.time == _NO_TIME and absent:
            return ()
        return schema.time or timing.find_time(sheet, free)
    # A trained model's time column may since have been given another name.
    return (timing.find_time(sheet, free) if absent else ()) or schema.time


def _targets(sheet: Sheet, names: list[str], times: Times, notes: list[str]) -> tuple[str, ...]:
    """The columns of numbers. Text in one may be a mistake, and is an error."""
    targets, empty, timed = [], [], []
    for name in names:
        sample, numbers = sheet.sample(name), sheet.holds_numbers(name)
        if not sample or timing.is_counter(sheet, name):
            empty.append(name)
        elif timing.tells_time(sheet, name, times):
            timed.append(name)
        elif numbers:
            targets.append(name)
        elif pc.count_distinct(text := sheet.text(name)).as_py() == 1:
            empty.append(name)
        else:
            sheet.refuse(
                np.asarray(pc.is_in(text, text.drop_null()[:1])),
                name,
                "is not a number; choose columns with --target, "
                "or name this one with --id or --time",
            )
    if not targets:
        raise ValueError("the data has no column of numbers")
    notes += [f"ignored the column {name!r}, which holds no measurements" for name in empty]
    notes += [f"ignored the column {name!r}, which holds times" for name in timed]
    return tuple(targets)


def _holidays(sheet: Sheet, column: str) -> np.ndarray:
    """Not 0 on holidays, which a column may also give by their names."""
    values, named = sheet.parse(column)
    return np.where(named, 1, np.abs(np.nan_to_num(values)))


def _series(
    ids: list[Any],
    placement: Placement,
    values: np.ndarray,
    known: np.ndarray | None,
    holiday: np.ndarray | None,
) -> list[Series]:
    """Cuts the steps of all series apart, and each one's blank last rows from it."""
    whole, starts = Series(values, placement.times, holiday, None, known), placement.starts
    filled = np.flatnonzero(~np.isnan(values).all(1))
    bounds = filled.searchsorted(starts).tolist()
    series = []
    for n, id in enumerate(ids):
        start, stop = int(starts[n]), int(starts[n + 1])
        end = int(filled[bounds[n + 1] - 1]) + 1 if bounds[n] < bounds[n + 1] else start
        # Among several series, blank first rows only say that this one began later.
        if id is not None and end > start:
            start = int(filled[bounds[n]])
        future = whole.part(slice(end, stop), id) if end < stop else None
        series.append(whole.part(slice(start, end), id, future))
    return series


def _finished(table: Table) -> Table:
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
        ends = [one.times[-1] for one in table.series]
        latest = max(ends)
        before = table.step.axis(latest, np.array([-1]))[0]
        if early := [one.key for one, end in zip(table.series, ends, strict=True) if end <= before]:
            table.notes.append(
                f"the rows of {len(early):,} series end before {time_text(latest)}: {listed(early)}"
            )
    return table


def _from_array(array: np.ndarray, schema: Schema) -> Table:
    """As it is, since it may be too large to load."""
    names, step = [str(n) for n in range(array.shape[1])], Units(size=1)
    if schema.target and list(schema.target) != names:
        require_columns(names, schema.target)
        names = list(schema.target)
        array = array[:, [int(name) for name in names]]
    schema = schema.model_copy(update={"target": tuple(names), "step": step})
    return Table([Series(array, pd.RangeIndex(len(array)))], names, step, schema, [])


def read_table(source: Source, options: ReadOptions) -> Table:
    """Sorted, with NaN for blank cells and for steps that have no row.

    With a run's `Schema` as the options, the table must have its columns and its step.
    """
    schema = options if isinstance(options, Schema) else Schema(**dict(options))
    array = as_array(source)
    if array is not None and not (
        schema.time or schema.missing or len(_named(schema)) > len(schema.target)
    ):
        return _from_array(array, schema)
    sheet = read_sheet(source, schema)
    if not len(sheet.rows):
        raise ValueError("the data has no rows")
    require_columns(sheet.columns, _named(schema))
    time = _time_columns(sheet, schema) if array is None else schema.time
    require_columns(sheet.columns, time)
    notes = list(sheet.notes)

    def free(*taken: str) -> list[str]:
        used = {*_named(schema), *taken}
        return [name for name in sheet.columns if name not in used]

    ids = schema.id
    if not ids and time and schema.step is None:
        ids = tuple(name for name in free(*time) if name in sheet.levels)
    groups = _groups(sheet, ids)
    if time:
        times, note = timing.read_times(sheet, time)
        notes += filter(None, [note])
        if clock := timing.find_clock(sheet, free(*time, *ids), times, groups.numbers):
            time, times = (*time, *clock), timing.add_clock(sheet, times, clock)
    else:
        rows = pd.Series(groups.numbers).groupby(groups.numbers).cumcount()
        times = Times.plain(rows.to_numpy(float))
    targets = schema.target or _targets(sheet, free(*time, *ids), times, notes)

    line, order, unsorted = in_order(times, groups.numbers)
    if unsorted:
        notes.append(f"sorted {counted(unsorted, 'row')} that came after a later one")
    if time:
        placement = place(
            line, schema, lambda row: sheet.place(np.arange(len(sheet.rows))[order][row], time[0])
        )
    else:
        placement = place(line, Schema(step=Units(size=1)), str)

    def on_steps(columns: list[np.ndarray], how: str = "mean") -> np.ndarray:
        return gather(np.stack(columns, 1)[order], placement, how)

    values = on_steps(list(map(sheet.numbers, targets)), schema.aggregate or "mean")
    known = on_steps(list(map(sheet.numbers, schema.known))) if schema.known else None
    holiday = on_steps([_holidays(sheet, schema.holiday)])[:, 0] > 0 if schema.holiday else None
    found = {"time": time, "id": ids, "target": targets, "step": placement.step}
    return _finished(
        Table(
            _series(groups.ids, placement, values, known, holiday),
            list(targets),
            placement.step,
            schema.model_copy(update=found),
            notes + placement.notes,
        )
    )
