"""Quantiles around a forecast, from the errors that the model made on rows it had not seen.

An error is measured under the window's root and in units of its recent changes, so a band widens
with the level and in rough times, and one calibration serves all series.
"""

from collections.abc import Sequence
from numbers import Real

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from .cleaning import LEAST_SIZE, Cleaned
from .cycles import mean_of, pool_steps, season_changes

# How much of one side's errors lies within each stored distance.
_SHARES = np.array([0, 0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.995])
_DEPTHS = -np.log1p(-_SHARES)  # an exponential tail is a straight line in these
_KNOTS = 12


def check_quantiles(quantiles: object) -> list[float]:
    """Sorted, each once."""
    quantiles = () if quantiles is None else quantiles
    levels = [quantiles] if isinstance(quantiles, Real) else quantiles
    if isinstance(levels, Sequence | np.ndarray) and all(
        isinstance(level, Real) and 0 < float(level) < 1 for level in levels
    ):
        return sorted({float(level) for level in levels})
    raise ValueError(f"quantiles must lie between 0 and 1, such as 0.1 and 0.9; got {quantiles}")


def roughness(window: Cleaned, season: int) -> Tensor:
    """`[N, 1]`: the usual change over a season, of late and in the whole window."""
    changes, both = season_changes(window.values, window.observed, season)
    recent = max(3 * season, 24)
    lately, always = mean_of(changes[:, -recent:], both[:, -recent:]), mean_of(changes, both)
    # A series with hardly more than a season has few such changes, or none.
    trust = both.sum(1, keepdim=True) / (both.sum(1, keepdim=True) + 2)
    seen = window.observed
    spread = mean_of((window.values - mean_of(window.values, seen)).abs(), seen)
    return trust * (lately + always) / 2 + (1 - trust) * spread + LEAST_SIZE / 10


def relative_errors(forecast: Tensor, truth: Tensor, window: Cleaned, season: int) -> Tensor:
    return (window.root.apply(truth) - window.root.apply(forecast)) / roughness(window, season)


class Calibration(BaseModel):
    steps: list[int]  # ahead, from 1
    widths: list[list[float]]  # by column: the mean error at those steps
    below: list[list[float]]  # by column: the distances, in widths, that hold `_SHARES` of a side
    above: list[list[float]]

    def offsets(self, levels: Sequence[float], horizon: int) -> Tensor:
        """`[levels, horizon, C]` relative errors, which never fall as the level rises."""
        steps, table = np.arange(1, horizon + 1), []
        beyond = np.sqrt(np.maximum(steps / self.steps[-1], 1))  # as a random walk would
        for widths, below, above in zip(self.widths, self.below, self.above, strict=True):
            distances = [_distance(level, above if level > 0.5 else below) for level in levels]
            table.append(np.outer(distances, np.interp(steps, self.steps, widths) * beyond))
        return torch.from_numpy(np.stack(table, -1)).float()


def _distance(level: float, side: list[float]) -> float:
    depth = -np.log(2 * min(level, 1 - level))
    distance = np.interp(depth, _DEPTHS, side) * max(1, depth / _DEPTHS[-1])
    return float(np.sign(level - 0.5) * distance)


def _side(own: np.ndarray, other: np.ndarray, trust: float) -> np.ndarray:
    """With little evidence, a side borrows from the other one and from an exponential tail."""
    pooled = trust * np.quantile(np.concatenate([own, other]), _SHARES) + (1 - trust) * _DEPTHS
    share = trust * min(1, 2 * len(own) / (len(own) + len(other)))
    distances = share * np.quantile(own, _SHARES) + (1 - share) * pooled if len(own) else pooled
    return np.where(_SHARES > 0, distances, 0)


def calibrate(errors: Tensor, horizons: float) -> Calibration | None:
    """From `relative_errors` `[windows, horizon, C]`, NaN where unknown.

    The windows overlap, and amount to that many independent `horizons`.
    """
    counts = (~errors.isnan()).sum(0)
    if not counts.any():
        return None
    reached = int(counts.sum(1).nonzero()[-1]) + 1
    errors, counts = errors[:, :reached].double(), counts[:reached]
    knots = np.unique(np.geomspace(1, reached, _KNOTS).round().astype(int))
    found: dict[str, list[list[float]]] = {"widths": [], "below": [], "above": []}
    # Errors that chose the weights, and those of few horizons, understate the errors to come.
    margin, trust = 1.05 + 0.5 / (horizons + 1), horizons / (horizons + 3)
    for column in range(errors.shape[2]):
        own = (
            errors[..., column] if counts[:, column].any() else errors.transpose(1, 2).flatten(0, 1)
        )
        known = ~own.isnan()
        cap = 10 * float(np.quantile(own[known].abs().numpy(), 0.9))  # one wild value sets no width
        sizes = own.abs().nan_to_num().clamp(max=cap or None, min=0)
        widths = pool_steps(mean_of(sizes, known, 0)[0], known.sum(0), 0.1 + 0.6 * (1 - trust))
        ratios = (own / widths.clamp(min=1e-12))[known].numpy()
        above, below = ratios[ratios >= 0], -ratios[ratios <= 0]
        found["widths"].append((margin * widths.numpy()[knots - 1]).tolist())
        found["below"].append(_side(below, above, trust).tolist())
        found["above"].append(_side(above, below, trust).tolist())
    return Calibration(steps=knots.tolist(), **found)


def quantiles_around(forecast: Tensor, offsets: Tensor, window: Cleaned, season: int) -> Tensor:
    """`forecast` is `[N, horizon]`, and `offsets` and the result `[levels, N, horizon]`."""
    centre = window.root.apply(forecast)
    moved = window.root.undo(centre + offsets * roughness(window, season))
    return forecast + (moved - window.root.undo(centre))
