"""The patch ops as their formulas."""

import torch
import torch.nn.functional as F
from torch import Tensor


def first_step(steps: int, patch_len: int, stride: int, align: str) -> int:
    return (steps - patch_len) % stride if align == "end" else 0


def _along_patches(numbers: Tensor, x: Tensor, patch_len: int) -> Tensor:
    return numbers.long().unsqueeze(-1).expand(*x.shape[:-1], -1, patch_len)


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
    start = first_step(x.shape[-1], patch_len, stride, align)
    patches = (x[..., start:] if start else x).unfold(-1, patch_len, stride)
    if hide is not None:
        patches = patches.scatter(-2, _along_patches(hide, x, patch_len), fill)
    if keep is not None:
        return patches.gather(-2, _along_patches(keep, x, patch_len))
    return (
        patches.clone(memory_format=torch.contiguous_format)
        if hide is None
        else patches.contiguous()
    )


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
    total = tokens + (pos if keep is None else torch.embedding(pos, keep.long()))
    return total if total.dtype == tokens.dtype else total.to(tokens.dtype)


def patch_loss(
    pred: Tensor,
    x: Tensor,
    hide: Tensor,
    *,
    stride: int | None = None,
    valid: Tensor | None = None,
    align: str = "start",
) -> Tensor:
    if not pred.dtype == x.dtype == torch.float32:
        dtype = torch.promote_types(torch.promote_types(pred.dtype, x.dtype), torch.float32)
        pred, x = pred.to(dtype), x.to(dtype)
    error = pred - patchify(x, pred.shape[-1], stride, keep=hide, align=align)
    if valid is None:
        return error.abs().mean() if error.numel() else error.sum()
    scored = patchify(valid.expand(x.shape), pred.shape[-1], stride, keep=hide, align=align)
    return torch.where(scored, error, 0.0).abs().sum() / scored.sum().clamp(min=1)
