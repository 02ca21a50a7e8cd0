"""Attention as its formula."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .dropout import dropout


def by_distance(table: Tensor, queries: int, keys: int, q_offset: int = 0) -> Tensor:
    """`[H or 1, 2R + 1]` to `[H or 1, Nq, Nk]`."""
    radius = table.shape[1] // 2
    i = torch.arange(queries, device=table.device)[:, None] + q_offset
    return table[:, (i - torch.arange(keys, device=table.device)).clamp(-radius, radius) + radius]


def allowed_keys(
    q: Tensor,
    k: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    q_offset: int,
    window: int | None = None,
    segments: Tensor | None = None,
) -> Tensor | None:
    if attn_mask is None and not is_causal and window is None and segments is None:
        return None
    allowed = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    if is_causal:
        allowed = allowed.tril(q_offset)
    if window is not None:
        allowed = allowed.tril(q_offset + window).triu(q_offset - window)
    if segments is not None:
        allowed = allowed & (segments[:, None, :, None] == segments[:, None, None, :])
    if attn_mask is None:
        return allowed
    if attn_mask.dtype == torch.bool:
        return allowed & attn_mask
    return allowed & ~(attn_mask <= torch.finfo(attn_mask.dtype).min)


def without_unseen(x: Tensor, allowed: Tensor | None) -> Tensor:
    """Keys that no query sees may hold NaN, and 0 * NaN is NaN."""
    return x if allowed is None else torch.where(allowed.any(-2)[..., None], x, 0.0)


def attention_weights(
    q: Tensor,
    k: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    rel_bias: Tensor | None = None,
    enhance_bias: Tensor | None = None,
    enhance_rel_bias: Tensor | None = None,
    q_offset: int = 0,
    window: int | None = None,
    segments: Tensor | None = None,
) -> Tensor:
    """The matrix W, `[B, H, Nq, Nk]`."""
    allowed = allowed_keys(q, k, attn_mask, is_causal, q_offset, window, segments)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = (q * scale) @ without_unseen(k, allowed).mT
    if rel_bias is not None:
        scores = scores + by_distance(rel_bias, q.shape[2], k.shape[2], q_offset)
    if attn_mask is not None and attn_mask.is_floating_point():
        scores = scores + attn_mask
    if allowed is None:
        weights = scores.softmax(-1)
    else:
        has_keys = allowed.any(-1, keepdim=True)
        blocked = torch.where(has_keys, -torch.inf, 0.0).to(scores.dtype)
        weights = torch.where(allowed, scores, blocked).softmax(-1) * has_keys
    if enhance_rel_bias is not None:
        enhance_bias = by_distance(enhance_rel_bias, q.shape[2], k.shape[2], q_offset)
    if enhance_bias is not None:
        boost = F.softplus(enhance_bias)
        boost = boost.expand(*boost.shape[:-1], k.shape[2]) if allowed is None else boost * allowed
        total = boost.sum(-1, keepdim=True, dtype=torch.promote_types(boost.dtype, torch.float32))
        weights = (weights + boost) / (1 + total)
    return weights.to(q.dtype)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    rel_bias: Tensor | None = None,
    enhance_bias: Tensor | None = None,
    enhance_rel_bias: Tensor | None = None,
    q_offset: int = 0,
    window: int | None = None,
    segments: Tensor | None = None,
) -> Tensor:
    weights = attention_weights(
        q,
        k,
        attn_mask,
        is_causal,
        scale=scale,
        rel_bias=rel_bias,
        enhance_bias=enhance_bias,
        enhance_rel_bias=enhance_rel_bias,
        q_offset=q_offset,
        window=window,
        segments=segments,
    )
    allowed = allowed_keys(q, k, attn_mask, is_causal, q_offset, window, segments)
    return dropout(weights, dropout_p) @ without_unseen(v, allowed)
