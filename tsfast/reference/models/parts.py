"""What the twins have in common."""

from typing import Any

import torch
from torch import Tensor

from ...models.configs import EncoderConfig
from ..transformer import Encoder, EncoderLayer


def encoder(c: EncoderConfig, layers: int, **attention: Any) -> Encoder:
    return Encoder(EncoderLayer, layers, c.d_model, c.heads, c.d_ff, c.dropout, **attention)


def statistics(x: Tensor, dim: int, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(x.detach(), dim, correction=0, keepdim=True)
    return mean, (variance + eps).sqrt()


def mean_of(errors: Tensor, observed: Tensor | None) -> Tensor:
    if observed is None:
        return errors.mean()
    return errors.masked_fill(~observed, 0.0).sum() / observed.sum().clamp(min=1)
