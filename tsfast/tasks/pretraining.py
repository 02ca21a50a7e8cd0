"""Pretraining TSFormer by restoring hidden patches."""

import dataclasses
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..data.files import Source
from ..data.options import Spelling
from ..data.samples import read_samples
from ..data.series import Schema, Series
from ..data.windows import Batch, Windows
from ..models import TSFormer, TSFormerConfig
from ..models.configs import check_sizes
from ..training import pipeline, preparation
from ..training.export import InDataUnits
from ..training.loop import mean_measures
from ..training.runs import Facts, Metrics, Run
from ..training.settings import Options, Output, Settings
from ..training.team import Team, gather_team
from . import detection, samples

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEFAULTS = Settings(batch_size=16)
_LOOKBACKS = (336, 96, 48)  # by default, the longest that the data holds five times
# For one series a row: a smaller model, and epochs that make so many windows if there are few.
_ROW_MODEL = {"layers": 2, "d_ff": 192, "dropout": 0.0, "mask_ratio": 0.5}
_ROW_WINDOWS = 4000


class _Objective:
    def weight(self, batch: Batch) -> Tensor | float:
        return batch.x.numel() if batch.observed is None else batch.observed.sum()

    def measure(
        self, model: TSFormer, batch: Batch, generator: torch.Generator | None
    ) -> dict[str, Tensor]:
        return {"loss": model(batch.x, model.draw_mask(batch.x, generator), batch.observed).loss}


class PretrainingFacts(Facts):
    threshold: float | None = None  # for detection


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
        table, lookback = self.read(source, spelling, team), self.model.lookback
        splits = preparation.split_series(table, self.settings, lookback, 0, team)
        test = preparation.windows_of(self, splits, lookback, 0, team).test
        return self.score(test, team) | {"scored": "the test rows"}

    def exported(self) -> tuple[nn.Module, dict[str, Tensor], str]:
        module = InDataUnits(self, lambda model, x: model.embed(x))
        return module, module.inputs, "tokens"


@dataclasses.dataclass
class _Task:
    run: PretrainedRun
    parts: preparation.Parts
    team: Team
    normal: list[Series]  # the rows that set the threshold for detection

    def learn(self, trainer: pipeline.Trainer) -> Metrics:
        run, (train, validation, test) = self.run, self.parts
        course = trainer.train(run.model, _Objective(), train, validation)
        if self.normal:
            run.facts.threshold = detection.threshold(run, self.normal, self.team)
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
    facts = PretrainingFacts(fingerprint=samples.fingerprint(rows))
    schema = Schema().respelt(options.reading)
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
