"""Exponential moving averages at fixed rates, from a start of 0."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ops

_BLOCK = 64


def _powers(factors: np.ndarray, size: int, shift: int) -> np.ndarray:
    """`[factors, size, size]`: what is left at step j + `shift` of a 1 at step i."""
    ages = np.arange(size) - np.arange(size)[:, None] - shift
    return np.where(ages >= 0, factors[:, None, None] ** ages.clip(0), 0)


def by_products(x: Tensor, spans: Sequence[float]) -> Tensor:
    """Three products: within blocks of steps, from block to block, and back into the blocks."""
    steps, rates = x.shape[-1], 1 / np.array(spans, float)
    size, kept = min(_BLOCK, steps), 1 - rates
    blocks = F.pad(x, (0, -steps % size)).unflatten(-1, (1, -1, size))
    within = blocks @ x.new_tensor(rates[:, None, None] * _powers(kept, size, 0))
    starts = within[..., -1:].mT @ x.new_tensor(_powers(kept**size, blocks.shape[-2], 1))
    fading = x.new_tensor(kept[:, None, None] ** np.arange(1, size + 1))
    return (within + starts.mT * fading).flatten(-2)[..., :steps]


def decayed(x: Tensor, spans: Sequence[float]) -> Tensor:
    """`[..., T]` to `[..., spans, T]`, at the rates `1 / spans`."""
    if torch.compiler.is_exporting():  # so many scans make a graph that takes minutes to export
        return by_products(x, spans)
    start = x.new_zeros(*x.shape[:-1], len(spans))
    return ops.ema(x[..., None, :], 1 / x.new_tensor(spans)[:, None], initial=start)
