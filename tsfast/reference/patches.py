"""The patch ops as their formulas."""

import torch
import torch.nn.functional as F
from torch import Tensor


def first_step(steps: int, patch_len: int, stride: int, align: str) -> int:
    return (steps - patch_len) % stride if align == "end" else 0


def patchify(
    x: Tensor,
    patch_len: int,
    stride: int | None = None,
    *,
    keep: Tensor | None = None,
    hide: Tensor | None = None,
    fill: float = 0.0,
    align: str = "start",
) -> Tensor:
    stride = stride or patch_len
    patches = x[..., first_step(x.shape[-1], patch_len, stride, align) :].unfold(
        -1, patch_len, stride
    )
    if hide is not None:
        hidden = torch.zeros(patches.shape[:-1], dtype=torch.bool, device=x.device)
        hidden = hidden.scatter(-1, hide.long().expand(*x.shape[:-1], -1), True)
        patches = patches.masked_fill(hidden[..., None], fill)
    if keep is not None:
        patches = patches.gather(-2, keep.long()[..., None].expand(*x.shape[:-1], -1, patch_len))
    return patches.clone(memory_format=torch.contiguous_format)


def patch_embed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    pos: Tensor | None = None,
    *,
    stride: int | None = None,
    keep: Tensor | None = None,
    align: str = "start",
) -> Tensor:
    tokens = F.linear(patchify(x, weight.shape[1], stride, keep=keep, align=align), weight, bias)
    if pos is None:
        return tokens
    return (tokens + (pos if keep is None else F.embedding(keep.long(), pos))).to(tokens.dtype)


def patch_loss(
    pred: Tensor,
    x: Tensor,
    hide: Tensor,
    *,
    stride: int | None = None,
    valid: Tensor | None = None,
    align: str = "start",
) -> Tensor:
    dtype = torch.promote_types(torch.promote_types(pred.dtype, x.dtype), torch.float32)
    error = pred.to(dtype) - patchify(x.to(dtype), pred.shape[-1], stride, keep=hide, align=align)
    if valid is None:
        return error.abs().sum() / max(error.numel(), 1)
    scored = patchify(valid.expand(x.shape), pred.shape[-1], stride, keep=hide, align=align)
    return torch.where(scored, error, 0.0).abs().sum() / scored.sum().clamp(min=1)
