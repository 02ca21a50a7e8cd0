"""Pictures of forecasts."""

import torch
from matplotlib.figure import Figure

from ..data.windows import Windows
from ..training.plots import MOST_COLUMNS, panels, styled, window_rows
from ..training.runs import Run
from .prediction import forecast_of


@styled
@torch.no_grad()
def forecasts(run: Run, test: Windows) -> dict[str, Figure]:
    """The first and last test windows; and for EMAformer the last one's gates."""
    names, numbers = list(run.schema.target or [])[:MOST_COLUMNS], test.spread(2)
    scaled, gates = forecast_of(run.model, test[numbers])
    figure, axes = panels(len(names), len(numbers), sharex="col")
    for place, number in enumerate(numbers.tolist()):
        window = window_rows(test, number)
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
    figures = {"forecast.png": figure}
    if gates is None:
        return figures
    figure, axes = panels(2, sharex=True)
    past, patch_len = window[: test.lookback], run.model.config.patch_len
    for column in range(len(names)):
        axes[0, 0].plot(past.times, run.scaler_for(past).apply(past.values)[:, column])
        axes[1, 0].plot(past.times[::-patch_len][: gates.shape[2]][::-1], gates[-1, column].cpu())
    axes[0, 0].legend(axes[0, 0].lines, names, ncols=len(names))
    axes[0, 0].set_ylabel("scaled input")
    axes[1, 0].set_ylabel("gate: the raw value's share")
    return figures | {"gate.png": figure}
