"""EMAformer: a Transformer over time steps, each a gated blend of a value and its averages."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..distributed.exchange import join, slices_of
from ..nn import GatedEMAEmbedding, RevIN
from ..nn.parts import project
from ..ops import checks
from ..reference.layers import wave_positions
from .configs import CALENDAR_SIZES, CALENDAR_WIDTH, EMAformerConfig
from .parts import Encoder, Forecasting, check_window, observed_mean, token_shares


class EMAformer(Forecasting):
    """See docs/models.md. The options are the fields of `EMAformerConfig`.

    Set `sequence_group` to a process group, and each of its ranks works on a slice of the tokens.
    All are given the same whole windows, and all return the whole forecast.
    """

    sequence_group: Any = None

    def __init__(self, lookback: int, horizon: int, channels: int, **options: Any) -> None:
        super().__init__(lookback, horizon, channels)
        self.config = c = EMAformerConfig.of(options)
        tokens = c.tokens(lookback)
        self.norm = RevIN(channels, c.norm_eps, affine=False)
        self.embedding = GatedEMAEmbedding(
            c.d_model,
            c.alpha,
            learn_alpha=c.learn_alpha,
            channels=channels if c.alpha_per_variable or c.mix_channels else None,
            patch_len=c.patch_len,
            mix_channels=c.mix_channels,
        )
        sizes = c.calendar_sizes
        self.calendar = nn.ModuleList(nn.Embedding(size, CALENDAR_WIDTH) for size in sizes)
        self.calendar_projection = (
            nn.Linear(len(sizes) * CALENDAR_WIDTH, c.d_model) if sizes else None
        )
        for table in self.calendar.parameters():  # a month that training never saw adds nothing
            nn.init.zeros_(table)
        self.elapsed = nn.Linear(1, c.d_model) if c.elapsed else None
        self.pos = wave_positions(tokens, c.d_model) if c.positions else None
        self.encoder = Encoder(
            c, c.layers, max_distance=c.distance(lookback), enhance=c.enhance, window=c.window
        )
        # The top layer computes one token, so it can read the whole history in linear time.
        top: Any = self.encoder.layers[-1]
        top.self_attn.window = None
        self.hidden = nn.Linear(c.d_model, c.d_ff)
        self.output = nn.Linear(c.d_ff, horizon * (channels if c.mix_channels else 1))

    def _check_calendar(self, calendar: Tensor, x: Tensor) -> None:
        shape = (*x.shape[:2], len(self.calendar))
        if calendar.shape != shape or calendar.is_floating_point():
            got = f"{calendar.dtype} {list(calendar.shape)}"
            raise ValueError(f"calendar must be integers {list(shape)}; got {got}")
        for (name, size), field in zip(CALENDAR_SIZES.items(), calendar.unbind(-1), strict=False):
            checks.check_values(f"calendar's {name}", field, 0, size - 1)

    def context(
        self, x: Tensor, calendar: Tensor | None, times: Tensor | None, tokens: slice
    ) -> Tensor | None:
        """What is added to those tokens: `[N, d]` or `[B, N, d]`. A token takes its last step's."""
        batch, steps, _ = x.shape
        patch_len = self.config.patch_len
        ends = slice(steps % patch_len + patch_len - 1, None, patch_len)
        terms = [] if self.pos is None else [self.pos[tokens]]
        if calendar is not None and self.calendar_projection is not None:
            self._check_calendar(calendar, x)
            fields = calendar[:, ends][:, tokens].long().unbind(-1)
            embedded = [table(field) for table, field in zip(self.calendar, fields, strict=True)]
            terms.append(self.calendar_projection(torch.cat(embedded, -1)))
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
        if self.sequence_group is not None:
            return self._encode_across_ranks(x, calendar, times)
        tokens, gate = self.embedding(x, self.context(x, calendar, times, slice(None)), True)
        return self.encoder(tokens.flatten(0, -3), last=1)[:, 0], gate

    def _encode_across_ranks(
        self, x: Tensor, calendar: Tensor | None, times: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        group, patch_len = self.sequence_group, self.config.patch_len
        count, skipped = divmod(x.shape[1], patch_len)
        shares, own = token_shares(count, group)
        first_step = skipped + own.start * patch_len if own.start else 0
        steps = x[:, first_step : skipped + own.stop * patch_len]
        tokens, gate = self.embedding(
            steps, self.context(x, calendar, times, own), True, group=group
        )
        last = self.encoder(tokens.flatten(0, -3), last=int(own.stop == count), group=group)
        holders = slices_of([int(share.stop == count) for share in shares])
        return join(last, 1, holders, group)[:, 0], join(gate, 2, shares, group)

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
        forecast = project(self.output, F.gelu(project(self.hidden, last)))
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
