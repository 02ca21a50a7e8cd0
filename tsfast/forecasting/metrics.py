"""Forecast errors, summed so that batch sizes and processes make no difference."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..data.windows import Batch, Windows
from ..training.runs import Metrics
from ..training.team import Team
from .panel import Panel

Predictors = Callable[[Batch], dict[str, Tensor]]  # scaled forecasts by name


def _sums(forecast: Tensor, target: Tensor, observed: Tensor) -> Tensor:
    """`[B, 8, C]`."""
    f, y = forecast * observed, target * observed
    terms = observed, (f - y).square(), (f - y).abs(), f, y, f * f, y * y, f * y
    return torch.stack([term.sum(1) for term in terms], 1)


def _in_units(sums: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """The sums that `scale * value + mean` would have given."""
    count, squares, absolutes, f, y, ff, yy, fy = sums.unbind(1)
    f, y = f * scale, y * scale
    products = [
        own * scale**2 + mean * (a + b) + count * mean**2
        for own, a, b in ((ff, f, f), (yy, y, y), (fy, f, y))
    ]
    errors = squares * scale**2, absolutes * scale
    return torch.stack([count, *errors, f + count * mean, y + count * mean, *products], 1)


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
    predict: Predictors, panel: Panel, windows: Windows, team: Team, batch_size: int | None
) -> tuple[dict[str, Metrics], Tensor]:
    """MSE, MAE and the mean of the columns' correlations: scaled, and in the data's units.

    Also the first forecast's MAE in each window, NaN where there is nothing to score.
    """
    # A shift changes no figure, and a large level would cost digits.
    means, scales = (
        torch.from_numpy(panel.means - panel.means.mean(0)),
        torch.from_numpy(panel.scales),
    )
    names = list(predict(windows[torch.tensor([0])]))  # a process may get no batch
    sums = torch.zeros(len(names), 2, 8, means.shape[1], dtype=torch.float64)
    by_window = torch.zeros(2, len(windows), dtype=torch.float64)
    for start, batch in team.batches(windows, batch_size):
        target, series = (batch.y + panel.effect(batch)).cpu().double(), batch.series.cpu()
        observed = torch.ones_like(target)
        if batch.observed is not None:
            observed = batch.observed[:, windows.lookback :].cpu().double()
        for number, forecast in enumerate(predict(batch).values()):
            own = _sums(forecast.cpu().double(), target, observed)
            sums[number, 0] += own.sum(0)
            sums[number, 1] += _in_units(own, means[series], scales[series]).sum(0)
            if number == 0:
                by_window[:, start : start + len(own)] = own[:, [2, 0]].sum(2).T
    sums, (absolutes, counts) = team.total(sums), team.total(by_window)
    if not counts.any():
        raise ValueError("every value to be scored is missing")
    scores = {
        name: _summary(scaled) | {"windows": len(windows), "original_units": _summary(original)}
        for name, (scaled, original) in zip(names, sums, strict=True)
    }
    return scores, absolutes / counts
