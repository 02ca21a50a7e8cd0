"""The models on kernels. Each has a plain twin of the same name in `tsfast.reference`."""

from .configs import EMAformerConfig, FreEformerConfig, Reconstruction, TSFormerConfig
from .emaformer import EMAformer
from .freeformer import FreEformer
from .tsformer import TSFormer, TSFormerClassifier, TSFormerForecaster

__all__ = [
    "EMAformer",
    "EMAformerConfig",
    "FreEformer",
    "FreEformerConfig",
    "Reconstruction",
    "TSFormer",
    "TSFormerClassifier",
    "TSFormerConfig",
    "TSFormerForecaster",
]
