"""Training and scoring a forecaster."""

import dataclasses
from typing import TYPE_CHECKING, Any

import pandas as pd
import torch
from torch import Tensor, nn

from .. import models
from ..data.files import Source
from ..data.options import Spelling
from ..data.series import Table
from ..data.windows import Batch, Store, Windows
from ..models.configs import check_sizes
from ..tasks.encoders import adopt_encoder, encoder_options
from ..training import pipeline, preparation
from ..training.export import InDataUnits
from ..training.runs import Facts, Metrics, Run
from ..training.settings import Options, Output, Settings
from ..training.team import Team, gather_team
from . import baselines
from .metrics import Predictor, score
from .prediction import forecast_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MODELS: dict[str, type[nn.Module]] = {
    "emaformer": models.EMAformer,
    "freeformer": models.FreEformer,
    "tsformer": models.TSFormerForecaster,
}
_DEFAULTS = {
    "emaformer": Settings(average=0.5),
    "freeformer": Settings(learning_rate=1e-4, schedule="halving", weight_decay=0.0, clip=None),
    "tsformer": Settings(learning_rate=5e-4, batch_size=64, average=0.5),
}


class ForecastFacts(Facts):
    seen: dict[
        str, tuple[str, str]
    ]  # by series, the first and last time of training and validation


@dataclasses.dataclass
class ForecastRun(Run):
    task = "forecast"
    facts: ForecastFacts

    def make_model(self) -> nn.Module:
        return MODELS[self.name](**self.arguments)

    def evaluate(
        self, source: Source, spelling: Spelling, team: Team, batch_size: int | None = None
    ) -> Metrics:
        return _evaluate(self, self.read(source, spelling, team), team, batch_size)

    def exported(self) -> tuple[nn.Module, dict[str, Tensor], str]:
        module = InDataUnits(self, lambda model, *inputs: model(*inputs), forecasts=True)
        inputs = {"x": module.inputs["x"]}
        if self.arguments.get("calendar"):
            shape = 2, self.model.lookback, 4 + self.arguments["holiday"]
            inputs["calendar"] = torch.zeros(shape, dtype=torch.int64)
        return module, inputs | module.inputs, "forecast"


class _Objective:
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
) -> Metrics:
    season = run.schema.step.season if run.schema.step else 1
    predictors: dict[str, Predictor] = {
        "model": lambda batch: forecast_of(run.model, batch)[0],
        "seasonal_repeat": baselines.seasonal_repeat(season, test.lookback, test.horizon),
    }
    if parts is not None and max(test.lookback, test.horizon) <= baselines.MAX_RIDGE_STEPS:
        predictors["ridge"] = baselines.ridge(parts.train, parts.validation)
    scores = score(predictors, test, team, batch_size)
    return {"test": scores.pop("model"), "baselines": scores}


@dataclasses.dataclass
class _Task:
    run: Run
    parts: preparation.Parts
    team: Team
    slow: list[Tensor]
    notes: list[str]

    def learn(self, trainer: pipeline.Trainer) -> Metrics:
        model, (train, validation, test) = self.run.model, self.parts
        course = trainer.train(model, _Objective(model), train, validation, slow=self.slow)
        return _report(self.run, self.parts, test, self.team) | course | {"notes": self.notes}

    def figures(self) -> dict[str, "Figure"]:
        from . import plots

        return plots.forecasts(self.run, self.parts.test)


def fit(
    source: Source,
    name: str,
    lookback: int,
    horizon: int,
    options: Options,
    output: Output,
    show_progress: bool = True,
    pretrained: Run | None = None,
    unfreeze: bool = False,
) -> ForecastRun:
    if name not in MODELS:
        raise ValueError(f"model must be one of {', '.join(MODELS)}; got {name!r}")
    check_sizes(lookback=lookback, horizon=horizon)
    settings = options.settings.over(_DEFAULTS[name])
    team = gather_team(show_progress, settings.device, settings.sequence_parallel)
    table = preparation.read(source, options.reading, team)
    splits = preparation.split_series(table, settings, lookback, horizon, team)
    if table.schema.holiday and not (name == "emaformer" and table.step.dated):
        raise ValueError("holiday needs the emaformer model and a column of dates")
    defaults = {"patch_len": min(12, lookback)} if name == "tsformer" else {}
    if pretrained is not None:
        defaults = encoder_options(pretrained)
    arguments = options.arguments(
        defaults, lookback=lookback, horizon=horizon, channels=len(table.columns)
    )
    if name == "emaformer":
        arguments["calendar"] = table.step.dated and arguments.get("calendar", True)
        arguments["holiday"] = bool(table.schema.holiday)
    if name == "tsformer" and arguments["patch_len"] == "auto":
        arguments["patch_len"] = preparation.dominant_period(splits, lookback)
    seen = {
        one.key: (str(one.times[0]), str(one.times[split.validation - 1])) for one, split in splits
    }
    facts = ForecastFacts(fingerprint=table.fingerprint(), seen=seen)
    scalers = preparation.fit_scalers(table, splits)
    run = ForecastRun(name, arguments, settings, table.schema, scalers, facts)
    run.check_size()
    run.build()
    slow = [] if pretrained is None else adopt_encoder(run, pretrained, unfreeze)
    parts = preparation.windows_of(run, splits, lookback, horizon, team)
    pipeline.fit(_Task(run, parts, team, slow, table.notes), team, output)
    return run


def _unseen_ranges(run: ForecastRun, table: Table) -> list[tuple[int, int, int]]:
    ranges = []
    for number, series in enumerate(table.series):
        span, first, last = run.facts.seen.get(series.key), 0, 0
        if span and table.step.dated:
            times: Any = series.times
            ends = [pd.Timestamp(end) for end in span]
            if (ends[0].tz is None) != (times.tz is None):
                times, ends = times.tz_localize(None), [end.tz_localize(None) for end in ends]
            first, last = int((times < ends[0]).sum()), int((times <= ends[1]).sum())
        ranges += [(number, 0, first), (number, last, len(series))]
    return ranges


def _evaluate(run: ForecastRun, table: Table, team: Team, batch_size: int | None) -> Metrics:
    """On the run's own data, the test rows; on other data, all but the dates that it saw."""
    lookback, horizon = run.model.lookback, run.model.horizon
    if batch_size is not None:
        check_sizes(batch_size=batch_size)
    if table.fingerprint() == run.facts.fingerprint:
        splits = preparation.split_series(table, run.settings, lookback, horizon, team)
        parts = preparation.windows_of(run, splits, lookback, horizon, team)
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
