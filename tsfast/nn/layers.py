"""The EMA and embedding layers on kernels. Their arguments stand with their plain twins."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import distributed, ops, reference
from ..ops import checks
from ..ops.gated import gated_embedding
from .parts import is_stock


class EMA(reference.EMA):
    __doc__ = reference.EMA.__doc__

    @staticmethod
    def scan(x: Tensor, alpha: float | Tensor, *, group: Any = None, **options: Any) -> Tensor:
        """With a process `group`, `x` is this rank's slice of the time axis."""
        if group is None:
            return ops.ema(x, alpha, **options)
        return distributed.ema(x, alpha, group, **options)

    def check_elapsed(self, elapsed: Tensor) -> None:
        checks.check_values("the steps between times", elapsed, 0, torch.inf)


class GatedEMAEmbedding(reference.GatedEMAEmbedding):
    __doc__ = reference.GatedEMAEmbedding.__doc__
    average_type = EMA

    def _folded_gate(self, value: Any) -> tuple[Tensor, Tensor]:
        """Embeddings are affine in the series, so the gate's logits are too.

        Returns their slopes `[M - 1, d, M, patch_len]` and constants `[M - 1, d]`, relative to
        the last source's.
        """
        size = value.out_features
        weight, bias = (
            self.gate.weight.view(-1, size, self.sources, size),
            self.gate.bias.view(-1, size),
        )
        if self.sources > 2:
            weight, bias = weight[:-1] - weight[-1:], bias[:-1] - bias[-1:]
        with torch.autocast(weight.device.type, enabled=False):
            folded = weight @ torch.cat([value.weight, value.bias[:, None]], 1)
        return folded[..., :-1], bias + folded[..., -1].sum(2)

    def blend(self, value: Any, sources: Tensor, pos: Tensor | None) -> tuple[Tensor, Tensor]:
        if not (is_stock(value, nn.Linear) and is_stock(self.gate, nn.Linear)):
            return super().blend(value, sources, pos)
        slopes, constants = self._folded_gate(value)
        offset = value.bias[None, None] if pos is None else pos + value.bias
        if self.patch_len == 1:
            gate = torch.cat([slopes[..., 0].mT, constants[:, None]], 1)
            tokens, share = gated_embedding(sources.flatten(0, 1), gate, value.weight[:, 0], offset)
            return tokens.unflatten(0, sources.shape[:2]), share.unflatten(0, sources.shape[:2])
        patches = ops.patchify(sources.mT, self.patch_len, align="end").transpose(2, 3)
        logits = F.linear(patches.flatten(3), slopes.flatten(2).flatten(0, 1), constants.flatten())
        logits = logits.unflatten(-1, constants.shape)
        gates = (
            logits.sigmoid()
            if self.sources == 2
            else F.pad(logits, (0, 0, 0, 1)).softmax(-2)[..., :-1, :]
        )
        # The gates sum to 1, so the token is the last source's plus gated differences from it.
        last = patches[..., -1:, :]
        tokens = (gates * F.linear(patches[..., :-1, :] - last, value.weight)).sum(-2)
        tokens = tokens + F.linear(last[..., 0, :], value.weight) + offset[:, None]
        return tokens, gates[..., 0, :].mean(-1)


class PatchEmbedding(reference.PatchEmbedding):
    __doc__ = reference.PatchEmbedding.__doc__

    def forward(self, x: Tensor, keep: Tensor | None = None) -> Tensor:
        if not is_stock(self.projection, nn.Linear):
            return super().forward(x, keep)
        layer = self.projection.weight, self.projection.bias, self.pos
        return ops.patch_embed(x, *layer, stride=self.stride, keep=keep, align=self.align)
