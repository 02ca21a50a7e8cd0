"""The fused steps of the embedding and the encoder as their formulas."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast_kernels.dropout import gain

from .dropout import draw_seed, dropout_mask


def gated_embedding(
    sources: Tensor, gate: Tensor, weight: Tensor, pos: Tensor
) -> tuple[Tensor, Tensor]:
    """Tokens `[rows, T, D]`, and the first source's mean gate `[rows, T]`.

    Args:
        sources: `[rows, T, M]`, the raw series and its averages.
        gate: `[M - 1, M + 1, D]`. Source m has the logits `[*sources, 1] @ gate[m]`, the last 0.
        weight: `[D]`.
        pos: `[groups or 1, T or 1, D]`; neighbouring rows form a group.
    """
    logits = (sources[..., None, :, None] * gate[:, :-1]).sum(-2) + gate[:, -1]
    gates = F.pad(logits, (0, 0, 0, 1)).softmax(-2)
    tokens = (gates * sources[..., None]).sum(-2) * weight
    tokens = tokens.unflatten(0, (pos.shape[0], -1)) + pos[:, None]
    return tokens.flatten(0, 1), gates[..., 0, :].mean(-1)


def dropped(x: Tensor, p: float, seed: Tensor | None) -> Tensor:
    """`x` under the mask that the kernels make from that seed."""
    return x if seed is None else torch.where(dropout_mask(x.shape, p, seed), x * gain(p), 0.0)


def activate(x: Tensor, activation: str) -> Tensor:
    return x if activation == "identity" else getattr(F, activation)(x)


def activation_dropout(x: Tensor, p: float, activation: str = "identity") -> Tensor:
    return dropped(activate(x, activation), p, draw_seed(p, x.device))


def dropout_add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, p: float, eps: float
) -> Tensor:
    total = residual + dropped(x, p, draw_seed(p, x.device))
    wide = total.to(torch.promote_types(total.dtype, weight.dtype))
    return F.layer_norm(wide, weight.shape, weight, bias, eps).to(total.dtype)
