"""Tables with one series a row, as windows."""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
import torch

from ..data.samples import Samples
from ..data.series import Series
from ..data.splits import Scaler
from ..data.windows import Store, Windows
from ..training.runs import Run
from ..training.team import Team

_HELD_OUT = 5  # one series in so many, of each class, serves validation


def fingerprint(samples: Samples) -> str:
    return hashlib.sha256(samples.values.tobytes() + repr(samples.labels).encode()).hexdigest()[:16]


def fit_scalers(samples: Samples) -> dict[str, Scaler]:
    """One scaler serves all rows."""
    everything = Series(samples.values.reshape(-1, 1), pd.RangeIndex(samples.values.size))
    return {"": Scaler.of(everything, ["the series"])}


def held_out(samples: Samples, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows for training and for validation, with each class in both as far as it has enough."""
    labels = pd.Series(samples.labels).sample(frac=1, random_state=seed % 2**32)
    held = labels.groupby(labels).cumcount() % _HELD_OUT == 1
    if not held.any():
        raise ValueError(
            f"no label in the column {samples.label_column!r} occurs twice; "
            "name the right one with --label"
        )
    return np.sort(labels.index[~held]), np.sort(labels.index[held])


def as_windows(
    run: Run,
    values: np.ndarray,
    groups: Iterable[Iterable[int]],
    team: Team,
    classes: Sequence[int] | None = None,
) -> list[Windows]:
    """The rows of each group. `classes` are the targets of all rows."""
    count, steps = values.shape
    series = [Series(row[:, None], pd.RangeIndex(steps)) for row in values]
    store = Store(series, [run.scalers[""]] * count, team.device)
    labels = None if classes is None else torch.tensor(classes, device=team.device)
    return [
        Windows(store, [(int(row), 0, steps) for row in rows], steps, 0, labels) for rows in groups
    ]
