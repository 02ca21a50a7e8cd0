"""Running a layer's parts on kernels, unless their owner has changed or hooked them."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from ..ops.backends import is_forced
from ..ops.encoder import activation_dropout
from ..ops.linear import MKL_IS_SLOW, linear
from ..reference.attention import allowed_keys, without_unseen

# Numbers in a layer's input below which torch's C++ is done before our Python has paid off.
_SMALL_WITH_DROPOUT = 2**13
_SMALL, _SMALL_IN_INFERENCE = (3 * 2**14, 3 * 2**14) if MKL_IS_SLOW else (2**17, 2**19)


def is_stock(module: Any, kind: type) -> bool:
    """Whether calling `module` does no more than torch's `kind` does."""
    exact = type(module) is kind
    return exact and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def project(layer: Any, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias) if is_stock(layer, nn.Linear) else layer(x)


class Factors(NamedTuple):
    """`tokens = linear(source, weight, bias)`, of a narrow source."""

    tokens: Tensor
    source: Tensor
    weight: Tensor
    bias: Tensor

    def through(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A further linear layer of the tokens, by multiplying the two layers first."""
        folded = weight @ torch.cat([self.weight, self.bias[:, None]], 1)
        offset = folded[:, -1] if bias is None else folded[:, -1] + bias
        return linear(self.source, folded[:, :-1], offset)


def torch_wins(x: Tensor, dropout_p: float) -> bool:
    """Whether attention with no learned bias is better left to torch's own kernels.

    Those use tensor cores and half-precision units; on a CPU they have no fused dropout.
    """
    if is_forced():
        return False
    if not x.is_cpu or x.dtype == torch.float64:
        return True
    half = x.dtype != torch.float32 or torch.is_autocast_enabled("cpu")
    if dropout_p:
        return x.numel() < _SMALL_WITH_DROPOUT
    return half or x.numel() < (_SMALL if torch.is_grad_enabled() else _SMALL_IN_INFERENCE)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    need_weights: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """The output, and if needed the weights after dropout. `options` are `tsfast.attention`'s."""
    if need_weights:
        weights = ops.attention_weights(q, k, mask, is_causal, **options)
        weights = activation_dropout(weights, dropout_p)
        allowed = allowed_keys(
            q,
            k,
            mask,
            is_causal,
            options.get("q_offset", 0),
            options.get("window"),
            options.get("segments"),
        )
        return weights @ without_unseen(v, allowed), weights
    plain = all(name == "scale" for name in options) and (mask is None or not is_causal)
    if plain and torch_wins(k, dropout_p):
        if mask is not None and mask.is_floating_point():
            mask = mask.masked_fill(mask <= torch.finfo(mask.dtype).min, -torch.inf).to(q.dtype)
        return F.scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal, **options), None
    return ops.attention(q, k, v, mask, dropout_p, is_causal, **options), None
