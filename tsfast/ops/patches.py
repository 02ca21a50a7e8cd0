"""Unfolding, embedding and scoring patches."""

import math
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tsfast_kernels.patches import Patches

from .. import reference
from ..reference.patches import first_step
from . import checks
from .bridge import KernelOp, Tensors, autocast_dtype, narrow, widen
from .routing import backend_for, is_small

# Numbers in the series below which the formula is done before a kernel's launch.
_LEAST_TO_UNFOLD, _LEAST = 2**14, 2**15
_INDEX_TYPES = frozenset(
    getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (64, 32, 16, 8)
)


def _count(steps: int, length: int, stride: int) -> int:
    return (steps - length) // stride + 1


def _as_rows(t: Tensor, x: Tensor) -> Tensor:
    """`[..., n]` to `[A, C, n]`. That copies only when three or more leading strides disagree."""
    shape = (*x.shape[:-1], t.shape[-1])
    if len(shape) > 3:
        return t.expand(shape).reshape(math.prod(shape[:-2]), *shape[-2:])
    return t if len(shape) == 3 and t.shape == shape else t.expand(*(1, 1, *shape)[-3:])


def _patches(args: Any, length: int, index: Tensor | None) -> Patches:
    x, total = args.x, _count(args.x.shape[-1], length, args.stride)
    index = None if index is None else _as_rows(index, x)
    return Patches(_as_rows(x, x), index, length, args.stride, args.start, total)


def _check_range(name: str, index: Tensor | None, total: int) -> None:
    """On a GPU, the kernels and torch's ops assert it themselves."""
    if index is not None and index.is_cpu:
        checks.check_values(name, index, 0, total - 1)


def _selected_shape(args: Any, length: int) -> tuple[int, ...]:
    total = _count(args.x.shape[-1], length, args.stride)
    return (*args.x.shape[:-1], total if args.keep is None else args.keep.shape[-1])


def _fold(
    kernels: ModuleType, patches: Patches, hidden: Tensor | None, grad: Tensor, factor: float
) -> Tensor:
    target = patches._replace(series=torch.empty_like(patches.series))
    kernels.fold(target, hidden, grad, factor)
    return target.series


class _UnfoldArgs(NamedTuple):
    x: Tensor
    keep: Tensor | None
    hide: Tensor | None
    length: int
    stride: int
    start: int
    fill: float

    def hidden(self, total: int) -> Tensor | None:
        if self.hide is None:
            return None
        flags = self.x.new_zeros(*self.x.shape[:-1], total, dtype=torch.bool)
        return flags.scatter_(-1, self.hide.expand(*flags.shape[:-1], -1), True)


class _Unfold(KernelOp[_UnfoldArgs]):
    family = "patches"

    def allocate(self, args: _UnfoldArgs, backend: str) -> Tensors:
        return (args.x.new_empty(*_selected_shape(args, args.length), args.length),)

    def forward(self, kernels: ModuleType, args: _UnfoldArgs, outputs: Tensors) -> None:
        patches = _patches(args, args.length, args.keep)
        _check_range("keep", args.keep, patches.total)
        _check_range("hide", args.hide, patches.total)
        kernels.unfold(patches, args.hidden(patches.total), args.fill, outputs[0])

    def formula(self, args: _UnfoldArgs) -> Tensors:
        x, keep, hide, length, stride, start, fill = args
        return (
            reference.patchify(x[..., start:], length, stride, keep=keep, hide=hide, fill=fill),
        )

    def backward(
        self,
        kernels: ModuleType,
        args: _UnfoldArgs,
        outputs: Tensors,
        grads: Tensors,
        wanted: list[str],
    ) -> dict[str, Tensor]:
        patches, grad = _patches(args, args.length, args.keep), grads[0].reshape(-1, args.length)
        dx = _fold(kernels, patches, args.hidden(patches.total), grad, 1.0)
        return {"x": dx.reshape(args.x.shape)}


class _EmbedArgs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    pos: Tensor | None
    keep: Tensor | None
    stride: int
    start: int


