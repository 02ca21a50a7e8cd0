"""The members that store nothing: each window is all that they are fitted to."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import ops
from .cleaning import Cleaned
from .cycles import TINY, mean_of, mean_profile, middle_profile, nearest, tile, trend
from .seasons import Seasons

_THETA_RATES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.55, 0.75, 1.0)
_HOLT_RATES = [(alpha, beta) for alpha in (0.05, 0.15, 0.3, 0.55, 0.9) for beta in (0.02, 0.12)]
_DAMPING = 0.98


class View(NamedTuple):
    """Cleaned windows, taken apart once for all members."""

    window: Cleaned
    adjusted: Tensor  # [N, T], without its seasons
    seasonal: Tensor  # [N, horizon]: the seasons, continued
    others: list[Tensor]  # [N, horizon] each: how other estimates of the seasons differ from it


def take_apart(window: Cleaned, seasons: Seasons, horizon: int) -> View:
    adjusted, observed = window.values, window.observed
    seasonal, others = adjusted.new_zeros(adjusted.shape[0], horizon), []
    for season, most in ((seasons.season, 5), (seasons.long_season, 8)):
        if season is None or season == 1:
            continue
        rest = adjusted - trend(adjusted, observed, season)
        steady, signal = mean_profile(rest, observed, season, 0.88)
        recent, _ = mean_profile(rest, observed, season, 0.5)
        middle = middle_profile(rest, season, most)
        profile = signal * (steady + middle) / 2
        adjusted = adjusted - tile(profile, -adjusted.shape[1], 0)
        seasonal = seasonal + tile(profile, 0, horizon)
        differences = (profile, signal * (steady - middle), recent - profile)
        others += [tile(own, 0, horizon) for own in differences]
    # A step that was filled from an earlier season has that season's level, which may be stale.
    carried = nearest(torch.where(observed > 0, adjusted, torch.nan))
    return View(window, torch.where(observed.cumsum(1) > 0, carried, adjusted), seasonal, others)


class Member(nn.Module):
    """Takes a `View`, and gives `[N, horizon]` under its root."""

    def __init__(self, lookback: int, horizon: int, seasons: Seasons) -> None:
        super().__init__()
        self.lookback, self.horizon, self.seasons = lookback, horizon, seasons

    def steps_ahead(self, like: Tensor) -> Tensor:
        return torch.arange(1, self.horizon + 1, device=like.device).to(like.dtype)


def repeat_season(values: Tensor, observed: Tensor, season: int, horizon: int) -> Tensor:
    """The last value stands in for the steps of the last season before the series began."""
    begun = observed.to(values.dtype).cumsum(1)[:, -season:] > 0
    return tile(torch.where(begun, values[:, -season:], values[:, -1:]), 0, horizon)


class SeasonalRepeat(Member):
    def forward(self, view: View) -> Tensor:
        window = view.window
        return repeat_season(window.values, window.observed, self.seasons.season, self.horizon)


class _Smoother(Member):
    """Smooths at a grid of rates, and weights the rates by their errors within the window."""

    def recent(self, view: View) -> tuple[Tensor, Tensor, Tensor]:
        """The adjusted values, which were observed, and the level to start from."""
        steps = max(120, 4 * self.seasons.season)
        values, observed = view.adjusted[:, -steps:], view.window.observed[:, -steps:]
        seen = observed.cumsum(1)
        start = mean_of(values, observed * (seen <= max(self.seasons.season, 4)))
        start = torch.where(seen[:, -1:] > 0, start, values[:, -1:])
        return torch.where(seen > 0, values, start), observed, start

    def lags(self, steps: int) -> list[int]:
        """The steps ahead on which rates are judged; the first alone favours jumpy ones."""
        return [max(1, min(lag, steps // 4)) for lag in (1, self.horizon // 4, self.horizon // 2)]

    def trust(self, values: Tensor, observed: Tensor, forecasts: list[Tensor]) -> Tensor:
        """`[N, rates]`, from the forecasts `[N, rates, T]` made at each step for each lag."""
        logs = []
        for lag, forecast in zip(self.lags(values.shape[1]), forecasts, strict=True):
            errors = (values[:, None, lag:] - forecast[..., :-lag]).abs()
            logs.append((errors @ observed[:, :-lag, None]).clamp(min=TINY).log()[..., 0])
        count = observed.sum(1, keepdim=True).clamp(max=60)
        return (-0.3 * count * torch.stack(logs).mean(0)).softmax(1)


class Theta(_Smoother):
    """Exponential smoothing with half of the linear trend as its drift."""

    def forward(self, view: View) -> Tensor:
        values, observed, start = self.recent(view)
        times = torch.arange(1 - values.shape[1], 1, device=values.device).to(values.dtype)
        centred = times - mean_of(times, observed)
        drift = mean_of(centred * values, observed) / 2
        drift = drift / mean_of(centred**2, observed).clamp(min=TINY)
        count = observed.sum(1, keepdim=True)
        drift = drift * count**2 / (count**2 + 64)  # a handful of steps shows no trend
        first = -(observed.cumsum(1) > 0).sum(1, keepdim=True).to(values.dtype)
        values, start = values - drift * torch.maximum(times, first), start - drift * first
        rates = values.new_tensor(_THETA_RATES)[:, None]
        levels = ops.ema(values[:, None], rates, initial=start.expand(-1, len(_THETA_RATES)))
        level = mean_of(levels[..., -1], self.trust(values, observed, [levels] * 3))
        return level + drift * self.steps_ahead(values) + view.seasonal


class Holt(_Smoother):
    """Exponential smoothing of the level and of a damped slope."""

    def forward(self, view: View) -> Tensor:
        values, observed, start = self.recent(view)
        rates, start = values.new_tensor(_HOLT_RATES), start.expand(-1, len(_HOLT_RATES))
        levels, slopes = ops.holt(
            values[:, None],
            rates[:, :1],
            rates[:, 1:],
            damping=_DAMPING,
            initial=(start, torch.zeros_like(start)),
        )
        reach = _DAMPING * (1 - _DAMPING ** self.steps_ahead(values)) / (1 - _DAMPING)
        forecasts = [levels + slopes * reach[lag - 1] for lag in self.lags(values.shape[1])]
        trust = self.trust(values, observed, forecasts)
        level, slope = mean_of(levels[..., -1], trust), mean_of(slopes[..., -1], trust)
        return level + slope * reach + view.seasonal
