"""Forecast errors, summed so that batch sizes and processes make no difference."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.windows import Batch, Windows
from ..training.team import Team

Predictor = Callable[[Batch], Tensor]


def _sums(forecast: Tensor, target: Tensor, observed: Tensor) -> Tensor:
    """`[8, C]`."""
    f, y = forecast * observed, target * observed
    terms = observed, (f - y).square(), (f - y).abs(), f, y, f * f, y * y, f * y
    return torch.stack([term.sum((0, 1), dtype=torch.float64) for term in terms])


def _summary(sums: Tensor) -> dict[str, float]:
    count, squares, absolutes, f, y, ff, yy, fy = sums
    spreads = ff - f * f / count, yy - y * y / count
    varies = (spreads[0] > 1e-12 * ff) & (spreads[1] > 1e-12 * yy)
    correlations = ((fy - f * y / count) / (spreads[0] * spreads[1]).sqrt())[varies]
    return {
        "mse": (squares.sum() / count.sum()).item(),
        "mae": (absolutes.sum() / count.sum()).item(),
        "corr": correlations.mean().item() if varies.any() else 0.0,
    }


@torch.no_grad()
def score(
    predictors: dict[str, Predictor], windows: Windows, team: Team, batch_size: int | None = None
) -> dict[str, dict[str, Any]]:
    """MSE, MAE and the mean of the columns' correlations: scaled, and in the data's units."""
    means, scales = (
        torch.from_numpy(np.stack(part)) for part in zip(*windows.store.scalers, strict=True)
    )
    means = means - means.mean(0)  # a shift changes no figure, and a large level would cost digits
    sums = torch.zeros(len(predictors), 2, 8, means.shape[1], dtype=torch.float64)
    for _, batch in team.batches(windows, batch_size):
        target, series = batch.y.cpu().double(), batch.series.cpu()
        mean, scale = means[series, None], scales[series, None]
        observed = (
            torch.ones_like(target)
            if batch.observed is None
            else batch.observed[:, windows.lookback :].cpu()
        )
        for own, predict in zip(sums, predictors.values(), strict=True):
            forecast = predict(batch).cpu().double()
            own[0] += _sums(forecast, target, observed)
            own[1] += _sums(forecast * scale + mean, target * scale + mean, observed)
    return {
        name: _summary(scaled) | {"windows": len(windows), "original_units": _summary(original)}
        for name, (scaled, original) in zip(predictors, team.total(sums), strict=True)
    }
