"""From a table to the windows that train, validate and test a forecaster."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ..data.series import Series, Table, listed
from ..data.splits import TooShortError, fences, split_loosely
from ..data.windows import Range, Windows, stays_on_disk
from ..training.preparation import Splits, split_series
from ..training.settings import Settings
from ..training.team import Team
from .panel import Panel
from .run import ForecastRun

LEAST_ROWS = 4  # of a blend's longest series
MOST_SCORED = 2**15  # test windows times columns


class Parts(NamedTuple):
    panel: Panel
    train: Windows
    validation: Windows
    test: Windows


def split_for_blend(table: Table, settings: Settings, horizon: int, team: Team) -> Splits:
    """Unless the user has fixed the split, no series is too short to take part."""
    if settings.split is not None:
        return split_series(table, settings, 1, 1, team)
    if (rows := max(map(len, table.series))) < LEAST_ROWS:
        raise TooShortError(f"a forecaster needs at least {LEAST_ROWS} rows; the data has {rows}")
    return [(one, split_loosely(len(one), horizon)) for one in table.series]


def note_on_short_series(table: Table, season: int) -> str | None:
    """A blend forecasts a series of any length, but a user should know how little it had."""
    least = max(2 * season, 8)
    if not (short := [one.key for one in table.series if len(one) < least]):
        return None
    which = f"{len(short):,} series: {listed(short)}" if table.schema.id else "the series"
    return f"with fewer than {least} rows, forecasts are rough for {which}"


def tamed(series: Series, rows: int) -> Series:
    """With wild values among the first rows blank, so that nothing is learned from them."""
    if stays_on_disk(series):
        return series
    low, high = fences(series.values[:rows])
    wild = (series.values[:rows] < low) | (series.values[:rows] > high)
    if not wild.any():
        return series
    values = np.array(series.values, np.float64)
    values[:rows][wild] = np.nan
    return dataclasses.replace(series, values=values)


def ranges_of(splits: Splits) -> tuple[list[Range], list[Range], list[Range]]:
    numbered = list(enumerate(split for _, split in splits))
    return (
        [(n, 0, split.train) for n, split in numbered],
        [(n, split.train, split.validation) for n, split in numbered],
        [(n, split.validation, split.test) for n, split in numbered],
    )


def windows_in(run: ForecastRun, panel: Panel, ranges: list[Range], cut: bool = False) -> Windows:
    """For a blend, `cut` also takes the windows whose horizon a range's end cuts short."""
    lookback, horizon = run.model.lookback, run.model.horizon
    least = None if not run.blended else 1 if cut else horizon
    return Windows(panel, ranges, lookback, horizon, least=least)


def parts_of(run: ForecastRun, splits: Splits, team: Team) -> Parts:
    series = [tamed(one[: split.test], split.validation) for one, split in splits]
    panel, (train, validation, test) = run.panel(series, team.device), ranges_of(splits)
    if run.blended:
        train = learnable(train, run.model.lookback)
    return Parts(
        panel,
        windows_in(run, panel, train, cut=True),
        windows_in(run, panel, validation, cut=True),
        _affordable(run, windows_in(run, panel, test), team),
    )


def _affordable(run: ForecastRun, test: Windows, team: Team) -> Windows:
    """Scoring `zero_shot` on all of a large table would take far longer than the fit.

    A split that the user has fixed may be a paper's protocol, so it is scored whole.
    """
    most = max(1, MOST_SCORED // run.model.channels)
    costly = "zero_shot" in run.arguments.get("members", ())
    if not costly or run.settings.split is not None or len(test) <= most:
        return test
    team.console.print(
        f"note: scoring {most:,} of the {len(test):,} test windows; give a split to score all"
    )
    return test.resized(most)


def learnable(ranges: list[Range], lookback: int) -> list[Range]:
    """Without the first rows, whose windows are too empty to resemble those to be forecast."""
    return [(number, min(lookback // 2, stop // 4), stop) for number, _, stop in ranges]
