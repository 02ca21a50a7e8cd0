"""The steps between an encoder layer's matrix products, each fused with its dropout.

They serve the block, whose callers have checked their arguments. No mask is stored.
"""

from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tsfast_kernels.dropout import ACTIVATIONS

from ..reference import encoder as reference
from ..reference.dropout import draw_seed
from .bridge import KernelOp, Tensors, narrow, widen
from .routing import step_backend

MAX_NORM_SIZE = 16384  # a GPU program holds a whole row
# Numbers from which on a CPU kernel repays its launch. torch's dropout is slow, its norms are not.
_LEAST_WITH_DROPOUT, _LEAST = 2**11, 2**15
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


class _NormArgs(NamedTuple):
    x: Tensor
    residual: Tensor
    weight: Tensor
    bias: Tensor | None
    seed: Tensor | None
    p: float
    eps: float


class _AddNorm(KernelOp[_NormArgs]):
    family = "encoder"

    def allocate(self, args: _NormArgs, backend: str) -> Tensors:
        like, shape = args.residual, args.residual.shape
        inverse_deviation = like.new_empty(shape[:-1], dtype=torch.float32)
        return like.new_empty(shape), like.new_empty(shape), inverse_deviation

    def forward(self, kernels: ModuleType, args: _NormArgs, outputs: Tensors) -> None:
        bias = None if args.bias is None else args.bias.contiguous()
        inputs = _rows(args.x), _rows(args.residual), args.weight.contiguous(), bias
        kernels.add_norm(*inputs, *args[4:], *outputs)

    def unread(self, args: _NormArgs, backend: str, wanted: list[str]) -> tuple[str, ...]:
        return ("out", "x", "residual")

    def backward(
        self,
        kernels: ModuleType,
        args: _NormArgs,
        outputs: Tensors,
        grads: Tensors,
        wanted: list[str],
    ) -> dict[str, Tensor]:
        dresidual = args.residual.new_empty(args.x.shape)
        # Without dropout the two gradients are equal, but a custom op may not return one twice.
        dx = args.x.new_empty(args.x.shape) if "x" in wanted else None
        inputs = _rows(grads[0]), args.weight.contiguous(), args.seed, args.p
        dweight, dbias = kernels.add_norm_backward(*inputs, *outputs[1:], dx, dresidual)
        found = {"residual": dresidual, "weight": dweight, "bias": dbias.clone()}
        return found if dx is None else found | {"x": dx}


_activation = _Activation("activation_dropout", _ActivationArgs)
_add_norm = _AddNorm("dropout_add_norm", _NormArgs)


def activation_dropout(x: Tensor, p: float, activation: str = "identity") -> Tensor:
    """`dropout(f(x))`, where f is "identity", "relu" or "gelu"."""
    if activation == "identity" and p == 0:
        return x
    backend = step_backend(x, least=_LEAST_WITH_DROPOUT if p else _LEAST)
    if backend == "torch":
        return F.dropout(reference.activate(x, activation), p)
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
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, p: float, eps: float
) -> Tensor:
    """`layer_norm(residual + dropout(x))` over the last dimension, in the type that torch gives."""
    size, least = x.shape[-1], _LEAST_WITH_DROPOUT if p else _LEAST
    beyond = f"normalises at most {MAX_NORM_SIZE} numbers" if size > MAX_NORM_SIZE else None
    backend = step_backend(residual, x, weight, bias, least=least, beyond=beyond)
    if backend == "torch":
        return F.layer_norm(residual + F.dropout(x, p), weight.shape, weight, bias, eps)
    dtype = torch.promote_types(x.dtype, residual.dtype)
    if residual.is_cuda and torch.is_autocast_enabled("cuda"):
        dtype = torch.promote_types(dtype, torch.float32)
    residual = narrow(residual, dtype)
    if backend == "reference":
        return reference.dropout_add_norm(x, residual, weight, bias, p, eps)
    tensors = widen(backend, x), widen(backend, residual), widen(backend, weight)
    args = _NormArgs(*tensors, widen(backend, bias), draw_seed(p, x.device), float(p), float(eps))
    return narrow(_add_norm(backend, args)[0], dtype)
