"""Pretraining TSFormer by restoring hidden patches."""

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from pydantic import FiniteFloat
from torch import Tensor, nn

from ..data.files import Source
from ..data.options import Spelling
from ..data.samples import read_samples
from ..data.series import Schema, Series, Table, listed
from ..data.windows import Batch, Windows
from ..models import TSFormer, TSFormerConfig
from ..models.configs import check_sizes
from ..training import pipeline, preparation
from ..training.export import InDataUnits
from ..training.loop import mean_measures
from ..training.runs import Facts, Metrics, Run
from ..training.settings import Options, Output, Settings
from ..training.team import Team, gather_team
from . import detection, restoration, samples

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEFAULTS = Settings(batch_size=16)
_LOOKBACKS = (336, 96, 48)  # by default, the longest that the data holds five times
# For one series a row: a smaller model, and epochs that make so many windows if there are few.
_ROW_MODEL = {"layers": 2, "d_ff": 192, "dropout": 0.0, "mask_ratio": 0.5}
_ROW_WINDOWS = 4000
_CALIBRATION_ROWS = 200_000


class _Objective:
    def weight(self, batch: Batch) -> Tensor | float:
        return batch.x.numel() if batch.observed is None else batch.observed.sum()

    def measure(
        self, model: TSFormer, batch: Batch, generator: torch.Generator | None
    ) -> dict[str, Tensor]:
        return {"loss": model(batch.x, model.draw_mask(batch.x, generator), batch.observed).loss}


class PretrainingFacts(Facts):
    label: str | None = None  # the column that was left out, if the data had one series a row
    threshold: FiniteFloat | None = None  # for detection from both sides
    detector: detection.Detector | None = None  # for detection from the past


@dataclasses.dataclass
class PretrainedRun(Run):
    task = "pretrain"
    facts: PretrainingFacts

    def make_model(self) -> nn.Module:
        return TSFormer(**self.arguments)

    def score(self, test: Windows, team: Team) -> Metrics:
        error = mean_measures(self.model, _Objective(), test, team)["loss"]
        deviation = test[test.spread(64)].x.flatten(0, 1).std(0).mean().item()
        fidelity = 1 - error / deviation if deviation else 0.0
        return {"test": {"mae": error, "fidelity": fidelity, "windows": len(test)}}

    def evaluate(
        self, source: Source, spelling: Spelling, team: Team, batch_size: int | None = None
    ) -> Metrics:
        lookback = self.model.lookback
        if self.facts.label is not None:
            rows = read_samples(source, self.facts.label, self.schema.respelt(spelling), lookback)
            team.console.print(rows.summary())
            (windows,) = samples.as_windows(self, rows.values, [range(len(rows.values))], team)
            return self.score(windows, team) | {"scored": "all series"}
        table = self.read(source, spelling, team)
        splits = preparation.split_series(table, self.settings, lookback, 0, team)
        test = preparation.windows_of(self, splits, lookback, 0, team).test
        return self.score(test, team) | {"scored": "the test rows"}

    def detect(
        self, table: Table, team: Team, threshold: float | None = None, both_sides: bool = False
    ) -> pd.DataFrame:
        """Each step's error and flag, with the threshold in `attrs`. No error means no flag."""
        detector = None if both_sides else self.facts.detector
        if threshold is None:
            threshold = self.facts.threshold if detector is None else detection.THRESHOLD
        elif not 0 <= threshold < math.inf:
            raise ValueError(f"threshold must be a number of at least 0; got {threshold}")
        if detector is None and not both_sides:
            team.console.print(
                "note: this run can only score each step from both sides, so flags may come "
                "before their cause; pretrain again to score from the past"
            )
        lookback, rows = self.model.lookback, max(map(len, table.series))
        if rows < lookback:
            raise ValueError(f"detection needs at least {lookback} rows; the data has {rows}")
        if short := [series.key for series in table.series if len(series) < lookback]:
            team.console.print(f"note: too short to be scored: {listed(short)}")
        errors = []
        for series in table.series:
            if len(series) < lookback:
                errors.append(np.full(len(series), np.nan))
            elif detector is None:
                errors.append(restoration.step_errors(self, series, team.device))
            else:
                errors.append(detector.scores(self, series, team.device))
        index = table.index([series.times for series in table.series])
        found = pd.DataFrame({"error": np.concatenate(errors)}, index)
        found["anomaly"] = (found["error"] > threshold).astype(int)
        found.attrs["threshold"] = threshold
        return found

    def exported(self) -> tuple[nn.Module, dict[str, Tensor], str]:
        module = InDataUnits(self, lambda model, x: model.embed(x))
        return module, module.inputs, "tokens"


