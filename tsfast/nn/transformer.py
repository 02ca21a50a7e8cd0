"""The encoder layer on kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops import block
from ..ops.checks import is_readable
from ..ops.routing import torch_wins
from ..reference.biases import Enhance
from . import parts
from .attention import MultiheadAttention
from .parts import Factors, is_stock, linear_of, rate

_SMALL_WITH_MASK = 3 * 2**14  # numbers in the input


def _suits_torchs_kernel(src: Tensor, mask: Tensor | None, padding: Tensor | None) -> bool:
    """Its kernel for inference masks slowly, and takes any entry but 0 as blocking."""
    only = padding if mask is None else mask if padding is None else None
    if only is None or not (src.is_cpu and is_readable(src)) or src.numel() >= _SMALL_WITH_MASK:
        return False
    return only.dtype == torch.bool or torch.equal(only.bool(), only.isneginf())


class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer`, with its arguments and state dict, on kernels.

    `max_distance`, `enhance` and `window` are as for `MultiheadAttention`. Once you replace, patch
    or hook a part, the layer calls its parts as torch's does, instead of fusing them.
    """

    self_attn: MultiheadAttention
    __prepare_scriptable__ = parts.scriptable

    def __init__(
        self,
        *args: Any,
        max_distance: int | None = None,
        enhance: Enhance = None,
        window: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        self.self_attn.__class__ = MultiheadAttention
        self.self_attn.upgrade(max_distance, enhance, window)

    def _has_other_blocks(self) -> bool:
        """A subclass may override them, and so may a patch on torch's class."""
        kind, base = type(self), nn.TransformerEncoderLayer
        overridden = kind._sa_block is not base._sa_block or kind._ff_block is not base._ff_block
        return overridden or any(
            parts.is_rewritten(base, name) for name in ("_sa_block", "_ff_block")
        )

    def _has_stock_parts(self) -> bool:
        if parts.is_patched(self) or self._has_other_blocks():
            return False
        kinds = (
            (MultiheadAttention, [self.self_attn]),
            (nn.Linear, [self.linear1, self.linear2]),
            (nn.Dropout, [self.dropout, self.dropout1, self.dropout2]),
            (nn.LayerNorm, [self.norm1, self.norm2]),
        )
        stock = all(is_stock(part, kind) for kind, own in kinds for part in own)
        return stock and len(self.norm1.normalized_shape) == len(self.norm2.normalized_shape) == 1

    def _weights(self) -> block.Weights:
        attention = self.self_attn
        first, second = parts.norm_of(self.norm1)[1], parts.norm_of(self.norm2)[1]
        return block.Weights(
            block.Attention(attention.projections(), linear_of(attention.out_proj), first),
            block.FeedForward(linear_of(self.linear1), linear_of(self.linear2), second),
        )

    def _by_torch(
        self, src: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool
    ) -> Tensor | None:
        """The output of torch's kernel for inference, where that is faster and gives the same."""
        attention = self.self_attn
        if self.training or torch.is_grad_enabled() or not torch_wins(src, 0.0):
            return None
        if not isinstance(attention, MultiheadAttention) or attention.biases():
            return None
        if mask is None and padding is None and not is_causal:
            return super().forward(src)
        if not _suits_torchs_kernel(src, mask, padding) or (is_causal and mask is None):
            return None
        out = super().forward(src, mask, padding, is_causal)
        # It gives NaN for a query with no key, and spreads any NaN at a blocked key.
        return None if out.sum().isnan() else out

    def _through_parts(self, src: Tensor, is_causal: bool, group: Any) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            update, _ = self.self_attn(
                x, x, x, need_weights=False, is_causal=is_causal, group=group
            )
            return self.dropout1(update)

        if self.norm_first:
            x = src + attend(self.norm1(src))
            return x + self._ff_block(self.norm2(x))
        x = self.norm1(src + attend(src))
        return self.norm2(x + self._ff_block(x))

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
        *,
        last: int | None = None,
        group: Any = None,
        factors: Factors | None = None,
    ) -> Tensor:
        """As torch's. With `last`, only that many tokens from the end are computed and returned.

        With a process `group`, `src` is this rank's slice of the time axis. `factors` of `src`
        make its projection cheaper.
        """
        attention, masks = self.self_attn, (src_mask, src_key_padding_mask)
        if isinstance(src, torch.fx.Proxy):
            return parts.traced_as_leaf(self, src, *masks, is_causal)
        if group is not None and (src_mask is not None or src_key_padding_mask is not None):
            raise ValueError("with a process group, masks are not supported")
        if last is None and group is None and not src.is_nested:
            out = self._by_torch(src, *masks, is_causal)
            if out is not None:
                return out
        if not self._has_stock_parts():
            if group is None:
                out = super().forward(src, *masks, is_causal)
            else:
                out = self._through_parts(src, is_causal, group)
            return block.last_tokens(out, last, src.dim() == 3 and attention.batch_first)
        if src.is_nested:  # nn.TransformerEncoder strips the padding for inference
            return parts.on_padded(
                src, attention.dense_tokens(), lambda x, padding: self.forward(x, None, padding)
            )
        # A mask may have rows for the last queries alone.
        short = last is not None and src_mask is not None and src_mask.shape[-2] == last
        queries = (
            block.last_tokens(src, last, src.ndim == 3 and attention.batch_first) if short else src
        )
        spec = attention.spec(queries, src, *masks, is_causal, group, last is not None)._replace(
            pre_norm=self.norm_first,
            activation=parts.activation_of(self.activation),
            attention_out_dropout=rate(self.dropout1),
            hidden_dropout=rate(self.dropout),
            output_dropout=rate(self.dropout2),
        )
        weights, source = self._weights(), None
        qkv = weights.attention.qkv
        if factors is not None and factors.tokens is src and src.ndim == 3 and not self.norm_first:
            folded = weights.attention._replace(qkv=factors.fold(qkv))  # type: ignore[arg-type]
            weights, source = weights._replace(attention=folded), factors.source
        if src.ndim == 2:
            return block.block(src[None], weights, spec, last)[0]
        return block.block(src, weights, spec, last, source)
