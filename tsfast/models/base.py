"""What puts a plain twin on kernels."""

from typing import Any

from torch import Tensor

from ..nn import TransformerEncoderLayer
from ..nn.parts import project


class OnKernels:
    layer_type: Any = TransformerEncoderLayer

    def project(self, layer: Any, x: Tensor) -> Tensor:
        return project(layer, x)
