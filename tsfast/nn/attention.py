"""Attention modules that take the place of other libraries'."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import distributed
from ..ops.attention import Options, packed_attention
from ..ops.linear import linear
from ..reference.biases import Enhance, LearnedBiases
from .parts import Factors, attend, torch_wins


def _keep_forward(module: nn.Module, args: Any) -> None:
    """In inference, torch's encoder layer skips its parts' `forward` unless they have a hook."""


def _one_mask(
    attn_mask: Tensor | None, key_padding_mask: Tensor | None, scores: tuple[int, ...]
) -> Tensor | None:
    """torch.nn's masks, where True blocks, as one for `tsfast.attention`, where True allows."""
    batch, heads, queries, keys = scores
    masks = []
    if attn_mask is not None:
        if attn_mask.shape not in ((queries, keys), (batch * heads, queries, keys)):
            shapes = f"{[queries, keys]} or {[batch * heads, queries, keys]}"
            raise ValueError(f"attn_mask must be {shapes}; got {list(attn_mask.shape)}")
        masks.append(attn_mask if attn_mask.ndim == 2 else attn_mask.unflatten(0, (batch, heads)))
    if key_padding_mask is not None:
        if key_padding_mask.shape != (batch, keys):
            got = list(key_padding_mask.shape)
            raise ValueError(f"key_padding_mask must be {[batch, keys]}; got {got}")
        masks.append(key_padding_mask[:, None, None])
    if any(mask.dtype != torch.bool and not mask.is_floating_point() for mask in masks):
        raise ValueError("attn_mask and key_padding_mask must be bool or floating-point tensors")
    if len(masks) < 2:
        return None if not masks else masks[0] if masks[0].is_floating_point() else ~masks[0]
    first, second = masks if masks[0].is_floating_point() else masks[::-1]
    if second.is_floating_point():
        return first + second
    return (
        torch.where(second, -torch.inf, first) if first.is_floating_point() else ~(first | second)
    )


