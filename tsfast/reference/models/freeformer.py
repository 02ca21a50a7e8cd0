"""FreEformer (arXiv 2501.13989): enhanced attention across variables, on their spectra."""

import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..biases import check_dense_fits
from ..layers import RevIN
from .base import Config, Forecasting, check_window, observed_mean


@dataclasses.dataclass(frozen=True, kw_only=True)
class FreEformerConfig(Config):
    d_model: int = 512
    heads: int = 8
    layers: int = 2
    d_ff: int = 512
    dropout: float = 0.2
    embed_size: int = 16
    enhance_per_head: bool = False
    detrend: bool = False


class FreEformer(Forecasting):
    """See docs/models.md. The options are the fields of `FreEformerConfig`."""

    def __init__(self, lookback: int, horizon: int, channels: int, **options: Any) -> None:
        super().__init__(lookback, horizon, channels)
        self.config = c = FreEformerConfig.of(options)
        heads = (c.heads,) * c.enhance_per_head
        check_dense_fits(channels, 2 * c.layers * max(heads, default=1), torch.get_default_device())
        self.norm = RevIN(channels)
        self.vector = nn.Parameter(torch.randn(c.embed_size))
        width = c.embed_size * (lookback // 2 + 1)
        # One of each for the real parts, and one for the imaginary parts.
        self.inputs = nn.ModuleList(nn.Linear(width, c.d_model) for _ in range(2))
        self.encoders = nn.ModuleList(self.make_encoder(c) for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(c.d_model) for _ in range(2))
        self.outputs = nn.ModuleList(nn.Linear(c.d_model, width) for _ in range(2))
        for module in self.encoders.modules():
            if isinstance(module, nn.MultiheadAttention):
                start = torch.eye(channels) + torch.randn(*heads, channels, channels)
                module.enhance_bias = nn.Parameter(start)
        self.hidden = nn.Linear(c.embed_size * lookback, c.d_ff)
        self.output = nn.Linear(c.d_ff, horizon)

    def features(self, series: Tensor) -> Tensor:
        """`[B, N, T]` to the head's hidden layer, before its activation."""
        embedded = series[:, :, None] * self.vector[:, None]  # [B, N, d, T]
        # Half-precision transforms exist only for powers of two.
        precise = torch.promote_types(embedded.dtype, torch.float32)
        spectrum = torch.fft.rfft(embedded.to(precise), norm="ortho")
        parts = []
        for n, part in enumerate((spectrum.real, spectrum.imag)):
            tokens = self.encoders[n](self.inputs[n](part.flatten(2).to(series.dtype)))
            parts.append(self.outputs[n](self.norms[n](tokens)).view(part.shape).to(precise))
        restored = torch.fft.irfft(torch.complex(*parts), self.lookback, norm="ortho")
        return self.hidden((restored.to(series.dtype) + embedded).flatten(2))

    def forward(self, x: Tensor) -> Tensor:
        check_window(x, self.lookback, self.channels)
        if self.config.detrend:
            steps = torch.arange(self.lookback + self.horizon, device=x.device).to(x.dtype)[:, None]
            past, future = (steps - (self.lookback - 1) / 2).split([self.lookback, self.horizon])
            slope = (x.detach() * past).sum(1, keepdim=True) / past.square().sum().clamp(min=1e-8)
            x = x - slope * past
        x, statistics = self.norm(x)
        forecast = self.project(self.output, F.gelu(self.features(x.mT)))
        forecast = F.dropout(forecast.mT.contiguous(), self.config.dropout, self.training)
        forecast = self.norm.inverse(forecast, statistics)
        return forecast + slope * future if self.config.detrend else forecast

    def loss(self, forecast: Tensor, target: Tensor, observed: Tensor | None = None) -> Tensor:
        """Absolute errors, weighted by the inverse root of their distance."""
        weights = torch.arange(1, self.horizon + 1, device=forecast.device)[:, None] ** -0.5
        return observed_mean((forecast - target).abs() * weights, observed)