class _Embed(KernelOp[_EmbedArgs]):
    family = "patches"

    def allocate(self, args: _EmbedArgs, backend: str) -> Tensors:
        size, length = args.weight.shape
        return (args.weight.new_empty(*_selected_shape(args, length), size),)

    def forward(self, kernels: ModuleType, args: _EmbedArgs, outputs: Tensors) -> None:
        patches = _patches(args, args.weight.shape[1], args.keep)
        _check_range("keep", args.keep, patches.total)
        kernels.embed(patches, args.weight, args.bias, args.pos, outputs[0])

    def formula(self, args: _EmbedArgs) -> Tensors:
        x, weight, bias, pos, keep, stride, start = args
        series = x[..., start:].to(weight.dtype)
        bias = None if bias is None else bias.to(weight.dtype)
        return (reference.patch_embed(series, weight, bias, pos, stride=stride, keep=keep),)

    def backward(
        self,
        kernels: ModuleType,
        args: _EmbedArgs,
        outputs: Tensors,
        grads: Tensors,
        wanted: list[str],
    ) -> dict[str, Tensor]:
        size, length = args.weight.shape
        patches = _patches(args, length, args.keep)
        grad, summed = grads[0].reshape(-1, size), [name for name in wanted if name != "x"]
        found = kernels.embed_backward(patches, args.weight, grad, summed) if summed else {}
        if "x" in wanted:
            with torch.autocast(grad.device.type, enabled=False):
                dpatches = grad @ args.weight
            found["x"] = _fold(kernels, patches, None, dpatches, 1.0).reshape(args.x.shape)
        return found


class _LossArgs(NamedTuple):
    pred: Tensor
    x: Tensor
    hide: Tensor
    valid: Tensor | None
    stride: int
    start: int

    def operands(self) -> tuple[Patches, Tensor, Tensor | None]:
        length = self.pred.shape[-1]
        valid = None if self.valid is None else _as_rows(self.valid.expand(self.x.shape), self.x)
        return _patches(self, length, self.hide), self.pred.reshape(-1, length), valid


class _Loss(KernelOp[_LossArgs]):
    family = "patches"

    def allocate(self, args: _LossArgs, backend: str) -> Tensors:
        mean = args.x.new_empty((), dtype=torch.float32)
        return mean, torch.empty_like(mean)  # and the count

    def is_empty(self, args: _LossArgs, out: Tensor) -> bool:
        return args.pred.numel() == 0

    def forward(self, kernels: ModuleType, args: _LossArgs, outputs: Tensors) -> None:
        patches, pred, valid = args.operands()
        _check_range("hide", args.hide, patches.total)
        kernels.loss(patches, pred, valid, *outputs)

    def formula(self, args: _LossArgs) -> Tensors:
        pred, x, hide, valid, stride, start = args
        valid = None if valid is None else valid.expand(x.shape)[..., start:]
        return (reference.patch_loss(pred, x[..., start:], hide, stride=stride, valid=valid),)

    def backward(
        self,
        kernels: ModuleType,
        args: _LossArgs,
        outputs: Tensors,
        grads: Tensors,
        wanted: list[str],
    ) -> dict[str, Tensor]:
        patches, pred, valid = args.operands()
        dpred = pred.new_empty(pred.shape)
        kernels.loss_backward(patches, pred, valid, grads[0] / outputs[1], dpred)
        found = {"pred": dpred.view(args.pred.shape)}
        if "x" in wanted:
            found["x"] = _fold(kernels, patches, None, dpred, -1.0).reshape(args.x.shape)
        return found


_unfold = _Unfold("patchify", _UnfoldArgs)
_embed = _Embed("patch_embed", _EmbedArgs)
_loss = _Loss("patch_loss", _LossArgs)


def _check_grid(x: Tensor, length: int, stride: int | None, align: str) -> tuple[int, int, int]:
    """The stride, the first step and the number of patches."""
    stride = length if stride is None else stride
    if not (type(length) is type(stride) is int and length > 0 and stride > 0):
        checks.check_int("patch_len", length, 1)
        checks.check_int("stride", stride, 1)
        length, stride = checks.plain_int(length), checks.plain_int(stride)
    if align not in ("start", "end"):
        raise checks.invalid("align", '"start" or "end"', align)
    if x.ndim == 0 or x.shape[-1] < length:
        raise checks.invalid("x", f"[..., T] with T at least the patch length, {length}", x)
    steps = x.shape[-1]
    return stride, first_step(steps, length, stride, align), _count(steps, length, stride)


def _check_index(name: str, index: Any, x: Tensor) -> Any:
    """The index as int64, or None."""
    if index is None:
        return None
    checks.check_tensor(name, index, x)
    if index.dtype not in _INDEX_TYPES or not index.ndim:
        raise checks.invalid(name, "integer patch numbers [..., K]", index)
    checks.check_broadcasts(name, index, (*x.shape[:-1], index.shape[-1]), "[..., K]")
    return narrow(index, torch.int64)


def _backend(x: Tensor, *others: Tensor | None, least: int = _LEAST) -> str:
    return "reference" if is_small(x, least) else backend_for(x, *others)


