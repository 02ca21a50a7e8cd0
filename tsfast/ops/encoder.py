"""The steps between an encoder layer's matrix products, each fused with its dropout.

They serve `nn.TransformerEncoderLayer`, which has checked their arguments. No mask is stored.
"""

from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from tsfast_kernels.dropout import ACTIVATIONS

from ..reference import encoder as reference
from ..reference.dropout import draw_seed
from .backends import backend_for
from .bridge import KernelOp, Tensors, narrow, widen

MAX_NORM_SIZE = 16384  # a GPU program holds a whole row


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
    backend = backend_for(x)
    if backend == "reference":
        return reference.activation_dropout(x, p, activation)
    args = _ActivationArgs(
        widen(backend, x), draw_seed(p, x.device), float(p), ACTIVATIONS.index(activation)
    )
    return narrow(_activation(backend, args)[0], x.dtype)


def dropout_add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, p: float, eps: float
) -> Tensor:
    """`layer_norm(residual + dropout(x))` over the last dimension, in `residual`'s dtype."""
    backend = backend_for(residual)
    if backend == "reference":
        return reference.dropout_add_norm(x, residual, weight, bias, p, eps)
    tensors = widen(backend, x), widen(backend, residual), widen(backend, weight)
    args = _NormArgs(*tensors, widen(backend, bias), draw_seed(p, x.device), float(p), float(eps))
    return narrow(_add_norm(backend, args)[0], residual.dtype)
