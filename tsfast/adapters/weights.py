"""Reading the block's weights and settings out of stock modules."""

from typing import Any

from torch import nn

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


def is_pointwise(convolution: nn.Conv1d) -> bool:
    geometry = convolution.kernel_size, convolution.stride, convolution.padding, convolution.groups
    return geometry == ((1,), (1,), (0,), 1)


def is_per_token(norm: nn.Module) -> bool:
    return not isinstance(norm, nn.LayerNorm) or len(norm.normalized_shape) == 1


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
