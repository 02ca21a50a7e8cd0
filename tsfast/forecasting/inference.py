"""Running any forecaster on a batch of windows. All values here are scaled."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import models
from ..data.windows import Batch
from .blend import Blend, as_columns, as_rows
from .cleaning import Cleaned, clean
from .intervals import quantiles_around, relative_errors
from .panel import Panel, past_of, truth_of
from .run import ForecastRun

_BLENDED_NUMBERS = 2**18  # in a batch's input; a blend has many small steps to pay for


def blend_batch(model: Any) -> int:
    return max(1, _BLENDED_NUMBERS // (max(model.lookback, model.horizon) * model.channels))


def forecast_of(
    model: torch.nn.Module, batch: Batch, floor: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Without the effect of known inputs; and EMAformer's gates."""
    if isinstance(model, Blend):
        return model(past_of(batch), floor), None
    if isinstance(model, models.EMAformer):
        return model(batch.x, batch.calendar, return_gate=True)
    return model(batch.x), None


def finished(run: ForecastRun, forecast: Tensor, effect: Tensor | float, floor: Tensor) -> Tensor:
    """With the effect of known inputs. A Transformer alone is left as it is, also below zero."""
    return torch.maximum(forecast + effect, floor[:, None]) if run.blended else forecast + effect


def _yardstick(run: ForecastRun, batch: Batch, floor: Tensor) -> tuple[Cleaned, int]:
    """The window that errors are measured against, and its season."""
    season = run.season if 2 * run.season <= batch.x.shape[1] else 1
    return clean(as_rows(past_of(batch)), floor.reshape(-1, 1), season), season


def errors_of(run: ForecastRun, panel: Panel, batch: Batch, forecast: Tensor) -> Tensor:
    """`[B, horizon, C]` to calibrate on, for a forecast without the effect of known inputs."""
    window, season = _yardstick(run, batch, panel.floor(batch))
    errors = relative_errors(as_rows(forecast), as_rows(truth_of(batch)), window, season)
    return as_columns(errors, forecast.shape[2])


def quantiles_of(
    run: ForecastRun, batch: Batch, floor: Tensor, forecast: Tensor, offsets: Tensor
) -> Tensor:
    """`[levels, B, steps, C]` around a forecast, both without the effect of known inputs."""
    window, season = _yardstick(run, batch, floor)
    offsets = offsets.to(forecast).mT.repeat(1, len(forecast), 1)
    return as_columns(quantiles_around(as_rows(forecast), offsets, window, season), floor.shape[1])


def offsets_for(run: ForecastRun, levels: Sequence[float], steps: int) -> Tensor:
    if run.facts.calibration is None:
        raise ValueError(
            "this run has no calibration for quantiles, since it is unfinished or was stored "
            "in format 1; train it again"
        )
    return run.facts.calibration.offsets(levels, steps)
