"""The members that are linear regressions, each shared by all series and columns.

Both correct a plain forecast, so the less data there is, the closer they stay to it.
"""

import abc
import math

import torch
from torch import Tensor, nn

from .. import ops
from .cycles import TINY, by_season, mean_of, median, pool_steps, tile
from .members import Member, View
from .seasons import Seasons

_MOST_RIDGE_STEPS = 1024
_LEVEL_FEATURES = 9  # those of `Profile` that every kind of season has
# Penalties, in rows of data that the plain forecast is worth. Errors further ahead overlap more.
_RIDGE_PENALTY, _RIDGE_OVERLAP = 100, 16
_PROFILE_PENALTY, _PROFILE_OVERLAP = 30, 48


class Regression(Member, abc.ABC):
    @abc.abstractmethod
    def terms(self, view: View) -> tuple[Tensor, Tensor]:
        """The plain forecast `[N, horizon]`, and the features that correct it."""

    @abc.abstractmethod
    def fit(self, features: Tensor, targets: Tensor, rows: float) -> None:
        """`targets` are the plain forecast's errors, NaN if unknown; `rows` of data gave them."""

    @property
    @abc.abstractmethod
    def numbers(self) -> int:
        """In the features of one window."""


class Ridge(Regression):
    """From each of the last seasonally adjusted steps to each step ahead."""

    def __init__(self, lookback: int, horizon: int, seasons: Seasons) -> None:
        super().__init__(lookback, horizon, seasons)
        cycle = seasons.longest
        wanted = max(3 * cycle, 2 * horizon, 48, round(1.1 * (seasons.year or 0)))
        steps = min(wanted, lookback, _MOST_RIDGE_STEPS)
        self.weight = nn.Buffer(torch.zeros(steps, horizon))

    @property
    def numbers(self) -> int:
        return len(self.weight) + self.horizon

    def terms(self, view: View) -> tuple[Tensor, Tensor]:
        level = view.adjusted[:, -self.seasons.season :].mean(1, keepdim=True)
        return level + view.seasonal, view.adjusted[:, -len(self.weight) :] - level

    def forward(self, view: View) -> Tensor:
        plain, features = self.terms(view)
        return plain + features @ self.weight

    def fit(self, features: Tensor, targets: Tensor, rows: float) -> None:
        known, targets = ~targets.isnan(), targets.nan_to_num()
        ages = torch.arange(features.shape[1] - 1, -1, -1).double() / self.seasons.season
        strength = _RIDGE_PENALTY * max(1, self.horizon / _RIDGE_OVERLAP) / rows
        penalties = strength * (1 + ages) ** 2  # older steps need more evidence
        errors = targets
        for _ in range(2):  # windows that fit badly count less the second time
            sizes = mean_of(errors.square(), known).sqrt()
            weights = known.float().mean(1, keepdim=True) / (sizes + 0.3 * sizes.median() + TINY)
            weights = weights / weights.sum().clamp(min=TINY)
            noise = (weights * sizes.square()).sum()
            weighted = (features * weights).T
            gram = (weighted @ features).double()
            gram += torch.diag(penalties * noise + 1e-5 * gram.diagonal().mean() + TINY)
            weight = torch.linalg.solve(gram, (weighted @ targets).double()).float()
            errors = (targets - features @ weight) * known
            # A step that no row answers takes the last fit's answer, not the plain forecast's.
            targets = torch.where(known, targets, features @ weight)
        self.weight.copy_(weight)


