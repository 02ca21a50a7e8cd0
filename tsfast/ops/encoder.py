"""The steps between an encoder layer's matrix products, each fused with its dropout.

They serve the block, whose callers have checked their arguments. No mask is stored.
"""

from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast_kernels.block import AddNorm
from tsfast_kernels.dropout import ACTIVATIONS

from ..reference import encoder as reference
from ..reference.dropout import draw_seed
from . import checks
from .bridge import KernelOp, Tensors, narrow, widen
from .routing import step_backend

MAX_NORM_SIZE = 16384  # a GPU program holds a whole row
# Numbers from which on a CPU kernel repays its launch. torch's dropout and RMSNorm are slow.
_LEAST_WITH_DROPOUT, _LEAST_FOR_RMS, _LEAST = 2**11, 2**12, 2**15
_LEAST_ROW = 64  # shorter rows leave lanes idle


def _rows(x: Tensor) -> Tensor:
    """Results of matrix products are contiguous already; an expanded gradient is not."""
    return x.contiguous().view(-1, x.shape[-1])


class _ActivationArgs(NamedTuple):
    x: Tensor
    seed: Tensor | None
    p: float
    function: int  # its place in ACTIVATIONS


class _Activation(KernelOp[_ActivationArgs]):
    family = "encoder"

    def allocate(self, args: _ActivationArgs, backend: str) -> Tensors:
        return (args.x.new_empty(args.x.shape),)

    def forward(self, kernels: ModuleType, args: _ActivationArgs, outputs: Tensors) -> None:
        kernels.activation(_rows(args.x), None, *args[1:], outputs[0])

    def formula(self, args: _ActivationArgs) -> Tensors:
        activated = reference.activate(args.x, ACTIVATIONS[args.function])
        return (reference.dropped(activated, args.p, args.seed),)

    def unread(self, args: _ActivationArgs, backend: str, wanted: list[str]) -> tuple[str, ...]:
        return ("out",) if args.function else ("out", "x")

    def backward(
        self,
        kernels: ModuleType,
        args: _ActivationArgs,
        outputs: Tensors,
        grads: Tensors,
        wanted: list[str],
    ) -> dict[str, Tensor]:
        dx = args.x.new_empty(args.x.shape)
        grad = _rows(grads[0])
        # Dropout alone is its own transpose.
        kernels.activation(
            *((_rows(args.x), grad) if args.function else (grad, None)), *args[1:], dx
        )
        return {"x": dx}


def _as_rows(args: AddNorm) -> AddNorm:
    x, residual, weight, bias, *others = args
    x, bias = None if x is None else _rows(x), None if bias is None else bias.contiguous()
    return AddNorm._make((x, _rows(residual), weight.contiguous(), bias, *others))


class _AddNorm(KernelOp[AddNorm]):
    """The backward pass normalises again, which is cheaper than writing and reading the result."""

    family = "encoder"

    def allocate(self, args: AddNorm, backend: str) -> Tensors:
        return (args.residual.new_empty(args.residual.shape),)

    def forward(self, kernels: ModuleType, args: AddNorm, outputs: Tensors) -> None:
        kernels.add_norm(_as_rows(args), outputs[0])

    def formula(self, args: AddNorm) -> Tensors:
        x, residual, weight, bias, seed, p, eps, centres = args
        total = residual if x is None else residual + reference.dropped(x, p, seed)
        return (reference.normalised(total, weight, bias, eps, centres),)

    def backward(
        self,
        kernels: ModuleType,
        args: AddNorm,
        outputs: Tensors,
        grads: Tensors,
        wanted: list[str],
    ) -> dict[str, Tensor]:
        x, residual = args.x, args.residual
        dresidual = residual.new_empty(residual.shape)
        # Without dropout the two gradients are equal.
        differs = x is not None and (args.seed is not None or x.dtype != residual.dtype)
        dx = x.new_empty(x.shape) if x is not None and differs and "x" in wanted else None
        dweight, dbias = kernels.add_norm_backward(_as_rows(args), _rows(grads[0]), dx, dresidual)
        found = {"residual": dresidual, "weight": dweight, "bias": dbias}
        return found | {"x": dresidual if dx is None else dx}


