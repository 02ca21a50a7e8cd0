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


def normalised(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centres: bool) -> Tensor:
    """LayerNorm if it `centres`, else RMSNorm; in the type of `x`."""
    dtype = torch.promote_types(x.dtype, weight.dtype)
    wide, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    if centres:
        return F.layer_norm(wide, weight.shape, weight, bias, eps).to(x.dtype)
    scaled = F.rms_norm(wide, weight.shape, weight, eps)
    return (scaled if bias is None else scaled + bias).to(x.dtype)


def dropout_add_norm(
    x: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    p: float,
    eps: float,
    centres: bool = True,
) -> Tensor:
    total = residual if x is None else residual + dropped(x, p, draw_seed(p, x.device))
    return normalised(total, weight, bias, eps, centres)
