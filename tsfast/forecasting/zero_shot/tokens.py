"""What the network reads: a token for each patch of the past, and one for each patch ahead.

All is relative to a running level and in a running unit, so no scale or offset matters.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..cycles import median
from .layout import SLOTS, Layout
from .tracks import Tracks, trailing_mean

_MOST = 60.0  # units; nothing further off is told apart


class Tokens(NamedTuple):
    """For `N` series, `T` patches of the past and `Q` patches ahead."""

    past: Tensor  # [N, T, features]
    past_angles: Tensor  # [N, T, 16]
    origins: Tensor  # [N, Q]: the last patch that each may see
    ahead: Tensor  # [N, Q, features]
    ahead_angles: Tensor  # [N, Q, 16]
    # The ways in which the plain forecast could be corrected, which the network weights:
    by_step: Tensor  # [N, Q, SLOTS, corrections]
    by_patch: Tensor  # [N, Q, corrections]


class Plain(NamedTuple):
    """The level plus the profile. The network's output is added to it, in the `unit`."""

    forecast: Tensor  # [N, Q, SLOTS]
    unit: Tensor  # [N, Q, 1]
    steps: Tensor  # [N, Q, SLOTS]: those that are forecast, counted from the window's start


def _squashed(x: Tensor) -> Tensor:
    x = x.clamp(-_MOST, _MOST)
    return x * torch.rsqrt(1 + 0.7 * x.abs())


def _at(track: Tensor, steps: Tensor) -> Tensor:
    return track.gather(1, steps.clamp(min=0).flatten(1)).view(steps.shape)


def _past(tracks: Tracks, floor: Tensor, layout: Layout, first: int) -> tuple[Tensor, Tensor]:
    """The features of each patch from step `first` on, and the corrections that start from it."""

    def ends(*several: Tensor) -> Tensor:
        parts = [own[..., first + layout.patch - 1 :: layout.patch] for own in several]
        return torch.cat([own if own.ndim == 3 else own[:, None] for own in parts], 1).mT

    def patches(track: Tensor) -> Tensor:
        return F.pad(track[:, first:].unflatten(1, (-1, layout.patch)), (SLOTS - layout.patch, 0))

    level, unit, count = ends(tracks.level), ends(tracks.unit), ends(tracks.seen)
    levels = ends(tracks.levels, tracks.adjusted, tracks.values, tracks.season_mean, tracks.mean)
    others = ends(tracks.long_levels, tracks.long_rest, tracks.drifts)
    corrections = (torch.cat([levels - level, others], 2) / unit).clamp(-_MOST, _MOST)
    observed = patches(tracks.observed)
    shapes = [
        (patches(tracks.values) - ends(tracks.mean)) / ends(tracks.spread),
        (patches(tracks.adjusted) - level) / unit,
        patches(tracks.surprise) / unit,
        patches(tracks.long_rest) / unit,
    ]
    features = [
        _squashed(torch.cat([*(own * observed for own in shapes), corrections], 2)),
        observed,
        (ends(tracks.errors) / unit + 0.05).log(),
        2 * ends(tracks.echoes),
        (count / layout.season).clamp(0.1, 16.0).log() / 2,
        (count / layout.long).clamp(max=3) / 2,
        ((level - floor[:, None]) / unit).clamp(0.1, 200.0).log() / 2,
        level.new_tensor(layout.traits()).expand(*level.shape[:2], -1),
    ]
    return torch.cat(features, 2), corrections


