"""Each op as its formula, and each layer's and model's plain twin, in ordinary PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from .attention import attention, attention_weights
from .ema import ema
from .layers import EMA, GatedEMAEmbedding, PatchEmbedding, RevIN
from .masks import sample_mask
from .patches import patch_embed, patch_loss, patchify
from .smoothing import holt, moving_average

if TYPE_CHECKING:
    from .models import EMAformer, FreEformer, TSFormer, TSFormerClassifier, TSFormerForecaster

__all__ = [
    "EMA",
    "EMAformer",
    "FreEformer",
    "GatedEMAEmbedding",
    "PatchEmbedding",
    "RevIN",
    "TSFormer",
    "TSFormerClassifier",
    "TSFormerForecaster",
    "attention",
    "attention_weights",
    "ema",
    "holt",
    "moving_average",
    "patch_embed",
    "patch_loss",
    "patchify",
    "sample_mask",
]


def __getattr__(name: str) -> Any:
    """The twins load on first use: they take their configs from the models, which need the ops."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".models", __name__), name)
