"""Each op as its formula, and each model's plain twin, in ordinary PyTorch."""

from .attention import attention, attention_weights
from .ema import ema
from .patches import patch_embed, patch_loss, patchify

__all__ = ["attention", "attention_weights", "ema", "patch_embed", "patch_loss", "patchify"]
