"""The counter-based dropout rule that every back end follows, so that all draw the same mask.

In wrapping 32-bit arithmetic, with logical shifts:

    key(n, seed) = MurmurHash3's finaliser of n + seed
    x = (key(row, seed[0]) ^ key(column, seed[1])) * MULTIPLIER_1
    keep = int32((x ^ x >> 15) * MULTIPLIER_2) >= threshold(p)

Keys cost one hash per row and per column, which leaves five operations per element.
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
