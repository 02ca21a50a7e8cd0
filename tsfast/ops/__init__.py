"""Each op once: validation, the choice of a back end, autograd and registration."""

from .attention import attention, attention_weights
from .ema import ema
from .masks import sample_mask
from .patches import patch_embed, patch_loss, patchify
from .routing import use_backend
from .smoothing import holt, moving_average

__all__ = [
    "attention",
    "attention_weights",
    "ema",
    "holt",
    "moving_average",
    "patch_embed",
    "patch_loss",
    "patchify",
    "sample_mask",
    "use_backend",
]
