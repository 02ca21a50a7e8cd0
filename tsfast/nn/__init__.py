"""Layers that hold parameters and call the ops."""

from ..reference import RevIN
from .attention import FullAttention, MultiheadAttention
from .layers import EMA, GatedEMAEmbedding, PatchEmbedding
from .smoothing import Holt, MovingAverage
from .transformer import TransformerEncoderLayer

__all__ = [
    "EMA",
    "FullAttention",
    "GatedEMAEmbedding",
    "Holt",
    "MovingAverage",
    "MultiheadAttention",
    "PatchEmbedding",
    "RevIN",
    "TransformerEncoderLayer",
]
