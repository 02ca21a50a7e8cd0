"""Attention modules that take the place of other libraries'."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import distributed
from ..ops import compat
from ..ops.attention import Options, attend
from ..ops.block import Linear, Spec, for_last_queries, multi_head
from ..ops.linear import linear
from ..ops.routing import is_forced, torch_wins
from ..reference.biases import Enhance
from .biases import LearnedBiases
from .parts import keep_forward, on_padded, rate, scriptable, traced_as_leaf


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


def _across(group: Any, suffix: bool) -> Any:
    """Attention over the slices of all ranks."""

    def attend_across(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
        if options.attn_mask is not None:
            raise ValueError("with a process group, masks are not supported")
        given = {name: value for name, value in options._asdict().items() if value is not None}
        given["q_offset"] = None if suffix else 0
        return distributed.attention(q, k, v, group, **given)

    return attend_across


class MultiheadAttention(LearnedBiases, nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, with its arguments and state dict, on kernels.

    A query with no allowed key attends to nothing, where torch may give NaN.

    Args:
        max_distance: adds a learned bias per head for each distance up to this one.
        enhance: adds a learned enhancement: dense over that many tokens, or "relative".
        window: a query sees only the keys up to this far away.
    """

    __prepare_scriptable__ = scriptable

    def __init__(
        self,
        *args: Any,
        max_distance: int | None = None,
        enhance: Enhance = None,
        window: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(*args, **options)
        self.check_supported(self)
        self.upgrade(max_distance, enhance, window)

    @staticmethod
    def check_supported(module: nn.MultiheadAttention) -> None:
        if module.bias_k is not None or module.add_zero_attn:
            raise ValueError("add_bias_kv and add_zero_attn are not supported")

    def upgrade(
        self, max_distance: int | None, enhance: Enhance, window: int | None = None
    ) -> None:
        self.set_window(window)
        self.add_biases(self.num_heads, max_distance, enhance, self.out_proj.weight)
        if self.biases() and keep_forward not in compat.hooks_of(self):
            self.register_forward_pre_hook(keep_forward)

    def projections(self) -> Linear | tuple[Linear, Linear, Linear]:
        stacked, bias = self.in_proj_weight, self.in_proj_bias
        if stacked is not None:
            return Linear(stacked, bias)
        q, k, v = [None] * 3 if bias is None else bias.chunk(3)
        return (
            Linear(self.q_proj_weight, q),
            Linear(self.k_proj_weight, k),
            Linear(self.v_proj_weight, v),
        )

    def spec(
        self,
        query: Tensor,
        key: Tensor,
        attn_mask: Tensor | None,
        key_padding_mask: Tensor | None,
        is_causal: bool,
        group: Any = None,
        suffix: bool = False,
    ) -> Spec:
        """The block's view of a call with these arguments. It takes `[N, d]` as `[1, N, d]`."""
        if query.ndim not in (2, 3) or key.ndim != query.ndim or query.shape[-1] != self.embed_dim:
            got = f"{list(query.shape)} and {list(key.shape)}"
            raise ValueError(
                f"query and key must be 2-D or 3-D, of width {self.embed_dim}; got {got}"
            )
        mask, batch_first = None, self.batch_first or query.ndim == 2
        time = -2 if batch_first else 0
        if group is None:
            self.check_tokens(key.shape[time])
        if is_causal and key_padding_mask is None:
            attn_mask = None  # as in torch, the hint then stands for the mask
        if attn_mask is not None or key_padding_mask is not None:
            batch = 1 if query.ndim == 2 else query.shape[0 if batch_first else 1]
            if key_padding_mask is not None and query.ndim == 2:
                key_padding_mask = key_padding_mask[None]
            scores = batch, self.num_heads, query.shape[time], key.shape[time]
            mask = _one_mask(attn_mask, key_padding_mask, scores)
        dropout_p = self.dropout if self.training else 0.0
        options = Options(mask, dropout_p, bool(is_causal) and attn_mask is None, **self.biases())
        across = None if group is None else _across(group, suffix)
        return Spec(self.num_heads, attention=options, batch_first=batch_first, attend=across)

    def _forward_nested(self, x: Tensor, need_weights: bool, average: bool) -> Any:
        found = []

        def run(padded: Tensor, padding: Tensor) -> Tensor:
            out, weights = self.forward(
                padded, padded, padded, padding, need_weights, None, average
            )
            if weights is not None:  # as in torch, padded queries get zeros
                rows = padding[:, :, None] if average else padding[:, None, :, None]
                weights = weights.masked_fill(rows, 0.0)
            found.append(weights)
            return out

        return on_padded(x, self.dense_tokens(), run), found[0]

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
    ) -> tuple[Tensor, Tensor | None]:
        """As torch's, but `is_causal` needs no mask.

        With `suffix`, the queries stand for the last keys. With a process `group`, all three
        are this rank's slices of the time axis; see `tsfast.distributed`.
        """
        others = key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
        if isinstance(query, torch.fx.Proxy):
            return traced_as_leaf(self, query, key, value, *others)
        masked = attn_mask is not None or key_padding_mask is not None or is_causal
        if not (masked or suffix or is_forced() or self.biases()) and group is None:
            dropout_p = self.dropout if self.training else 0.0
            if query.is_nested or (need_weights and not dropout_p) or torch_wins(query, dropout_p):
                return super().forward(query, key, value, *others)
        if query.is_nested:
            if masked or not query is key is value:
                raise ValueError("nested tensors serve only self-attention without a mask")
            return self._forward_nested(query, need_weights, average_attn_weights)
        if group is not None and need_weights:
            raise ValueError("with a process group, need_weights is not supported")
        # With weights to return, torch follows the mask and not the hint.
        is_causal = is_causal and not (need_weights and attn_mask is not None)
        spec = self.spec(query, key, attn_mask, key_padding_mask, is_causal, group, suffix)
        batched = query.ndim == 3
        if not batched:
            query, key, value = query[None], key[None], value[None]
        if suffix:
            time = 1 if spec.batch_first else 0
            options = for_last_queries(spec.attention, query.shape[time], key.shape[time])
            spec = spec._replace(attention=options)
        mixed, weights = multi_head(query, key, value, self.projections(), spec, need_weights)
        out = linear(mixed, self.out_proj.weight, self.out_proj.bias)
        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        return out if batched else out[0], weights


class FullAttention(LearnedBiases):
    """The inner attention of Time-Series-Library, iTransformer and NeuralForecast.

    The first five arguments are theirs: with `mask_flag` it applies `attn_mask`, or is causal
    without one; `factor` is unused there too. `max_distance`, `enhance` and `window` are as
    for `MultiheadAttention`, with relative biases for `num_heads` heads, or 1 to share them.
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
        window: int | None = None,
    ) -> None:
        super().__init__()
        self.set_window(window)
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
        self.check_tokens(keys.shape[1])
        mask = ~attn_mask.mask if self.mask_flag and attn_mask is not None else None
        q, k, v = (x.transpose(1, 2) for x in (queries, keys, values))
        is_causal = bool(self.mask_flag) and mask is None
        options = Options(mask, rate(self.dropout), is_causal, self.scale or None, **self.biases())
        out, weights = attend(q, k, v, options, self.output_attention)
        return out.transpose(1, 2).contiguous(), weights
