"""What is done to a window `[N, T]` before any member reads it. Only the window itself is used."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .cycles import mean_of, middle_profile, nearest, repeats_seen, season_changes, tile, trend

LEAST_SIZE = 0.02  # of a window's moves, in standard deviations of its series
_SPIKE = 5.0  # times the range of the other values
_JUMP = 4.0  # standard deviations of the steps around it
_RARE = 5.0  # times the usual move of the level


class Root(NamedTuple):
    """The square root of the height above a floor, shifted and scaled to keep a window's units.

    It evens out seasons and noise that grow with the level. With a floor of -inf it only shifts.
    """

    centre: Tensor
    height: Tensor  # of the centre above the floor

    @classmethod
    def of(cls, x: Tensor, floor: Tensor) -> Self:
        centre = x.mean(1, keepdim=True)
        # A window of zeros has no height to take the root of.
        fits = (x.amin(1, keepdim=True) >= floor) & (centre - floor > 1e-6)
        return cls(centre, torch.where(fits, centre - floor, torch.inf))

    @property
    def floor(self) -> Tensor:
        """Under the root."""
        return -2 * self.height

    def apply(self, x: Tensor) -> Tensor:
        shifted = x - self.centre  # written so that a floor far below costs no digits
        return 2 * shifted / (1 + (1 + shifted / self.height).clamp(min=0).sqrt())

    def undo(self, roots: Tensor) -> Tensor:
        roots = torch.maximum(roots, self.floor)
        return self.centre + roots + roots.square() / (4 * self.height)


class Cleaned(NamedTuple):
    values: Tensor  # under `root`, with no NaN
    observed: Tensor  # 1, or 0 where a value was filled in
    root: Root
    size: Tensor  # [N, 1]: how far the values move; errors are measured in this unit


def without_spikes(x: Tensor) -> Tensor:
    """NaN for the few values that lie far outside all others, unless the window ends out there."""
    steps, missing = x.shape[1], x.isnan()
    most = min(steps, 2 + steps // 50)
    rank = (1 + (~missing).sum(1, keepdim=True) // 50).clamp(max=most - 1)

    def bound(values: Tensor) -> Tensor:
        values = torch.where(missing, -torch.inf, values)
        ranked = values.topk(most).values.gather(1, rank)
        return torch.maximum(ranked, values[:, -2:].amin(1, keepdim=True))

    high, low = bound(x), -bound(-x)
    reach = _SPIKE * (high - low)
    # With no range, as in a series of mostly zeros, the rare values are the series.
    spike = ((x > high + reach) | (x < low - reach)) & (reach > 0)
    return torch.where(spike & ((~missing).sum(1, keepdim=True) >= 8), torch.nan, x)


def filled(x: Tensor, season: int) -> Tensor:
    """A missing step takes the value of the same phase in the nearest season that has one."""
    may_look = x.device.type == "cpu" and not torch.compiler.is_exporting()  # no graph records it
    if may_look and not x.isnan().any():
        return x
    steps = x.shape[1]
    seasons = F.pad(x, (-steps % season, 0), value=torch.nan).unflatten(1, (-1, season))
    x = nearest(nearest(seasons).flatten(1)[:, -steps:])
    return torch.where(x.isnan(), 0.0, x)


def without_jump(x: Tensor, observed: Tensor, season: int) -> Tensor:
    """Moves the steps before the clearest lasting jump of the level, if any, to the new level."""
    steps, width = x.shape[1], min(max(season, 8), 24)
    profile = middle_profile(x - trend(x, observed, season), season, 7)
    rest = x - tile(profile * repeats_seen(observed, season), -steps, 0)
    rest = rest - rest[:, -1:]

    def before_and_after(values: Tensor) -> tuple[Tensor, Tensor]:
        sums = F.pad(values, (width + 1, width - 1)).cumsum(1)
        sums = sums[:, width:] - sums[:, :-width]
        return sums[:, :steps], sums[:, width:]

    (sum_before, sum_after), (before, after) = map(before_and_after, (rest * observed, observed))
    moves = sum_after / after.clamp(min=1) - sum_before / before.clamp(min=1)
    possible = ((before >= width / 2) & (after >= 2)).to(x.dtype)
    times = torch.arange(steps, device=x.device)
    evidence = (before * after / (before + after).clamp(min=1)).sqrt() * possible
    recency = 1 + times / steps
    at = ((moves - mean_of(moves, possible)).abs() * evidence * recency).argmax(1, keepdim=True)

    elsewhere = possible * ((times - at).abs() >= width)
    drift = mean_of(moves, elsewhere)
    usual = mean_of((moves - drift).square(), elsewhere).sqrt()
    count = after.gather(1, at)
    jump = moves.gather(1, at) - drift * (before.gather(1, at) + count) / (2 * width)
    earlier = (times < at).to(x.dtype)
    # If the level has come back since, or was never steady, what is left still varies widely.
    left = rest - drift * (times - at) / width + jump * earlier
    around = observed * (times >= at - 2 * width)
    noise = mean_of((left - mean_of(left, around)).square(), around).sqrt()
    usual = torch.maximum(usual, 0.6 * mean_of(*season_changes(left, observed, season)))
    needed = torch.maximum(_JUMP * (1 + 3 / count.clamp(min=1)) * noise, _RARE * usual)
    # Within a season, a move among the values that the series often takes may be one odd day.
    last, seen = x[:, -1:], x.where(earlier > 0, x[:, :1])
    beyond = (last > seen.amax(1, keepdim=True)) | (last < seen.amin(1, keepdim=True))
    believed = beyond | (steps - at >= season) | (season <= width)
    lasting = (jump.abs() > needed) & (possible.gather(1, at) > 0) & believed
    return x + torch.where(lasting, jump, 0.0) * earlier


def _size(x: Tensor, season: int) -> Tensor:
    def deviation(values: Tensor) -> Tensor:
        return (values - values.mean(1, keepdim=True)).abs().mean(1, keepdim=True)

    return deviation(x[:, -max(4 * season, 48) :]) + 0.1 * deviation(x) + LEAST_SIZE


def cleaned_steps(steps: int, season: int) -> int:
    """A short window is lengthened by missing steps."""
    return max(steps, 2 * season + 1, 24)


def clean(x: Tensor, floor: Tensor, season: int) -> Cleaned:
    """`x` is scaled, with NaN for missing steps. `floor` is `[N, 1]`."""
    x = F.pad(x, (cleaned_steps(x.shape[1], season) - x.shape[1], 0), value=torch.nan)
    x = without_spikes(x)
    observed = (~x.isnan()).to(x.dtype)
    x = filled(x, season)
    root = Root.of(x, floor)
    values = without_jump(root.apply(x), observed, season)
    return Cleaned(values, observed, root, _size(values, season))
