"""`F.linear` through the faster of the two matrix libraries inside torch."""

from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .bridge import KernelOp, Tensors
from .dense import dense, suits_dense
from .routing import MKL_IS_SLOW, backend_for, launchers

# Smaller products do not repay oneDNN's longer start.
_LEAST_ROWS, _LEAST_WIDTH, _LEAST_WORK = 128, 48, 2**23
_LEAST_FOR_KERNEL = 2**21


class _Args(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None


class _Linear(KernelOp[_Args]):
    family = "linear"

    def allocate(self, args: _Args, backend: str) -> Tensors:
        return (args.x.new_empty(*args.x.shape[:-1], args.weight.shape[0]),)

    def run(self, args: _Args, backend: str) -> Tensors:
        """The library brings its own output."""
        return (launchers(backend, self.family).forward(*args),)

    def formula(self, args: _Args) -> Tensors:
        return (F.linear(*args),)

    def backward(
        self, kernels: ModuleType, args: _Args, outputs: Tensors, grads: Tensors, wanted: list[str]
    ) -> dict[str, Tensor]:
        return kernels.backward(args.x, args.weight, grads[0], wanted)


_linear = _Linear("linear", _Args)


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    if not (MKL_IS_SLOW and x.is_cpu and x.dtype == weight.dtype == torch.float32):
        return False
    outputs, inputs = weight.shape
    if x.is_nested or x.shape[-1] != inputs or min(outputs, inputs) < _LEAST_WIDTH:
        return False
    large = x.numel() >= max(_LEAST_ROWS * inputs, _LEAST_WORK // outputs)
    return large and not torch.is_autocast_enabled("cpu")


def by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _linear("numba", _Args(x, weight, bias))[0]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.numel() * weight.shape[0] >= _LEAST_FOR_KERNEL and suits_dense(
        x, weight.numel(), weight, bias
    ):
        return dense(x, weight, bias)
    if x.is_cpu and backend_for(x, weight, bias) == "numba" and suits_onednn(x, weight):
        return by_onednn(x, weight, bias)
    return F.linear(x, weight, bias)
