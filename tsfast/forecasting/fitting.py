"""How each kind of forecaster learns: a Transformer alone, or a blend."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ..data.windows import Batch, Windows
from ..training.pipeline import Trainer
from ..training.preparation import Splits
from ..training.runs import Metrics
from ..training.team import Team
from .blend import Blend, Network, as_columns, as_rows, choose_weights, prior_weights
from .choices import epoch_windows
from .cleaning import clean
from .evaluation import report_test
from .examples import Example, typical_and_worst
from .inference import blend_batch, errors_of, forecast_of
from .intervals import calibrate
from .known import fit_effects
from .panel import Panel, past_of, signed_columns, truth_of
from .parts import Parts, learnable, parts_of, ranges_of, tamed, windows_in
from .regressions import Regression
from .run import ForecastRun

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FITTED_NUMBERS, _FITTED_WINDOWS = 2**24, 12_000  # at most, for each regression
_JUDGED_NUMBERS, _JUDGED_WINDOWS = 2**20, 2000  # at most, to set weights and quantiles by
_LEAST_WINDOWS = 24


class _Published:
    """A model's own loss."""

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


class _AsMember(NamedTuple):
    """The absolute error on cleaned windows, in units of each window's size."""

    panel: Panel
    season: int

    def weight(self, batch: Batch) -> Tensor | float:
        return (~truth_of(batch).isnan()).sum()

    def measure(
        self, model: Network, batch: Batch, generator: torch.Generator | None
    ) -> dict[str, Tensor]:
        with torch.no_grad(), torch.autocast(batch.x.device.type, enabled=False):
            floor = self.panel.floor(batch).reshape(-1, 1)
            window = clean(as_rows(past_of(batch)), floor, self.season)
            truth = window.root.apply(as_rows(truth_of(batch)))
        known = ~truth.isnan()
        errors = (model.read(window) - truth.nan_to_num()).abs() / window.size
        return {"loss": (errors * known).sum() / known.sum().clamp(min=1)}


def _batches(windows: Windows, size: int) -> Iterator[Batch]:
    """All of them in every process, so that all come to the same coefficients."""
    for numbers in torch.arange(len(windows)).split(size) if len(windows) else ():
        yield windows[numbers]


