"""Forecasting: its runs, their training, their scores and `Forecaster`."""

from .forecaster import Forecaster

__all__ = ["Forecaster"]
