"""FreEformer (arXiv 2501.13989): enhanced attention across variables, on their spectra.

The series is multiplied by a learned vector and transformed. Its real and imaginary parts each pass
a linear layer, an encoder and another linear layer. The inverse transform, plus the multiplied
series, goes to the head. All but the encoders is linear, so neighbouring stages are folded.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..nn import RevIN
from ..nn.parts import Factors, is_stock, project
from ..ops.linear import linear
from ..reference.biases import check_dense_fits
from .configs import FreEformerConfig
from .parts import Encoder, Forecasting, check_window, observed_mean


def _transforms(steps: int, device: str) -> tuple[Tensor, Tensor]:
    """The orthonormal `rfft` and its inverse, as real matrices `[2, bins, steps]`.

    Unlike `torch.fft` they fold into weights, export, and work in any precision.
    """
    bins, times = torch.arange(steps // 2 + 1, device=device), torch.arange(steps, device=device)
    angles = (bins[:, None] * times % steps).double() * (-2 * torch.pi / steps)
    transform = torch.stack([angles.cos(), angles.sin()]) * steps**-0.5
    inverse = transform.clone()
    inverse[:, 1 : (steps + 1) // 2] *= 2  # these bins stand for their mirror images too
    return transform, inverse


class FreEformer(Forecasting):
    """See docs/models.md. The options are the fields of `FreEformerConfig`."""

    transform: Tensor
    inverse: Tensor

    def __init__(self, lookback: int, horizon: int, channels: int, **options: Any) -> None:
        super().__init__(lookback, horizon, channels)
        self.config = c = FreEformerConfig.of(options)
        heads = (c.heads,) * c.enhance_per_head
        check_dense_fits(channels, 2 * c.layers * max(heads, default=1), torch.get_default_device())
        self.norm = RevIN(channels, c.norm_eps)
        self.vector = nn.Parameter(torch.randn(c.embed_size))
        width = c.embed_size * (lookback // 2 + 1)
        # One of each for the real parts, and one for the imaginary parts.
        self.inputs = nn.ModuleList(nn.Linear(width, c.d_model) for _ in range(2))
        self.encoders = nn.ModuleList(Encoder(c, c.layers) for _ in range(2))
        self.norms = nn.ModuleList(nn.LayerNorm(c.d_model) for _ in range(2))
        self.outputs = nn.ModuleList(nn.Linear(c.d_model, width) for _ in range(2))
        for module in self.encoders.modules():
            if isinstance(module, nn.MultiheadAttention):
                start = torch.eye(channels) + torch.randn(*heads, channels, channels)
                module.enhance_bias = nn.Parameter(start)
        self.hidden = nn.Linear(c.embed_size * lookback, c.d_ff)
        self.output = nn.Linear(c.d_ff, horizon)
        transform, inverse = _transforms(lookback, "meta" if self.vector.is_meta else "cpu")
        self.register_buffer("transform", transform.to(self.vector), persistent=False)
        self.register_buffer("inverse", inverse.to(self.vector), persistent=False)

    def _folds_output(self, tokens: int) -> bool:
        """Folding costs a product of weights, which pays when tokens outnumber them."""
        c, width = self.config, self.hidden.in_features
        saved = width * (c.d_model + c.d_ff) - 2 * c.d_model * c.d_ff
        stock = all(is_stock(layer, nn.Linear) for layer in (*self.outputs, self.hidden))
        foldable = stock and not torch.compiler.is_exporting()
        return foldable and tokens * saved > width * c.d_model * c.d_ff

    def _embed(self, x: Tensor) -> Tensor:
        return (x[:, :, None] * self.vector[:, None]).flatten(2)

    def _absorb_vector(self, weight: Tensor) -> Tensor:
        """A weight for embedded inputs, as one for the inputs themselves."""
        return (weight.unflatten(1, (self.config.embed_size, -1)) * self.vector[:, None]).sum(1)

    def _encode(self, spectrum: Tensor, part: int) -> Tensor:
        """The vector goes into the weights, so the series is transformed once, not d times."""
        layer: Any = self.inputs[part]
        encoder, (batch, channels, bins) = self.encoders[part], spectrum.shape
        if not is_stock(layer, nn.Linear):
            return self.norms[part](encoder(layer(self._embed(spectrum))))
        weight = self._absorb_vector(layer.weight)
        tokens, count, width = linear(spectrum, weight, layer.bias), batch * channels, len(weight)
        # The first attention can project from the bins, which are fewer than the tokens are wide.
        plain = encoder.checkpointing or torch.compiler.is_exporting()
        pays = not plain and bins * (width + count) < width * count
        factors = Factors(tokens, spectrum, weight, layer.bias) if pays else None
        return self.norms[part](encoder(tokens, factors=factors))

    def features(self, series: Tensor) -> Tensor:
        """`[B, N, T]` to the head's hidden layer, before its activation."""
        size, (_, bins, steps) = self.config.embed_size, self.transform.shape
        outputs: Any = self.outputs
        series = series.contiguous()
        parts = [self._encode(linear(series, self.transform[n]), n) for n in range(2)]
        if not self._folds_output(series.shape[0] * series.shape[1]):
            spectra = [project(outputs[n], parts[n]).unflatten(2, (size, bins)) for n in range(2)]
            restored = linear(torch.cat(spectra, 3), self.inverse.flatten(0, 1).T)
            return project(self.hidden, restored.flatten(2) + self._embed(series))
        hidden = self.hidden.weight.view(-1, size, steps)
        features = linear(series, self._absorb_vector(self.hidden.weight), self.hidden.bias)
        for n in range(2):
            by_bin = linear(hidden, self.inverse[n]).flatten(1)
            weight = linear(by_bin, outputs[n].weight.T)
            features = features + linear(parts[n], weight, by_bin @ outputs[n].bias)
        return features

    def forward(self, x: Tensor) -> Tensor:
        check_window(x, self.lookback, self.channels)
        if self.config.detrend:
            steps = torch.arange(self.lookback + self.horizon, device=x.device).to(x.dtype)[:, None]
            past, future = (steps - (self.lookback - 1) / 2).split([self.lookback, self.horizon])
            slope = (x.detach() * past).sum(1, keepdim=True) / past.square().sum().clamp(min=1e-8)
            x = x - slope * past
        x, statistics = self.norm(x)
        forecast = project(self.output, F.gelu(self.features(x.mT)))
        forecast = F.dropout(forecast.mT.contiguous(), self.config.dropout, self.training)
        forecast = self.norm.inverse(forecast, statistics)
        return forecast + slope * future if self.config.detrend else forecast

    def loss(self, forecast: Tensor, target: Tensor, observed: Tensor | None = None) -> Tensor:
        """Absolute errors, weighted by the inverse root of their distance."""
        weights = torch.arange(1, self.horizon + 1, device=forecast.device)[:, None] ** -0.5
        return observed_mean((forecast - target).abs() * weights, observed)