class _Future:
    """Looks back from the steps `[N, Q, SLOTS, 1]`, seeing none after `now`, `[N, Q, 1, 1]`."""

    def __init__(self, tracks: Tracks, layout: Layout, now: Tensor, distance: Tensor) -> None:
        self.tracks, self.layout, self.now, self.distance = tracks, layout, now, distance
        self.profile = _at(tracks.profiles[:, 0], now + distance - self.lags(layout.season, 1))
        self.level = _at(tracks.level, now)
        self.plain = self.level + self.profile

    def lags(self, cycle: int, count: int) -> Tensor:
        """The shortest that reach into the past."""
        skipped = (self.distance - 1) // cycle
        return cycle * (skipped + torch.arange(1, count + 1, device=skipped.device))

    def begun(self, steps: Tensor) -> Tensor:
        return ((_at(self.tracks.seen, steps) > 0) & (steps >= 0)).to(self.level.dtype)

    def repeats(self, lags: Tensor) -> Tensor:
        steps = self.now + self.distance - lags
        return (_at(self.tracks.values, steps) - self.plain) * self.begun(steps)

    def gain(self, track: Tensor, lag: Tensor) -> Tensor:
        return (_at(track, self.now) - _at(track, self.now - lag)) * self.begun(self.now - lag)

    def around(self, track: Tensor, steps: Tensor, width: int) -> Tensor:
        return _at(trailing_mean(track, width), torch.minimum(steps + width // 2, self.now))

    def mean_over(self, values: Tensor, steps: Tensor) -> list[Tensor]:
        """The latest of the `values`, and the mean of those whose `steps` the series has."""
        begun = self.begun(steps)
        mean = (values * begun).sum(3, keepdim=True) / (begun.sum(3, keepdim=True) + 0.2)
        return [(values * begun)[..., :1], mean]

    def from_seasons(self) -> list[Tensor]:
        tracks, lags = self.tracks, self.lags(self.layout.season, 7)
        repeats, lag = self.repeats(lags), lags[..., :1]
        last, (_, slow, fast) = self.now + self.distance - lag, tracks.profiles.unbind(1)
        smooth = self.around(slow, last, 2 * max(1, self.layout.season // 16) + 1)
        return [
            repeats[..., :3],
            median(repeats[..., :3], 3),
            median(repeats, 3),
            self.gain(tracks.season_mean, lag),
            self.gain(tracks.values, lag),
            *(own - self.profile for own in (_at(slow, last), _at(fast, last), smooth)),
            self.profile,
        ]

    def from_long_lags(self) -> list[Tensor]:
        tracks, season, lags = self.tracks, self.layout.season, self.lags(self.layout.long, 5)
        repeats, lags = self.repeats(lags), lags[..., :3]
        steps, starts = self.now + self.distance - lags, self.now - lags
        near, wide = (self.around(tracks.values, steps, width * season) for width in (1, 5))
        stood_out = _at(tracks.values, steps) - near - self.profile
        usual = (_at(tracks.long_profile, steps[..., :1]) - self.plain) * self.begun(steps[..., :1])
        return [
            repeats[..., :2],
            median(repeats[..., :3], 3),
            median(repeats, 3),
            usual,
            self.gain(tracks.season_mean, lags[..., :1]),
            self.mean_over(stood_out, steps)[1],
            *self.mean_over(near - _at(tracks.levels[:, 2], starts), starts),
            self.mean_over(wide - _at(tracks.levels[:, 3], starts), starts)[1],
            self.mean_over(wide - self.level, steps)[1],
        ]

    def from_dates(self) -> list[Tensor]:
        """How the same date stood out in earlier years, as a holiday does."""
        tracks, year = self.tracks, self.layout.seasons.year
        if year is None:
            return [torch.zeros_like(self.plain)] * 3
        years = (self.distance / year).floor() + torch.arange(1, 4, device=self.now.device)
        steps = torch.minimum(self.now + self.distance - (years * year).round().long(), self.now)
        beside = self.around(tracks.adjusted, steps, 3 * self.layout.season)
        value = (_at(tracks.values, steps) - self.plain) * self.begun(steps)
        return [*self.mean_over(_at(tracks.adjusted, steps) - beside, steps), value[..., :1]]


def tokens_of(
    tracks: Tracks, floor: Tensor, layout: Layout, origins: Tensor, skips: Tensor
) -> tuple[Tokens, Plain]:
    """For the patches that lie `skips` patches past those that follow `origins`; both `[N, Q]`.

    Patches end with the window, and `origins` count back from the last, which is 0. `floor` is
    `[N, 1]`: a value that the series never falls below, or -inf.
    """
    steps, patch, device = tracks.values.shape[1], layout.patch, origins.device
    count = min(steps // patch, layout.tokens)
    past, corrections = _past(tracks, floor, layout, steps - count * patch)

    now = (steps - 1 - origins * patch)[..., None, None]
    within = torch.arange(1, SLOTS + 1, device=device).clamp(max=patch)
    future = _Future(tracks, layout, now, (skips[..., None] * patch + within)[..., None])
    unit = _at(tracks.unit, now)
    by_step = torch.cat([*future.from_seasons(), *future.from_long_lags(), *future.from_dates()], 3)
    by_step = (by_step / unit).clamp(-_MOST, _MOST)

    positions, distance = count - 1 - origins, future.distance[:, :, 0].to(unit.dtype)
    by_patch = corrections.gather(1, positions[..., None].expand(-1, -1, corrections.shape[2]))
    levels, drifts = by_patch.tensor_split([-tracks.drifts.shape[1]], 2)
    by_patch = torch.cat([levels, drifts * (distance / layout.season).clamp(1, 6)], 2)
    long_ago = now + future.distance - future.lags(layout.long, 3)
    height = (future.plain - _at(tracks.mean, now)) / _at(tracks.spread, now)
    ahead = [
        _squashed(torch.cat([by_step.flatten(2), by_patch, height[..., 0]], 2)),
        distance.log() / 2,
        1 / distance,
        (distance / layout.season).log() / 2,
        (distance / layout.long).clamp(max=3),
        future.begun(long_ago[:, :, 0]),
    ]
    tokens = Tokens(
        past=past,
        past_angles=layout.angles(torch.arange(count, device=device)).expand(past.shape[0], -1, -1),
        origins=positions,
        ahead=torch.cat(ahead, 2),
        ahead_angles=layout.angles(positions + 1 + skips),
        by_step=by_step,
        by_patch=by_patch,
    )
    return tokens, Plain(future.plain[..., 0], unit[..., 0], (now + future.distance)[..., 0])
