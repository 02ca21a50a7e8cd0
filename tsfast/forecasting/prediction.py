"""The steps after the data's end."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .. import models
from ..data.series import Series, Table
from ..data.windows import Batch, Store, calendar_with_holiday
from ..models.configs import check_sizes
from ..training.runs import Run
from ..training.team import Team

MAX_FORECAST_STEPS = 100_000
_PREDICTION_BATCH = 256  # series


def forecast_of(model: Any, batch: Batch) -> tuple[Tensor, Tensor | None]:
    """The forecast, and EMAformer's gates."""
    if isinstance(model, models.EMAformer):
        return model(batch.x, batch.calendar, return_gate=True)
    return model(batch.x), None


def _last_window(run: Run, series: Series) -> Series:
    """The last rows, with blanks at their start filled from the rows before."""
    lookback, of = (
        run.model.lookback,
        "" if series.id is None else f" for the series {series.key!r}",
    )
    if len(series) < lookback:
        raise ValueError(
            f"a forecast needs the last {lookback} rows; the data has {len(series)}{of}"
        )
    window = series[-lookback:]
    values = np.array(window.values, dtype=np.float64)
    for column in np.flatnonzero(np.isnan(values[0])).tolist():
        earlier = series.values[:-lookback, column]
        earlier = earlier[~np.isnan(earlier)]
        if not len(earlier) and np.isnan(values[:, column]).all():
            raise ValueError(f"the column {(run.schema.target or [])[column]!r} has no value{of}")
        values[0, column] = earlier[-1] if len(earlier) else np.nan
    return dataclasses.replace(window, values=values)


@torch.no_grad()
def _roll_out(
    run: Run, series: list[Series], futures: list[pd.Index], device: torch.device
) -> tuple[np.ndarray, Tensor | None]:
    """Forecasts in the data's units, and the gates of the last windows."""
    model, steps = run.model, len(futures[0])
    store = Store(
        [_last_window(run, one) for one in series], list(map(run.scaler_for, series)), device
    )
    numbers = torch.arange(len(series))
    x, _, calendar = store.gather(numbers * model.lookback, model.lookback)
    if calendar is not None and steps > model.horizon:
        holiday = None if series[0].holiday is None else np.zeros(steps, bool)
        ahead = np.stack(
            [calendar_with_holiday(Series(np.empty(0), times, holiday)) for times in futures]
        )
        calendar = torch.cat([calendar, torch.from_numpy(ahead).to(device)], 1)
    pieces, gates = [], []
    for start in range(
        0, steps, model.horizon
    ):  # past the horizon, the model is fed its own output
        own = None if calendar is None else calendar[:, start : start + model.lookback]
        forecast, gate = forecast_of(model, Batch(x, x, None, own, numbers))
        x = torch.cat([x, forecast], 1)[:, -model.lookback :]
        pieces.append(forecast)
        gates.append(gate)
    scaled = torch.cat(pieces, 1)[:, :steps].cpu().numpy()
    if not np.isfinite(scaled).all():
        raise ValueError(
            "the forecast overflowed: the last rows are far outside the range of the training data"
        )
    return np.stack(
        [scaler.undo(own) for scaler, own in zip(store.scalers, scaled, strict=True)]
    ), gates[0]


def predict(run: Run, table: Table, steps: int | None, team: Team) -> pd.DataFrame:
    """Indexed by time, or by series and time. EMAformer's mean gate is in `attrs["gate"]`."""
    steps = run.model.horizon if steps is None else steps
    check_sizes(steps=steps)
    if steps > max(MAX_FORECAST_STEPS, run.model.horizon):
        raise ValueError(f"steps must be at most {MAX_FORECAST_STEPS}; got {steps}")
    futures = table.futures(steps)
    results = [
        _roll_out(
            run,
            table.series[n : n + _PREDICTION_BATCH],
            futures[n : n + _PREDICTION_BATCH],
            team.device,
        )
        for n in range(0, len(futures), _PREDICTION_BATCH)
    ]
    values = np.concatenate([forecast for forecast, _ in results]).reshape(-1, len(table.columns))
    frame = pd.DataFrame(values, table.index(futures), table.columns)
    if gates := [gate for _, gate in results if gate is not None]:
        frame.attrs["gate"] = torch.cat(gates).mean().item()
    return frame
