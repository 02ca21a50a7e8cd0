"""Elementary functions and the dropout rule, on vectors."""

import math

from ..dropout import MULTIPLIER_1, MULTIPLIER_2
from .compiler import inline
from .simd import Ints, Mask, Vec, absolute, as_floats, as_ints, fma, lane_numbers, where

_LOG2_E = 1 / math.log(2)
# Adding this leaves round(t) + 127, an fp32 exponent, in the low bits of the sum.
_ROUNDER = 1.5 * 2**23 + 127
# A minimax fit of 2**f on [-1/2, 1/2], with a constant term of 1.
_C1, _C2, _C3, _C4, _C5 = 0.693146978, 0.240222419, 0.055507338, 0.00967152223, 0.00132647425
# A minimax fit of cdf(-x) * exp(x**2 / 2) for x >= 0, as a polynomial in 1 / (1 + _T * x).
_T, _Q1, _Q2, _Q3 = 0.28, 0.116728993, 0.0662303832, 0.271970121
_Q4, _Q5, _Q6 = -0.240666663, 0.392065279, -0.106328123
_DENSITY_AT_0 = 1 / math.sqrt(2 * math.pi)


@inline
def exp(x: Vec) -> Vec:
    """exp(x) for x <= 0, to 2e-7; zero below -70, which keeps subnormals out of later products."""
    rounded = fma(x, _LOG2_E, _ROUNDER)
    f = fma(x, _LOG2_E, _ROUNDER - rounded)
    p = fma(fma(fma(f, _C5, _C4), f, _C3), f, _C2)
    p = fma(fma(p, f, _C1), f, 1.0)
    return where(x < -70.0, 0.0, p * as_floats(as_ints(rounded) << 23))


@inline
def normal_cdf_pdf(x: Vec) -> tuple[Vec, Vec]:
    """The standard normal distribution and density, to 1e-7."""
    bell, t = exp(x * x * -0.5), 1.0 / fma(absolute(x), _T, 1.0)
    p = fma(fma(fma(t, _Q6, _Q5), t, _Q4), t, _Q3)
    tail = fma(fma(p, t, _Q2), t, _Q1) * t * bell
    return where(x < 0.0, tail, 1.0 - tail), bell * _DENSITY_AT_0


@inline
def dropout_keys(first: int, seed: int) -> Ints:
    """The keys of LANES rows or columns, from number `first` on."""
    x = lane_numbers() + (first + seed)
    x = (x ^ x >> 16) * MULTIPLIER_1
    x = (x ^ x >> 13) * MULTIPLIER_2
    return (x ^ x >> 16) | 1


@inline
def dropout_keeps(row_keys: Ints, column_keys: Ints, threshold: int) -> Mask:
    return row_keys * column_keys >= threshold
