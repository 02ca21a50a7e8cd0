"""Classifying whole series with TSFormer's encoder."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..data.files import Source
from ..data.options import Spelling
from ..data.samples import Samples, read_samples
from ..data.series import Schema
from ..data.windows import Batch, Windows
from ..models import TSFormerClassifier
from ..training import pipeline
from ..training.export import InDataUnits
from ..training.loop import mean_measures
from ..training.runs import Facts, Metrics, Run
from ..training.settings import Options, Output, Settings
from ..training.team import Team, gather_team
from .encoders import adopt_encoder, encoder_options
from .samples import as_windows, fingerprint, fit_scalers, held_out

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEFAULTS = Settings(learning_rate=1e-2, batch_size=16, epochs=300, patience=300)


class _Objective:
    def weight(self, batch: Batch) -> float:
        return len(batch.x)

    def measure(
        self, model: nn.Module, batch: Batch, generator: torch.Generator | None
    ) -> dict[str, Tensor]:
        logits = model(batch.x).float()
        accuracy = (logits.argmax(1) == batch.y).float().mean()
        return {"loss": F.cross_entropy(logits, batch.y), "accuracy": accuracy}


class ClassFacts(Facts):
    label: str | None  # the column
    classes: list[str]


@dataclasses.dataclass
class ClassifierRun(Run):
    task = "classify"
    facts: ClassFacts

    def make_model(self) -> nn.Module:
        return TSFormerClassifier(**self.arguments)

    def class_numbers(self, samples: Samples) -> list[int]:
        if samples.labels is None:
            raise ValueError("scoring needs a label column")
        numbers = {name: number for number, name in enumerate(self.facts.classes)}
        for name in set(samples.labels) - numbers.keys():
            raise ValueError(f"the class {name!r} was not in the training data")
        return [numbers[name] for name in samples.labels]

    def _read_samples(self, source: Source, spelling: Spelling) -> Samples:
        spelling = self.schema.respelt(spelling)
        return read_samples(source, self.facts.label, spelling, self.model.lookback)

    def evaluate(
        self, source: Source, spelling: Spelling, team: Team, batch_size: int | None = None
    ) -> Metrics:
        samples = self._read_samples(source, spelling)
        classes = self.class_numbers(samples)
        (windows,) = as_windows(self, samples.values, [range(len(classes))], team, classes)
        commonest = np.bincount(classes).max() / len(classes)
        return {
            "test": mean_measures(self.model, _Objective(), windows, team)
            | {"series": len(classes)},
            "baselines": {"commonest_class": {"accuracy": commonest}},
            "scored": "all series",
        }

    @torch.no_grad()
    def predict(self, source: Source, spelling: Spelling, team: Team) -> pd.DataFrame:
        """Each series' likeliest class, and its probability."""
        values = self._read_samples(source, spelling).values
        (windows,) = as_windows(self, values, [range(len(values))], team)
        logits = torch.cat([self.model(batch.x) for _, batch in team.batches(windows)])
        probabilities, classes = logits.softmax(1).cpu().max(1)
        columns = {
            "label": np.array(self.facts.classes)[classes.numpy()],
            "probability": probabilities.double().numpy().round(4),
        }
        return pd.DataFrame(columns, pd.RangeIndex(1, len(values) + 1, name="series"))

    def exported(self) -> tuple[nn.Module, dict[str, Tensor], str]:
        module = InDataUnits(self, lambda model, x: model(x).softmax(1))
        return module, module.inputs, "probabilities"


@dataclasses.dataclass
class _Task:
    run: Run
    train: Windows
    validation: Windows
    team: Team
    slow: list[Tensor]

    def learn(self, trainer: pipeline.Trainer) -> Metrics:
        model, held = self.run.model, self.validation
        course = trainer.train(model, _Objective(), self.train, held, slow=self.slow)
        scores = mean_measures(model, _Objective(), held, self.team)
        return {"validation": scores | {"series": len(held)}} | course

    def figures(self) -> dict[str, "Figure"]:
        return {}


def fit(
    source: Source,
    pretrained: Run,
    unfreeze: bool,
    label: str | None,
    options: Options,
    output: Output,
) -> ClassifierRun:
    settings = options.settings.over(_DEFAULTS)
    team = gather_team(True, settings.device, settings.sequence_parallel)
    samples = read_samples(source, label, options.reading)
    if len(classes := sorted(set(samples.labels or ()))) < 2:
        raise ValueError(
            f"the column {samples.label_column!r} holds one class; at least two are needed"
        )
    arguments = options.arguments(
        encoder_options(pretrained), lookback=samples.values.shape[1], classes=len(classes)
    )
    facts = ClassFacts(
        fingerprint=fingerprint(samples), label=samples.label_column, classes=classes
    )
    schema = Schema().respelt(options.reading)
    run = ClassifierRun("tsformer", arguments, settings, schema, fit_scalers(samples), facts)
    run.check_size()
    run.build()
    slow = adopt_encoder(run, pretrained, unfreeze)
    groups = held_out(samples, settings.seed)
    train, validation = as_windows(run, samples.values, groups, team, run.class_numbers(samples))
    pipeline.fit(_Task(run, train, validation, team, slow), team, output)
    return run
