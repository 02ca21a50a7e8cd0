"""Reading the block's weights and settings out of stock modules."""

from typing import Any

import torch
from torch import Tensor, nn

from ..nn import parts
from ..nn.parts import is_stock
from ..ops.block import Activation, Linear, Norm

LINEAR, DROPOUT, LAYER_NORM = (nn.Linear,), (nn.Dropout,), (nn.LayerNorm,)
CONVOLUTION, SEQUENCE = (nn.Conv1d,), (nn.Sequential,)
OPTIONAL_DROPOUT = (nn.Dropout, nn.Identity)


def linear_of(layer: nn.Linear | nn.Conv1d) -> Linear:
    """A convolution must be pointwise."""
    weight = layer.weight
    return Linear(weight.squeeze(2) if weight.ndim == 3 else weight, layer.bias)


def stacked(
    qkv: tuple[Linear, Linear, Linear], x: Tensor
) -> Linear | tuple[Linear, Linear, Linear]:
    """Self-attention's three layers as one, if `x` has tokens enough to repay the copy."""
    if torch.compiler.is_compiling() or x.numel() < 2 * x.shape[-1] ** 2:
        return qkv
    weights = [layer.weight for layer in qkv]
    present = [layer.bias for layer in qkv if layer.bias is not None]
    if len({len(weight) for weight in weights}) > 1 or len(present) not in (0, 3):
        return qkv
    return Linear(torch.cat(weights), torch.cat(present) if present else None)


def is_pointwise(convolution: nn.Conv1d) -> bool:
    geometry = convolution.kernel_size, convolution.stride, convolution.padding, convolution.groups
    return geometry == ((1,), (1,), (0,), 1)


def is_per_token(norm: nn.Module | None) -> bool:
    return not isinstance(norm, nn.LayerNorm) or len(norm.normalized_shape) == 1


def wide_norm(layer: nn.Module) -> str | None:
    """Says so if one of a layer's own norms is not one for each token."""
    per_token = all(map(is_per_token, layer._modules.values()))
    return None if per_token else "a norm spans several dimensions"


def layer_norm_of(norm: nn.LayerNorm) -> Norm:
    return parts.norm_of(norm)[1]


def rate_of(dropout: nn.Module) -> float:
    """Of this call. Some models put `nn.Identity` where the rate is zero."""
    return parts.rate(dropout) if isinstance(dropout, nn.Dropout) else 0.0


def activation_of(function: Any) -> Activation:
    """Its name if the block has it built in, and otherwise itself."""
    kind = type(function)
    wraps_gelu = (kind.__module__, kind.__name__) == ("transformers.activations", "GELUActivation")
    return parts.activation_of(
        function.act if wraps_gelu and is_stock(function, kind) else function
    )
