"""FreEformer on kernels, with its linear stages folded together."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..nn.parts import Factors
from ..ops.linear import linear
from .base import OnKernels


class FreEformer(OnKernels, reference.FreEformer):
    """See docs/models.md. The options are the fields of `FreEformerConfig`."""

    transform: Tensor
    inverse: Tensor

    def __init__(self, lookback: int, horizon: int, channels: int, **options: Any) -> None:
        super().__init__(lookback, horizon, channels, **options)
        # The transforms as real matrices [2, F, T]: they fold, export, and work in any precision.
        spectra = torch.fft.rfft(
            torch.eye(lookback, dtype=torch.float64, device="cpu"), norm="ortho"
        )
        transform = torch.view_as_real(spectra).permute(2, 1, 0).contiguous()
        inverse = transform.clone()
        inverse[:, 1 : (lookback + 1) // 2] *= 2  # these bins stand for their mirror images too
        self.register_buffer("transform", transform.to(self.vector), persistent=False)
        self.register_buffer("inverse", inverse.to(self.vector), persistent=False)

    def _folds_output(self, tokens: int) -> bool:
        """Folding costs a product of weights, which pays when tokens outnumber them."""
        c, width = self.config, self.hidden.in_features
        saved = width * (c.d_model + c.d_ff) - 2 * c.d_model * c.d_ff
        return not torch.compiler.is_exporting() and tokens * saved > width * c.d_model * c.d_ff

    def _absorb_vector(self, weight: Tensor) -> Tensor:
        """A weight for embedded inputs, as one for the inputs themselves."""
        return (weight.unflatten(1, (self.config.embed_size, -1)) * self.vector[:, None]).sum(1)

    def _encode(self, spectrum: Tensor, part: int) -> Tensor:
        """The vector goes into the weights, so the series is transformed once, not d times."""
        layer: Any = self.inputs[part]
        encoder, (batch, channels, bins) = self.encoders[part], spectrum.shape
        weight = self._absorb_vector(layer.weight)
        tokens, count, width = linear(spectrum, weight, layer.bias), batch * channels, len(weight)
        # The first attention can project from the bins, which are fewer than the tokens are wide.
        plain = encoder.checkpointing or torch.compiler.is_exporting()
        pays = not plain and bins * (width + count) < width * count
        factors = Factors(tokens, spectrum, weight, layer.bias) if pays else None
        return self.norms[part](encoder(tokens, factors=factors))

    def features(self, series: Tensor) -> Tensor:
        size, (_, bins, steps) = self.config.embed_size, self.transform.shape
        outputs: Any = self.outputs
        series = series.contiguous()
        parts = [self._encode(linear(series, self.transform[n]), n) for n in range(2)]
        if not self._folds_output(series.shape[0] * series.shape[1]):
            spectra = [
                self.project(outputs[n], parts[n]).unflatten(2, (size, bins)) for n in range(2)
            ]
            restored = torch.cat(spectra, 3) @ self.inverse.flatten(0, 1)
            return self.project(
                self.hidden, (restored + series[:, :, None] * self.vector[:, None]).flatten(2)
            )
        hidden = self.hidden.weight.view(-1, size, steps)
        features = linear(series, self._absorb_vector(self.hidden.weight), self.hidden.bias)
        for n in range(2):
            by_bin = linear(hidden, self.inverse[n]).flatten(1)
            weight = linear(by_bin, outputs[n].weight.T)
            features = features + linear(parts[n], weight, by_bin @ outputs[n].bias)
        return features
