"""From a user's data to the windows of its splits."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from ..data.files import Source
from ..data.options import ReadOptions
from ..data.reading import read_table
from ..data.series import Series, Table
from ..data.splits import Scaler, Split, TooShortError, split_rows
from ..data.windows import Store, Windows
from .runs import Run
from .settings import Settings
from .team import Team

Splits = list[tuple[Series, Split]]


class Parts(NamedTuple):
    train: Windows
    validation: Windows
    test: Windows


def read(source: Source, options: ReadOptions, team: Team) -> Table:
    table = read_table(source, options)
    team.report(table)
    return table


def split_series(
    table: Table, settings: Settings, lookback: int, horizon: int, team: Team
) -> Splits:
    """Series that are too short are left out, with a note; all of them, with an error."""
    found, errors = [], {}
    for series in sorted(table.series, key=len, reverse=True):
        try:
            found.append((series, split_rows(len(series), settings.split, lookback, horizon)))
        except TooShortError as error:
            errors[series.key] = error
    if not found:
        raise next(iter(errors.values()))
    if errors:
        short = table.keep([one.key not in errors for one in table.series], "as too short")
        table.notes.append(short.notes[-1])
        team.console.print(f"note: {short.notes[-1]}")
    return found


def fit_scalers(table: Table, splits: Splits) -> dict[str, Scaler]:
    return {series.key: Scaler.of(series[: split.train], table.columns) for series, split in splits}


def windows_of(run: Run, splits: Splits, lookback: int, horizon: int, team: Team) -> Parts:
    series = [one[: split.test] for one, split in splits]
    store = Store(series, list(map(run.scaler_for, series)), team.device)
    train, validation, test = [], [], []
    for number, (_, split) in enumerate(splits):
        train.append((number, 0, split.train))
        validation.append((number, split.train, split.validation))
        test.append((number, split.validation, split.test))
    return Parts(*(Windows(store, rows, lookback, horizon) for rows in (train, validation, test)))


def dominant_period(splits: Splits, lookback: int) -> int:
    """The strongest period of the training rows that fits the lookback four times."""
    series, split = splits[0]
    values = pd.DataFrame(series.values[: min(split.train, 2**18)]).ffill().bfill().to_numpy(float)
    values = (values - values.mean(0)) / np.maximum(values.std(0), 1e-300)
    power = (np.abs(np.fft.rfft(values, axis=0)) ** 2).sum(1)[1:]
    periods = len(values) / np.arange(1, len(power) + 1)  # a peak at index k is a period of T / k
    if not (fits := periods < lookback / 4 + 0.5).any():
        raise ValueError(f'a patch_len of "auto" needs a lookback of at least 8; got {lookback}')
    # Power per octave, or a drifting series would always peak at the longest period.
    return round(periods[fits][(power / periods)[fits].argmax()])
