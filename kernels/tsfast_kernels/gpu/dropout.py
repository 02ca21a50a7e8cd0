"""The dropout rule of `tsfast_kernels.dropout`, in Triton."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .. import dropout
from .runtime import Value

_MULTIPLIER_1 = tl.constexpr(dropout.MULTIPLIER_1 % 2**32)
_MULTIPLIER_2 = tl.constexpr(dropout.MULTIPLIER_2 % 2**32)


class Dropout(NamedTuple):
    seed_ptr: Value
    threshold: Value
    gain: Value


def dropout_of(seed: Tensor | None, p: float) -> Dropout | None:
    return None if seed is None else Dropout(seed, dropout.threshold(p), dropout.gain(p))


@triton.jit
def _keys(numbers: Value, seed: Value) -> Value:
    x = numbers.to(tl.uint32) + seed.to(tl.uint32)
    x = (x ^ (x >> 16)) * _MULTIPLIER_1
    x = (x ^ (x >> 13)) * _MULTIPLIER_2
    return ((x ^ (x >> 16)) | 1).to(tl.int32, bitcast=True)


@triton.jit
def keeps(rule: Value, rows: Value, columns: Value) -> Value:
    """The mask `[rows, columns]`."""
    row_keys = _keys(rows, tl.load(rule.seed_ptr))
    column_keys = _keys(columns, tl.load(rule.seed_ptr + 1))
    return row_keys[:, None] * column_keys[None, :] >= rule.threshold


@triton.jit
def drop(rule: Value, tile: Value, rows: Value, columns: Value) -> Value:
    if rule is not None:
        tile = tl.where(keeps(rule, rows, columns), tile * rule.gain, 0.0)
    return tile