class MultiheadAttention(LearnedBiases, nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, with its arguments and state dict, on kernels.

    A query with no allowed key attends to nothing, where torch may give NaN.

    Args:
        max_distance: adds a learned bias per head for each distance up to this one.
        enhance: adds a learned enhancement: dense over that many tokens, or "relative".
    """

    def __init__(
        self, *args: Any, max_distance: int | None = None, enhance: Enhance = None, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        self.check_supported(self)
        self.upgrade(max_distance, enhance)

    @staticmethod
    def check_supported(module: nn.MultiheadAttention) -> None:
        if module.bias_k is not None or module.add_zero_attn:
            raise ValueError("add_bias_kv and add_zero_attn are not supported")

    def upgrade(self, max_distance: int | None, enhance: Enhance) -> None:
        self.add_biases(self.num_heads, max_distance, enhance, self.out_proj.weight)
        if self.biases() and _keep_forward not in self._forward_pre_hooks.values():
            self.register_forward_pre_hook(_keep_forward)

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Each `[..., H, D]`."""
        if self.in_proj_weight is None:
            weights = [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]
        else:
            weights = list(self.in_proj_weight.chunk(3))
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        parts = zip((query, key, value), weights, biases, strict=True)
        return [linear(*part).unflatten(-1, (self.num_heads, self.head_dim)) for part in parts]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        suffix: bool = False,
        group: Any = None,
        factors: Factors | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """As torch's, but `is_causal` needs no mask.

        With `suffix`, the queries stand for the last keys. With a process `group`, all three
        are this rank's slices of the time axis; see `tsfast.distributed`. `factors` of
        the query make its projection cheaper.
        """
        options, dropout_p = self.biases(), self.dropout if self.training else 0.0
        masked = attn_mask is not None or key_padding_mask is not None or is_causal
        ordinary = not (options or masked or suffix) and group is None
        if ordinary and (
            query.is_nested or (need_weights and not dropout_p) or torch_wins(query, dropout_p)
        ):
            weighting: Any = {
                "need_weights": need_weights,
                "average_attn_weights": average_attn_weights,
            }
            return super().forward(query, key, value, **weighting)
        if query.ndim not in (2, 3) or key.ndim != query.ndim or query.shape[-1] != self.embed_dim:
            got = f"{list(query.shape)} and {list(key.shape)}"
            raise ValueError(
                f"query and key must be 2-D or 3-D, of width {self.embed_dim}; got {got}"
            )
        batched = query.ndim == 3

        def batch_first(x: Tensor) -> Tensor:
            return x[None] if not batched else x if self.batch_first else x.transpose(0, 1)

        (batch, queries), keys = batch_first(query).shape[:2], batch_first(key).shape[1]
        if key_padding_mask is not None and not batched:
            key_padding_mask = key_padding_mask[None]
        if is_causal and key_padding_mask is None and not need_weights:
            attn_mask = None  # as in torch, the hint then stands for the mask
        is_causal = is_causal and attn_mask is None
        mask = _one_mask(attn_mask, key_padding_mask, (batch, self.num_heads, queries, keys))
        if suffix:
            options["q_offset"] = keys - queries if group is None else None
            if "enhance_bias" in options:
                options["enhance_bias"] = options["enhance_bias"][..., -max(queries, 1) :, :]
        packs = query is key is value and self.in_proj_weight is not None and group is None
        weights = None
        if packs and not need_weights and (options or not torch_wins(query, dropout_p)):
            if factors is not None and factors.tokens is query:
                qkv = factors.through(self.in_proj_weight, self.in_proj_bias)
            else:
                qkv = linear(query, self.in_proj_weight, self.in_proj_bias)
            qkv = batch_first(qkv).unflatten(-1, (3, self.num_heads, self.head_dim))
            out = packed_attention(qkv, Options(mask, dropout_p, is_causal, **options))
        else:
            q, k, v = (batch_first(x).transpose(1, 2) for x in self._project(query, key, value))
            if group is None:
                out, weights = attend(q, k, v, mask, dropout_p, is_causal, need_weights, **options)
            elif need_weights or mask is not None:
                raise ValueError("with a process group, masks and need_weights are not supported")
            else:
                out = distributed.attention(q, k, v, group, None, dropout_p, is_causal, **options)
        out = out.transpose(1, 2) if self.batch_first or not batched else out.permute(2, 0, 1, 3)
        out = linear(out.flatten(2), self.out_proj.weight, self.out_proj.bias)
        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        return out if batched else out[0], weights


class FullAttention(LearnedBiases):
    """The inner attention of Time-Series-Library, iTransformer and NeuralForecast.

    The first five arguments are theirs: with `mask_flag` it applies `attn_mask`, or is causal
    without one; `factor` is unused there too. `max_distance` and `enhance` are as for
    `MultiheadAttention`, with relative biases for `num_heads` heads, or 1 to share them.
    """

    def __init__(
        self,
        mask_flag: bool = True,
        factor: int = 5,
        scale: float | None = None,
        attention_dropout: float = 0.1,
        output_attention: bool = False,
        *,
        num_heads: int = 1,
        max_distance: int | None = None,
        enhance: Enhance = None,
    ) -> None:
        super().__init__()
        self.mask_flag, self.scale, self.output_attention = mask_flag, scale, output_attention
        self.dropout = nn.Dropout(attention_dropout)
        self.add_biases(num_heads, max_distance, enhance, torch.empty(0))

    def forward(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        attn_mask: Any = None,
        tau: Any = None,
        delta: Any = None,
    ) -> tuple[Tensor, Tensor | None]:
        """`[B, L, H, E]` to a contiguous `[B, L, H, D]`. `attn_mask.mask` is True where blocked."""
        mask = ~attn_mask.mask if self.mask_flag and attn_mask is not None else None
        q, k, v = (x.transpose(1, 2) for x in (queries, keys, values))
        out, weights = attend(
            q,
            k,
            v,
            mask=mask,
            dropout_p=self.dropout.p if self.dropout.training else 0.0,
            is_causal=bool(self.mask_flag) and mask is None,
            need_weights=self.output_attention,
            scale=self.scale or None,
            **self.biases(),
        )
        return out.transpose(1, 2).contiguous(), weights
