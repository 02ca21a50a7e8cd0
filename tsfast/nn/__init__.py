"""Layers that hold parameters and call the ops, and `convert` for existing models."""

from ..reference import RevIN
from .attention import FullAttention, MultiheadAttention
from .conversion import convert
from .layers import EMA, GatedEMAEmbedding, PatchEmbedding
from .transformer import TransformerEncoderLayer

__all__ = [
    "EMA",
    "FullAttention",
    "GatedEMAEmbedding",
    "MultiheadAttention",
    "PatchEmbedding",
    "RevIN",
    "TransformerEncoderLayer",
    "convert",
]
