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
def hashed(rule: Value, numbers: Value, AXIS: tl.constexpr) -> Value:
    """The hashes of rows (axis 0) or of columns."""
    x = numbers.to(tl.uint32) + tl.load(rule.seed_ptr + AXIS).to(tl.uint32)
    x = (x ^ (x >> 16)) * _MULTIPLIER_1
    x = (x ^ (x >> 13)) * _MULTIPLIER_2
    return ((x ^ (x >> 16)) | 1).to(tl.int32, bitcast=True)


@triton.jit
def draws_of(row_hashes: Value, column_hashes: Value) -> Value:
    """An element is kept if its draw is at least the threshold."""
    return row_hashes[:, None] * column_hashes[None, :]


@triton.jit
def drop(rule: Value, tile: Value, rows: Value, columns: Value) -> Value:
    if rule is not None:
        draws = draws_of(hashed(rule, rows, 0), hashed(rule, columns, 1))
        tile = tl.where(draws >= rule.threshold, tile * rule.gain, 0.0)
    return tile
