"""Pictures of forecasts."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..training.plots import MOST_COLUMNS, panels, styled
from .examples import Example
from .prediction import Forecast
from .run import ForecastRun


def _draw(axes: Axes, example: Example, column: int, name: str) -> None:
    actual, times = example.actual, example.times
    marker = "." if len(times) < 20 else None
    axes.plot(actual.times, actual.values[:, column], color="0.3", label="actual")
    axes.plot(times, example.repeat[:, column], "C0--", linewidth=0.9, label="seasonal repeat")
    axes.plot(times, example.forecast[:, column], color="C1", marker=marker, label="forecast")
    if example.band is not None:
        low, high = example.band[..., column]
        share = f"{example.levels[1] - example.levels[0]:.0%} band"
        axes.fill_between(times, low, high, color="C1", alpha=0.2, linewidth=0, label=share)
    title = ": ".join(filter(None, [example.title, actual.key, name]))
    axes.set_title(title, loc="left")


@styled
def of_prediction(run: ForecastRun, forecast: Forecast) -> Figure:
    """The first few columns of the first few series."""
    names = forecast.table.columns[:MOST_COLUMNS]
    examples = forecast.examples(run, MOST_COLUMNS // len(names))
    figure, axes = panels(len(examples) * len(names))
    for own, (example, column) in zip(
        axes[:, 0], [(one, n) for one in examples for n in range(len(names))], strict=True
    ):
        _draw(own, example, column, names[column])
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=4)
    return figure


def _gates(run: ForecastRun, example: Example, names: Sequence[str]) -> Figure:
    assert example.gates is not None
    figure, axes = panels(2, sharex=True)
    past = example.actual[: -len(example.times)][-run.model.lookback :]
    ends = past.times[:: -run.model.config.patch_len][: example.gates.shape[1]][::-1]
    for column in range(len(names)):
        axes[0, 0].plot(past.times, run.scaler_for(past).apply(past.values)[:, column])
        axes[1, 0].plot(ends, example.gates[column].cpu())
    axes[0, 0].legend(axes[0, 0].lines, names, ncols=len(names))
    axes[0, 0].set_ylabel("scaled input")
    axes[1, 0].set_ylabel("gate: the raw value's share")
    return figure


@styled
def of_training(run: ForecastRun, examples: Sequence[Example]) -> dict[str, Figure]:
    """Test windows side by side; and for EMAformer the first one's gates."""
    names = run.schema.target[:MOST_COLUMNS]
    figure, axes = panels(len(names), len(examples), sharex="col")
    for place, example in enumerate(examples):
        for column, name in enumerate(names):
            _draw(axes[column, place], example, column, name)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=4)
    if examples[0].gates is None:
        return {"forecast.png": figure}
    return {"forecast.png": figure, "gate.png": _gates(run, examples[0], names)}
