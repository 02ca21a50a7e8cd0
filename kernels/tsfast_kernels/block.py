"""The arguments of the block's fused steps, which the ops and the launchers share."""

from typing import NamedTuple

from torch import Tensor


class AddNorm(NamedTuple):
    """`norm(residual + dropout(x))`, or without `x` the norm alone."""

    x: Tensor | None
    residual: Tensor
    weight: Tensor
    bias: Tensor | None
    seed: Tensor | None
    p: float
    eps: float
    centres: bool  # LayerNorm does, RMSNorm does not


class Dense(NamedTuple):
    """`norm(residual + dropout(linear(dropout(f(up(x))))))`. All but `linear` can be left out."""

    x: Tensor
    up_weight: Tensor | None
    up_bias: Tensor | None
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    hidden_seed: Tensor | None
    seed: Tensor | None
    function: int  # its place in `dropout.ACTIVATIONS`
    hidden_p: float
    p: float
    eps: float
    centres: bool
    adds_x: bool  # `x` is the residual as well
    keeps: bool  # what the backward pass needs
