"""A user's table, once read: series on a calendar."""

import dataclasses
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from .grid import Step, StoredStep, counted
from .options import ReadOptions, Spelling

_MOST_NAMED = 8


class Schema(ReadOptions):
    """The options that a table was read with, and what was found from it. A run stores this."""

    step: StoredStep | None = None

    def respelt(self, spelling: Spelling) -> Self:
        """For another file, written in another way."""
        given = spelling.model_dump(include=set(Spelling.model_fields), exclude_defaults=True)
        return self.model_copy(update=given)


@dataclasses.dataclass(frozen=True)
class Series:
    """Consecutive steps, up to the last that has a target's value."""

    values: np.ndarray  # [T, C], NaN where missing; it may be memory-mapped
    times: pd.Index
    holiday: np.ndarray | None = None  # [T]
    id: Any = None  # a tuple if several columns name the series
    known: np.ndarray | None = None  # [T, K], NaN where missing
    future: "Series | None" = None  # the rows after these, whose targets are all blank

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice) -> "Series":
        holiday = None if self.holiday is None else self.holiday[rows]
        known = None if self.known is None else self.known[rows]
        return Series(self.values[rows], self.times[rows], holiday, self.id, known)

    @property
    def key(self) -> str:
        return key_of(self.id)


@dataclasses.dataclass(frozen=True)
class Table:
    series: list[Series]
    columns: list[str]
    step: Step
    schema: Schema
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

    def summary(self) -> str:
        """One line on what was understood."""
        schema, time = self.schema, "no time column: rows are steps"
        if schema.time:
            first = time_text(min(one.times[0] for one in self.series))
            last = time_text(max(self.ends()))
            time = f"time {listed(schema.time)}, steps of {self.step}, {first} to {last}"
        series = f"{len(self.series):,} series" + f" by {listed(schema.id)}" * bool(schema.id)
        series += ", " + counted(sum(map(len, self.series)), "row")
        if ahead := sum(len(one.future) for one in self.series if one.future):
            series += f" and {ahead:,} more without targets"
        parts = [time, series, f"column{'s' * (len(self.columns) > 1)} {listed(self.columns)}"]
        if schema.known:
            parts.append(f"known {listed(schema.known)}")
        if schema.holiday:
            parts.append(f"holiday {schema.holiday!r}")
        return "; ".join(parts)

    def keep(self, flags: Sequence[bool], why: str) -> "Table":
        """Only the flagged series, with a note that names the others."""
        left = [one.key for one, flag in zip(self.series, flags, strict=True) if not flag]
        if not left:
            return self
        note = f"left out {len(left):,} series {why}: {listed(left)}"
        series = list(itertools.compress(self.series, flags))
        return dataclasses.replace(self, series=series, notes=[*self.notes, note])

    def ends(self) -> list[Any]:
        """The last time of each series."""
        shared = {id(one.times): one.times for one in self.series}
        last = {key: times[-1] for key, times in shared.items()}
        return [last[id(one.times)] for one in self.series]

    def futures(self, steps: int) -> list[pd.Index]:
        """The times of the next steps of each series."""
        ends = self.ends()
        axes = {end: self.step.axis(end, np.arange(1, steps + 1)) for end in set(ends)}
        return [axes[end] for end in ends]

    def index(self, axes: Sequence[pd.Index]) -> pd.Index:
        """One time axis for each series, as the index of a result."""
        name = self.schema.time[0] if self.schema.time else "step"
        if len(self.schema.time) > 1 and not any(word in name.lower() for word in ("date", "time")):
            name = "date"
        while name in (*self.columns, *self.schema.id):
            name += "_"
        times = axes[0].append(list(axes[1:])).rename(name)
        if not self.schema.id:
            return times
        ids, lengths = pd.Index([one.id for one in self.series]), list(map(len, axes))
        levels = [ids.get_level_values(n).repeat(lengths) for n in range(ids.nlevels)]
        return pd.MultiIndex.from_arrays([*levels, times], names=[*self.schema.id, name])


def label_text(value: Any) -> str:
    """So that 2, 2.0 and "2" name the same series or class."""
    whole = isinstance(value, float) and value.is_integer()
    return str(int(value)) if whole else str(value).strip()


def key_of(id: Any) -> str:
    """A series' name as text, different for different names."""
    if not isinstance(id, tuple):
        return "" if id is None else label_text(id)
    parts = (label_text(part).replace("\\", "\\\\").replace("/", "\\/") for part in id)
    return "/".join(parts)


def listed(names: Iterable[str]) -> str:
    names = list(names)
    more = len(names) - _MOST_NAMED
    return ", ".join(map(repr, names[:_MOST_NAMED])) + f" and {more:,} more" * (more > 0)


def time_text(time: Any) -> str:
    if not isinstance(time, pd.Timestamp):
        return f"{time:.15g}"
    if time == time.normalize():
        return str(time.date())
    return time.isoformat(" ", "auto" if time.second or time.microsecond else "minutes")
