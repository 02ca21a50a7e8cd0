"""EMAformer: a Transformer over time steps, each a gated blend of a value and its averages."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..biases import Enhance
from ..layers import GatedEMAEmbedding, RevIN
from .base import Config, Forecasting, check_window, observed_mean, wave_positions

CALENDAR_SIZES = (24, 7, 2, 12, 2)  # hour, weekday, weekend, month, holiday; each from 0
_CALENDAR_WIDTH = 8
_MOST_DISTANCE = 512


@dataclasses.dataclass(frozen=True, kw_only=True)
class EMAformerConfig(Config):
    d_model: int = 128
    heads: int = 8
    layers: int = 3
    d_ff: int = 256
    dropout: float = 0.1
    alpha: float | Sequence[float] = 0.3  # several give several scales; 1 turns smoothing off
    learn_alpha: bool = False
    alpha_per_variable: bool = False
    calendar: bool = True
    holiday: bool = False  # the calendar has a fifth column
    elapsed: bool = False  # embed the time since the window's start
    positions: bool = True  # without them, inputs may have any length
    relative_bias: bool = True
    max_distance: int | None = None  # by default one less than the tokens, at most 512
    enhance: Enhance = None
    patch_len: int = 1
    mix_channels: bool = False
    difference_weight: float = 0.0  # of the loss on first differences, against lagging forecasts
    gate_weight: float = 0.0  # of the loss that opens the gate where the series moves fast


class EMAformer(Forecasting):
    """See docs/models.md. The options are the fields of `EMAformerConfig`."""

    embedding_type = GatedEMAEmbedding

    def __init__(self, lookback: int, horizon: int, channels: int, **options: Any) -> None:
        super().__init__(lookback, horizon, channels)
        self.config = c = EMAformerConfig.of(options)
        if (tokens := lookback // c.patch_len) == 0:
            raise ValueError(
                f"patch_len must be at most the lookback, {lookback}; got {c.patch_len}"
            )
        self.norm = RevIN(channels, affine=False)
        self.embedding = self.embedding_type(
            c.d_model,
            c.alpha,
            learn_alpha=c.learn_alpha,
            channels=channels if c.alpha_per_variable or c.mix_channels else None,
            patch_len=c.patch_len,
            mix_channels=c.mix_channels,
        )
        sizes = CALENDAR_SIZES[: 4 + c.holiday] if c.calendar else ()
        self.calendar = nn.ModuleList(nn.Embedding(size, _CALENDAR_WIDTH) for size in sizes)
        self.calendar_projection = (
            nn.Linear(len(sizes) * _CALENDAR_WIDTH, c.d_model) if sizes else None
        )
        for table in self.calendar.parameters():  # a month that training never saw adds nothing
            nn.init.zeros_(table)
        self.elapsed = nn.Linear(1, c.d_model) if c.elapsed else None
        self.pos = wave_positions(tokens, c.d_model) if c.positions else None
        distance = (c.max_distance or min(tokens - 1, _MOST_DISTANCE)) if c.relative_bias else None
        self.encoder = self.make_encoder(c, max_distance=distance, enhance=c.enhance)
        self.hidden = nn.Linear(c.d_model, c.d_ff)
        self.output = nn.Linear(c.d_ff, horizon * (channels if c.mix_channels else 1))

    def check_calendar(self, calendar: Tensor) -> None:
        """The plain twin leaves the values to `nn.Embedding`."""

    def context(
        self, x: Tensor, calendar: Tensor | None, times: Tensor | None, tokens: slice
    ) -> Tensor | None:
        """What is added to those tokens: `[N, d]` or `[B, N, d]`. A token takes its last step's."""
        batch, steps, _ = x.shape
        patch_len = self.config.patch_len
        ends = slice(steps % patch_len + patch_len - 1, None, patch_len)
        terms = [] if self.pos is None else [self.pos[tokens]]
        if calendar is not None and self.calendar_projection is not None:
            shape = (batch, steps, len(self.calendar))
            if calendar.shape != shape or calendar.is_floating_point():
                got = f"{calendar.dtype} {list(calendar.shape)}"
                raise ValueError(f"calendar must be integers {list(shape)}; got {got}")
            self.check_calendar(calendar)
            fields = zip(self.calendar, calendar[:, ends][:, tokens].long().unbind(-1), strict=True)
            terms.append(self.calendar_projection(torch.cat([e(field) for e, field in fields], -1)))
        if self.elapsed is not None:
            if times is None:
                times = torch.arange(steps, device=x.device)[None]
            elif times.shape != (batch, steps):
                raise ValueError(f"times must be {[batch, steps]}; got {list(times.shape)}")
            elapsed = (times - times[:, :1])[:, ends][:, tokens, None]
            terms.append(self.elapsed(elapsed.to(torch.float32).log1p().to(x.dtype)))
        return sum(terms[1:], terms[0]) if terms else None

    def encode(
        self, x: Tensor, calendar: Tensor | None, times: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The last token of each series, and the gates."""
        tokens, gate = self.embedding(x, self.context(x, calendar, times, slice(None)), True)
        return self.encoder(tokens.flatten(0, -3), last=1)[:, 0], gate

    def forward(
        self,
        x: Tensor,
        calendar: Tensor | None = None,
        times: Tensor | None = None,
        return_gate: bool = False,
    ) -> Any:
        """`calendar` is integers `[B, T, 4 or 5]`, and `times` `[B, T]`.

        `return_gate` also returns the raw value's share of each token, `[B, channels, tokens]`.
        """
        check_window(x, self.lookback if self.config.positions else None, self.channels)
        x, statistics = self.norm(x)
        last, gate = self.encode(x, calendar, times)
        if calendar is None and self.calendar_projection is not None and torch.is_grad_enabled():
            # DDP waits for a gradient for every parameter.
            unused = [*self.calendar.parameters(), *self.calendar_projection.parameters()]
            last = last + 0 * torch.cat([p.flatten() for p in unused]).sum()
        forecast = self.project(self.output, F.gelu(self.project(self.hidden, last)))
        forecast = forecast.reshape(x.shape[0], self.channels, self.horizon).mT
        forecast = self.norm.inverse(forecast, statistics)
        return (forecast, gate) if return_gate else forecast

    def loss(self, forecast: Tensor, target: Tensor, observed: Tensor | None = None) -> Tensor:
        loss = super().loss(forecast, target, observed)
        if self.config.difference_weight and self.horizon > 1:
            errors = (forecast - target).diff(dim=1).square()
            both = None if observed is None else observed[:, 1:] & observed[:, :-1]
            loss = loss + self.config.difference_weight * observed_mean(errors, both)
        return loss

    def gate_loss(self, x: Tensor, gate: Tensor) -> Tensor:
        """Pulls each token's gate toward its speed: 1/2 at the window's mean speed, 1 far above."""
        speed = x.diff(dim=1, prepend=x[:, :1]).abs().mT
        speed = speed[..., x.shape[1] % self.config.patch_len :].unflatten(-1, (gate.shape[2], -1))
        speed = speed.mean(-1)
        wanted = speed / (speed + speed.mean(-1, keepdim=True) + 1e-8)
        return self.config.gate_weight * (gate - wanted).square().mean()