class Profile(Regression):
    """For each step ahead, a mix of a few levels, slopes and seasonal profiles.

    With so few coefficients it learns from short series, where ridge cannot.
    """

    def __init__(self, lookback: int, horizon: int, seasons: Seasons) -> None:
        super().__init__(lookback, horizon, seasons)
        self.cycle = cycle = seasons.season if seasons.season > 1 else min(4, lookback // 2)
        within = [span for span in (12, 48) if span < cycle]
        self.spans = [1, 2, 4, *within, cycle, 3 * cycle, 10 * cycle]
        year = seasons.year or math.inf
        ago = [n * year for n in range(1, int((lookback - 40) / year) + 1)]
        self.years = [steps for steps in ago if steps > horizon + 8]
        profiles = 3 * sum((season or 1) > 1 for season in seasons[:2])
        count = len(self.spans) + profiles + _LEVEL_FEATURES + 3 * bool(self.years)
        self.weight = nn.Buffer(torch.zeros(horizon, count))

    @property
    def numbers(self) -> int:
        return self.weight.numel()

    def _earlier_years(self, view: View, levels: Tensor) -> list[Tensor]:
        """How the level moved from here in earlier years, and the outliers by date and weekday."""
        values, steps, season = view.adjusted, self.lookback, self.seasons.season
        smooth = ops.moving_average(values, 2 * season + 1)
        stood_out, years, seen = values - smooth, [], []
        for year in self.years:
            date, weekday = steps - round(year), steps - round(year / season) * season
            moved = smooth[:, date : date + self.horizon] - levels[:, date - 1, None]
            days = [stood_out[:, start : start + self.horizon] for start in (date, weekday)]
            years.append(torch.stack([moved, *days]))
            seen.append(view.window.observed[:, date - 20 : date].mean(1, keepdim=True))
        total = torch.stack([own * share for own, share in zip(years, seen, strict=True)]).sum(0)
        return list(total / (torch.stack(seen).sum(0) + 0.5))

    def _without_odd_spells(self, view: View, level: Tensor) -> list[Tensor]:
        """Medians and capped deviations, with which a storm or a holiday can fade quickly."""
        values, cycle = view.adjusted, self.cycle
        usual = median(by_season(values, cycle, 12).mean(2))
        cap = median((values[:, -8 * cycle :] - usual).abs()).clamp(min=TINY)
        last = values[:, -cycle:]
        mean = last.mean(1, keepdim=True)
        deviations = values[:, -1:] - usual, mean - usual, tile(last - mean, 0, self.horizon)
        seasons = by_season(view.window.values, self.seasons.long_season or cycle, 5)
        typical = tile(median(seasons)[:, 0], 0, self.horizon) - view.seasonal
        features = [
            usual - level,
            typical - level,
            *(cap * (own / cap).tanh() for own in deviations),
        ]
        return [own / 2 for own in features]  # halved, they need more evidence

    def terms(self, view: View) -> tuple[Tensor, Tensor]:
        values, cycle = view.adjusted, self.cycle
        levels = ops.ema(values[:, None], 1 / values.new_tensor(self.spans)[:, None])
        level = levels[..., -1].mean(1, keepdim=True)
        features = [*(levels[..., -1] - level).split(1, 1), median(values[:, -3 * cycle :]) - level]
        last = values[:, -cycle:]
        features += [*view.others, tile(last - last.mean(1, keepdim=True), 0, self.horizon)]
        changes, observed = values[:, cycle:] - values[:, :-cycle], view.window.observed[:, :-cycle]
        reach = (self.steps_ahead(values) / cycle).clamp(max=2)
        for steps in (cycle, 4 * cycle):
            features.append(mean_of(changes[:, -steps:], observed[:, -steps:]) * reach)
        features += self._without_odd_spells(view, level)
        if self.years:
            features += self._earlier_years(view, levels.mean(1))
        plain = level + view.seasonal
        return plain, torch.stack([own.expand_as(plain) for own in features], 2)

    def forward(self, view: View) -> Tensor:
        plain, features = self.terms(view)
        return plain + (features * self.weight).sum(2)

    def fit(self, features: Tensor, targets: Tensor, rows: float) -> None:
        """Least absolute errors, by reweighted least squares. Nearby steps pool their evidence."""
        features, targets = features.transpose(0, 1), targets.T  # [horizon, N, ...]
        known, targets = ~targets.isnan(), targets.nan_to_num()
        steps = torch.arange(1, self.horizon + 1, dtype=torch.float64)
        counts = known.sum(1)
        identity = torch.eye(features.shape[2])
        evidence = rows * counts / counts.max().clamp(min=1) + 1
        strength = _PROFILE_PENALTY * (steps / _PROFILE_OVERLAP).clamp(min=1) / evidence
        errors, least = targets, 0.3 * targets[known].abs().median().nan_to_num() + 1e-3
        for _ in range(4):
            weights = known / (errors.abs() + least)
            weights = weights / weights.sum(1, keepdim=True).clamp(min=TINY)
            weighted = (features * weights[..., None]).mT
            parts = weighted @ features, weighted @ targets[..., None], (weights * errors**2).sum(1)
            gram, cross, noise = (pool_steps(part.double(), counts, 0.3) for part in parts)
            gram += (strength * noise + 1e-6)[:, None, None] * identity
            weight = torch.linalg.solve(gram, cross).float()
            errors = targets - (features @ weight)[..., 0]
        self.weight.copy_(weight[..., 0])
