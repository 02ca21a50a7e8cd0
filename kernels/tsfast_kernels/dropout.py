"""The counter-based dropout rule that every back end follows, so that all draw the same mask.

In wrapping 32-bit arithmetic, with logical shifts:

    key(n, seed) = MurmurHash3's finaliser of n + seed, made odd
    keep = int32(key(row, seed[0]) * key(column, seed[1])) >= threshold(p)

This is multiply-shift hashing: an odd factor permutes the other's values, and the comparison reads
the product's best-mixed bits. One hash serves a whole row or column, which leaves a product and a
comparison for each element.
"""

# What the kernels can apply before dropout, by number.
ACTIVATIONS = ("identity", "relu", "gelu")
IDENTITY, RELU, GELU = range(3)

MULTIPLIER_1 = 0x85EBCA6B - 2**32
MULTIPLIER_2 = 0xC2B2AE35 - 2**32


def threshold(p: float) -> int:
    return min(round(p * 2**32), 2**32 - 1) - 2**31


def gain(p: float) -> float:
    """The factor on kept elements."""
    return 1 / (1 - p) if p < 1 else 0.0
