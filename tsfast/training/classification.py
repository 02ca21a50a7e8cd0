"""Classifying whole series with TSFormer's encoder."""

import hashlib
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.files import Source
from ..data.samples import Samples, read_samples
from ..data.series import Schema, Series
from ..data.splits import Scaler
from ..data.windows import Batch, Store, Windows
from . import preparation
from .loop import Output, mean_measures, train
from .runs import METRICS, Run
from .settings import Settings, settings_for, take
from .storage import write_json
from .team import Team, TrainingTeam

_HELD_OUT = 5  # one series in so many, of each class, serves validation


class _Task:
    def weight(self, batch: Batch) -> float:
        return len(batch.x)

    def measure(
        self, model: Any, batch: Batch, generator: torch.Generator | None
    ) -> dict[str, Tensor]:
        logits = model(batch.x).float()
        return {
            "loss": F.cross_entropy(logits, batch.y),
            "accuracy": (logits.argmax(1) == batch.y).float().mean(),
        }


def new_run(
    task: str, samples: Samples, options: dict[str, Any], settings: Settings, schema: Schema
) -> Run:
    values = samples.values
    everything = Series(values.reshape(-1, 1), pd.RangeIndex(values.size))
    digest = hashlib.sha256(values.tobytes() + repr(samples.labels).encode()).hexdigest()[:16]
    facts = {
        "fingerprint": digest,
        "label": samples.label_column,
        "classes": sorted(set(samples.labels or ())),
    }
    scalers = {"": Scaler.of(everything, ["the series"])}
    return Run(
        task, "tsformer", {"lookback": values.shape[1], **options}, settings, schema, scalers, facts
    )


def _windows(run: Run, samples: Samples, groups: list[Any], team: Team) -> list[Windows]:
    """The rows of each group as windows."""
    count, steps = samples.values.shape
    series = [Series(row[:, None], pd.RangeIndex(steps)) for row in samples.values]
    store, labels = Store(series, [run.scalers[""]] * count, team.device), None
    if samples.labels is not None:
        numbers = {name: number for number, name in enumerate(run.facts["classes"])}
        for name in set(samples.labels) - numbers.keys():
            raise ValueError(f"the class {name!r} was not in the training data")
        labels = torch.tensor([numbers[name] for name in samples.labels], device=team.device)
    return [
        Windows(store, [(int(row), 0, steps) for row in rows], steps, 0, labels) for rows in groups
    ]


def held_out(run: Run, samples: Samples, team: Team) -> list[Windows]:
    """Training and validation series, with each class in both as far as it has enough."""
    labels = pd.Series(samples.labels).sample(frac=1, random_state=run.settings.seed % 2**32)
    held = labels.groupby(labels).cumcount() % _HELD_OUT == 1
    if not held.any():
        raise ValueError(
            f"no label in the column {samples.label_column!r} occurs twice; "
            "name the right one with --label"
        )
    return _windows(run, samples, [np.sort(labels.index[~held]), np.sort(labels.index[held])], team)


def fit(
    source: Source,
    pretrained: Run,
    unfreeze: bool,
    label: str | None,
    options: dict[str, Any],
    output: Output,
) -> tuple[Run, dict[str, Any]]:
    options = dict(options)
    settings, schema = settings_for("classify", options), Schema(**take(Schema, options))
    team, samples = (
        TrainingTeam(settings.sequence_parallel, output.show_progress),
        read_samples(source, label, schema.decimal),
    )
    run = new_run(
        "classify", samples, preparation.encoder_options(pretrained) | options, settings, schema
    )
    if len(run.facts["classes"]) < 2:
        raise ValueError(
            f"the column {samples.label_column!r} holds one class; at least two are needed"
        )
    run.arguments["classes"] = len(run.facts["classes"])
    run.build()
    slow = preparation.adopt_encoder(run, pretrained, unfreeze)
    fitted, held = held_out(run, samples, team)
    course = train(run, _Task(), (fitted, held), team, output, slow)
    metrics = {
        "validation": mean_measures(run.model, _Task(), held, team) | {"series": len(held)}
    } | course
    if output.folder and not team.rank:
        from . import plots

        write_json(output.folder / METRICS, metrics)
        plots.losses(course, output.folder)
    return run, metrics


def _read(run: Run, source: Source, decimal: str | None) -> Samples:
    return read_samples(
        source, run.facts["label"], decimal or run.schema.decimal, run.model.lookback
    )


def evaluate(run: Run, source: Source, decimal: str | None, team: Team) -> dict[str, Any]:
    samples = _read(run, source, decimal)
    if samples.labels is None:
        raise ValueError("scoring needs a label column")
    (windows,) = _windows(run, samples, [range(len(samples.values))], team)
    commonest = pd.Series(samples.labels).value_counts(normalize=True).iloc[0]
    return {
        "test": mean_measures(run.model, _Task(), windows, team) | {"series": len(windows)},
        "baselines": {"commonest_class": {"accuracy": commonest}},
        "scored": "all series",
    }


@torch.no_grad()
def predict(run: Run, source: Source, decimal: str | None, team: Team) -> pd.DataFrame:
    """Each series' likeliest class, and its probability."""
    samples = _read(run, source, decimal)._replace(labels=None)
    (windows,) = _windows(run, samples, [range(len(samples.values))], team)
    best = (
        torch.cat([run.model(batch.x).softmax(1) for _, batch in team.batches(windows)])
        .cpu()
        .max(1)
    )
    columns = {
        "label": np.array(run.facts["classes"])[best.indices.numpy()],
        "probability": best.values.double().numpy().round(6),
    }
    return pd.DataFrame(columns, pd.RangeIndex(1, len(windows) + 1, name="series"))
