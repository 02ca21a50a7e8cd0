"""Forecasting from Python in three calls."""

import os
from pathlib import Path
from typing import Any, Self

import pandas as pd

from ..data.files import Source
from ..data.options import ReadOptions, Spelling
from ..training import folders
from ..training.runs import Metrics
from ..training.settings import Options, Output
from ..training.team import Team, find_device
from . import prediction, task
from .task import ForecastRun


class Forecaster:
    """Trains one of the models on a table and forecasts the steps after its end.

    Args:
        model: "emaformer", "freeformer" or "tsformer".
        progress: report on standard error.
        options: how to read the data (`time`, `target`, `id`, ...), how to train (`epochs`,
            `batch_size`, `split`, ...) and the model's own. docs/training.md lists them.

    Data is a DataFrame, an array, or the path of a CSV, Parquet or .npy file.
    """

    def __init__(
        self,
        model: str = "emaformer",
        lookback: int = 96,
        horizon: int = 96,
        *,
        progress: bool = True,
        **options: object,
    ) -> None:
        self.name, self.lookback, self.horizon = model, lookback, horizon
        self.progress, self.options = progress, Options.of(**options)
        self._run: ForecastRun | None = None

    @property
    def run(self) -> ForecastRun:
        if self._run is None:
            raise ValueError("the forecaster is not trained yet: call fit, or Forecaster.load")
        return self._run

    @property
    def metrics(self) -> Metrics | None:
        """Of the last `fit`, as in metrics.json."""
        return self._run and self._run.metrics

    @property
    def model(self) -> Any:
        """The torch module. It takes and gives scaled values."""
        return self.run.model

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
        self._run = task.fit(
            data, self.name, self.lookback, self.horizon, self.options, output, self.progress
        )
        return self

    def _team(self) -> Team:
        return Team(self.progress, self.options.settings.device)

    def predict(self, data: Source, steps: int | None = None) -> pd.DataFrame:
        """The steps after the data's end, in its units, indexed by time or by series and time."""
        team = self._team()
        return prediction.predict(self.run, self.run.read(data, Spelling(), team), steps, team)

    def evaluate(self, data: Source, batch_size: int | None = None) -> Metrics:
        """Errors under "test", beside "baselines"; "scored" says on which windows."""
        return self.run.evaluate(data, Spelling(), self._team(), batch_size)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        folders.save(self.run, Path(path), overwrite)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, progress: bool = True, device: str | None = None
    ) -> Self:
        run = folders.load(Path(path), find_device(device), ForecastRun, to="Forecaster")
        reading = {
            name: own for name, own in vars(run.schema).items() if name in ReadOptions.model_fields
        }
        # Those two belong to the machine that trained it.
        settings = run.settings.model_dump(exclude={"sequence_parallel", "cuda_graph"})
        options = run.arguments | settings | reading
        del options["channels"]
        forecaster = cls(run.name, progress=progress, device=device, **options)
        forecaster._run = run
        return forecaster
