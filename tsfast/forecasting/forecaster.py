"""Forecasting from Python in three calls."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from ..data.files import Source
from ..data.options import ReadOptions, Spelling
from ..data.series import Schema
from ..training import folders, preparation
from ..training.runs import Metrics
from ..training.settings import Options, Output
from ..training.team import Team, find_device
from . import prediction, task
from .backtest import Backtest, backtest
from .run import ForecastRun

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OF_THE_MACHINE = ("sequence_parallel", "cuda_graph")


def asked_of(run: ForecastRun) -> dict[str, Any]:
    """The keywords that would train such a run on other data, or on another machine."""
    asked = run.facts.asked
    if asked is None:  # format 1 took nothing from the data
        asked = run.arguments | run.settings.model_dump()
    reading = run.schema.model_dump(include=set(ReadOptions.model_fields))
    left_out = ("channels", *_OF_THE_MACHINE)
    return {name: value for name, value in (asked | reading).items() if name not in left_out}


class Forecaster:
    """Learns from a table, and forecasts the steps after its last values.

    Args:
        model: "auto", a blend of a Transformer and cheap members; one of those members,
            "seasonal_repeat", "theta", "holt", "ridge", "profile" or "zero_shot"; or a Transformer
            alone, "emaformer", "freeformer" or "tsformer".
        lookback, horizon: the steps that it reads and forecasts; by default from the data.
        progress: report on standard error.
        options: how to read the data (`time`, `target`, `id`, `known`, ...), how to train
            (`epochs`, `split`, ...) and the model's own. docs/forecasting.md lists them.

    Data is a DataFrame, an array, or the path of a file.
    """

    def __init__(
        self,
        model: str = "auto",
        lookback: int | None = None,
        horizon: int | None = None,
        *,
        progress: bool = True,
        **options: object,
    ) -> None:
        self._request = task.Request.of({"model": model, "lookback": lookback, "horizon": horizon})
        self.name, self.progress, self.options = model, progress, Options.of(**options)
        self._run: ForecastRun | None = None

    @property
    def run(self) -> ForecastRun:
        if self._run is None:
            raise ValueError("the forecaster is not trained yet: call fit, or Forecaster.load")
        return self._run

    @property
    def lookback(self) -> int | None:
        """As given; once trained, as chosen."""
        return self._run.model.lookback if self._run else self._request.lookback

    @property
    def horizon(self) -> int | None:
        """As given; once trained, as chosen."""
        return self._run.model.horizon if self._run else self._request.horizon

    @property
    def metrics(self) -> Metrics | None:
        """Of the last `fit`, as in metrics.json."""
        return self._run.metrics if self._run else None

    @property
    def model(self) -> Any:
        """The torch module. It takes and gives scaled values."""
        return self.run.model

    def _team(self) -> Team:
        return Team(self.progress, self.options.settings.device)

    def fit(
        self,
        data: Source,
        *,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
    ) -> Self:
        """Trains from scratch. With `out`, the run is stored there as it goes, and can resume."""
        output = Output(None if out is None else Path(out), resume, overwrite)
        self._run = task.fit(data, self._request, self.options, output, self.progress)
        if verdict := (self.metrics or {}).get("verdict"):
            self._team().console.print(verdict)
        return self

    def _forecast(self, data: Source, steps: int | None, quantiles: object) -> prediction.Forecast:
        team = self._team()
        table = self.run.read(data, Spelling.of({}), team)
        return prediction.predict(self.run, table, team, steps, quantiles)

    def predict(
        self, data: Source, steps: int | None = None, quantiles: Sequence[float] | None = None
    ) -> pd.DataFrame:
        """The steps after the last values, in their units, indexed by time or by series and time.

        Each of `quantiles` adds a column for each target, such as `sales_q0.9`.
        """
        return self._forecast(data, steps, quantiles).frame()

    def plot(
        self, data: Source, steps: int | None = None, quantiles: Sequence[float] | None = None
    ) -> "Figure":
        """The forecast with its history, the seasonal repeat and a band, by default of 80%."""
        from . import plots  # Matplotlib is slow to import

        levels = prediction.band_for_plot(self.run, quantiles)
        return plots.of_prediction(self.run, self._forecast(data, steps, levels))

    def evaluate(self, data: Source, batch_size: int | None = None) -> Metrics:
        """Errors under "test", beside "baselines"; "scored" says on which windows."""
        return self.run.evaluate(data, Spelling.of({}), self._team(), batch_size)

    def backtest(self, data: Source, origins: int = 5, **spelling: object) -> Backtest:
        """Forecasts the last horizons of the data, each from the rows before it.

        The forecaster stays as it is. If it is untrained, or was fitted to those rows, one with
        its options is fitted to the rows before the first origin. `spelling` takes the options
        in which this file differs from the one trained on, such as `date_format`.
        """
        team = self._team()
        reading = self._run.schema if self._run else Schema(**dict(self.options.reading))
        table = preparation.read(data, reading.respelt(Spelling.of(spelling)), team)
        return backtest(table, self._request, self.options, team, origins, self._run)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        folders.save(self.run, Path(path), overwrite)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, progress: bool = True, device: str | None = None
    ) -> Self:
        run = folders.load(Path(path), find_device(device), ForecastRun, to="Forecaster")
        forecaster = cls(run.name, progress=progress, device=device, **asked_of(run))
        forecaster._run = run
        return forecaster
