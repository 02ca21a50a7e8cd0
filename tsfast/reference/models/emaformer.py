"""EMAformer in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.configs import CALENDAR_WIDTH, EMAformerConfig
from ..ema import ema
from ..layers import GatedEMAEmbedding, wave_positions
from .parts import encoder, mean_of, statistics


class EMAformer(nn.Module):
    def __init__(self, lookback: int, horizon: int, channels: int, **options: Any) -> None:
        super().__init__()
        self.lookback, self.horizon, self.channels = lookback, horizon, channels
        self.config = c = EMAformerConfig.of(options)
        self.embedding = GatedEMAEmbedding(  # only for its parameters
            c.d_model,
            c.alpha,
            learn_alpha=c.learn_alpha,
            channels=channels if c.alpha_per_variable or c.mix_channels else None,
            patch_len=c.patch_len,
            mix_channels=c.mix_channels,
        )
        tables = [nn.Embedding(size, CALENDAR_WIDTH) for size in c.calendar_sizes]
        self.calendar = nn.ModuleList(tables)
        for table in tables:
            nn.init.zeros_(table.weight)
        if c.calendar:
            self.calendar_projection = nn.Linear(len(tables) * CALENDAR_WIDTH, c.d_model)
        if c.elapsed:
            self.elapsed = nn.Linear(1, c.d_model)
        if c.positions:
            self.pos = wave_positions(c.tokens(lookback), c.d_model)
        distance = c.distance(lookback)
        self.encoder = encoder(
            c, c.layers, max_distance=distance, enhance=c.enhance, window=c.window
        )
        top: Any = self.encoder.layers[-1]
        top.self_attn.window = None  # the last token sees all others
        self.hidden = nn.Linear(c.d_model, c.d_ff)
        self.output = nn.Linear(c.d_ff, horizon * (channels if c.mix_channels else 1))

    def _blend(self, value: Any, sources: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens and the raw value's share, from `[..., sources, patch_len]`.

        The gate reads embeddings that are affine in the sources, so the two layers multiply out.
        """
        gate, count = self.embedding.gate, sources.shape[-2]
        by_source = gate.weight.unflatten(1, (count, -1))
        weight = (by_source @ value.weight).flatten(1)
        logits = F.linear(sources.flatten(-2), weight, gate.bias + by_source.sum(1) @ value.bias)
        if count == 2:
            share, (raw, smooth) = logits.sigmoid(), sources.unbind(-2)
            return value(smooth) + share * F.linear(raw - smooth, value.weight), share.mean(-1)
        shares = logits.unflatten(-1, (count, -1)).softmax(-2)
        return (shares * value(sources)).sum(-2), shares[..., 0, :].mean(-1)

    def _embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`[B, T, C]` to tokens `[B, C or 1, N, d]` and shares `[B, C, N]`."""
        size, values = self.config.patch_len, self.embedding.values
        averages = ema(x[..., None], self.embedding.average.alpha, dim=1)
        sources = torch.cat([x[..., None], averages], -1)[:, x.shape[1] % size :]
        sources = sources.unfold(1, size, size).transpose(1, 2)  # [B, C, N, sources, patch_len]
        if not self.config.mix_channels:
            return self._blend(values[0], sources)
        each = [self._blend(value, sources[:, n]) for n, value in enumerate(values)]
        tokens, shares = (torch.stack(parts, 1) for parts in zip(*each, strict=True))
        return tokens.sum(1, keepdim=True), shares

    def _context(self, x: Tensor, calendar: Tensor | None, times: Tensor | None) -> Tensor:
        """`[B or 1, N, d]`. A token has the calendar and the time of its last step."""
        c, steps = self.config, x.shape[1]
        ends = torch.arange(
            steps % c.patch_len + c.patch_len - 1, steps, c.patch_len, device=x.device
        )
        context = self.pos[None] if c.positions else x.new_zeros(1, 1, 1)
        if c.calendar and calendar is not None:
            fields = [table(calendar[:, ends, n].long()) for n, table in enumerate(self.calendar)]
            context = context + self.calendar_projection(torch.cat(fields, -1))
        if c.elapsed:
            elapsed = ends[None] if times is None else times[:, ends] - times[:, :1]
            context = context + self.elapsed(elapsed[..., None].float().log1p().to(x.dtype))
        return context

    def forward(
        self,
        x: Tensor,
        calendar: Tensor | None = None,
        times: Tensor | None = None,
        return_gate: bool = False,
    ) -> Any:
        mean, deviation = statistics(x, 1, self.config.norm_eps)
        tokens, gate = self._embed((x - mean) / deviation)
        tokens = tokens + self._context(x, calendar, times)[:, None]
        last = self.encoder(tokens.flatten(0, 1), last=1)
        forecast = self.output(F.gelu(self.hidden(last))).view(-1, self.channels, self.horizon)
        forecast = forecast.mT * deviation + mean
        return (forecast, gate) if return_gate else forecast

    def loss(self, forecast: Tensor, target: Tensor, observed: Tensor | None = None) -> Tensor:
        error = forecast - target
        loss = mean_of(error.square(), observed)
        if not self.config.difference_weight or self.horizon == 1:
            return loss
        both = None if observed is None else observed[:, 1:] & observed[:, :-1]
        return loss + self.config.difference_weight * mean_of(error.diff(dim=1).square(), both)
