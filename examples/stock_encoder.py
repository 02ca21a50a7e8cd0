"""A stock `nn.TransformerEncoder`, upgraded to enhanced attention with a relative bias."""

import copy

import torch
from torch import nn

import tsfast
from tsfast.reference.transformer import Encoder, EncoderLayer

from .compare import DEVICE, compare

if __name__ == "__main__":
    layer = nn.TransformerEncoderLayer(128, 8, 256, 0.1, "gelu", batch_first=True)
    original = nn.TransformerEncoder(layer, 3)

    upgraded = tsfast.convert(copy.deepcopy(original), max_distance=95, enhance=96)

    plain = Encoder(EncoderLayer, 3, 128, 8, 256, 0.1, max_distance=95, enhance=96)
    x, y = torch.randn(2, 32, 96, 128, device=DEVICE)
    models = {"original": original, "plain PyTorch": plain, "tsfast": upgraded}
    compare(models, lambda model: (model(x) - y).square().mean())
