"""Hugging Face's PatchTST, upgraded to enhanced attention with a relative bias."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PatchTSTConfig, PatchTSTForPrediction

import tsfast
from tsfast.reference.transformer import plain_attention

from .compare import DEVICE, compare

PATCHES = 64


class EnhancedByHand(nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        for name, part in original.named_children():
            self.add_module(name, part)
        self.heads, self.dropout = original.num_heads, original.dropout
        self.rel_bias = nn.Parameter(torch.zeros(self.heads, 2 * PATCHES - 1))
        self.enhance_bias = nn.Parameter(torch.zeros(PATCHES, PATCHES))

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        inputs = (self.get_submodule(f"{name}_proj")(hidden_states) for name in "qkv")
        q, k, v = (x.unflatten(2, (self.heads, -1)).transpose(1, 2) for x in inputs)
        out = plain_attention(
            q, k, v, self.dropout * self.training, self.rel_bias, self.enhance_bias
        )
        return self.get_submodule("out_proj")(out.transpose(1, 2).flatten(2)), None


if __name__ == "__main__":
    sizes = {"context_length": 520, "patch_length": 16, "patch_stride": 8, "prediction_length": 96}
    config = PatchTSTConfig(
        num_input_channels=7, num_attention_heads=16, ffn_dim=256, attention_dropout=0.1, **sizes
    )
    original = PatchTSTForPrediction(config)

    upgraded = tsfast.convert(copy.deepcopy(original), max_distance=PATCHES - 1, enhance=PATCHES)

    plain = copy.deepcopy(original)
    for layer in plain.model.encoder.layers:
        layer.self_attn = EnhancedByHand(layer.self_attn)
    x, y = torch.randn(8, 520, 7, device=DEVICE), torch.randn(8, 96, 7, device=DEVICE)
    models = {"original": original, "plain PyTorch": plain, "tsfast": upgraded}
    compare(models, lambda model: model(x, future_values=y).loss)
