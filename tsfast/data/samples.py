"""Tables with one series a row and a label column, as in the UCR archive."""

from typing import NamedTuple

import numpy as np

from .files import Source, read_sheet
from .series import label_text, require_columns

_LABEL_NAMES = ("label", "class", "target", "y")


class Samples(NamedTuple):
    values: np.ndarray  # [series, steps], NaN where missing
    labels: list[str] | None
    label_column: str | None


def read_samples(
    source: Source, label: str | None, decimal: str | None, steps: int | None = None
) -> Samples:
    """The label column is by default one named like one, or else the first.

    A table that is exactly `steps` wide has none.
    """
    sheet = read_sheet(source, decimal)
    names = list(sheet.frame.columns)
    if len(names) == steps:
        return Samples(np.stack([sheet.numbers(name) for name in names], 1), None, None)
    if steps is not None and len(names) != steps + 1:
        raise ValueError(
            f"each row must hold {steps} steps, and perhaps a label; got {len(names)} columns"
        )
    if len(names) < 3:
        raise ValueError(f"each row must hold a label and a series; got {len(names)} columns")
    label = label or next((name for name in names if name.lower() in _LABEL_NAMES), names[0])
    require_columns(names, [label])
    if (blank := sheet.frame[label].isna()).any():
        raise ValueError(f"{sheet.place(blank.idxmax(), label)}: the label is missing")
    labels = (
        sheet.numbers(label).tolist() if sheet.parse(label).notna().all() else sheet.frame[label]
    )
    values = np.stack([sheet.numbers(name) for name in names if name != label], 1)
    return Samples(values, [label_text(value) for value in labels], label)
