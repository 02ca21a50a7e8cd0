"""Custom kernels for time-series Transformers.

Names load on first use, so that importing the package, or asking for help, costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ._registration import register_with_transformers
from .version import __version__ as __version__

if TYPE_CHECKING:
    from . import distributed, models, nn, reference
    from .adapters import conversion_report, convert, load_converted
    from .forecasting import Forecaster
    from .ops.attention import attention, attention_weights
    from .ops.ema import ema
    from .ops.masks import sample_mask
    from .ops.patches import patch_embed, patch_loss, patchify
    from .ops.routing import use_backend
    from .ops.smoothing import holt, moving_average

__all__ = [
    "Forecaster",
    "attention",
    "attention_weights",
    "conversion_report",
    "convert",
    "distributed",
    "ema",
    "holt",
    "load_converted",
    "models",
    "moving_average",
    "nn",
    "patch_embed",
    "patch_loss",
    "patchify",
    "reference",
    "sample_mask",
    "use_backend",
]
_PACKAGES = ("distributed", "models", "nn", "reference")
_HOMES = {  # the others are ops
    "Forecaster": ".forecasting",
    **dict.fromkeys(("conversion_report", "convert", "load_converted"), ".adapters"),
}

register_with_transformers()


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f".{name}", __name__)
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value = getattr(
        importlib.import_module(_HOMES.get(name, ".ops"), __name__), name
    )
    return value


def __dir__() -> list[str]:
    return __all__
