"""The commands that forecast."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from ..data.options import Spelling
from ..training.settings import Options, Output
from .options import Data, Device, RunFolder

Lookback = Annotated[int, typer.Option(help="Steps that the model reads.")]
Horizon = Annotated[int, typer.Option(help="Steps that it forecasts.")]


def demo(
    out: Annotated[Path, typer.Option(help="The folder for the runs.")] = Path("tsfast-demo"),
) -> None:
    """Train the three models on a generated series, and time them against plain PyTorch."""
    from .demo import run_demo

    run_demo(out)


def train(
    data: Data,
    options: Options,
    output: Output,
    model: Annotated[Literal["emaformer", "freeformer", "tsformer"], typer.Option()] = "emaformer",
    lookback: Lookback = 96,
    horizon: Horizon = 96,
) -> None:
    """Train a forecaster, and score it beside two baselines."""
    from ..forecasting import task
    from .report import print_trained

    print_trained(task.fit(data, model, lookback, horizon, options, output), output.folder)


def predict(
    run: RunFolder,
    data: Data,
    spelling: Spelling,
    steps: Annotated[int | None, typer.Option(help="By default, the trained horizon.")] = None,
    device: Device = None,
) -> None:
    """Print the steps after the file's end, or each series' class, as CSV."""
    from ..data.files import write_csv
    from ..forecasting import prediction
    from ..forecasting.task import ForecastRun
    from ..tasks.classification import ClassifierRun
    from ..training import folders
    from ..training.team import Team

    team = Team(True, device)
    stored = folders.load(run, team.device, ForecastRun, ClassifierRun, to="predict")
    if isinstance(stored, ClassifierRun):
        frame = stored.predict(data, spelling, team)
    else:
        frame = prediction.predict(stored, stored.read(data, spelling, team), steps, team)
    if "gate" in frame.attrs:
        team.console.print(f"mean gate {frame.attrs['gate']:.3f}")
    write_csv(frame, sys.stdout)
