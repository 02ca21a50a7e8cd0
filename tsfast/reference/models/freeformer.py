"""FreEformer in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.configs import FreEformerConfig
from ..layers import RevIN
from .parts import encoder, mean_of, statistics


def _rfft(x: Tensor) -> tuple[Tensor, Tensor]:
    """Half-precision transforms exist only for powers of two."""
    spectrum = torch.fft.rfft(x.to(torch.promote_types(x.dtype, torch.float32)), norm="ortho")
    return spectrum.real.to(x.dtype).contiguous(), spectrum.imag.to(x.dtype).contiguous()


class FreEformer(nn.Module):
    def __init__(self, lookback: int, horizon: int, channels: int, **options: Any) -> None:
        super().__init__()
        self.lookback, self.horizon, self.channels = lookback, horizon, channels
        self.config = c = FreEformerConfig.of(options)
        self.norm = RevIN(channels)  # only for its parameters
        self.vector = nn.Parameter(torch.randn(c.embed_size))
        width = c.embed_size * (lookback // 2 + 1)
        self.inputs: Any = nn.ModuleList(nn.Linear(width, c.d_model) for _ in range(2))
        self.encoders: Any = nn.ModuleList(encoder(c, c.layers) for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(c.d_model) for _ in range(2))
        self.outputs: Any = nn.ModuleList(nn.Linear(c.d_model, width) for _ in range(2))
        stacks: Any = self.encoders
        shape = (c.heads,) * c.enhance_per_head + (channels, channels)
        for layer in [layer for stack in stacks for layer in stack.layers]:
            layer.self_attn.enhance_bias = nn.Parameter(torch.eye(channels) + torch.randn(shape))
        self.hidden = nn.Linear(c.embed_size * lookback, c.d_ff)
        self.output = nn.Linear(c.d_ff, horizon)

    def _without_vector(self, layer: nn.Linear) -> Tensor:
        """The weight of a layer that reads `vector * x`, as one that reads x."""
        return torch.einsum(
            "oen,e->on", layer.weight.unflatten(1, (len(self.vector), -1)), self.vector
        )

    def _encode(self, n: int, part: Tensor) -> Tensor:
        weight, bias = self._without_vector(self.inputs[n]), self.inputs[n].bias
        (width, bins), count, qkv = weight.shape, part.shape[0] * part.shape[1], None
        if bins * (width + count) < width * count:  # the first attention reads the narrow spectrum
            first = self.encoders[n].layers[0].self_attn
            offset = first.in_proj_weight @ bias + first.in_proj_bias
            qkv = F.linear(part, first.in_proj_weight @ weight, offset)
        return self.norms[n](self.encoders[n](F.linear(part, weight, bias), qkv=qkv))

    def _head_inputs(self, series: Tensor, parts: list[Tensor]) -> Tensor:
        """The head's first layer, of the inverse transform plus the skip."""
        c, steps, count = self.config, self.lookback, series.shape[0] * series.shape[1]
        width = self.hidden.in_features
        if (
            count * (width * (c.d_model + c.d_ff) - 2 * c.d_model * c.d_ff)
            <= width * c.d_model * c.d_ff
        ):
            precise = torch.promote_types(series.dtype, torch.float32)
            real, imaginary = (self.outputs[n](parts[n]).to(precise) for n in range(2))
            spectrum = torch.complex(real, imaginary).unflatten(2, (c.embed_size, -1))
            restored = torch.fft.irfft(spectrum, steps, norm="ortho").to(series.dtype)
            return self.hidden((restored + series[:, :, None] * self.vector[:, None]).flatten(2))
        # Tokens outnumber weights. By Parseval's theorem, the layer can read the spectra instead.
        bins = torch.arange(steps // 2 + 1, device=series.device)
        mirrored = 1 + ((bins > 0) & (2 * bins < steps))
        total = F.linear(series, self._without_vector(self.hidden), self.hidden.bias)
        for n, spectra in enumerate(_rfft(self.hidden.weight.unflatten(1, (-1, steps)))):
            reader, layer = (spectra * mirrored).flatten(1), self.outputs[n]
            total = total + F.linear(parts[n], reader @ layer.weight, reader @ layer.bias)
        return total

    def forward(self, x: Tensor) -> Tensor:
        c, trend = self.config, None
        if c.detrend:
            time = torch.arange(self.lookback + self.horizon, device=x.device).to(x.dtype)[:, None]
            time = time - (self.lookback - 1) / 2
            past = time[: self.lookback]
            trend = time * (x.detach() * past).sum(1, True) / past.square().sum().clamp(min=1e-8)
            x = x - trend[:, : self.lookback]
        mean, deviation = statistics(x, 1, c.norm_eps)
        series = ((x - mean) / deviation * self.norm.weight + self.norm.bias).mT
        parts = [self._encode(n, part) for n, part in enumerate(_rfft(series))]
        forecast = self.output(F.gelu(self._head_inputs(series, parts))).mT.contiguous()
        forecast = F.dropout(forecast, c.dropout, self.training)
        forecast = (forecast - self.norm.bias) / (self.norm.weight + 1e-10) * deviation + mean
        return forecast if trend is None else forecast + trend[:, self.lookback :]

    def loss(self, forecast: Tensor, target: Tensor, observed: Tensor | None = None) -> Tensor:
        distance = torch.arange(1, self.horizon + 1, device=forecast.device)[:, None]
        return mean_of((forecast - target).abs() / distance.sqrt(), observed)
