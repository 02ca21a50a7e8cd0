"""The cycles of a table, from its calendar and from its values."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..data.grid import Step

MOST_SEASON = 2880  # steps in a cycle that the members follow: a day of half-minutes
_MOST_LONG_SEASON = 700
_SEARCHED_ROWS, _SEARCHED_COLUMNS = 8192, 32
_DAY, _YEAR = 86_400, 365.25 * 86_400


class Seasons(NamedTuple):
    season: int  # 1 if there is none
    long_season: int | None = None  # a multiple of the season, such as a week of hours
    year: float | None = None  # steps in a year, if the season is a week

    @property
    def longest(self) -> int:
        """Of the two seasons."""
        return self.long_season or self.season


def default_horizon(step: Step, season: int, rows: int) -> int:
    """Two weeks of days, a quarter of weeks, a year of months, a day of shorter steps."""
    if not step.dated:
        wanted = season if season > 1 else 12
    elif step.seconds > 0.9 * _YEAR:
        wanted = 3
    elif step.seconds > 10 * _DAY:
        wanted = season
    elif step.seconds > 5 * _DAY:
        wanted = 13
    elif step.seconds > 0.9 * _DAY:
        wanted = 2 * season
    else:
        wanted = min(max(season, 12), 288)
    return max(1, min(wanted, rows // 3))


def _correlations(column: np.ndarray) -> np.ndarray:
    """The autocorrelation at each lag, with the trend taken out and outliers tamed."""
    values = pd.Series(column).interpolate(limit_direction="both")
    values = values.clip(*values.quantile([0.01, 0.99]))
    trend = values.rolling(len(values) // 4 + 1, center=True, min_periods=1).mean()
    rest = np.nan_to_num((values - trend).to_numpy())
    power = np.abs(np.fft.rfft(rest - rest.mean(), 2 * len(rest))) ** 2
    sums = np.fft.irfft(power)[: len(rest)]
    return sums / max(sums[0], 1e-300)


def find_period(histories: Sequence[np.ndarray]) -> tuple[int, np.ndarray]:
    """The lag at which `[T, C]` histories repeat best, or 1; and their autocorrelations."""
    longest = sorted(histories, key=len, reverse=True)[:_SEARCHED_COLUMNS]
    recent = (values[-_SEARCHED_ROWS:, :_SEARCHED_COLUMNS] for values in longest)
    columns = [own for values in recent for own in values.T.astype(float)]
    columns = [own for own in columns[:_SEARCHED_COLUMNS] if 2 * len(own) > len(columns[0])]
    rows = min(map(len, columns))
    correlations = np.mean([_correlations(own)[: rows // 3 + 1] for own in columns], 0)
    # A cycle falls to a trough and comes back; a slow drift only falls.
    rises = correlations - np.minimum.accumulate(correlations)
    peaks = (correlations[1:-1] > correlations[:-2]) & (correlations[1:-1] >= correlations[2:])
    # By chance, noise repeats a little at any lag, and a drift does at lags that fit few times.
    chance = np.maximum(np.sqrt(np.arange(len(correlations)) / rows), max(0.3, 3.5 / np.sqrt(rows)))
    peaks &= ((rises > 0.4) & (correlations > chance))[1:-1]
    lags = np.flatnonzero(peaks[: MOST_SEASON - 1]) + 1
    if not len(lags):
        return 1, correlations
    # Multiples of a period do about as well as the period, so take the first of the good ones.
    good = lags[correlations[lags] >= 0.7 * correlations[lags].max()]
    near = good[good < 1.5 * good[0]]
    return int(near[correlations[near].argmax()]), correlations


def find_seasons(step: Step, histories: Sequence[np.ndarray], rows: int) -> Seasons:
    """From the calendar, unless the histories clearly repeat at another lag.

    `rows` is the length of the longest series; a cycle needs to fit it several times.
    """
    period, correlations = find_period(histories)
    season = step.season if step.season <= MOST_SEASON else 1
    if period > 1 and 1 < season < len(correlations):
        beside = min(period % season, -period % season)
        if beside < 0.1 * season or correlations[period] < 0.3 + max(correlations[season], 0):
            period = 1
    if period > 1:
        return Seasons(period)
    later = [cycle for cycle in step.cycles if cycle > 1.5 * season]
    if season == 1 or not later:
        return Seasons(season)
    if later[0] * step.seconds > 0.9 * _YEAR:
        return Seasons(season, year=later[0] if rows > 1.15 * later[0] else None)
    week = round(later[0])
    fits = week % season == 0 and week <= _MOST_LONG_SEASON and rows >= 3 * week
    return Seasons(season, week if fits else None)
