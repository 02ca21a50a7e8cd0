"""`F.linear` through the faster of the two matrix libraries inside torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .backends import backend_for

# F.linear calls MKL, which reaches under half the peak of AMD's AVX-512 processors. A convolution
# of width 1 is the same product, and goes to oneDNN, which reaches it.
_MKL_IS_SLOW = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))
)
# Smaller products do not repay oneDNN's longer start.
_LEAST_ROWS, _LEAST_WIDTH, _LEAST_WORK = 128, 48, 2**23


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, inputs = weight.shape
    if (
        not (_MKL_IS_SLOW and x.is_cpu and x.dtype == weight.dtype == torch.float32)
        or backend_for(x) != "numba"
        or min(outputs, inputs) < _LEAST_WIDTH
        or x.shape[-1] != inputs
        or x.numel() < max(_LEAST_ROWS * inputs, _LEAST_WORK // outputs)
        or torch.is_autocast_enabled("cpu")
    ):
        return F.linear(x, weight, bias)
    image = x.reshape(1, -1, 1, inputs).permute(0, 3, 1, 2)
    out = F.conv2d(image, weight.reshape(outputs, 1, 1, inputs).permute(0, 3, 1, 2), bias)
    return out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], outputs)
