"""Each op as its formula, and each layer's and model's plain twin, in ordinary PyTorch."""

from .attention import attention, attention_weights
from .ema import ema
from .layers import EMA, GatedEMAEmbedding, PatchEmbedding, RevIN
from .masks import sample_mask
from .models.emaformer import EMAformer
from .models.freeformer import FreEformer
from .models.tsformer import TSFormer, TSFormerClassifier, TSFormerForecaster
from .patches import patch_embed, patch_loss, patchify
from .smoothing import holt, moving_average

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
