"""`F.linear` through the faster of the two matrix libraries inside torch."""

from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .backends import backend_for, launchers
from .bridge import KernelOp, Tensors

# F.linear calls MKL, which reaches under half the peak of AMD's AVX-512 processors. oneDNN, which
# torch also holds, comes close to it.
MKL_IS_SLOW = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
)
# Smaller products do not repay oneDNN's longer start.
_LEAST_ROWS, _LEAST_WIDTH, _LEAST_WORK = 128, 48, 2**23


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

    def backward(
        self, kernels: ModuleType, args: _Args, outputs: Tensors, grads: Tensors, wanted: list[str]
    ) -> dict[str, Tensor]:
        return kernels.backward(args.x, args.weight, grads[0], wanted)


_linear = _Linear("linear", _Args)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, inputs = weight.shape
    if (
        not (MKL_IS_SLOW and x.is_cpu and x.dtype == weight.dtype == torch.float32)
        or backend_for(x) != "numba"
        or min(outputs, inputs) < _LEAST_WIDTH
        or x.shape[-1] != inputs
        or x.numel() < max(_LEAST_ROWS * inputs, _LEAST_WORK // outputs)
        or torch.is_autocast_enabled("cpu")
    ):
        return F.linear(x, weight, bias)
    return _linear("numba", _Args(x, weight, bias))[0]