class _InRange:
    """Around a formula. Its own ops refuse a patch number out of range, but do not name it."""

    def __init__(self, total: int, **indices: Tensor | None) -> None:
        self.total, self.indices = total, indices

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: type | None, *details: object) -> None:
        if failure is not None:
            for name, index in self.indices.items():
                _check_range(name, index, self.total)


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
    """Cuts `[..., T]` into `[..., N, patch_len]`, with the values of `x.unfold`.

    Args:
        stride: between patches; `patch_len` by default.
        keep: patch numbers `[..., K]`. Only these are returned, in this order.
        hide: patch numbers `[..., K]`. These are filled with `fill`.
        align: "end" drops the oldest steps that fill no patch, instead of the newest.
    """
    checks.check_float("x", x)
    stride, start, total = _check_grid(x, patch_len, stride, align)
    checks.check_number("fill", fill)
    backend = _backend(x, least=_LEAST_TO_UNFOLD)
    keep = _check_index("keep", keep, x)
    hide = _check_index("hide", hide, x)
    if backend == "reference":
        with _InRange(total, keep=keep, hide=hide):
            return reference.patchify(
                x, patch_len, stride, keep=keep, hide=hide, fill=fill, align=align
            )
    length = checks.plain_int(patch_len)
    args = _UnfoldArgs(widen(backend, x), keep, hide, length, stride, start, float(fill))
    return narrow(_unfold(backend, args)[0], x.dtype)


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
    """`linear(patchify(x, keep=keep), weight, bias) + pos[keep]`, reading only the kept patches.

    `weight` is `[D, patch_len]`, `bias` `[D]` and `pos` `[N, D]`; the result is `[..., K, D]`.
    """
    checks.check_float("x", x)
    checks.check_float("weight", weight, x)
    if weight.ndim != 2 or weight.shape[1] == 0:
        raise checks.invalid("weight", "of shape [D, patch_len]", weight)
    size, length = weight.shape
    stride, start, total = _check_grid(x, length, stride, align)
    dtype = autocast_dtype(x)
    if weight.dtype != x.dtype and autocast_dtype(weight) != dtype:
        raise checks.invalid("weight", f"of x's dtype, {x.dtype}", weight)
    if bias is not None:
        checks.check_float("bias", bias, x)
        checks.check_shape("bias", bias, (size,), "[D]")
    if pos is not None:
        checks.check_float("pos", pos, x)
        checks.check_shape("pos", pos, (total, size), "[patches, D]")
    backend = _backend(x, weight, bias, pos)
    keep = _check_index("keep", keep, x)
    if backend == "reference":
        bias = None if bias is None else narrow(bias, weight.dtype)
        with _InRange(total, keep=keep):
            return reference.patch_embed(
                x, weight, bias, pos, stride=stride, keep=keep, align=align
            )
    x, weight = widen(backend, x), widen(backend, narrow(weight, dtype))
    args = _EmbedArgs(x, weight, widen(backend, bias), widen(backend, pos), keep, stride, start)
    return narrow(_embed(backend, args)[0], dtype)


def patch_loss(
    pred: Tensor,
    x: Tensor,
    hide: Tensor,
    *,
    stride: int | None = None,
    valid: Tensor | None = None,
    align: str = "start",
) -> Tensor:
    """The mean absolute error of `pred` `[..., K, patch_len]` against the patches `hide` of `x`.

    Only steps where `valid` (bool, `[..., T]`) is true count; with none the loss is 0. The result
    is a scalar, in fp32 for half-precision inputs.
    """
    checks.check_float("x", x)
    checks.check_float("pred", pred, x)
    checks.check_tensor("hide", hide)
    if pred.ndim < 2 or pred.shape[-1] == 0:
        raise checks.invalid("pred", "of shape [..., K, patch_len]", pred)
    stride, start, total = _check_grid(x, pred.shape[-1], stride, align)
    backend = _backend(pred if pred.dtype == torch.float64 else x, pred, x)
    hide = _check_index("hide", hide, x)
    shape = (*x.shape[:-1], hide.shape[-1], pred.shape[-1])
    checks.check_shape("pred", pred, shape, "[..., K, patch_len]")
    if valid is not None:
        checks.check_tensor("valid", valid, x)
        if valid.dtype != torch.bool:
            raise checks.invalid("valid", "a bool tensor", valid)
        checks.check_broadcasts("valid", valid, x.shape, "x's shape")
    if backend == "reference":
        with _InRange(total, hide=hide):
            return reference.patch_loss(pred, x, hide, stride=stride, valid=valid, align=align)
    args = _LossArgs(widen(backend, pred), widen(backend, x), hide, valid, stride, start)
    return _loss(backend, args)[0]
