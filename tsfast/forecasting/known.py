"""What columns that are known in advance add to the targets.

The effect is taken out of the history before a model reads it, and put back on the forecast, so
it works with every model. It is linear in each known column, with bends at that column's thirds.
"""

from collections.abc import Sequence

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from ..data.series import Series
from ..data.splits import Scaler, fences

_FITTED_ROWS = 20_000
# Prior deviations of a slope, in deviations of the target over the known column's whole range.
_LINEAR_PRIOR, _BEND_PRIOR = 3.0, 1.0
_OWN_SHARE = 0.3  # of those, by which one series may differ from the others
_MOST_PERSISTENCE = 0.8

Matrix = list[list[float]]


def inputs_of(series: Series) -> np.ndarray | None:
    """`[T, K]`: the known columns, and last the holiday flag."""
    parts = [part for part in (series.known, series.holiday) if part is not None and part.size]
    return np.column_stack(parts).astype(np.float64) if parts else None


def _marks(inputs: np.ndarray) -> np.ndarray:
    """`[4, K]`: the median, the range, and the values below which a third and two thirds lie."""
    ranked, columns = np.sort(inputs, 0), np.arange(inputs.shape[1])
    last = np.maximum((~np.isnan(ranked)).sum(0) - 1, 0)
    median, low, high, *thirds = (
        np.nan_to_num(ranked[(last * share).astype(int), columns])
        for share in (1 / 2, 0, 1, 1 / 3, 2 / 3)
    )
    return np.stack([median, np.where(high > low, high - low, np.maximum(abs(median), 1)), *thirds])


def features(inputs: Tensor, marks: Tensor) -> Tensor:
    """`[..., T, K]` to `[..., T, 3 K]`. They are 0 at the median, which blanks count as."""
    median, span, low, high = (marks[..., n, None, :] for n in range(4))
    inputs = torch.where(inputs.isnan(), median, inputs)
    parts = inputs - median, (low - inputs).clamp(min=0), (inputs - high).clamp(min=0)
    return torch.cat([part / span for part in parts], -1)


class Effects(BaseModel):
    marks: dict[str, Matrix]  # by series
    slopes: dict[str, Matrix]  # by series, [3 K, C], in scaled targets
    shared: Matrix  # the slopes of a series that training never saw

    def on(self, series: Series, scaler: Scaler, inputs: np.ndarray) -> np.ndarray:
        """`[T, C]` in the data's units, for any `inputs` of that series."""
        marks = self.marks.get(series.key) or _marks(np.asarray(inputs_of(series)))
        own = features(torch.from_numpy(inputs), torch.from_numpy(np.asarray(marks))).numpy()
        return own @ np.array(self.slopes.get(series.key, self.shared)) * scaler.scale


def _evidence(x: np.ndarray, y: np.ndarray, precision: np.ndarray) -> np.ndarray:
    """The normal equations `[F, F + 1]` of one target, in units of its noise."""
    rows = np.column_stack([x, y])

    def solve(own: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        own = own[~np.isnan(own).any(1)]
        equations = own[:, :-1].T @ own
        slopes = np.linalg.solve(equations[:, :-1] + 1e-2 * precision, equations[:, -1])
        return equations, own[:, -1] - own[:, :-1] @ slopes

    _, errors = solve(rows)
    # Errors that persist would pass for the effect of any input that moves slowly.
    persistence = np.clip(
        errors[1:] @ errors[:-1] / (errors @ errors + 1e-12), 0, _MOST_PERSISTENCE
    )
    equations, errors = solve(rows[1:] - persistence * rows[:-1])
    noise = (errors @ errors + 0.1) / max(len(errors) - len(precision), 1)
    return equations / (2 * noise)  # each row is in two differences


def fit_effects(series: Sequence[Series], scalers: Sequence[Scaler], season: int) -> Effects | None:
    """Regresses changes from one season to the next, which level, trend and season drop out of."""
    if (first := inputs_of(series[0])) is None:
        return None
    count = first.shape[1]
    precision = np.diag(np.repeat([_LINEAR_PRIOR, _BEND_PRIOR, _BEND_PRIOR], count) ** -2.0)
    marks, evidence = {}, []
    for one, scaler in zip(series, scalers, strict=True):
        one = one[-_FITTED_ROWS:]
        inputs, (low, high) = np.asarray(inputs_of(one)), fences(one.values)
        marks[one.key] = _marks(inputs)
        x = features(torch.from_numpy(inputs), torch.from_numpy(marks[one.key])).numpy()
        y = np.where((one.values < low) | (one.values > high), np.nan, scaler.apply(one.values))
        lag = season if len(one) > 3 * season else 1
        x, y = x[lag:] - x[:-lag], y[lag:] - y[:-lag]
        evidence.append([_evidence(x, target, precision) for target in y.T])
    equations = np.array(evidence)  # [series, C, F, F + 1]
    gram, cross = equations[..., :-1], equations[..., -1:]
    shared = np.linalg.solve(gram.sum(0) + precision, cross.sum(0))
    own = np.linalg.solve(gram + precision / _OWN_SHARE**2, cross - gram @ shared) + shared
    return Effects(
        marks={key: part.tolist() for key, part in marks.items()},
        slopes={key: part[..., 0].T.tolist() for key, part in zip(marks, own, strict=True)},
        shared=shared[..., 0].T.tolist(),
    )
