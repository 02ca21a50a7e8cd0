"""A trained forecaster, with all that is stored of it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from .. import models
from ..data.files import Source
from ..data.options import Spelling
from ..data.series import Series
from ..data.splits import Scaler
from ..training.runs import Facts, Metrics, Run
from ..training.team import Team
from .blend import CHEAP, Blend
from .intervals import Calibration
from .known import Effects
from .panel import Panel

NETWORKS: dict[str, type[nn.Module]] = {
    "emaformer": models.EMAformer,
    "freeformer": models.FreEformer,
    "tsformer": models.TSFormerForecaster,
}
MODELS = ("auto", *CHEAP, *NETWORKS)


class ForecastFacts(Facts):
    """Format 1 has only `seen`."""

    seen: dict[str, tuple[str, str]]  # by series, the first and last time that it was fitted to
    season: int | None = None  # of the seasonal repeat
    signed: dict[str, list[int]] = Field(
        default_factory=dict
    )  # by series, the columns that were negative
    effects: Effects | None = None
    calibration: Calibration | None = None
    asked: dict[str, Any] | None = None  # the options that the user gave, and the data did not
    held_out: Metrics | None = None  # the test scores, if the test rows were fitted afterwards


def scaler_of(series: Series, rows: int | None = None) -> Scaler:
    """By those first rows; a column that starts later, by all."""
    scaler = Scaler.measure(series.values[:rows])
    if not (late := np.isnan(scaler.mean)).any():
        return scaler
    whole = Scaler.measure(series.values)
    mean, scale = np.where(late, whole, scaler)
    return Scaler(np.nan_to_num(mean), np.where(np.isnan(mean), 1.0, scale))


@dataclasses.dataclass
class ForecastRun(Run):
    task = "forecast"
    facts: ForecastFacts

    def make_model(self) -> nn.Module:
        return NETWORKS.get(self.name, Blend)(**self.arguments)

    @property
    def blended(self) -> bool:
        """Whether the model is a `Blend`, which also takes windows with parts missing."""
        return self.name not in NETWORKS

    @property
    def season(self) -> int:
        return self.facts.season or (self.schema.step.season if self.schema.step else 1)

    def scaler_for(self, series: Series) -> Scaler:
        return self.scalers.get(series.key) or scaler_of(series)

    def panel(self, series: Sequence[Series], device: torch.device) -> Panel:
        scalers, calendar = (
            list(map(self.scaler_for, series)),
            self.arguments.get("calendar", False),
        )
        return Panel(series, scalers, device, calendar, self.facts.effects, self.facts.signed)

    def evaluate(
        self, source: Source, spelling: Spelling, team: Team, batch_size: int | None = None
    ) -> Metrics:
        from .evaluation import evaluate

        return evaluate(self, self.read(source, spelling, team), team, batch_size)

    def exported(self) -> tuple[nn.Module, dict[str, Tensor], str]:
        from .export import Exported

        module = Exported(self)
        return module, module.inputs, "forecast"
