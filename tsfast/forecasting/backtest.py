"""Forecasts from several earlier origins, scored against what came."""

import dataclasses

import numpy as np
import pandas as pd

from ..configs import Config, Count
from ..data.series import Series, Table
from ..training.settings import Options, Output
from ..training.team import Team
from . import prediction, task
from .evaluation import seen_rows
from .parts import LEAST_ROWS
from .run import ForecastRun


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
            typical = np.nan_to_num(np.nanmedian(series[:-gap].known, 0))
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


def _rows(
    name: str,
    values: np.ndarray,
    forecast: prediction.Forecast,
    whole: dict[str, Series],
    season: int,
) -> pd.DataFrame:
    series, columns = forecast.table.series, forecast.table.columns
    steps = values.shape[1]
    actual = np.stack([whole[one.key].values[len(one) : len(one) + steps] for one in series])
    units = np.stack([_naive_error(one, season) for one in series])[:, None]
    number, step, column = np.indices(values.shape).reshape(3, -1)
    errors, sizes = np.abs(values - actual), np.abs(values) + np.abs(actual)
    times = forecast.times[0].append(forecast.times[1:])
    return pd.DataFrame(
        {
            "series": np.array([one.key for one in series], object)[number],
            "column": np.array(columns, object)[column],
            "time": times[number * steps + step],
            "step": step + 1,
            "model": name,
            "forecast": values.ravel(),
            "actual": actual.ravel(),
            "mase": (errors / units).ravel(),
            "smape": (200 * errors / np.where(sizes > 0, sizes, 1)).ravel(),
            "mae": errors.ravel(),
        }
    )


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
    for note in kept.notes[len(table.notes) :]:
        team.console.print(f"note: {note}")
    first = _before(kept, gaps[0], horizon)
    if run is None or any(seen_rows(run, one)[1] > len(one) - gaps[0] for one in kept.series):
        if run is not None and run.facts.pretrained:
            raise ValueError(
                f"the run was fine-tuned on some of the last {gaps[0]} rows; take fewer origins"
            )
        team.console.print(f"fitting to the rows before the first of {origins} origins")
        request = request.model_copy(update={"horizon": horizon})
        if options.settings.split and max(options.settings.split) >= 1:  # row counts no longer fit
            options = options._replace(settings=options.settings.model_copy(update={"split": None}))
        run = task.fit_table(first, request, options, Output(), team)
    runs = {run.name: run}
    if run.name != "ridge":
        plain, silent = Options.of(season=run.season), Team(device=str(team.device))
        runs["ridge"] = task.fit_table(
            first, task.Request(model="ridge", horizon=horizon), plain, Output(), silent
        )

    whole, parts = {one.key: one for one in kept.series}, []
    for number, gap in enumerate(gaps, 1):
        earlier = _before(kept, gap, horizon)
        own = prediction.predict(run, earlier, team, horizon)
        values = {run.name: own.values, "seasonal_repeat": own.repeat}
        if run.name != "ridge":
            values["ridge"] = prediction.predict(runs["ridge"], own.table, team, horizon).values
        parts += [
            _rows(name, x, own, whole, run.season).assign(origin=number)
            for name, x in values.items()
        ]
    rows = pd.concat(parts, ignore_index=True)

    def means(*by: str) -> pd.DataFrame:
        return rows.groupby([*by, "model"], sort=False)[["mase", "smape", "mae"]].mean()

    names = ["series", "column"] if table.schema.id else ["column"]
    shown = rows[[*names, "origin", "step", "time", "model", "forecast", "actual"]]
    by_series = means(*names).sort_index(level=names, sort_remaining=False, kind="stable")
    by_step = means("step").sort_index(level="step", sort_remaining=False, kind="stable")
    return Backtest(means(), by_series, by_step, shown)
