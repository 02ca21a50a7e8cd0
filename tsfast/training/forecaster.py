"""Forecasting from Python in three calls."""

import os
from pathlib import Path
from typing import Any, Self

import pandas as pd

from ..data.files import Source
from . import forecasting
from .loop import Output
from .runs import METRICS, Run, check_free
from .storage import write_json
from .team import Team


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
        **options: Any,
    ) -> None:
        if isinstance(options.get("target"), str):
            options["target"] = [options["target"]]
        self.name, self.lookback, self.horizon = model, lookback, horizon
        self.progress, self.options = progress, options
        self.metrics: dict[str, Any] | None = None  # of the last `fit`
        self._run: Run | None = None

    @property
    def run(self) -> Run:
        if self._run is None:
            raise ValueError("the forecaster is not trained yet: call fit, or Forecaster.load")
        return self._run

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
        output = Output(None if out is None else Path(out), resume, overwrite, self.progress)
        self._run, self.metrics = forecasting.fit(
            data, self.name, self.lookback, self.horizon, self.options, output
        )
        return self

    def predict(self, data: Source, steps: int | None = None) -> pd.DataFrame:
        """The steps after the data's end, in its units, indexed by time or by series and time."""
        return forecasting.predict(self.run, self.run.read(data), steps, Team(self.progress))

    def evaluate(self, data: Source, batch_size: int | None = None) -> dict[str, Any]:
        """Errors under "test", beside "baselines"; "scored" says on which windows."""
        return forecasting.evaluate(self.run, self.run.read(data), Team(self.progress), batch_size)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        if not overwrite:
            check_free(Path(path), "overwrite=True")
        self.run.save(Path(path))
        if self.metrics is not None:
            write_json(Path(path) / METRICS, self.metrics)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, progress: bool = True) -> Self:
        run = Run.load(Path(path))
        run.require("forecast", to="Forecaster")
        schema = {
            name: getattr(run.schema, name)
            for name in ("time", "target", "id", "holiday", "date_format", "decimal")
        }
        options = {**run.arguments, **vars(run.settings), **schema}
        # The last two belong to the machine that trained it.
        del options["channels"], options["sequence_parallel"], options["cuda_graph"]
        forecaster = cls(run.name, progress=progress, **options)
        forecaster._run = run
        return forecaster
