"""The pictures in a run's folder."""

import warnings
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..data.series import Series, Table
from ..data.windows import Windows
from .runs import PLOTS, Run
from .storage import write_atomically

_LOSS, _FORECAST, _GATE, _RECONSTRUCTION = PLOTS
_MOST_COLUMNS = 4
# Users' names are text, not TeX.
_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "date.converter": "concise",
    "axes.grid": True,
    "grid.alpha": 0.3,
    "lines.linewidth": 1.2,
}


def _figure(rows: int, columns: int = 1, **options: Any) -> tuple[Figure, Any]:
    figure = Figure((6 + 3 * columns, 1.2 + 2.2 * rows), dpi=90, layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options)


def _save(figure: Figure, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        write_atomically(path, lambda partial: figure.savefig(partial, format="png"))


def _window(windows: Windows, number: int) -> Series:
    series, start = map(int, windows.locate(torch.tensor([number])))
    start -= windows.store.starts[series]
    return windows.store.series[series][start : start + windows.lookback + windows.horizon]


@mpl.rc_context(_STYLE)
def losses(course: dict[str, Any], folder: Path) -> None:
    figure, ((axes,),) = _figure(1)
    history = pd.DataFrame(course["history"])
    for name in ("train", "validation"):
        axes.plot(history["epoch"], history[name], marker=".", label=name)
    axes.axvline(course["best_epoch"], color="grey", linestyle=":", label="weights kept")
    axes.set(xlabel="epoch", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend()
    _save(figure, folder / _LOSS)


@mpl.rc_context(_STYLE)
@torch.no_grad()
def forecasts(run: Run, test: Windows, forecast_of: Any, folder: Path) -> None:
    """The first and last test windows; and for EMAformer the last one's gates."""
    names, numbers = list(run.schema.target or [])[:_MOST_COLUMNS], test.spread(2)
    scaled, gates = forecast_of(run.model, test[numbers])
    figure, axes = _figure(len(names), len(numbers), sharex="col")
    for place, number in enumerate(numbers.tolist()):
        window = _window(test, number)
        forecast = run.scaler_for(window).undo(scaled[place].cpu().numpy())
        for column, name in enumerate(names):
            own = axes[column, place]
            own.plot(window.times, window.values[:, column], color="0.3", label="actual")
            own.plot(
                window.times[test.lookback :],
                forecast[:, column],
                color="C1",
                label="forecast",
                marker="." if test.horizon < 20 else None,
            )
            own.set_title(name if window.id is None else f"{window.key}: {name}", loc="left")
    axes[0, 0].legend()
    _save(figure, folder / _FORECAST)
    if gates is None:
        return
    figure, axes = _figure(2, sharex=True)
    past, patch_len = window[: test.lookback], run.model.config.patch_len
    for column in range(len(names)):
        axes[0, 0].plot(past.times, run.scaler_for(past).apply(past.values)[:, column])
        axes[1, 0].plot(past.times[::-patch_len][: gates.shape[2]][::-1], gates[-1, column].cpu())
    axes[0, 0].legend(axes[0, 0].lines, names, ncols=len(names))
    axes[0, 0].set_ylabel("scaled input")
    axes[1, 0].set_ylabel("gate: the raw value's share")
    _save(figure, folder / _GATE)


@mpl.rc_context(_STYLE)
@torch.no_grad()
def reconstructions(run: Run, test: Windows, folder: Path) -> None:
    window, x = _window(test, len(test) - 1), test[torch.tensor([len(test) - 1])].x
    mask = run.model.draw_mask(x, torch.Generator(x.device).manual_seed(0))
    result = run.model(x, mask)
    unseen = run.model.scored_steps(mask[0], torch.ones_like(x, dtype=torch.bool))[0].cpu()
    names, scaler = list(run.schema.target or ["series"])[:_MOST_COLUMNS], run.scaler_for(window)
    figure, axes = _figure(len(names), sharex=True)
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
    _save(figure, folder / _RECONSTRUCTION)


@mpl.rc_context(_STYLE)
def anomalies(table: Table, found: pd.DataFrame, threshold: float, path: Path) -> None:
    """The first column of the first series."""
    series = table.series[0]
    errors = found["error"].to_numpy()[: len(series)]
    figure, ((top,), (bottom,)) = _figure(2, sharex=True)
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
    bottom.set_ylabel("error when hidden")
    bottom.legend()
    _save(figure, path)
