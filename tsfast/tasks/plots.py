"""Pictures of restored patches and of anomalies."""

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure

from ..data.series import Table
from ..data.windows import Windows
from ..training.plots import MOST_COLUMNS, panels, styled, window_rows
from ..training.runs import Run


@styled
@torch.no_grad()
def reconstructions(run: Run, test: Windows) -> Figure:
    window, x = window_rows(test, len(test) - 1), test[torch.tensor([len(test) - 1])].x
    mask = run.model.draw_mask(x, torch.Generator(x.device).manual_seed(0))
    result = run.model(x, mask)
    unseen = run.model.scored_steps(mask[0], torch.ones_like(x, dtype=torch.bool))[0].cpu()
    names, scaler = list(run.schema.target or ["series"])[:MOST_COLUMNS], run.scaler_for(window)
    figure, axes = panels(len(names), sharex=True)
    for column, (name, (own,)) in enumerate(zip(names, axes, strict=True)):
        hidden, restored = result.mask[0, column].cpu(), np.full(len(window), np.nan)
        restored[run.model.patch_steps("cpu")[hidden]] = result.reconstruction[0, column].cpu()[
            hidden
        ]
        restored[~unseen[column]] = np.nan  # where a visible patch overlaps
        own.plot(window.times, window.values[:, column], color="0.3", label="actual")
        own.plot(
            window.times,
            restored * scaler.scale[column] + scaler.mean[column],
            color="C1",
            label="restored",
        )
        own.fill_between(
            window.times,
            0,
            1,
            ~np.isnan(restored),
            transform=own.get_xaxis_transform(),
            alpha=0.12,
            label="hidden",
        )
        own.set_title(name, loc="left")
    axes[0, 0].legend(ncols=3)
    return figure


@styled
def anomalies(table: Table, found: pd.DataFrame) -> Figure:
    """The first column of the first series."""
    series, threshold = table.series[0], found.attrs["threshold"]
    errors = found["error"].to_numpy()[: len(series)]
    figure, ((top,), (bottom,)) = panels(2, sharex=True)
    top.plot(series.times, series.values[:, 0], color="0.3", linewidth=0.5)
    top.plot(
        series.times[errors > threshold],
        series.values[errors > threshold, 0],
        ".",
        color="C3",
        label="flagged",
    )
    top.set_title(table.columns[0], loc="left")
    top.legend()
    bottom.plot(series.times, errors, linewidth=0.5)
    bottom.axhline(threshold, color="C3", linestyle="--", label="threshold")
    bottom.set_ylabel("error")
    bottom.legend()
    return figure
