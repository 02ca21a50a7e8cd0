"""Scoring each step from its past alone. See docs/training.md."""

import statistics
from typing import Annotated

import numpy as np
import pandas as pd
import torch
from pydantic import BaseModel, Field, FiniteFloat
from torch import Tensor

from ..data.series import Series
from ..data.windows import Store, Windows
from ..models import TSFormer
from ..training.runs import Run
from ..training.team import Team
from .novelty import LEAST_USUAL, USUAL, novelty
from .ridge import ridge

THRESHOLD = 1.6  # had the best F-score on series with generated faults
_RECENT = 128  # steps
_MOST_READ = 512  # steps that the correction reads
_MOST_WINDOWS, _MOST_NUMBERS = 4096, 2**22  # that it is fitted to
_WILD = 10  # standard deviations; a window with such a value would dominate the fit
_BATCH_NUMBERS = 2**15


def _past_patches(model: TSFormer) -> range:
    """The latest patches that end before the last one starts, as many as training shows."""
    config = model.config
    end = (model.patches - 1) * config.step - config.patch_len
    count = max(0, end // config.step + 1)
    shown = model.patches - round(config.mask_ratio * model.patches)
    return range(max(0, count - shown), count)


def _inputs_and_errors(model: TSFormer, x: Tensor) -> tuple[Tensor, Tensor]:
    """For windows `[B, T, C]`: what the correction reads, and the model's errors on the last patch.

    Both are `[B, C, steps]`, on the CPU, and the first does not depend on the last patch.
    """
    shown, numbers = _past_patches(model), torch.arange(model.patches, device=x.device)
    keep = numbers[shown.start : shown.stop].expand(len(x), x.shape[2], -1)
    hide = torch.cat([numbers[: shown.start], numbers[shown.stop :]]).expand(*keep.shape[:2], -1)
    restored = model(x, (keep, hide)).reconstruction[:, :, -1]
    past, actual = x.mT.tensor_split([-model.config.patch_len], 2)
    past = past[..., -_MOST_READ:]
    inputs = torch.cat([past, restored], 2) - past.mean(2, keepdim=True)
    return inputs.cpu(), (actual - restored).cpu()


def _beyond_recent(ratios: np.ndarray) -> np.ndarray:
    """What has been high for a while becomes usual, or a new regime would be flagged for days."""
    recent = pd.Series(ratios).rolling(_RECENT, min_periods=1).quantile(0.75).shift()
    return ratios / np.fmax(recent.to_numpy(), 1)


class Detector(BaseModel):
    """A linear correction of the model's forecasts, and each series' usual error after it."""

    usual_errors: dict[str, Annotated[FiniteFloat, Field(gt=0)]]
    bias: list[FiniteFloat]
    weight: list[list[FiniteFloat]]

    @torch.no_grad()
    def errors(self, model: TSFormer, store: Store) -> np.ndarray:
        """Each step's absolute error, the mean over columns. The first window's past has none."""
        (series,), lookback, patch_len = store.series, model.lookback, model.config.patch_len
        weight, bias = torch.tensor(self.weight), torch.tensor(self.bias)
        lead, columns = lookback - patch_len, series.values.shape[1]
        if bias.shape != (patch_len,) or weight.shape != (
            patch_len,
            min(lead, _MOST_READ) + patch_len,
        ):
            raise ValueError("the run is damaged: its detector does not fit its model")
        found = [torch.full((lead,), torch.nan)]
        starts = torch.arange(0, len(series) - lead, patch_len)
        for own in starts.split(max(1, _BATCH_NUMBERS // (lookback * columns))):
            # The last patch may reach past the end, where nothing is read or reported.
            rows = (own[:, None] + torch.arange(lookback)).clamp(max=len(series) - 1)
            x, observed, _ = store.take(rows)
            inputs, errors = _inputs_and_errors(model, x)
            errors = (errors - inputs @ weight.T - bias).abs()
            if observed is not None:
                errors[~observed[:, lead:].mT.cpu()] = torch.nan
            found.append(errors.nanmean(1).flatten())
        return torch.cat(found)[: len(series)].double().numpy()

    def scores(self, run: Run, series: Series, device: torch.device) -> np.ndarray:
        """The geometric mean of a step's error and its novelty, each over its usual size."""
        store = Store([series], [run.scaler_for(series)], device)
        usual = self.usual_errors.get(series.key) or statistics.median(self.usual_errors.values())
        values, observed, _ = store.gather(torch.tensor([0]), len(series))
        present = torch.ones(len(series), dtype=torch.bool)
        if observed is not None:
            present = observed[0].any(1).cpu()
        unexpected = self.errors(run.model, store) / usual
        new = novelty(values[0].cpu(), present)
        return np.sqrt(_beyond_recent(unexpected) * _beyond_recent(new))


@torch.no_grad()
def calibrate(run: Run, windows: Windows, normal: list[Series], team: Team) -> Detector | None:
    """From the training windows and rows. None if every patch overlaps the last one."""
    model, patch_len = run.model, run.model.config.patch_len
    if not _past_patches(model):
        return None
    size = model.lookback * normal[0].values.shape[1]
    numbers = windows.spread(min(_MOST_WINDOWS, max(2, _MOST_NUMBERS // size)))
    inputs, errors = list[Tensor](), list[Tensor]()
    for own in numbers.split(max(1, _BATCH_NUMBERS // size)):
        batch = windows[own]
        usable = (batch.x[:, -_MOST_READ - patch_len :].abs() < _WILD).all(1)
        if batch.observed is not None:
            usable &= batch.observed[:, -patch_len:].all(1)
        for found, part in zip((inputs, errors), _inputs_and_errors(model, batch.x), strict=True):
            found.append(part[usable.cpu()].double())
    features, targets = torch.cat(inputs), torch.cat(errors)
    weight, bias = torch.zeros(patch_len, features.shape[1]), torch.zeros(patch_len)
    if len(features) > 1:
        weight, bias, _ = ridge(features, targets)
    detector = Detector(
        usual_errors={},
        bias=bias.round(decimals=6).tolist(),
        weight=weight.round(decimals=6).tolist(),
    )
    for series in normal:
        left = detector.errors(model, Store([series], [run.scaler_for(series)], team.device))
        detector.usual_errors[series.key] = np.fmax(pd.Series(left).quantile(USUAL), LEAST_USUAL)
    return detector
