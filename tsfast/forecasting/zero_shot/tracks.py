"""Running statistics of windows `[N, T]`. Each depends on its step and earlier ones alone.

So in training, every token of one series can be the origin of a forecast.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .decay import decayed
from .layout import Layout

_LEAST_UNIT = 1e-4  # in standard deviations of the series
_FAINT = 1e-5  # the weight of a filled step, which counts only where no other does


class Tracks(NamedTuple):
    """`[N, T]`, or `[N, several, T]`."""

    values: Tensor
    observed: Tensor
    seen: Tensor  # the count of observed steps
    mean: Tensor  # of all of them
    season_mean: Tensor  # of the last season
    profiles: Tensor  # around `season_mean`, by phase: robust, slow and fast
    surprise: Tensor  # the part of a value that `season_mean` and the slow profile leave
    adjusted: Tensor  # without the robust profile
    levels: Tensor  # of `adjusted`, from fast to slow
    level: Tensor
    long_profile: Tensor  # the usual value at this phase of the long lag
    long_rest: Tensor  # without it
    long_levels: Tensor  # of `long_rest`
    drifts: Tensor  # the change over a season
    errors: Tensor  # of simple forecasts, of late and for long
    echoes: Tensor  # correlations at a step, a season and the long lag
    unit: Tensor  # the size of a forecast's error
    spread: Tensor  # around `mean`


def earlier(x: Tensor, steps: int) -> Tensor:
    """The value so many steps before, or 0."""
    return F.pad(x, (min(steps, x.shape[-1]), 0))[..., : x.shape[-1]]


def trailing_mean(x: Tensor, steps: int) -> Tensor:
    sums = (x - x[:, :1]).cumsum(1)
    counts = torch.arange(1, x.shape[1] + 1, device=x.device).clamp(max=steps)
    return (sums - earlier(sums, steps)) / counts + x[:, :1]


def _smoothed(x: Tensor, weights: Tensor, spans: Sequence[float]) -> Tensor:
    """Weighted exponential means, `[..., spans, T]`."""
    weights = weights + _FAINT
    return decayed(x * weights, spans) / decayed(weights, spans)


def _by_phase(x: Tensor, weights: Tensor, season: int, span: float) -> Tensor:
    """The weighted exponential mean of the steps a whole number of seasons back."""
    steps, weights = x.shape[1], weights + _FAINT
    both = F.pad(torch.stack([x * weights, weights]), (0, -steps % season))
    phases = decayed(both.unflatten(2, (-1, season)).mT, [span])[..., 0, :]
    sums, totals = phases.mT.flatten(2)[..., :steps]
    return sums / totals


def _correlations(
    pairs: Sequence[tuple[Tensor, int]], paired: Tensor, unit: Tensor, span: float
) -> Tensor:
    """Of each track with itself at its lag, over the steps that are `paired`."""
    now = torch.stack([own for own, _ in pairs], 1)
    then = torch.stack([earlier(own, lag) for own, lag in pairs], 1)
    products = torch.stack([now * then, (now.square() + then.square()) / 2]) * paired
    shared, power = decayed(products, [span])[..., 0, :]
    return shared / (power + 0.01 * unit[:, None].square())


def track(x: Tensor, observed: Tensor, layout: Layout) -> Tracks:
    """`x` has no NaN: what is not `observed` has been filled in."""
    season, long, cycle = layout.season, layout.long, max(layout.season, 4)
    count = observed.cumsum(1)
    begun = (count > 0).to(x.dtype)

    def spanning(lag: int) -> Tensor:
        return observed * earlier(begun, lag)

    def change(values: Tensor, lag: int, since: Tensor | None = None) -> Tensor:
        return (values - earlier(values if since is None else since, lag)) * spanning(lag)

    mean = (x * observed).cumsum(1) / count.clamp(min=1)
    season_mean = trailing_mean(x, season)
    deviation, whole = x - season_mean, spanning(season - 1) + 0.02 * observed
    slow, fast = (_by_phase(deviation, whole, season, span) for span in (10, 2.5))
    surprise = change(deviation, season, slow)
    cap = 2 * _smoothed(surprise.abs(), whole, [4 * cycle])[:, 0] + _LEAST_UNIT
    capped = deviation - surprise + cap * (surprise / cap).tanh()
    robust = _by_phase(torch.where(count > 3 * season, capped, deviation), whole, season, 5)

    adjusted, settled = x - earlier(robust, season), spanning(season) + 0.02 * observed
    spans = [2, max(4, cycle / 6), max(8, cycle), 3 * cycle + 4, 12 * cycle]
    levels = _smoothed(adjusted, settled, spans)
    long_profile = _by_phase(x, observed, long, 4)
    long_rest = change(x, long, long_profile)
    long_levels = _smoothed(long_rest, spanning(long), spans[1:])

    misses = [change(x, season), change(x, 1), change(adjusted, 1), x - mean]
    misses.append(change(adjusted, cycle, levels[:, 2]))
    memories = [max(2 * cycle, 10), max(12 * cycle, 100)]
    errors = _smoothed(torch.stack(misses, 1).abs(), settled[:, None], memories)
    long_misses = torch.stack([change(x, long), change(long_rest, cycle, long_levels[:, 1])], 1)
    long_errors = _smoothed(long_misses.abs(), spanning(long)[:, None], memories)

    # The long lag's errors stand in for the season's where they are known, and smaller.
    repeat, _, step, spread, level_error = errors.mean(2).unbind(1)
    known = earlier(count, long + 2 * cycle) > 0
    usual = repeat + level_error / 2
    long_usual = long_errors[:, 0].mean(1) + long_errors[:, 1].mean(1) / 2
    usual = torch.where(known, torch.minimum(usual, long_usual), usual)
    unit = (usual + step) / 2 + 0.02 * spread + _LEAST_UNIT

    move = change(season_mean, 3 * cycle)
    pairs = (surprise, 1), (surprise, season), (surprise, long), (move, long), (move, 3 * cycle)
    paired = torch.stack([spanning(lag + season) for _, lag in pairs], 1)

    return Tracks(
        values=x,
        observed=observed,
        seen=count,
        mean=mean,
        season_mean=season_mean,
        profiles=torch.stack([robust, slow, fast], 1),
        surprise=surprise,
        adjusted=adjusted,
        levels=levels,
        level=levels[:, 1:3].mean(1),
        long_profile=long_profile,
        long_rest=long_rest,
        long_levels=long_levels,
        drifts=_smoothed(misses[0], spanning(season), [cycle, 4 * cycle, 16 * cycle]),
        errors=torch.cat([errors, long_errors], 1).flatten(1, 2),
        echoes=_correlations(pairs, paired, unit, max(2 * long, memories[1])),
        unit=unit,
        spread=errors[:, 3, 1] + unit,
    )
