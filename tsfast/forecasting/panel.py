"""Series as forecasters read them: without the effects of known inputs, and with their floors."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..data.series import Series
from ..data.splits import Scaler
from ..data.windows import Batch, Store
from .known import Effects, inputs_of

_NEVER = 2**62
_SCANNED_ROWS = 2**16


def first_negatives(values: np.ndarray) -> np.ndarray:
    """The row of each column's first negative value."""
    rows = np.full(values.shape[1], _NEVER)
    for start in range(0, len(values), _SCANNED_ROWS):
        negative = values[start : start + _SCANNED_ROWS] < 0
        if negative.any():
            rows = np.minimum(rows, np.where(negative.any(0), start + negative.argmax(0), _NEVER))
    return rows


def signed_columns(series: Series) -> list[int]:
    return np.flatnonzero(first_negatives(series.values) < _NEVER).tolist()


def past_of(batch: Batch) -> Tensor:
    """The input with NaN for what is missing. A column with no value keeps its older one."""
    if batch.observed is None:
        return batch.x
    observed = batch.observed[:, : batch.x.shape[1]]
    return torch.where(observed | ~observed.any(1, keepdim=True), batch.x, torch.nan)


def truth_of(batch: Batch) -> Tensor:
    """The targets to learn from; NaN where they are missing, or their whole input is."""
    if batch.observed is None:
        return batch.y
    before, after = batch.observed.split([batch.x.shape[1], batch.y.shape[1]], 1)
    return torch.where(after & before.any(1, keepdim=True), batch.y, torch.nan)


class Panel(Store):
    def __init__(
        self,
        series: Sequence[Series],
        scalers: Sequence[Scaler],
        device: torch.device,
        calendar: bool = False,
        effects: Effects | None = None,
        signed: Mapping[str, list[int]] | None = None,
    ) -> None:
        """`signed` names the columns of each series that were negative in other data."""
        self.originals, self._effects = series, None
        self.means, self.scales = (np.stack(part) for part in zip(*scalers, strict=True))
        negatives = np.stack([first_negatives(one.values) for one in series])
        for number, one in enumerate(series if signed else ()):
            negatives[number, (signed or {}).get(one.key, [])] = -1
        self._first_negatives = torch.from_numpy(negatives).to(device)
        self._zeros = torch.from_numpy(-self.means / self.scales).float().to(device)
        if effects is not None:
            adjusted, scaled = [], []
            for one, scaler in zip(series, scalers, strict=True):
                effect = effects.on(one, scaler, np.asarray(inputs_of(one)))
                adjusted.append(dataclasses.replace(one, values=one.values - effect))
                scaled.append(effect / scaler.scale)
            series = adjusted
            self._effects = torch.from_numpy(np.concatenate(scaled)).float().to(device)
        super().__init__(series, scalers, device, calendar)
        self._firsts = self.firsts.to(device)

    def floor(self, batch: Batch) -> Tensor:
        """`[B, C]`: zero, scaled, for a column that has not been negative so far; or -inf."""
        assert batch.origin is not None
        unsigned = batch.origin[:, None] <= self._first_negatives[batch.series]
        return torch.where(unsigned, self._zeros[batch.series], -torch.inf)

    def effect(self, batch: Batch) -> Tensor | float:
        """Of the known inputs, on the batch's targets."""
        if self._effects is None:
            return 0.0
        rows = self._rows(batch, torch.arange(batch.y.shape[1], device=self.device))
        return self._effects[rows.clamp(max=len(self._effects) - 1)]

    def _rows(self, batch: Batch, steps: Tensor) -> Tensor:
        assert batch.origin is not None
        return (self._firsts[batch.series] + batch.origin)[:, None] + steps

    def seasonal_repeat(self, batch: Batch, season: int, horizon: int) -> Tensor:
        """From the series itself, whatever the lookback. Before its start, the last value."""
        assert batch.origin is not None
        steps = torch.arange(horizon, device=self.device) % season - season
        rows = self._rows(batch, torch.where(batch.origin[:, None] + steps < 0, -1, steps))
        values = self.take(rows)[0]
        return values if self._effects is None else values + self._effects[rows]

    def in_units(self, scaled: Tensor, series: Tensor) -> np.ndarray:
        """`[..., B, T, C]`, in fp64."""
        own = series.cpu().numpy()
        return scaled.cpu().numpy() * self.scales[own, None] + self.means[own, None]
