"""A forecast that is a weighted mean of several members' forecasts."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from pydantic import Field
from torch import Tensor, nn

from .. import models
from ..configs import Config, Count, Rate
from .cleaning import Cleaned, clean, cleaned_steps, filled
from .members import Holt, Member, SeasonalRepeat, Theta, View, repeat_season, take_apart
from .regressions import Profile, Ridge
from .seasons import Seasons
from .zero_shot import ZeroShot

MemberName = Literal[
    "seasonal_repeat", "theta", "holt", "ridge", "profile", "zero_shot", "emaformer"
]
MEMBERS: tuple[MemberName, ...] = get_args(MemberName)
CHEAP: dict[str, type[Member]] = {
    "seasonal_repeat": SeasonalRepeat,
    "theta": Theta,
    "holt": Holt,
    "ridge": Ridge,
    "profile": Profile,
    "zero_shot": ZeroShot,
}
_PULL = 1.2  # toward the prior weights, with no evidence against them
_ZERO_SHOT_SHARE = 0.7  # it needs no rows to learn from, so it has the most say where they are few


class BlendConfig(Config):
    members: tuple[MemberName, ...] = Field(min_length=1)
    season: Count
    long_season: Count | None = None
    year: Rate | None = None
    refit: bool = True  # on all rows, once the test rows have been scored
    network: dict[str, object] = Field(default_factory=dict)  # EMAformer's lookback and options


def as_rows(x: Tensor) -> Tensor:
    """`[B, T, C]` to `[B * C, T]`."""
    return x.mT.flatten(0, 1)


def as_columns(rows: Tensor, channels: int) -> Tensor:
    """`[..., B * C, T]` to `[..., B, T, C]`."""
    return rows.unflatten(-2, (-1, channels)).mT


class Network(nn.Module):
    """EMAformer as a member: it reads the end of each cleaned window."""

    def __init__(self, horizon: int, options: dict[str, object]) -> None:
        super().__init__()
        self.model = models.EMAformer(horizon=horizon, channels=1, **options)  # type: ignore[arg-type]

    def read(self, window: Cleaned) -> Tensor:
        return self.model(window.values[:, -self.model.lookback :, None])[..., 0].float()

    def forward(self, view: View) -> Tensor:
        return self.read(view.window)


class Blend(nn.Module):
    """Scaled `[B, lookback, channels]`, with NaN for what is missing, to `[B, horizon, channels]`.

    `floor` is `[B, channels]`: the scaled value that a column never falls below, or -inf.
    Each column is forecast from its own past alone.
    """

    def __init__(self, lookback: int, horizon: int, channels: int, **options: object) -> None:
        super().__init__()
        self.lookback, self.horizon, self.channels = lookback, horizon, channels
        self.config = config = BlendConfig.of(options)
        self.seasons = Seasons(config.season, config.long_season, config.year)
        steps = cleaned_steps(lookback, config.season)
        self.members = nn.ModuleDict()
        for name in config.members:
            if name in CHEAP:
                self.members[name] = CHEAP[name](steps, horizon, self.seasons)
            else:
                self.members[name] = Network(horizon, config.network)
        self.weights = nn.Buffer(prior_weights(config.members))

    def view(self, x: Tensor, floor: Tensor) -> View:
        window = clean(as_rows(x), floor.reshape(-1, 1), self.seasons.season)
        return take_apart(window, self.seasons, self.horizon)

    def each(self, view: View) -> Tensor:
        """`[members, N, horizon]`, in scaled values."""
        return view.window.root.undo(torch.stack([own(view) for own in self.members.values()]))

    def mix(self, forecasts: Tensor) -> Tensor:
        return (self.weights[:, None, None] * forecasts).sum(0)

    def forward(self, x: Tensor, floor: Tensor | None = None) -> Tensor:
        if x.ndim != 3 or x.shape[1:] != (self.lookback, self.channels):
            shape = f"[batch, {self.lookback}, {self.channels}]"
            raise ValueError(f"x must be {shape}; got {list(x.shape)}")
        if self.config.members == ("seasonal_repeat",):  # alone, it repeats the values as they are
            rows, season = as_rows(x), self.seasons.season
            repeated = repeat_season(filled(rows, season), ~rows.isnan(), season, self.horizon)
            return as_columns(repeated, self.channels)
        floor = torch.full_like(x[:, 0], -torch.inf) if floor is None else floor
        return as_columns(self.mix(self.each(self.view(x, floor))), self.channels)


def prior_weights(members: Sequence[str]) -> Tensor:
    """Equal, but for `zero_shot`."""
    others = (1 - _ZERO_SHOT_SHARE) / max(1, len(members) - 1)
    weights = torch.tensor([_ZERO_SHOT_SHARE if own == "zero_shot" else others for own in members])
    return weights / weights.sum()


def choose_weights(errors: Tensor, horizons: float, prior: Tensor) -> Tensor:
    """The weights, summing to 1, with the least mean absolute error, pulled toward the `prior`.

    `errors` is `[members, cases]`. They come from that many independent `horizons`; the fewer, the
    stronger the pull.
    """
    weights = prior
    if not errors.numel():
        return weights
    unit = errors.abs().mean(1).min().clamp(min=1e-6)
    pull, logits = _PULL / (horizons + 1), torch.zeros(len(errors))
    for step in range(1, 201):  # mirror descent; the pull is the divergence from the prior
        slopes = errors @ (weights @ errors).sign() / (errors.shape[1] * unit)
        rate = 4 / step**0.5
        logits = (logits - rate * (slopes - slopes @ weights).clamp(-1, 1)) / (1 + rate * pull)
        weights = (logits + prior.log()).softmax(0)
    return weights
