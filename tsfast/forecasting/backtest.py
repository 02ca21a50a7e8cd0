"""Forecasts from several earlier origins, scored against what came."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pandas as pd

from ..configs import Config, Count
from ..data.series import Series, Table
from ..training.settings import Options, Output
from ..training.team import Team
from . import task
from .evaluation import seen_rows
from .parts import LEAST_ROWS
from .prediction import Forecast, predict
from .run import ForecastRun

Rows = Iterator[pd.DataFrame]


class _Origins(Config):
    origins: Count


@dataclasses.dataclass(frozen=True, repr=False)
class Backtest:
    """Each table has the columns `mase`, `smape` and `mae`, for the model and for each baseline."""

    overall: pd.DataFrame  # by model
    by_series: pd.DataFrame  # by series, column and model
    by_step: pd.DataFrame  # by step ahead and model
    forecasts: pd.DataFrame  # one row for each series, column, origin, step and model

    def __repr__(self) -> str:
        tables = (self.overall, self.by_series, self.by_step)
        return "\n\n".join(map(repr, tables))

    def verdict(self) -> str | None:
        name, *rivals = self.overall.index
        mase = self.overall["mase"]
        sentences = [
            f"The {rival.replace('_', ' ')} baseline beats {name} here: "
            f"MASE {mase[rival]:.3g} against {mase[name]:.3g}."
            for rival in rivals
            if mase[rival] < mase[name] * (1 - 1e-3)
        ]
        return " ".join(sentences) or None


def _gaps(rows: int, horizon: int, origins: int) -> list[int]:
    """The rows after each origin, the earliest first.

    Origins are a horizon apart, or closer if that would leave less than half of the rows.
    """
    room = min(rows // 2, rows - LEAST_ROWS) - horizon
    if room < origins - 1:
        needed = max(2 * (horizon + origins - 1), horizon + origins - 1 + LEAST_ROWS)
        raise ValueError(
            f"{origins} origins with a horizon of {horizon} need at least {needed} rows; "
            f"the data has {rows}"
        )
    stride = min(horizon, room // max(1, origins - 1))
    return [horizon + stride * n for n in reversed(range(origins))]


def _before(table: Table, gap: int, horizon: int) -> Table:
    """The table as it stood that many rows before each series' end, with its known future."""

    def cut(series: Series) -> Series:
        ahead = series[len(series) - gap :][:horizon]
        future = dataclasses.replace(ahead, values=np.full(ahead.values.shape, np.nan))
        if future.known is not None:  # a blank in the past should not cost an origin
            typical = np.nan_to_num(np.nanmedian(np.asarray(series.known)[:-gap], 0))
            future = dataclasses.replace(
                future, known=np.where(np.isnan(future.known), typical, future.known)
            )
        return dataclasses.replace(series[:-gap], future=future)

    return dataclasses.replace(table, series=list(map(cut, table.series)), notes=[])


def _naive_error(series: Series, season: int) -> np.ndarray:
    """`[C]`, the unit of MASE: the mean absolute change over a season, or if too short a step."""
    lag = season if len(series) > season else 1
    changes = np.abs(series.values[lag:] - series.values[:-lag])
    total, count = np.nansum(changes, 0), (~np.isnan(changes)).sum(0)
    return np.where(total > 0, total / np.maximum(count, 1), np.nan)


def _rows(forecast: Forecast, whole: dict[str, Series], season: int, **rivals: np.ndarray) -> Rows:
    """For each model by name, one row for each series, step and column of a forecast."""
    series, columns = forecast.table.series, forecast.table.columns
    steps = forecast.values.shape[1]
    actual = np.stack([whole[one.key].values[len(one) : len(one) + steps] for one in series])
    units = np.stack([_naive_error(one, season) for one in series])[:, None]
    number, step, column = np.indices(actual.shape).reshape(3, -1)
    places = {
        "series": np.array([one.key for one in series], object)[number],
        "column": np.array(columns, object)[column],
        "time": forecast.times[0].append(forecast.times[1:])[number * steps + step],
        "step": step + 1,
        "actual": actual.ravel(),
    }
    for name, values in rivals.items():
        errors, sizes = np.abs(values - actual), np.abs(values) + np.abs(actual)
        smape = 200 * errors / np.where(sizes > 0, sizes, 1)
        scores = {"forecast": values, "mase": errors / units, "smape": smape, "mae": errors}
        yield pd.DataFrame(places | {"model": name} | {key: x.ravel() for key, x in scores.items()})


def _tables(rows: pd.DataFrame, names: list[str]) -> Backtest:
    def means(*by: str) -> pd.DataFrame:
        found = rows.groupby([*by, "model"], sort=False)[["mase", "smape", "mae"]].mean()
        return (
            found.sort_index(level=list(by), sort_remaining=False, kind="stable") if by else found
        )

    shown = rows[[*names, "origin", "step", "time", "model", "forecast", "actual"]]
    return Backtest(means(), means(*names), means("step"), shown)


def _fit_like(table: Table, request: task.Request, options: Options, team: Team) -> ForecastRun:
    split = options.settings.split
    if split and max(split) >= 1:  # counts of rows were for a longer table
        options = options._replace(settings=options.settings.model_copy(update={"split": None}))
    return task.fit_table(table, request, options, Output(), team)


def backtest(
    table: Table,
    request: task.Request,
    options: Options,
    team: Team,
    origins: int,
    run: ForecastRun | None = None,
) -> Backtest:
    """A trained `run` is used as it is if it saw none of the scored rows.

    Otherwise, one like it is fitted to the rows before the first origin.
    """
    origins = _Origins.of({"origins": origins}).origins
    horizon = run.model.horizon if run else task.horizon_for(table, request)
    gaps = _gaps(max(map(len, table.series)), horizon, origins)
    kept = table.keep([len(one) > gaps[0] for one in table.series], f"with at most {gaps[0]} rows")
    if kept is not table:
        team.console.print(f"note: {kept.notes[-1]}")
    first, silent = _before(kept, gaps[0], horizon), Team(device=str(team.device))
    if run is None or any(seen_rows(run, one)[1] > len(one) - gaps[0] for one in kept.series):
        if run is not None and run.facts.pretrained:
            raise ValueError(
                f"the run was fine-tuned on some of the last {gaps[0]} rows; take fewer origins"
            )
        team.console.print(f"fitting to the rows before the first of {origins} origins")
        run = _fit_like(first, request.model_copy(update={"horizon": horizon}), options, team)
    ridge = run
    if run.name != "ridge":
        plain = Options.of(season=options.model.get("season"))
        ridge = _fit_like(first, task.Request(model="ridge", horizon=horizon), plain, silent)

    whole, parts = {one.key: one for one in kept.series}, []
    for number, gap in enumerate(gaps, 1):
        own = predict(run, _before(kept, gap, horizon), team if number == 1 else silent, horizon)
        rivals = {run.name: own.values, "seasonal_repeat": own.repeat}
        rivals["ridge"] = predict(ridge, own.table, silent, horizon).values
        parts += [part.assign(origin=number) for part in _rows(own, whole, run.season, **rivals)]
    names = ["series", "column"] if table.schema.id else ["column"]
    return _tables(pd.concat(parts, ignore_index=True), names)
