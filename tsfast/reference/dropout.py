"""The kernels' dropout mask in plain PyTorch. The rule stands in `tsfast_kernels.dropout`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tsfast_kernels.dropout import MULTIPLIER_1, MULTIPLIER_2, gain, threshold


def _xor_shift(x: Tensor, bits: int) -> Tensor:
    return x ^ ((x >> bits) & (2 ** (32 - bits) - 1))


def _keys(count: int, seed: Tensor) -> Tensor:
    x = torch.arange(count, device=seed.device).int() + seed
    x = _xor_shift(x, 16) * MULTIPLIER_1
    x = _xor_shift(x, 13) * MULTIPLIER_2
    return _xor_shift(x, 16) | 1


def dropout_mask(shape: Sequence[int], p: float, seed: Tensor) -> Tensor:
    """True where an element is kept. `seed` is two int32."""
    rows, columns = _keys(math.prod(shape[:-1]), seed[0]), _keys(shape[-1], seed[1])
    return (rows[:, None] * columns >= threshold(p)).view(shape)


def draw_seed(p: float, device: torch.device) -> Tensor | None:
    """A seed from torch's generator for that device, or None without dropout."""
    return torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device) if p > 0 else None


def dropout(x: Tensor, p: float) -> Tensor:
    seed = draw_seed(p, x.device)
    return x if seed is None else torch.where(dropout_mask(x.shape, p, seed), x * gain(p), 0.0)