@dataclasses.dataclass
class _Task:
    run: PretrainedRun
    parts: preparation.Parts
    team: Team
    normal: list[Series]  # the rows that calibrate detection

    def learn(self, trainer: pipeline.Trainer) -> Metrics:
        run, (train, validation, test) = self.run, self.parts
        course = trainer.train(run.model, _Objective(), train, validation)
        if self.normal:
            rows = max(2 * run.model.lookback, _CALIBRATION_ROWS // len(self.normal))
            recent = [one[-rows:] for one in self.normal]
            run.facts.threshold = restoration.threshold(run, recent, self.team)
            run.facts.detector = detection.calibrate(run, train, recent, self.team)
        return run.score(test, self.team) | course

    def figures(self) -> dict[str, "Figure"]:
        from . import plots

        return {"reconstruction.png": plots.reconstructions(self.run, self.parts.test)}


def _over_time(source: Source, lookback: int | None, options: Options, team: Team) -> _Task:
    settings = options.settings.over(_DEFAULTS)
    table = preparation.read(source, options.reading, team)
    if lookback is None:
        rows = max(map(len, table.series))
        lookback = next((n for n in _LOOKBACKS if 5 * n <= rows), _LOOKBACKS[-1])
    check_sizes(lookback=lookback)
    splits = preparation.split_series(table, settings, lookback, 0, team)
    arguments = options.arguments({}, lookback=lookback)
    if arguments.get("patch_len") == "auto":
        arguments["patch_len"] = preparation.dominant_period(splits, lookback)
    scalers = preparation.fit_scalers(table, splits)
    facts = PretrainingFacts(fingerprint=table.fingerprint())
    run = PretrainedRun("tsformer", arguments, settings, table.schema, scalers, facts)
    parts = preparation.windows_of(run, splits, lookback, 0, team)
    return _Task(run, parts, team, [one[: split.train] for one, split in splits])


def _by_rows(source: Source, label: str, options: Options, team: Team) -> _Task:
    rows = read_samples(source, label, options.reading)
    team.console.print(rows.summary())
    count, steps = rows.values.shape
    # Patches overlap, so that some token sees a shape whole wherever it occurs.
    config = TSFormerConfig.of({"patch_len": max(1, steps // 8), **options.model})
    stride = config.stride or min(config.patch_len, max(1, steps // 48))
    patches = {"patch_len": config.patch_len, "stride": stride}
    patches["mask_block"] = max(1, config.patch_len // stride)
    arguments = options.arguments(_ROW_MODEL | patches, lookback=steps)
    epochs = max(_DEFAULTS.epochs, _ROW_WINDOWS // max(count, _DEFAULTS.batch_size))
    defaults = _DEFAULTS.model_copy(update={"epochs": epochs, "patience": max(3, epochs // 3)})
    settings = options.settings.over(defaults)
    facts = PretrainingFacts(fingerprint=samples.fingerprint(rows), label=rows.label_column)
    schema = Schema.of({}).respelt(options.reading)
    run = PretrainedRun("tsformer", arguments, settings, schema, samples.fit_scalers(rows), facts)
    train, held = samples.as_windows(run, rows.values, samples.held_out(rows, settings.seed), team)
    return _Task(run, preparation.Parts(train, held, held), team, [])


def fit(
    source: Source, lookback: int | None, label: str | None, options: Options, output: Output
) -> PretrainedRun:
    """With `label`, the data has one series a row, and that column is left out."""
    team = gather_team(True, options.settings.device, options.settings.sequence_parallel)
    if label is None:
        task = _over_time(source, lookback, options, team)
    else:
        task = _by_rows(source, label, options, team)
    task.run.check_size()
    task.run.build()
    pipeline.fit(task, team, output)
    return task.run
