"""Training, scoring and running a forecaster."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .. import models
from ..data.files import Source
from ..data.series import Schema, Series, Table, read_table
from ..data.windows import Batch, Store, Windows, calendar_with_holiday
from ..reference.models.base import check_sizes
from . import baselines, preparation
from .loop import Output, train
from .metrics import Predictor, score
from .runs import METRICS, MODELS, Run
from .settings import settings_for, take
from .storage import write_json
from .team import Team, TrainingTeam

MAX_FORECAST_STEPS = 100_000
_PREDICTION_BATCH = 256  # series


def forecast_of(model: Any, batch: Batch) -> tuple[Tensor, Tensor | None]:
    """The forecast, and EMAformer's gates. `model` may be wrapped for distributed training."""
    if isinstance(getattr(model, "module", model), models.EMAformer):
        return model(batch.x, batch.calendar, return_gate=True)
    return model(batch.x), None


class _Task:
    def __init__(self, model: Any) -> None:
        self._model = model

    def _observed(self, batch: Batch) -> Tensor | None:
        return None if batch.observed is None else batch.observed[:, self._model.lookback :]

    def weight(self, batch: Batch) -> Tensor | float:
        observed = self._observed(batch)
        return batch.y.numel() if observed is None else observed.sum()

    def measure(
        self, model: Any, batch: Batch, generator: torch.Generator | None
    ) -> dict[str, Tensor]:
        forecast, gate = forecast_of(model, batch)
        loss = self._model.loss(forecast.float(), batch.y, self._observed(batch))
        if gate is None:
            return {"loss": loss}
        if self._model.config.gate_weight and model.training:
            loss = loss + self._model.gate_loss(batch.x, gate)
        return {"loss": loss, "gate": gate.detach().float().mean()}


def _report(
    run: Run,
    parts: preparation.Parts | None,
    test: Windows,
    team: Team,
    batch_size: int | None = None,
) -> dict[str, Any]:
    season = run.schema.step.season if run.schema.step else 1
    predictors: dict[str, Predictor] = {
        "model": lambda batch: forecast_of(run.model, batch)[0],
        "seasonal_repeat": baselines.seasonal_repeat(season, test.lookback, test.horizon),
    }
    if parts is not None and max(test.lookback, test.horizon) <= baselines.MAX_RIDGE_STEPS:
        predictors["ridge"] = baselines.ridge(parts.train, parts.validation)
    scores = score(predictors, test, team, batch_size)
    return {"test": scores.pop("model"), "baselines": scores}


def fit(
    source: Source,
    name: str,
    lookback: int,
    horizon: int,
    options: dict[str, Any],
    output: Output,
    pretrained: Run | None = None,
    unfreeze: bool = False,
) -> tuple[Run, dict[str, Any]]:
    """`options` holds fields of `Schema`, of `Settings` and of the model's config."""
    options = dict(options)
    if name not in MODELS["forecast"]:
        raise ValueError(f"model must be one of {', '.join(MODELS['forecast'])}; got {name!r}")
    check_sizes(lookback=lookback, horizon=horizon)
    settings, table = (
        settings_for(name, options),
        read_table(source, Schema(**take(Schema, options))),
    )
    team = TrainingTeam(settings.sequence_parallel, output.show_progress)
    splits = preparation.split_series(table, settings, lookback, horizon, team)
    if table.schema.holiday and not (name == "emaformer" and table.step.dated):
        raise ValueError("holiday needs the emaformer model and a column of dates")
    if name == "emaformer":
        options["calendar"] = table.step.dated and options.get("calendar", True)
        options["holiday"] = bool(table.schema.holiday)
    if name == "tsformer" and pretrained is None:
        options = preparation.resolve_patch_len(
            {"patch_len": min(12, lookback)} | options, splits, lookback
        )
    if pretrained is not None:
        options = preparation.encoder_options(pretrained) | options
    arguments = {
        "lookback": lookback,
        "horizon": horizon,
        "channels": len(table.columns),
        **options,
    }
    seen = {
        one.key: [str(one.times[0]), str(one.times[split.validation - 1])] for one, split in splits
    }
    facts = {"fingerprint": table.fingerprint(), "seen": seen}
    run = Run(
        "forecast",
        name,
        arguments,
        settings,
        table.schema,
        preparation.fit_scalers(table, splits),
        facts,
    )
    run.build()
    slow = [] if pretrained is None else preparation.adopt_encoder(run, pretrained, unfreeze)
    parts = preparation.windows_of(run, splits, horizon, team)
    preparation.report_notes(table, team)
    course = train(run, _Task(run.model), parts[:2], team, output, slow)
    metrics = _report(run, parts, parts.test, team) | course | {"notes": table.notes}
    run.model.sequence_group = None
    if output.folder and not team.rank:
        from . import plots

        write_json(output.folder / METRICS, metrics)
        plots.losses(course, output.folder)
        plots.forecasts(run, parts.test, forecast_of, output.folder)
    return run, metrics


def _unseen_ranges(run: Run, table: Table) -> list[tuple[int, int, int]]:
    ranges = []
    for number, series in enumerate(table.series):
        span, first, last = run.facts["seen"].get(series.key), 0, 0
        if span and table.step.dated:
            times: Any = series.times
            ends = [pd.Timestamp(end) for end in span]
            if (ends[0].tz is None) != (times.tz is None):
                times, ends = times.tz_localize(None), [end.tz_localize(None) for end in ends]
            first, last = int((times < ends[0]).sum()), int((times <= ends[1]).sum())
        ranges += [(number, 0, first), (number, last, len(series))]
    return ranges


def evaluate(run: Run, table: Table, team: Team, batch_size: int | None = None) -> dict[str, Any]:
    """On the run's own data, the test rows; on other data, all but the dates that it saw."""
    lookback, horizon = run.model.lookback, run.model.horizon
    if batch_size is not None:
        check_sizes(batch_size=batch_size)
    preparation.report_notes(table, team)
    if table.fingerprint() == run.facts["fingerprint"]:
        splits = preparation.split_series(table, run.settings, lookback, horizon, team)
        parts = preparation.windows_of(run, splits, horizon, team)
        return _report(run, parts, parts.test, team, batch_size) | {"scored": "the test rows"}
    store = Store(table.series, list(map(run.scaler_for, table.series)), team.device)
    windows, scored = Windows(store, _unseen_ranges(run, table), lookback, horizon), "all windows"
    everything = Windows(
        store, [(n, 0, len(one)) for n, one in enumerate(table.series)], lookback, horizon
    )
    if not len(everything):
        rows = max(map(len, table.series))
        raise ValueError(f"scoring needs at least {lookback + horizon} rows; the data has {rows}")
    if not len(windows):
        windows, scored = everything, "all windows, though training saw their dates"
    elif len(windows) < len(everything):
        scored = "the windows outside the dates of training and validation"
    return _report(run, None, windows, team, batch_size) | {"scored": scored}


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
    futures = [table.step.axis(one.times[-1], np.arange(1, steps + 1)) for one in table.series]
    results = [
        _roll_out(
            run,
            table.series[n : n + _PREDICTION_BATCH],
            futures[n : n + _PREDICTION_BATCH],
            team.device,
        )
        for n in range(0, len(futures), _PREDICTION_BATCH)
    ]
    preparation.report_notes(table, team)
    values = np.concatenate([forecast for forecast, _ in results]).reshape(-1, len(table.columns))
    frame = pd.DataFrame(values, preparation.index_of(table, futures), table.columns)
    if gates := [gate for _, gate in results if gate is not None]:
        frame.attrs["gate"] = torch.cat(gates).mean().item()
    return frame
