"""Trends and seasonal profiles of windows `[N, T]`. Seasons are counted back from the last step."""

import torch
import torch.nn.functional as F
from torch import Tensor

TINY = 1e-12  # to clamp at: the ONNX exporter drops an addition of so little


def mean_of(x: Tensor, weights: Tensor, dim: int = -1) -> Tensor:
    """A weighted mean that keeps its dimension; 0 where no value counts."""
    return (x * weights).sum(dim, keepdim=True) / weights.sum(dim, keepdim=True).clamp(min=TINY)


def median(x: Tensor, dim: int = 1) -> Tensor:
    """It keeps its dimension. ONNX has a sort, and no median."""
    return x.sort(dim).values.narrow(dim, x.shape[dim] // 2, 1)


def season_changes(x: Tensor, observed: Tensor, season: int) -> tuple[Tensor, Tensor]:
    """The absolute changes over a season, and whether both of their steps were observed."""
    return (x[:, season:] - x[:, :-season]).abs(), observed[:, season:] * observed[:, :-season]


def nearest(x: Tensor) -> Tensor:
    """Along dimension 1, each NaN takes the last value before it, or else the first after it."""
    present = ~x.isnan()
    counts = present.long().cumsum(1)
    packed = torch.full_like(x, torch.nan)
    packed = torch.cat([packed[:, :1], packed], 1).scatter(1, counts * present, x)  # NaNs go to 0
    return packed.gather(1, counts.clamp(min=1))


def by_season(x: Tensor, season: int, most: int | None = None) -> Tensor:
    """The last whole seasons, `[N, seasons, season]`."""
    count = min(x.shape[1] // season, most or x.shape[1])
    return x[:, -count * season :].unflatten(1, (count, season))


def tile(profile: Tensor, start: int, stop: int) -> Tensor:
    """A profile at those steps, where 0 is the first step after the window."""
    season = profile.shape[1]
    first = start % season
    return profile.repeat(1, (first + stop - start) // season + 1)[:, first : first + stop - start]


def trend(x: Tensor, observed: Tensor, season: int) -> Tensor:
    """The centred mean over a season, extended to the first observed step and to the last step."""
    steps, half = x.shape[1], season // 2
    sums = F.pad((x - x[:, -1:]).cumsum(1), (1, 0))
    means = (sums[:, season:] - sums[:, :-season]) / season + x[:, -1:]
    if season % 2 == 0:
        means = (means[:, 1:] + means[:, :-1]) / 2
    last = steps - 2 * half - 1
    first = (observed.cumsum(1) == 0).sum(1, keepdim=True).clamp(max=last)
    wanted = torch.arange(-half, steps - half, device=x.device)
    inside = torch.maximum(wanted.clamp(max=last), first)
    # The ends go on with the slope of the last two seasons, or a trend would pass for a profile.
    earlier = first.clamp(min=last - 2 * season)
    slope = (means[:, -1:] - means.gather(1, earlier)) / (last - earlier).clamp(min=season)
    return means.gather(1, inside) + slope * (wanted - inside).clamp(min=-half)


def mean_profile(x: Tensor, observed: Tensor, season: int, decay: float) -> tuple[Tensor, Tensor]:
    """Each phase's mean, in which a season counts `decay` times the next; and its share of signal.

    The share is near 0 where noise explains the profile, and where the season was seen only once.
    """
    x, observed = by_season(x, season), by_season(observed, season)
    ages = torch.arange(x.shape[1] - 1, -1, -1, device=x.device)
    weights = (observed * decay ** ages[:, None].to(x.dtype)).clamp(min=1e-9)
    weights = weights / weights.sum(1, keepdim=True)
    profile = (x * weights).sum(1)
    concentration = weights.square().sum(1)
    variance = ((x - profile[:, None]).square() * weights).sum(1)
    noise = (variance * concentration / (1 - concentration).clamp(min=0.1)).mean(1, keepdim=True)
    profile = profile - profile.mean(1, keepdim=True)
    signal = (1 - noise / profile.square().mean(1, keepdim=True).clamp(min=TINY)).clamp(min=0)
    return profile, signal * repeats_seen(observed.flatten(1), season)


def repeats_seen(observed: Tensor, season: int) -> Tensor:
    """0 up to one season of values, 1 from one and a half."""
    return (2 * observed.sum(1, keepdim=True) / season - 2).clamp(0, 1)


def middle_profile(x: Tensor, season: int, most: int) -> Tensor:
    """Each phase's mean over the last seasons, without its highest and lowest quarter."""
    ranked = by_season(x, season, most).sort(1).values
    count = ranked.shape[1]
    cut = (count + 1) // 4
    profile = ranked[:, cut : count - cut].mean(1)
    return profile - profile.mean(1, keepdim=True)


def pool_steps(x: Tensor, counts: Tensor, width: float) -> Tensor:
    """Means `[horizon, ...]` over `counts` cases, pooled with those of nearby steps ahead.

    Steps are near if their logarithms differ by about `width`.
    """
    logs = torch.arange(1, len(x) + 1, dtype=x.dtype).log()
    priors, pooled = (counts + TINY).log().to(x.dtype).where(counts > 0, -1e9), []
    for own in logs.split(256):  # in pieces, so that memory grows with the horizon, not its square
        nearness = priors - ((own[:, None] - logs) / width).square() / 2
        pooled.append(torch.tensordot(nearness.softmax(1), x, 1))
    return torch.cat(pooled)
