"""One training loop for all models, with metrics, stored runs and `Forecaster`."""

from .forecaster import Forecaster

__all__ = ["Forecaster"]
