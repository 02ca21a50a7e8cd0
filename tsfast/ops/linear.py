"""`F.linear` by whichever is fastest: MKL, oneDNN or the fused kernel."""

from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .bridge import KernelOp, Tensors
from .dense import dense, suits_dense
from .routing import MKL_IS_SLOW, backend_for, is_exporting, launchers

# Fewer products than this do not repay the longer start of a call from Python. A weight takes as
# long to fetch as it takes to multiply with _FETCH_IN_ROWS rows.
_LEAST_WORK, _FETCH_IN_ROWS = 2**22, 16
_LEAST_WIDTH = 48  # of a product that suits the libraries' tiles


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


def _is_large(x: Tensor, weight: Tensor) -> bool:
    return x.numel() * weight.shape[0] + _FETCH_IN_ROWS * weight.numel() >= _LEAST_WORK


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    if not (MKL_IS_SLOW and x.is_cpu and x.dtype == weight.dtype == torch.float32):
        return False
    if x.is_nested or x.ndim < 2 or not x.numel() or x.shape[-1] != weight.shape[1]:
        return False
    wide = min(weight.shape) >= _LEAST_WIDTH
    return wide and _is_large(x, weight) and not torch.is_autocast_enabled("cpu")


def by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _linear("numba", _Args(x, weight, bias))[0]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not x.is_cpu or is_exporting() or weight.ndim != 2 or not _is_large(x, weight):
        return F.linear(x, weight, bias)
    onednn = suits_onednn(x, weight) and backend_for(x, weight, bias) == "numba"
    # The kernel matches oneDNN in the forward pass, and beats it in the backward pass.
    wins = torch.is_grad_enabled() if onednn else MKL_IS_SLOW or min(weight.shape) < _LEAST_WIDTH
    if wins and suits_dense(x, weight.numel(), weight, bias):
        return dense(x, weight, bias)
    return by_onednn(x, weight, bias) if onednn else F.linear(x, weight, bias)
