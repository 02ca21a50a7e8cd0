"""FreEformer on kernels, with its linear stages folded together."""

from typing import Any

import torch
from torch import Tensor

from .. import reference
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

    def features(self, series: Tensor) -> Tensor:
        size, (_, bins, steps) = self.config.embed_size, self.transform.shape
        inputs: Any = self.inputs
        outputs: Any = self.outputs
        series = series.contiguous()
        parts = []
        for n in range(
            2
        ):  # the vector goes into the weights, so x is transformed once, not d times
            weight = self.vector @ inputs[n].weight.view(-1, size, bins)
            tokens = linear(linear(series, self.transform[n]), weight, inputs[n].bias)
            parts.append(self.norms[n](self.encoders[n](tokens)))
        if not self._folds_output(series.shape[0] * series.shape[1]):
            spectra = [
                self.project(outputs[n], parts[n]).unflatten(2, (size, bins)) for n in range(2)
            ]
            restored = torch.cat(spectra, 3) @ self.inverse.flatten(0, 1)
            return self.project(
                self.hidden, (restored + series[:, :, None] * self.vector[:, None]).flatten(2)
            )
        hidden = self.hidden.weight.view(-1, size, steps)
        features = linear(series, self.vector @ hidden, self.hidden.bias)
        for n in range(2):
            by_bin = linear(hidden, self.inverse[n]).flatten(1)
            weight = linear(by_bin, outputs[n].weight.T)
            features = features + linear(parts[n], weight, by_bin @ outputs[n].bias)
        return features
