"""Pretraining TSFormer by restoring hidden patches."""

from typing import Any

import torch
from torch import Tensor

from ..data.files import Source
from ..data.samples import read_samples
from ..data.series import Schema, Table, read_table
from ..data.windows import Batch, Windows
from ..reference.models.base import check_sizes
from . import anomalies, classification, preparation
from .loop import Output, mean_measures, train
from .runs import METRICS, Run
from .settings import settings_for, take
from .storage import write_json
from .team import Team, TrainingTeam

_LOOKBACKS = (336, 96, 48)  # by default, the longest that the data holds five times


class _Task:
    def __init__(self, model: Any) -> None:
        self._model = model

    def weight(self, batch: Batch) -> Tensor | float:
        return batch.x.numel() if batch.observed is None else batch.observed.sum()

    def measure(
        self, model: Any, batch: Batch, generator: torch.Generator | None
    ) -> dict[str, Tensor]:
        return {
            "loss": model(batch.x, self._model.draw_mask(batch.x, generator), batch.observed).loss
        }


def _report(run: Run, test: Windows, team: Team) -> dict[str, Any]:
    error = mean_measures(run.model, _Task(run.model), test, team)["loss"]
    values = test[test.spread(64)].x
    deviation = values.flatten(0, 1).std(0).mean().item()
    return {
        "test": {
            "mae": error,
            "fidelity": 1 - error / deviation if deviation else 0.0,
            "windows": len(test),
        }
    }


def evaluate(run: Run, table: Table, team: Team) -> dict[str, Any]:
    splits = preparation.split_series(table, run.settings, run.model.lookback, 0, team)
    return _report(run, preparation.windows_of(run, splits, 0, team).test, team) | {
        "scored": "the test rows"
    }


def fit(
    source: Source,
    lookback: int | None,
    options: dict[str, Any],
    output: Output,
    label: str | None = None,
) -> tuple[Run, dict[str, Any]]:
    """With `label`, the data has one series a row, and that column is left out."""
    options = dict(options)
    settings, schema = settings_for("pretrain", options), Schema(**take(Schema, options))
    team = TrainingTeam(settings.sequence_parallel, output.show_progress)
    if label is None:
        table = read_table(source, schema)
        rows = max(map(len, table.series))
        lookback = (
            next((n for n in _LOOKBACKS if 5 * n <= rows), _LOOKBACKS[-1])
            if lookback is None
            else lookback
        )
        check_sizes(lookback=lookback)
        splits = preparation.split_series(table, settings, lookback, 0, team)
        arguments = {
            "lookback": lookback,
            **preparation.resolve_patch_len(options, splits, lookback),
        }
        scalers, facts = (
            preparation.fit_scalers(table, splits),
            {"fingerprint": table.fingerprint()},
        )
        run = Run("pretrain", "tsformer", arguments, settings, table.schema, scalers, facts)
        parts = preparation.windows_of(run, splits, 0, team)
        preparation.report_notes(table, team)
    else:
        samples = read_samples(source, label, schema.decimal)
        run = classification.new_run("pretrain", samples, options, settings, schema)
        fitted, held = classification.held_out(run, samples, team)
        parts = preparation.Parts(fitted, held, held)
    run.build()
    course = train(run, _Task(run.model), parts[:2], team, output)
    metrics = _report(run, parts.test, team) | course
    if label is None:
        run.facts["threshold"] = anomalies.threshold(
            run, [one[: split.train] for one, split in splits], team
        )
    if output.folder and not team.rank:
        from . import plots

        run.update(output.folder)
        write_json(output.folder / METRICS, metrics)
        plots.losses(course, output.folder)
        plots.reconstructions(run, parts.test, output.folder)
    return run, metrics
