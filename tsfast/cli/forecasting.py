"""The commands that forecast."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ..data.options import Spelling
from ..training.settings import Options, Output
from .options import Data, Device, Overwrite, RunFolder, check_new

_DIGITS = 6  # of a printed forecast, counted from its column's standard deviation
_MODELS = (
    "auto, a blend of a Transformer and cheap members; a member: seasonal_repeat, theta, holt, "
    "ridge, profile or zero_shot; or a Transformer alone: emaformer, freeformer or tsformer."
)


def demo(
    out: Annotated[Path, typer.Option(help="The folder for the run.")] = Path("tsfast-demo"),
) -> None:
    """Forecast generated sales, and time the three Transformers against plain PyTorch."""
    from .demo import run_demo

    run_demo(out)


def train(
    data: Data,
    options: Options,
    output: Output,
    model: Annotated[str, typer.Option(help=_MODELS)] = "auto",
    lookback: Annotated[
        int | None, typer.Option(help="Steps that the model reads; by default from the data.")
    ] = None,
    horizon: Annotated[
        int | None, typer.Option(help="Steps that it forecasts; by default from the data's step.")
    ] = None,
) -> None:
    """Train a forecaster, and score it beside its baselines."""
    from ..forecasting import task
    from .report import print_trained

    request = task.Request.of({"model": model, "lookback": lookback, "horizon": horizon})
    print_trained(task.fit(data, request, options, output), output.folder)


def _levels(texts: list[str] | None) -> list[float]:
    try:
        return [float(part) for text in texts or () for part in text.split(",")]
    except ValueError:
        given = " ".join(texts or ())
        raise ValueError(f"--quantiles takes numbers, such as 0.1,0.9; got {given!r}") from None


def predict(
    run: RunFolder,
    data: Data,
    spelling: Spelling,
    steps: Annotated[int | None, typer.Option(help="By default, the trained horizon.")] = None,
    quantiles: Annotated[
        list[str] | None, typer.Option(help="Such as 0.1,0.9: each adds a column for each target.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw history, forecast, band and baseline into this PNG.")
    ] = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Print the steps after the file's last values, or each series' class, as CSV."""
    from ..data.files import write_csv
    from ..forecasting import prediction
    from ..forecasting.run import ForecastRun
    from ..tasks.classification import ClassifierRun
    from ..training import folders
    from ..training.team import Team

    levels, team = _levels(quantiles), Team(True, device)
    if plot is not None:
        check_new(plot, overwrite)
    stored = folders.load(run, team.device, ForecastRun, ClassifierRun, to="predict")
    if isinstance(stored, ClassifierRun):
        if levels or plot:
            raise ValueError("--quantiles and --plot need a forecaster; this run is a classifier")
        write_csv(stored.predict(data, spelling, team), sys.stdout)
        return
    assert isinstance(stored, ForecastRun)
    drawn = [] if plot is None else prediction.band_for_plot(stored, levels)
    table = stored.read(data, spelling, team)
    forecast = prediction.predict(stored, table, team, steps, [*levels, *drawn])
    if plot is not None:
        from ..forecasting.plots import of_prediction
        from ..training.plots import save

        save(of_prediction(stored, forecast.only(drawn)), plot)
    if forecast.gate is not None:
        team.console.print(f"mean gate {forecast.gate:.3f}")
    write_csv(forecast.only(levels).frame(_DIGITS), sys.stdout)


def backtest(
    run: RunFolder,
    data: Data,
    spelling: Spelling,
    origins: Annotated[int, typer.Option(help="How many forecasts to score.")] = 5,
    json: Annotated[bool, typer.Option("--json", help="Print whole tables, as JSON.")] = False,
    device: Device = None,
) -> None:
    """Forecast the file's last horizons from the rows before each, and score by series and step."""
    from ..forecasting import Forecaster
    from .backtests import print_backtest

    forecaster = Forecaster.load(run, device=device)
    print_backtest(forecaster.backtest(data, origins, **spelling.model_dump()), json)