def _sample(windows: Windows, panel: Panel, most: int) -> Windows:
    """About that many of the windows' columns."""
    return windows.at_most(max(_LEAST_WINDOWS, most // panel.means.shape[1]))


def _judged(windows: Windows, panel: Panel) -> Windows:
    return _sample(windows, panel, min(_JUDGED_WINDOWS, _JUDGED_NUMBERS // windows.horizon))


@torch.no_grad()
def _fit_regressions(model: Blend, panel: Panel, windows: Windows) -> None:
    members = [own for own in model.members.values() if isinstance(own, Regression)]
    if not members or not len(windows):
        return
    most = [min(_FITTED_WINDOWS, _FITTED_NUMBERS // own.numbers) for own in members]
    sample = _sample(windows, panel, max(most))
    strides = [math.ceil(len(sample) * model.channels / max(1, own)) for own in most]
    gathered: list[list[tuple[Tensor, Tensor]]] = [[] for _ in members]
    for number, batch in enumerate(_batches(sample, blend_batch(model))):
        view = model.view(past_of(batch), panel.floor(batch))
        truth, size = view.window.root.apply(as_rows(truth_of(batch))), view.window.size
        for member, stride, own in zip(members, strides, gathered, strict=True):
            plain, features = member.terms(view)
            features = features / (size if features.ndim == 2 else size[..., None])
            kept = slice(number % stride, None, stride)
            own.append((features[kept].cpu().clone(), ((truth - plain) / size)[kept].cpu().clone()))
    for member, own in zip(members, gathered, strict=True):
        features, targets = map(torch.cat, zip(*own, strict=True))
        rows = min(len(windows) * model.channels, 8 * len(targets))
        member.fit(features, targets, rows)


@dataclasses.dataclass
class _Task:
    run: ForecastRun
    splits: Splits
    team: Team
    notes: list[str]
    slow: Sequence[Tensor] = ()
    examples: list[Example] = dataclasses.field(default_factory=list)

    def _learn_effects(self, ends: Sequence[int]) -> None:
        series = [one[:end] for (one, _), end in zip(self.splits, ends, strict=True)]
        scalers = list(map(self.run.scaler_for, series))
        self.run.facts.effects = fit_effects(series, scalers, self.run.season)

    def _prepare(self) -> Parts:
        self._learn_effects([split.train for _, split in self.splits])
        return parts_of(self.run, self.splits, self.team)

    def _horizons(self, parts: Sequence[Windows]) -> float:
        """How many horizons fit side by side where these windows overlap."""
        return sum(map(len, parts)) / self.run.model.horizon

    @torch.no_grad()
    def _calibrate(
        self, panel: Panel, parts: Sequence[Windows], forecasts: Sequence[Tensor]
    ) -> None:
        """`forecasts` are those of the batches of `_judged_batches`."""
        batches = zip(self._judged_batches(panel, parts), forecasts, strict=True)
        errors = [errors_of(self.run, panel, batch, own).cpu() for batch, own in batches]
        if errors:
            self.run.facts.calibration = calibrate(torch.cat(errors), self._horizons(parts))

    def _judged_batches(self, panel: Panel, parts: Sequence[Windows]) -> Iterator[Batch]:
        model = self.run.model
        size = blend_batch(model) if self.run.blended else max(1, blend_batch(model) // 8)
        for windows in parts:
            yield from _batches(_judged(windows, panel), size)

    def _test(self, parts: Parts) -> Metrics:
        metrics, errors = report_test(self.run, parts, self.team)
        self.examples = typical_and_worst(self.run, parts.panel, parts.test, errors)
        return metrics | {"notes": self.notes + metrics["notes"]}

    def _note_signs(self) -> None:
        signed = {one.key: signed_columns(one) for one, _ in self.splits}
        self.run.facts.signed = {key: columns for key, columns in signed.items() if columns}

    def figures(self) -> dict[str, "Figure"]:
        from . import plots  # Matplotlib is slow to import

        return plots.of_training(self.run, self.examples)


class NetworkTask(_Task):
    def learn(self, trainer: Trainer) -> Metrics:
        model, parts = self.run.model, self._prepare()
        course = trainer.train(
            model, _Published(model), parts.train, parts.validation, slow=self.slow
        )
        with torch.no_grad():
            batches = self._judged_batches(parts.panel, [parts.validation])
            forecasts = [forecast_of(model, batch)[0] for batch in batches]
        self._calibrate(parts.panel, [parts.validation], forecasts)
        metrics = self._test(parts)
        self._note_signs()
        return metrics | course


class _Trial(NamedTuple):
    """The members on a batch that they were not fitted to."""

    forecasts: Tensor  # [members, N, horizon]
    errors: Tensor  # [members, cases], in units of each window's size


class BlendTask(_Task):
    def _train_network(
        self,
        trainer: Trainer,
        panel: Panel,
        train: Windows,
        validation: Windows | None,
        **changes: Any,
    ) -> Metrics:
        model, settings = self.run.model, self.run.settings.model_copy(update=changes)
        network = model.members["emaformer"]
        season = model.seasons.season if 2 * model.seasons.season <= network.model.lookback else 1
        train = train.with_lookback(network.model.lookback)
        train = train.resized(epoch_windows(len(train), settings.batch_size))
        if validation is not None:
            validation = _sample(validation.with_lookback(train.lookback), panel, 1000)
        return trainer.train(network, _AsMember(panel, season), train, validation, settings)

    @torch.no_grad()
    def _try(self, panel: Panel, windows: Windows) -> list[_Trial]:
        model, trials = self.run.model, []
        for batch in self._judged_batches(panel, [windows]):
            view, truth = model.view(past_of(batch), panel.floor(batch)), as_rows(truth_of(batch))
            forecasts = model.each(view)
            errors = ((forecasts - truth) / view.window.size)[:, ~truth.isnan()]
            trials.append(_Trial(forecasts, errors.cpu()))
        return trials

    def _weigh(self, panel: Panel, parts: Sequence[Windows], trials: list[_Trial]) -> Metrics:
        """Sets the weights and then the quantiles, and returns the weights by name."""
        model = self.run.model
        if trials and len(model.members) > 1:
            errors = torch.cat([trial.errors for trial in trials], 1)
            horizons = self._horizons(parts) * math.sqrt(model.channels)
            prior = prior_weights(model.config.members)
            model.weights.copy_(choose_weights(errors, horizons, prior))
        mixed = [as_columns(model.mix(trial.forecasts), model.channels) for trial in trials]
        self._calibrate(panel, parts, mixed)
        return dict(zip(model.members, model.weights.tolist(), strict=True))

    def learn(self, trainer: Trainer) -> Metrics:
        model, parts = self.run.model.eval(), self._prepare()
        course: Metrics = {"best_epoch": 0, "training_seconds": 0.0, "history": []}
        _fit_regressions(model, parts.panel, parts.train)
        if "emaformer" in model.members:
            course = self._train_network(trainer, parts.panel, parts.train, parts.validation)
        trials = self._try(parts.panel, parts.validation)
        weights = self._weigh(parts.panel, [parts.validation], trials)
        metrics = self._test(parts) | {"weights": weights}
        if model.config.refit:
            self.run.facts.held_out = metrics
            metrics = metrics | {"final_weights": self._refit(trainer, parts, trials, course)}
        self._note_signs()
        final = metrics.get("final_weights", weights)
        if len(final) > 1:
            shares = (f"{name.replace('_', ' ')} {share:.0%}" for name, share in final.items())
            self.team.console.print(f"blend: {', '.join(shares)}")
        return metrics | course

    def _refit(
        self, trainer: Trainer, parts: Parts, trials: list[_Trial], course: Metrics
    ) -> Metrics:
        """Lets the test rows judge the members too, and then fits the members to all rows."""
        run, model = self.run, self.run.model
        test = windows_in(run, parts.panel, ranges_of(self.splits)[2], cut=True)
        trials = trials + self._try(parts.panel, test)
        weights = self._weigh(parts.panel, [parts.validation, test], trials)

        self._learn_effects([len(one) for one, _ in self.splits])
        panel = run.panel([tamed(one, len(one)) for one, _ in self.splits], self.team.device)
        whole = [(number, 0, len(one)) for number, (one, _) in enumerate(self.splits)]
        windows = windows_in(run, panel, learnable(whole, model.lookback), cut=True)
        _fit_regressions(model, panel, windows)
        if "emaformer" in model.members:
            self.team.console.print("fitting the network to all rows")
            best = course["history"][course["best_epoch"] - 1]
            steps, rate = max(1, best["step"] // 2), run.settings.learning_rate / 2
            self._train_network(
                trainer, panel, windows, None, max_steps=steps, epochs=steps, learning_rate=rate
            )
        return weights
