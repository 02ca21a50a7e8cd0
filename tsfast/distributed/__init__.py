"""Sequence-parallel ops: each rank of a process group holds a slice of the time axis, in order.

Slices may be uneven or empty. Every rank must make the same calls, backward pass included. An
argument that all ranks share, such as a rate or a bias, gets this rank's part of its gradient,
like any weight applied to a slice: the parts sum to the whole, which DDP and FSDP take care of.
"""

from .attention import attention
from .ema import ema

__all__ = ["attention", "ema"]
