"""Forecasts beside what came before them and after, for the plots."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..data.series import Series
from ..data.windows import Windows
from .inference import finished, forecast_of, offsets_for, quantiles_of
from .panel import Panel
from .run import ForecastRun

BAND = (0.1, 0.9)


class Example(NamedTuple):
    """In the data's units; the arrays are `[steps, C]`."""

    title: str
    actual: Series  # the rows before the forecast, and those beside it that are known
    times: pd.Index
    forecast: np.ndarray
    repeat: np.ndarray
    band: np.ndarray | None  # its lower and upper edges, stacked
    levels: tuple[float, float] = BAND
    gates: Tensor | None = None  # EMAformer's, [C, tokens]


def shown_rows(run: ForecastRun, steps: int) -> int:
    """How much history a plot shows."""
    return max(
        3 * steps, min(3 * run.season, 10 * steps), 36, 0 if run.blended else run.model.lookback
    )


@torch.no_grad()
def typical_and_worst(
    run: ForecastRun, panel: Panel, windows: Windows, errors: Tensor
) -> list[Example]:
    """The windows with the median and the largest of `errors`."""
    ranked = errors.argsort()[: int((~errors.isnan()).sum())]
    chosen = {"typical window": ranked[len(ranked) // 2], "worst window": ranked[-1]}
    batch = windows[torch.stack(list(chosen.values()))]
    floor, effect = panel.floor(batch), panel.effect(batch)
    forecast, gates = forecast_of(run.model, batch, floor)
    band = None
    if run.facts.calibration is not None:
        edges = quantiles_of(run, batch, floor, forecast, offsets_for(run, BAND, windows.horizon))
        band = panel.in_units(finished(run, edges, effect, floor), batch.series)
    values = panel.in_units(finished(run, forecast, effect, floor), batch.series)
    repeat = panel.in_units(panel.seasonal_repeat(batch, run.season, windows.horizon), batch.series)
    assert batch.origin is not None
    examples = []
    for n, title in enumerate(chosen):
        series, origin = panel.originals[int(batch.series[n])], int(batch.origin[n])
        times = series.times[origin : origin + windows.horizon]
        steps = len(times)
        actual = series[max(0, origin - shown_rows(run, windows.horizon)) : origin + steps]
        own = (values[n, :steps], repeat[n, :steps], None if band is None else band[:, n, :steps])
        examples.append(
            Example(title, actual, times, *own, gates=None if gates is None else gates[n])
        )
    return examples
