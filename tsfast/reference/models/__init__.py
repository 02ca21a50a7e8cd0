"""The models' plain twins: the parity oracle and the speed baseline.

Each is a forward pass of its own in ordinary PyTorch, with the exact shortcuts that its model
takes. It shares the model's config and state dict, and checks no input.
"""

from .emaformer import EMAformer
from .freeformer import FreEformer
from .tsformer import TSFormer, TSFormerClassifier, TSFormerForecaster

__all__ = ["EMAformer", "FreEformer", "TSFormer", "TSFormerClassifier", "TSFormerForecaster"]
