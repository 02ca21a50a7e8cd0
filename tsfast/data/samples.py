"""Tables with one series a row and a label column, as in the UCR archive."""

from typing import NamedTuple

import numpy as np

from .files import Source, read_sheet
from .grid import counted
from .options import Spelling
from .series import label_text, listed
from .sheet import Column

_LABEL_NAMES = ("label", "class", "target", "y")


class Samples(NamedTuple):
    values: np.ndarray  # [series, steps], NaN where missing
    labels: list[str] | None
    label_column: str | None

    def summary(self) -> str:
        """One line on what was understood."""
        series, steps = self.values.shape
        text = f"{series:,} series of {counted(steps, 'step')}, one a row"
        if self.labels is None:
            return f"{text}; no labels"
        return f"{text}; labels {listed(sorted(set(self.labels)))} in column {self.label_column!r}"


def _labels(column: Column) -> list[str]:
    """Numbers in one spelling, so that 2 and 2.0e+00 are one class."""
    labels = column.filled("the label").to_pylist()
    if column.holds_numbers and not any(label.isalpha() for label in labels):
        numbers, _ = column.parse()
        labels = numbers.tolist() if np.isfinite(numbers).all() else labels
    return list(map(label_text, labels))


def read_samples(
    source: Source, label: str | None, spelling: Spelling, steps: int | None = None
) -> Samples:
    """The label column is by default one named like one, or else the first.

    A table that is exactly `steps` wide has none.
    """
    sheet = read_sheet(source, spelling)
    names = list(sheet.columns)
    if len(names) == steps:
        return Samples(sheet.numbers(names), None, None)
    if steps is not None and len(names) != steps + 1:
        raise ValueError(
            f"each row must hold {steps} steps, and perhaps a label; got {len(names)} columns"
        )
    if len(names) < 3:
        raise ValueError(f"each row must hold a label and a series; got {len(names)} columns")
    label = label or next((name for name in names if name.lower() in _LABEL_NAMES), names[0])
    labels = _labels(*sheet.pick([label]))
    return Samples(sheet.numbers([name for name in names if name != label]), labels, label)