_activation = _Activation("activation_dropout", _ActivationArgs)
_add_norm = _AddNorm("dropout_add_norm", AddNorm)


def _torchs_dropout(x: Tensor, p: float) -> Tensor:
    return F.dropout(x, p) if p else x


def activation_dropout(x: Tensor, p: float, activation: str = "identity") -> Tensor:
    """`dropout(f(x))`, where f is "identity", "relu" or "gelu"."""
    if activation == "identity" and p == 0:
        return x
    backend = step_backend(x, least=_LEAST_WITH_DROPOUT if p else _LEAST)
    if backend == "torch":
        return _torchs_dropout(reference.activate(x, activation), p)
    if backend == "reference":
        return reference.activation_dropout(x, p, activation)
    args = _ActivationArgs(
        widen(backend, x), draw_seed(p, x.device), float(p), ACTIVATIONS.index(activation)
    )
    return narrow(_activation(backend, args)[0], x.dtype)


def dropout(x: Tensor, p: float) -> Tensor:
    """`F.dropout`, for any shape. Like it, it keeps the order of the dimensions in memory."""
    if p == 0 or x.is_nested or x.layout != torch.strided or x.numel() == 0:
        return F.dropout(x, p)
    if not x.is_contiguous():
        order = x.dim_order()
        back = [order.index(dim) for dim in range(x.ndim)]
        return dropout(x.permute(order).contiguous(), p).permute(back)
    if x.ndim and x.shape[-1] >= _LEAST_ROW:
        return activation_dropout(x, p)
    row = 1
    for size in reversed(x.shape):
        row *= size if row < _LEAST_ROW else 1
    return activation_dropout(x.view(-1, row), p).view(x.shape)


def dropout_add_norm(
    x: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    p: float,
    eps: float,
    centres: bool = True,
) -> Tensor:
    """`norm(residual + dropout(x))` over the last dimension, in the type that torch gives.

    The norm is LayerNorm if it `centres`, else RMSNorm. Without `x` it stands alone.
    """
    size = residual.shape[-1]
    least = _LEAST_WITH_DROPOUT if p else _LEAST if centres else _LEAST_FOR_RMS
    beyond = f"normalises at most {MAX_NORM_SIZE} numbers" if size > MAX_NORM_SIZE else None
    backend = step_backend(residual, x, weight, bias, least=least, beyond=beyond)
    if backend == "torch":
        total = residual if x is None else residual + _torchs_dropout(x, p)
        if centres:
            return F.layer_norm(total, (size,), weight, bias, eps)
        return reference.normalised(_in_norms_type(total, total.dtype), weight, bias, eps, False)
    for name, vector in (("the norm's weight", weight), ("the norm's bias", bias)):
        if vector is not None:
            checks.check_float(name, vector, residual)
            checks.check_shape(name, vector, (size,), "[width]")
    residual = _in_norms_type(residual, residual.dtype if x is None else x.dtype)
    if backend == "reference":
        return reference.dropout_add_norm(x, residual, weight, bias, p, eps, centres)
    tensors = widen(backend, x), widen(backend, residual), widen(backend, weight)
    seed = draw_seed(p, residual.device)
    args = AddNorm(*tensors, widen(backend, bias), seed, float(p), float(eps), centres)
    return narrow(_add_norm(backend, args)[0], residual.dtype)


def _in_norms_type(residual: Tensor, other: torch.dtype) -> Tensor:
    """Autocast runs norms in fp32 on a GPU, and leaves them alone on a CPU."""
    dtype = torch.promote_types(residual.dtype, other)
    if residual.is_cuda and torch.is_autocast_enabled("cuda"):
        dtype = torch.promote_types(dtype, torch.float32)
    return narrow(residual, dtype)
