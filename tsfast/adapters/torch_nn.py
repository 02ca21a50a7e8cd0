"""torch.nn's own modules. Its attention and its encoder layer have twins in `tsfast.nn`."""

from typing import Any

from torch import Tensor, nn

from ..nn import MultiheadAttention, TransformerEncoderLayer
from ..nn.parts import norm_of
from ..ops import block
from ..ops.encoder import dropout
from ..ops.routing import is_forced
from .base import Adapter, Layer, Upstream
from .weights import DROPOUT, LAYER_NORM, LINEAR, activation_of, linear_of, rate_of, wide_norm

_LEAST_DROPPED = 2**13  # numbers

TWINS: dict[type, type[nn.Module]] = {
    nn.MultiheadAttention: MultiheadAttention,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
}


class Dropout(Adapter):
    _upstream = Upstream(("Dropout",), released_in="torch")

    def _gains_nothing(self, first: Tensor) -> bool:
        if not self.training:
            return True
        # On a GPU, torch's own is one fused kernel already.
        return not (is_forced() or (first.is_cpu and first.numel() >= _LEAST_DROPPED))

    def _fused(self, input: Tensor) -> Any:
        ours = self.training and 0 < self.p < 1 and not self.inplace
        return dropout(input, self.p) if ours else NotImplemented


class DecoderLayer(Layer):
    _upstream = Upstream(
        ("TransformerDecoderLayer",),
        parts={
            **dict.fromkeys(("self_attn", "multihead_attn"), (MultiheadAttention,)),
            **dict.fromkeys(("linear1", "linear2"), LINEAR),
            **dict.fromkeys(("norm1", "norm2", "norm3"), LAYER_NORM),
            **dict.fromkeys(("dropout", "dropout1", "dropout2", "dropout3"), DROPOUT),
        },
        released_in="torch",
    )

    def _unsuited(self) -> str | None:
        return wide_norm(self)

    def _fused(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Any:
        if tgt.is_nested or memory.is_nested or tgt.ndim != 3:
            return NotImplemented

        def attend(x: Tensor, keys: Tensor | None, parts: tuple[Any, ...], *masks: Any) -> Tensor:
            attention, norm, drop = parts
            spec = attention.spec(x, x if keys is None else keys, *masks)
            spec = spec._replace(pre_norm=self.norm_first, attention_out_dropout=rate_of(drop))
            out = linear_of(attention.out_proj)
            weights = block.Attention(attention.projections(), out, norm_of(norm)[1])
            return block.attention_sublayer(x, weights, spec, keys)

        first = self.self_attn, self.norm1, self.dropout1
        x = attend(tgt, None, first, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        second = self.multihead_attn, self.norm2, self.dropout2
        x = attend(x, memory, second, memory_mask, memory_key_padding_mask, memory_is_causal)
        spec = block.Spec(
            heads=1,
            pre_norm=self.norm_first,
            activation=activation_of(self.activation),
            hidden_dropout=rate_of(self.dropout),
            output_dropout=rate_of(self.dropout3),
        )
        layers = linear_of(self.linear1), linear_of(self.linear2)
        return block.feed_forward_sublayer(
            x, block.FeedForward(*layers, norm_of(self.norm3)[1]), spec
        )


ADAPTERS: tuple[type[Adapter], ...] = (Dropout, DecoderLayer)
