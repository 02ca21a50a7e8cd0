"""Classifying whole series with TSFormer's encoder."""

import dataclasses
import time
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
from .classifier import RidgeClassifier, nearest_rows
from .encoders import adopt_encoder, encoder_options
from .samples import as_windows, fingerprint, fit_scalers, held_out

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEFAULTS = Settings(learning_rate=1e-3, batch_size=16, epochs=30, patience=10)  # with `unfreeze`
_MODELS = {"tsformer ridge": RidgeClassifier, "tsformer": TSFormerClassifier}  # as in format 1
_MOST_EXAMPLE_NUMBERS = 2**22


class _Objective:
    def weight(self, batch: Batch) -> float:
        return len(batch.x)

    def measure(
        self, model: nn.Module, batch: Batch, generator: torch.Generator | None
    ) -> dict[str, Tensor]:
        return _measures(model(batch.x).float(), batch.y)


def _accuracy(guesses: Tensor, classes: Tensor) -> Tensor:
    return (guesses == classes).float().mean()


def _measures(logits: Tensor, classes: Tensor) -> dict[str, Tensor]:
    loss = F.cross_entropy(logits, classes)
    return {"loss": loss, "accuracy": _accuracy(logits.argmax(1), classes)}


def _whole(windows: Windows) -> Batch:
    return windows[torch.arange(len(windows))]


def _compare(
    part: str, scores: dict[str, float], classes: Tensor, neighbours: Tensor | None
) -> Metrics:
    """The scores beside the baselines'. `neighbours` are the nearest training series' classes."""
    guesses = {"nearest_neighbour": neighbours, "commonest_class": classes.cpu().mode().values}
    metrics: Metrics = {part: scores | {"series": len(classes)}, "baselines": {}}
    best = scores["accuracy"] + 0.5 / len(classes)
    for name, guess in guesses.items():
        if guess is None:
            continue
        accuracy = _accuracy(guess.cpu(), classes.cpu()).item()
        metrics["baselines"][name] = {"accuracy": accuracy}
        if accuracy > best:
            best, against = accuracy, f"{accuracy:.1%} against {scores['accuracy']:.1%}"
            metrics["verdict"] = f"The {name.replace('_', ' ')} beats the model: {against}."
    return metrics


class ClassFacts(Facts):
    label: str | None  # the column
    classes: list[str]


@dataclasses.dataclass
class ClassifierRun(Run):
    task = "classify"
    facts: ClassFacts

    def make_model(self) -> nn.Module:
        if len(self.facts.classes) != self.arguments["classes"]:
            raise ValueError("its classes do not match its model")
        return _MODELS[self.name](**self.arguments)

    def class_numbers(self, samples: Samples) -> list[int]:
        if samples.labels is None:
            raise ValueError("scoring needs a label column")
        numbers = {name: number for number, name in enumerate(self.facts.classes)}
        for name in set(samples.labels) - numbers.keys():
            raise ValueError(f"the class {name!r} was not in the training data")
        return [numbers[name] for name in samples.labels]

    def _read_samples(self, source: Source, spelling: Spelling, team: Team) -> Samples:
        spelling = self.schema.respelt(spelling)
        samples = read_samples(source, self.facts.label, spelling, self.model.lookback)
        team.console.print(samples.summary())
        return samples

    def evaluate(
        self, source: Source, spelling: Spelling, team: Team, batch_size: int | None = None
    ) -> Metrics:
        samples = self._read_samples(source, spelling, team)
        classes = self.class_numbers(samples)
        (windows,) = as_windows(self, samples.values, [range(len(classes))], team, classes)
        model, batch, neighbours = self.model, _whole(windows), None
        if isinstance(model, RidgeClassifier):
            neighbours = model.example_classes[nearest_rows(batch.x[..., 0], model.examples)]
        scores = mean_measures(model, _Objective(), windows, team, batch_size)
        return _compare("test", scores, batch.y, neighbours) | {"scored": "all series"}

    @torch.no_grad()
    def predict(self, source: Source, spelling: Spelling, team: Team) -> pd.DataFrame:
        """Each series' likeliest class, and its probability."""
        values = self._read_samples(source, spelling, team).values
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
    everything: Windows
    train: Windows
    validation: Windows
    team: Team
    unfrozen: list[Tensor]

    def _tune(self, trainer: pipeline.Trainer) -> Metrics:
        """Trains the encoder, starting from the best head for the pretrained one."""
        model, train, held = self.run.model, _whole(self.train), _whole(self.validation)
        model.solve(train.x, train.y)
        course = trainer.train(model, _Objective(), self.train, self.validation, slow=self.unfrozen)
        scores = mean_measures(model, _Objective(), self.validation, self.team)
        neighbours = train.y[nearest_rows(held.x[..., 0], train.x[..., 0])]
        scored = {"scored": "the series held out from training"}
        return _compare("validation", scores, held.y, neighbours) | scored | course

    def learn(self, trainer: pipeline.Trainer) -> Metrics:
        model, batch, began = self.run.model, _whole(self.everything), time.monotonic()
        tuned = self._tune(trainer) if self.unfrozen else None
        left_out = model.solve(batch.x, batch.y)
        order = torch.randperm(len(batch.y), generator=torch.Generator().manual_seed(0))
        rows = order[: len(model.examples)].sort().values
        model.examples.copy_(batch.x[rows, :, 0])
        model.example_classes.copy_(batch.y[rows])
        if tuned:  # its encoder has seen the labels, so leaving one out of the head proves nothing
            return tuned
        classes = model.example_classes.cpu()
        scores = {name: x.item() for name, x in _measures(left_out[rows], classes).items()}
        neighbours = classes[nearest_rows(model.examples, model.examples, rank=1)]
        return _compare("validation", scores, classes, neighbours) | {
            "scored": "each series, left out in turn",
            "training_seconds": time.monotonic() - began,
            "history": [],
        }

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
    team.console.print(samples.summary())
    if len(classes := sorted(set(samples.labels or ()))) < 2:
        raise ValueError(
            f"the column {samples.label_column!r} holds one class; at least two are needed"
        )
    count, steps = samples.values.shape
    examples = min(count, max(2, _MOST_EXAMPLE_NUMBERS // steps))
    sizes = {"lookback": steps, "classes": len(classes), "examples": examples}
    arguments = options.arguments(encoder_options(pretrained), **sizes)
    facts = ClassFacts(
        fingerprint=fingerprint(samples), label=samples.label_column, classes=classes
    )
    schema = Schema.of({}).respelt(options.reading)
    run = ClassifierRun("tsformer ridge", arguments, settings, schema, fit_scalers(samples), facts)
    run.check_size()
    run.build()
    encoder = adopt_encoder(run, pretrained, unfreeze)
    run.model.drop_positions()
    groups = range(count), *held_out(samples, settings.seed)
    parts = as_windows(run, samples.values, groups, team, run.class_numbers(samples))
    everything, train, validation = parts
    unfrozen = [p for p in encoder if p.requires_grad]
    pipeline.fit(_Task(run, everything, train, validation, team, unfrozen), team, output)
    return run
