"""`convert`, and for each family of models a file that maps its weights onto the block."""

from .conversion import convert
from .loading import load_converted
from .report import conversion_report

__all__ = ["conversion_report", "convert", "load_converted"]
